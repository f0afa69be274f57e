"""Dynamic loss scaling for fp16."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

_GROWTH_INTERVAL = 2000


class LossScale:
    """Halves on overflow and doubles after a run of clean steps, like torch's GradScaler."""

    def __init__(self) -> None:
        self.value = 2.0**16
        self.clean_steps = 0
        self.applied: float | None = None
        """The factor on the backward pass that is running, if it is a scaled one."""
        self._exempt: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def exempt(self, leaf: torch.Tensor) -> None:
        """Mark a leaf of a wrapped module: its session unscales after the reduction."""
        self._exempt[id(leaf)] = leaf

    def update(self, overflowed: bool) -> None:
        self.clean_steps = 0 if overflowed else self.clean_steps + 1
        if overflowed:
            self.value = max(self.value / 2, 2.0**-14)
        elif self.clean_steps >= _GROWTH_INTERVAL:
            self.value, self.clean_steps = min(self.value * 2, 2.0**64), 0

    @contextmanager
    def scaled(self, loss: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield the loss to run backward on. Leaves of no wrapped module get true gradients."""
        factor = self.applied = self.value
        strangers = [leaf for leaf in _leaves(loss) if id(leaf) not in self._exempt]
        handles = [leaf.register_hook(lambda gradient: gradient / factor) for leaf in strangers]
        try:
            yield loss.float() * factor
        finally:
            self.applied = None
            for handle in handles:
                handle.remove()

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "clean_steps": self.clean_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.value, self.clean_steps = float(state["value"]), int(state["clean_steps"])


def _leaves(loss: torch.Tensor) -> Iterator[Any]:
    pending: list[Any] = [loss.grad_fn]
    seen: set[Any] = {None}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable
