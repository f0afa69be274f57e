"""Stage 3: has DeepSpeed gather and release a unit's parameters around its forward and backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from anyshard.backend import (
    BackwardWatcher,
    Unit,
    differentiable_tensors,
    eager,
    in_backward,
    weakly,
)
from anyshard_zero.internals import Stage3
from anyshard_zero.reduction import Reduction

Freed = list[tuple[nn.Parameter, torch.Tensor, int]]
"""Gathered tensors whose memory may be taken away, with their parameter and size in bytes."""


class UnitRunner:
    def __init__(
        self,
        unit: Unit,
        holder: nn.Module,
        partitions: Stage3,
        reduction: Reduction,
        watcher: BackwardWatcher,
    ) -> None:
        self._names, self._reshard = unit.names, unit.reshard_after_forward
        self._holder, self._partitions, self._reduction = holder, partitions, reduction
        self._parameters = list(holder.parameters())
        self._held_for: str | None = None
        self._refilled: Freed = []
        self._kept: Freed = []
        """Gathered tensors that DeepSpeed kept from forward to backward."""
        self._handles = [
            unit.module.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True),
            unit.module.register_forward_hook(self._after),
        ]
        watcher.on_end.append(weakly(self.release))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def release(self) -> None:
        if self._held_for is not None:
            self._partitions.release(self._holder, forward=self._held_for == "forward")
            self._held_for = None
        for parameter, tensor, _ in self._refilled:
            # DeepSpeed keeps a parameter that its trace says will soon be used again.
            if parameter.data_ptr() != tensor.data_ptr():
                tensor.untyped_storage().resize_(0)
        # The graph refers to them for as long as the user keeps the loss.
        self._free(self._kept)
        self._refilled, self._kept = [], []

    @eager
    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if in_backward():
            self._enter_backward([])
        elif self._held_for is None:
            self._partitions.fetch(self._holder, forward=True)
            self._held_for = "forward"
        if not torch.is_grad_enabled():
            return None
        # Autograd runs nodes newest first, so a view made now marks the end of the unit's backward.
        args, kwargs = list(args), dict(kwargs)
        for table, keys in ((args, range(len(args))), (kwargs, list(kwargs))):
            for key in keys:
                value = table[key]
                if type(value) is torch.Tensor and value.requires_grad:
                    table[key] = value.view_as(value)
                    table[key].register_hook(weakly(self._leave_backward))
                    return tuple(args), kwargs
        return None

    @eager
    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if in_backward():
            return
        outputs = differentiable_tensors(output) if torch.is_grad_enabled() else []
        # All of them: one that DeepSpeed keeps now may be freed by the next forward.
        freed = [(p, p.data, p.untyped_storage().nbytes()) for p in self._parameters]
        if self._reshard or not torch.is_grad_enabled():
            self.release()
            if outputs:
                self._free(freed)
        for tensor in outputs:
            if not tensor.is_leaf:
                tensor.register_hook(weakly(self._enter_backward, freed))

    def _free(self, gathered: Freed) -> None:
        """Autograd saved views of the gathered weights, which would keep all of them in memory."""
        for parameter, tensor, _ in gathered:
            is_own = tensor.storage_offset() == 0 and tensor.ndim > 1
            if is_own and self._partitions.is_released_copy(parameter, tensor):
                tensor.untyped_storage().resize_(0)

    def _enter_backward(self, freed: Freed, gradient: object = None) -> None:
        if self._held_for != "backward":
            self._reduction.unit_begins(self._names)
            self._partitions.fetch(self._holder, forward=False)
            self._held_for = "backward"
        for parameter, tensor, nbytes in freed:
            if nbytes and not tensor.untyped_storage().nbytes():
                tensor.untyped_storage().resize_(nbytes)
                self._partitions.move_gathered(parameter, tensor)
                self._refilled.append((parameter, tensor, nbytes))
            else:
                self._kept.append((parameter, tensor, nbytes))

    def _leave_backward(self, gradient: object) -> None:
        if self._held_for == "backward":
            self._reduction.unit_ends(self._names)
            self.release()
