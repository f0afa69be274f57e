"""Stage 3: has DeepSpeed gather and release a unit's parameters, and reduce their gradients."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from anyshard.backend import Plan, Unit, UnitRunner, weakly
from anyshard_zero.internals import Stage3
from anyshard_zero.reduction import Reduction

Gathered = list[tuple[nn.Parameter, torch.Tensor, int]]
"""The tensors that one forward used, each with its parameter and its size in bytes."""


class Stage3Runner(UnitRunner):
    """DeepSpeed gathers into new tensors each time, but autograd has saved views of the old ones.

    So their memory is taken away after forward, and filled again for backward.
    """

    def __init__(
        self, unit: Unit, plan: Plan, holder: nn.Module, partitions: Stage3, reduction: Reduction
    ) -> None:
        super().__init__(unit, plan, reduction.gradients)
        self._holder, self._partitions, self._reduction = holder, partitions, reduction
        self._parameters = list(holder.parameters())
        self._refilled: Gathered = []
        self._kept: Gathered = []
        """Those that DeepSpeed kept from forward to backward."""

    def gather(self, backward: bool) -> None:
        if backward:
            self._reduction.flush_if_given(self.unit.names)
        self._partitions.fetch(self._holder, forward=not backward)

    def release(self, backward: bool) -> None:
        self._partitions.release(self._holder, forward=not backward)
        for parameter, tensor, _ in self._refilled:
            # DeepSpeed keeps a parameter that its trace says will soon be used again.
            if parameter.data_ptr() != tensor.data_ptr():
                tensor.untyped_storage().resize_(0)
        # The graph refers to them for as long as the user keeps the loss.
        self._free(self._kept)
        self._refilled, self._kept = [], []

    def reduce(self, gradients: Iterator[tuple[str, torch.Tensor]]) -> None:
        self._reduction.flush_if_given(self.unit.names)
        for name, gradient in gradients:
            self._reduction.give(name, gradient)

    def after_forward(self, outputs: list[torch.Tensor]) -> None:
        # All of them: one that DeepSpeed keeps now may be freed by the next forward.
        gathered = [(p, p.data, p.untyped_storage().nbytes()) for p in self._parameters]
        super().after_forward(outputs)
        if outputs:
            self._free(gathered)
        for tensor in outputs:
            tensor.register_hook(weakly(self._refill, gathered))

    def _free(self, gathered: Gathered) -> None:
        for parameter, tensor, _ in gathered:
            is_own = tensor.storage_offset() == 0 and tensor.ndim > 1
            if is_own and self._partitions.is_released_copy(parameter, tensor):
                tensor.untyped_storage().resize_(0)

    def _refill(self, gathered: Gathered, gradient: object) -> None:
        for parameter, tensor, nbytes in gathered:
            if nbytes and not tensor.untyped_storage().nbytes():
                tensor.untyped_storage().resize_(nbytes)
                self._partitions.move_gathered(parameter, tensor)
                self._refilled.append((parameter, tensor, nbytes))
            else:
                self._kept.append((parameter, tensor, nbytes))
