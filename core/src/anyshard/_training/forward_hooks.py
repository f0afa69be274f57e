"""Hooks on the user's modules that keep calls around the wrapper right, or make them raise."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from anyshard._errors import ModuleFreedError, StateError
from anyshard._facade.around_forward import around_forward, eager, open_stack
from anyshard._facade.registry import registered_handle
from anyshard._training import outputs
from anyshard._training.autocast import autocast, protect_layers
from anyshard._training.session import TrainingSession
from anyshard._training.watcher import in_backward


def install(session: TrainingSession) -> None:
    """The hooks are plain functions that ask the registry, so a copy of the model ignores them."""
    model = session.model
    if session.backend.sharded:
        owners = [slot.owner for name in session.units[-1].names for slot in model.slots[name]]
        units = [unit.module for unit in session.units[:-1]]
        for module in dict.fromkeys([model.root, *owners, *units]):
            module.register_forward_pre_hook(_guard_sharded, prepend=True)
        for index, unit in enumerate(units):
            unit.register_forward_hook(_UnitLeft(index), prepend=True)
        for index, each in enumerate(session.units):
            each.module.register_forward_pre_hook(_UnitEntered(index))
    elif session.peers.size > 1:
        model.root.register_forward_pre_hook(_guard_dropped)
    if session.config.precision.mixed:
        session.handles += around_forward(model.root, _autocast_inner_call)
    session.handles += protect_layers(model, session.config.precision)
    for name, parameter in session.parameters.items():
        if session.at_rest[name].data is not parameter:
            for owner, _ in model.slots[name]:
                if isinstance(owner, nn.RNNBase):
                    vars(owner)["flatten_parameters"] = functools.partial(_flatten_if_plain, owner)


def _flatten_if_plain(rnn: nn.RNNBase) -> None:
    """cuDNN would move the weights to a buffer of its own, which the engine never updates."""
    if _session_of(rnn) is None:
        type(rnn).flatten_parameters(rnn)


class _UnitEntered:
    def __init__(self, index: int) -> None:
        self.index = index

    @eager
    def __call__(self, module: nn.Module, args: Any) -> None:
        session = _session_of(module)
        if session is not None and session.step_state.summoned is None:
            session.unit_entered(self.index)


class _UnitLeft:
    def __init__(self, index: int) -> None:
        self.index = index

    @eager
    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        session = _session_of(module)
        if session is None or session.step_state.summoned is not None:
            return None
        return outputs.without_views(session.unit_left(self.index, output))


def _session_of(module: nn.Module) -> TrainingSession | None:
    handle = registered_handle(module)
    session = handle.session() if handle is not None and handle.current else None
    return session if isinstance(session, TrainingSession) else None


@eager
def _guard_sharded(module: nn.Module, args: Any) -> None:
    session = _session_of(module)
    if session is not None and not (
        session.calls_open or session.step_state.summoned or in_backward()
    ):
        raise StateError(
            f"{type(module).__name__} was called directly, but its parameters are sharded. "
            "Call the module that wrap() returned; for another method, pass its name in "
            "wrap(methods=...) or call it inside summon_full_parameters()."
        )


@eager
def _guard_dropped(module: nn.Module, args: Any) -> None:
    handle = registered_handle(module)
    dropped = handle is not None and handle.root() is None and not handle.closed
    if dropped and module.training and torch.is_grad_enabled():
        raise ModuleFreedError(
            "The module that wrap() returned was dropped, so the ranks would train apart. "
            "Keep it and call it: model = anyshard.wrap(model, ...)."
        )


@eager
def _autocast_inner_call(module: nn.Module, args: Any, kwargs: Any) -> None:
    stack, session = open_stack(module), _session_of(module)
    if session is None or session.calls_open:
        return
    summoned = session.step_state.summoned
    dtypes = {s.data.dtype for s in session.at_rest.values() if s.data.is_floating_point()}
    # Summoned masters of one dtype run as the plain model does.
    if summoned is None or summoned.compute or dtypes != {torch.float32}:
        stack.enter_context(autocast(session.config.precision, session.device))
