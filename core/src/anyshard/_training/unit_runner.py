"""For a backend that gathers and reduces by itself: when to do each, for one unit after another."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from anyshard._patching import eager, hooks_suspended
from anyshard._plan.units import Unit
from anyshard._shards.dtypes import HALF
from anyshard._training.plan import Plan
from anyshard._training.watcher import differentiable_tensors, in_backward, weakly


class WholeGradients:
    """Takes each gradient off its parameter as it arrives, and sums it until it is reduced."""

    def __init__(self, plan: Plan, names: Iterable[str]) -> None:
        parameters = {name: plan.model.parameter(name) for name in names}
        self.trained = {name: p for name, p in parameters.items() if p.requires_grad}
        self._shapes, self._device = plan._static.shapes, plan.device
        self._sums: dict[str, torch.Tensor | None] = {}
        plan.watcher.on_gradient.append(weakly(self._take))
        if plan.config.dynamic:
            plan.watcher.on_end.append(weakly(self._owe_all))

    def pending(self, names: Iterable[str]) -> bool:
        """Whether any of these has yet to be reduced."""
        return any(name in self._sums for name in names)

    def pop(self, name: str) -> torch.Tensor:
        """The sum in at least fp32; zeros if this rank has none, since another rank may."""
        gradient = self._sums.pop(name, None)
        if gradient is None:
            dtype = self.trained[name].dtype
            gradient = torch.zeros(self._shapes[name], dtype=dtype, device=self._device)
        return gradient.float() if gradient.dtype in HALF else gradient

    def clear(self) -> None:
        self._sums.clear()

    def _take(self, name: str) -> None:
        parameter = self.trained.get(name)
        if parameter is not None and parameter.grad is not None:
            gradient, parameter.grad = parameter.grad, None
            is_first = self._sums.get(name) is None
            self._sums[name] = gradient if is_first else self.pop(name).add_(gradient)

    def _owe_all(self) -> None:
        """With `dynamic`, a rank cannot tell which gradients the others have."""
        for name in self.trained:
            self._sums.setdefault(name, None)


class UnitRunner(ABC):
    """Calls `gather`, `release` and `reduce` around a unit's passes, alike on every rank."""

    def __init__(self, unit: Unit, plan: Plan, gradients: WholeGradients) -> None:
        self.unit = unit
        self._gradients, self._watcher, self._dynamic = gradients, plan.watcher, plan.config.dynamic
        self._trained = [name for name in unit.names if name in gradients.trained]
        self._held_for: str | None = None
        self._handles = [
            unit.module.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True),
            unit.module.register_forward_hook(self._after),
        ]
        plan.watcher.on_end.append(weakly(self._end_pass))

    @abstractmethod
    def gather(self, backward: bool) -> None:
        """Collective. Make the unit's parameters whole. They may still be so from forward."""

    @abstractmethod
    def release(self, backward: bool) -> None:
        """Free what `gather` made."""

    @abstractmethod
    def reduce(self, gradients: Iterator[tuple[str, torch.Tensor]]) -> None:
        """Collective. Average these whole gradients, and add this rank's pieces to its sums."""

    def after_forward(self, outputs: list[torch.Tensor]) -> None:
        """Release, and have backward gather again when it reaches one of `outputs`."""
        if self.unit.reshard_after_forward or not torch.is_grad_enabled():
            self.reshard()
        for tensor in outputs:
            tensor.register_hook(weakly(self._enter_backward))

    def finish(self) -> None:
        """Collective. Reduce what is pending. For the hook `gradients`."""
        if self._gradients.pending(self._trained):
            self.reduce((name, self._gradients.pop(name)) for name in self._trained)

    def reshard(self) -> None:
        """Release the parameters, if they are whole. For the hook `reshard`."""
        if self._held_for is not None:
            self.release(backward=self._held_for == "backward")
            self._held_for = None

    def suspended(self) -> AbstractContextManager[None]:
        """A context in which the unit runs as plain torch. For the hook `summon`."""
        return hooks_suspended([self.unit.module], __name__)

    def close(self) -> None:
        """Unhook the unit. For the hook `close`."""
        for handle in self._handles:
            handle.remove()

    @eager
    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if in_backward():
            self._enter_backward()
        elif self._held_for is None:
            self.gather(backward=False)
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
        if not in_backward():
            outputs = differentiable_tensors(output) if torch.is_grad_enabled() else []
            self.after_forward([tensor for tensor in outputs if not tensor.is_leaf])

    def _enter_backward(self, gradient: object = None) -> None:
        if self._held_for != "backward":
            self.gather(backward=True)
            self._held_for = "backward"

    def _leave_backward(self, gradient: object) -> None:
        if self._held_for != "backward":
            return
        reached = not self._watcher.reached.isdisjoint(self._trained)
        if reached and self._watcher.syncing and not self._dynamic:
            self.finish()
        self.reshard()

    def _end_pass(self) -> None:
        self.reshard()
        if self._watcher.syncing:
            self.finish()
