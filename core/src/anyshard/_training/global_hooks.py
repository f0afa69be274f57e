"""Two changes to torch itself, in place for as long as any model that `wrap` made is open.

A hook on every optimizer's `step` stops one that was never prepared. And `nn.Module.zero_grad`
also clears the gradients that an engine keeps outside `p.grad`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from anyshard._errors import StateError
from anyshard._facade.session import Session
from anyshard._patching import eager
from anyshard._training import loss_scale
from anyshard._training.session import TrainingSession

# Ordered, because every rank must reach the sessions in the same order.
_sessions: weakref.WeakKeyDictionary[TrainingSession, None] = weakref.WeakKeyDictionary()
_installed = ExitStack()
_prepared_steps_open = 0


def install(session: TrainingSession) -> None:
    if not _sessions:
        _installed.enter_context(register_optimizer_step_pre_hook(_before_any_step))
        _installed.enter_context(_extended_zero_grad())
    _sessions[session] = None
    session.installed.callback(_release, session)


def _release(session: TrainingSession) -> None:
    _sessions.pop(session, None)
    if not _sessions:
        _installed.close()


@contextmanager
def prepared_step() -> Iterator[None]:
    """Enclose a step that a prepared optimizer asks of the original."""
    global _prepared_steps_open
    _prepared_steps_open += 1
    try:
        yield
    finally:
        _prepared_steps_open -= 1


@eager
def refuse_own_step(original: Optimizer, args: Any, kwargs: Any) -> None:
    """A step hook for an optimizer that has been prepared."""
    if not _prepared_steps_open:
        raise StateError("Step the optimizer that prepare_optimizer returned, not the original.")


@contextmanager
def _extended_zero_grad() -> Iterator[None]:
    """torch has no hook for this."""
    plain = nn.Module.zero_grad

    @functools.wraps(plain)
    def zero_grad(module: nn.Module, set_to_none: bool = True) -> None:
        _clear_within(module, set_to_none)
        plain(module, set_to_none)

    nn.Module.zero_grad = zero_grad  # type: ignore[method-assign,assignment]
    yield
    # If other code has since patched it over ours, ours stays beneath and finds nothing to clear.
    if nn.Module.zero_grad is zero_grad:
        nn.Module.zero_grad = plain  # type: ignore[method-assign]


@eager
def _clear_within(module: nn.Module, set_to_none: bool) -> None:
    inside = {id(inner) for inner in module.modules()}
    for session in list(_sessions):
        names = {
            name
            for name, slots in session.model.slots.items()
            if any(id(slot.owner) in inside for slot in slots)
        }
        if names and session.step_state.summoned is None:
            session.zero_grad(names, set_to_none)


@eager
def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if _prepared_steps_open:
        return
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    for session in list(_sessions):
        names = _names_by_identity(session)
        stepped = [(session.at_rest[names[id(t)]], t) for t in tensors if id(t) in names]
        if not stepped:
            continue
        # Whole parameters with true gradients need no preparation, only a finished reduction.
        if loss_scale.of_session(session) or any(shard.data is not t for shard, t in stepped):
            raise StateError(
                f"This optimizer cannot step a {session.backend.name} model as it is. "
                "Use optimizer = anyshard.prepare_optimizer(optimizer, model)."
            )
        session.gradients()


def _names_by_identity(session: Session) -> dict[int, str]:
    """From the `id` of any tensor that stands for a parameter, to that parameter's name."""
    names = {id(shard.holder): name for name, shard in session.at_rest.items()}
    for tensors in (session.originals, session.parameters):
        names |= {id(tensor): name for name, tensor in tensors.items()}
    return names
