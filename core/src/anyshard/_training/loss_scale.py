"""Dynamic loss scaling for fp16."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from anyshard._distributed.world import World
from anyshard._facade.session import Session
from anyshard._training.watcher import differentiable_tensors, nodes_before

_GROWTH_INTERVAL = 2000

_by_world: weakref.WeakKeyDictionary[World, LossScale] = weakref.WeakKeyDictionary()
_by_session: weakref.WeakKeyDictionary[Session, LossScale] = weakref.WeakKeyDictionary()


def of_world(world: World) -> LossScale:
    """All models share one, since a loss may run through several."""
    return _by_world.setdefault(world, LossScale())


def attach(session: Session, scale: LossScale) -> None:
    _by_session[session] = scale


def of_session(session: Session) -> LossScale | None:
    """None unless `wrap` made the model in fp16."""
    return _by_session.get(session)


class LossScale:
    """Halves on overflow and doubles after a run of clean steps, like torch's GradScaler."""

    def __init__(self) -> None:
        self.value = 2.0**16
        self.clean_steps = 0
        self.applied: float | None = None
        """The factor on the backward pass that is running, if it is a scaled one."""
        self._verdict: bool | None = None
        """Whether a step since the last backward pass met an overflow. None before any has run."""
        self._exempt: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def exempt(self, leaf: torch.Tensor) -> None:
        """Mark a leaf whose gradient is unscaled later, as a session's is after the reduction."""
        self._exempt[id(leaf)] = leaf

    def update(self, overflowed: bool) -> None:
        """Several optimizers may step on one backward pass, which counts once."""
        if self._verdict or (self._verdict is not None and not overflowed):
            return
        self._verdict = overflowed
        self.clean_steps = 0 if overflowed else self.clean_steps + 1
        if overflowed:
            self.value = max(self.value / 2, 2.0**-14)
        elif self.clean_steps >= _GROWTH_INTERVAL:
            self.value, self.clean_steps = min(self.value * 2, 2.0**64), 0

    @contextmanager
    def scaled(self, loss: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield the loss to run backward on. Leaves of no wrapped module get true gradients."""
        self.applied, self._verdict = self.value, None
        try:
            with ExitStack() as undo:
                self._unscale_plain_leaves([loss], set(), undo)
                yield loss.float() * self.value
        finally:
            self.applied = None

    def _unscaled(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return None if gradient is None else gradient / self.value

    def _unscale_plain_leaves(self, roots: list[Any], hooked: set[Any], undo: ExitStack) -> None:
        def recompute(function: Callable[..., Any], *inputs: Any) -> Any:
            # The inputs are leaves only for now; their gradients go on into the outer graph.
            for tensor in inputs:
                if isinstance(tensor, torch.Tensor):
                    self.exempt(tensor)
            output = function(*inputs)
            self._unscale_plain_leaves(differentiable_tensors(output), hooked, undo)
            return output

        starts = [get_gradient_edge(root).node for root in roots if root.requires_grad]
        for node in nodes_before(starts):
            if hasattr(node, "variable"):
                if id(node.variable) not in self._exempt and node not in hooked:
                    hooked.add(node)
                    undo.enter_context(node.variable.register_hook(self._unscaled))
            elif hasattr(node, "run_function"):
                # A reentrant checkpoint: its leaves appear only when backward recomputes it.
                undo.callback(setattr, node, "run_function", node.run_function)
                node.run_function = partial(recompute, node.run_function)

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "clean_steps": self.clean_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.value, self.clean_steps = float(state["value"]), int(state["clean_steps"])
