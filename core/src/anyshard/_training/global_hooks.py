"""Meets the calls that go around the wrapper: any optimizer's `step`, any module's `zero_grad`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from anyshard._errors import StateError
from anyshard._facade.around_forward import eager
from anyshard._training.session import TrainingSession

# Ordered, because every rank must reach the sessions in the same order.
_sessions: weakref.WeakKeyDictionary[TrainingSession, None] = weakref.WeakKeyDictionary()
_replaced: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_steps_open = 0


def watch(session: TrainingSession) -> None:
    _install_hook()
    _sessions[session] = None


def retire(original: Optimizer) -> None:
    """From now on `original` steps only through the prepared optimizer."""
    _install_hook()
    _replaced.add(original)


@contextmanager
def prepared_step() -> Iterator[None]:
    global _steps_open
    _steps_open += 1
    try:
        yield
    finally:
        _steps_open -= 1


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_before_any_step)
    plain = nn.Module.zero_grad

    # torch has no hook for this, and clears only `p.grad`, where some engines keep nothing.
    @functools.wraps(plain)
    def zero_grad(module: nn.Module, set_to_none: bool = True) -> None:
        _clear_within(module, set_to_none)
        plain(module, set_to_none)

    nn.Module.zero_grad = zero_grad  # type: ignore[method-assign,assignment]


@eager
def _clear_within(module: nn.Module, set_to_none: bool) -> None:
    inside = {id(inner) for inner in module.modules()} if _sessions else set()
    for session in [s for s in _sessions if not (s.closed or s.step_state.summoned)]:
        slots = session.model.slots.items()
        if names := {name for name, places in slots if any(id(o) in inside for o, _ in places)}:
            session.zero_grad(names, set_to_none)


@eager
def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if _steps_open:
        return
    if optimizer in _replaced:
        raise StateError("Step the optimizer that prepare_optimizer returned, not the original.")
    for session in [session for session in _sessions if not session.closed]:
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        at_rest = {id(shard.holder): name for name, shard in session.at_rest.items()}
        at_rest |= {id(parameter): name for name, parameter in session.parameters.items()}
        names = [at_rest.get(id(tensor)) or session.name_of(tensor) for tensor in tensors]
        mine = {name: tensor for name, tensor in zip(names, tensors, strict=True) if name}
        if not mine:
            continue
        # Whole parameters with true gradients need no preparation, only a finished reduction.
        if session.loss_scale or any(session.at_rest[n].data is not t for n, t in mine.items()):
            raise StateError(
                f"This optimizer cannot step a {session.backend.name} model as it is. "
                "Use optimizer = anyshard.prepare_optimizer(optimizer, model)."
            )
        session.gradients()
