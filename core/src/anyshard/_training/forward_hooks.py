"""Hooks on the user's modules: they report each unit's forward, and check direct calls."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch
from torch import nn

from anyshard._errors import ModuleFreedError, StateError
from anyshard._facade.registry import registered_handle
from anyshard._patching import around_forward, eager, open_stack, shadowed
from anyshard._training import outputs
from anyshard._training.autocast import autocast, protect_layers
from anyshard._training.session import TrainingSession
from anyshard._training.watcher import in_backward


class _SessionReference:
    """Weak, and empty in a copy of the model, whose hooks therefore do nothing."""

    def __init__(self, session: TrainingSession | None = None) -> None:
        self._reference = None if session is None else weakref.ref(session)

    def __call__(self) -> TrainingSession | None:
        return None if self._reference is None else self._reference()

    def __reduce__(self) -> tuple[Any, ...]:
        return _SessionReference, ()


def install(session: TrainingSession) -> None:
    model, precision = session.model, session.config.precision
    reference, keep = _SessionReference(session), session.installed.enter_context
    if session.backend.sharded:
        for module in _needing_gathers(session):
            hook = partial(_refuse_direct_call, reference)
            keep(module.register_forward_pre_hook(hook, prepend=True))
        for index, unit in enumerate(session.units):
            keep(unit.module.register_forward_pre_hook(partial(_enter_unit, reference, index)))
            if unit.path:
                hook = partial(_leave_unit, reference, index)
                keep(unit.module.register_forward_hook(hook, prepend=True))
    if precision.mixed:
        keep(around_forward(model.root, partial(_autocast_direct_call, reference)))
        keep(protect_layers(model, precision))
    for rnn in _recurrent_layers_in_engine(session):
        keep(shadowed(rnn, "flatten_parameters", partial(_flatten_if_copy, reference, rnn)))


def refuse_calls_after_drop(session: TrainingSession) -> None:
    """For a model whose wrapper was collected without `close`. The user may not have meant it."""
    if session.backend.sharded:
        for module in _needing_gathers(session):
            module.register_forward_pre_hook(_refuse_dropped, prepend=True)
    elif session.peers.size > 1:
        session.model.root.register_forward_pre_hook(_refuse_dropped)


def _needing_gathers(session: TrainingSession) -> list[nn.Module]:
    """The modules that find whole weights only inside a call of the wrapper."""
    *units, root = session.units
    owners = [slot.owner for name in root.names for slot in session.model.slots[name]]
    return list(dict.fromkeys([session.model.root, *owners, *(unit.module for unit in units)]))


def _recurrent_layers_in_engine(session: TrainingSession) -> set[nn.RNNBase]:
    held = [name for name, p in session.parameters.items() if session.at_rest[name].data is not p]
    owners = (slot.owner for name in held for slot in session.model.slots[name])
    return {owner for owner in owners if isinstance(owner, nn.RNNBase)}


def _flatten_if_copy(reference: _SessionReference, rnn: nn.RNNBase) -> None:
    """cuDNN would move the weights to a buffer of its own, which the engine never updates."""
    if reference() is None:
        type(rnn).flatten_parameters(rnn)


@eager
def _enter_unit(reference: _SessionReference, index: int, module: nn.Module, args: Any) -> None:
    session = reference()
    if session is not None and session.step_state.summoned is None:
        session.enter_unit(index)


@eager
def _leave_unit(
    reference: _SessionReference, index: int, module: nn.Module, args: Any, output: Any
) -> Any:
    session = reference()
    if session is None or session.step_state.summoned is not None:
        return None
    return outputs.without_views(session.leave_unit(index, output))


@eager
def _refuse_direct_call(reference: _SessionReference, module: nn.Module, args: Any) -> None:
    session = reference()
    if session is None or session.calls_open or session.step_state.summoned or in_backward():
        return
    raise StateError(
        f"{type(module).__name__} was called directly, but its parameters are sharded. "
        "Call the module that wrap() returned; for another method, pass its name in "
        "wrap(methods=...) or call it inside summon_full_parameters()."
    )


@eager
def _refuse_dropped(module: nn.Module, args: Any) -> None:
    # The registry does not know a copy, and has another handle once the module is wrapped again.
    handle = registered_handle(module)
    if handle is None or handle.root() is not None or handle.closed:
        return
    if handle.backend.sharded or (module.training and torch.is_grad_enabled()):
        raise ModuleFreedError(
            "The module that wrap() returned was dropped, and the engine with it. "
            "Keep it and call it: model = anyshard.wrap(model, ...)."
        )


@eager
def _autocast_direct_call(
    reference: _SessionReference, module: nn.Module, args: Any, kwargs: Any
) -> None:
    stack, session = open_stack(module), reference()
    if session is None or session.calls_open:
        return
    summoned = session.step_state.summoned
    dtypes = {s.data.dtype for s in session.at_rest.values() if s.data.is_floating_point()}
    # Summoned masters of one dtype run as the plain model does.
    if summoned is None or summoned.compute or dtypes != {torch.float32}:
        stack.enter_context(autocast(session.config.precision, session.device))
