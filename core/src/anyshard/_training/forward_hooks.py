"""Hooks on the user's modules: they report each unit's forward, before and after the engine."""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from anyshard._errors import ModuleFreedError
from anyshard._facade.registry import registered_handle
from anyshard._facade.session import unwrap
from anyshard._patching import around_forward, eager, open_stack, shadowed
from anyshard._shards.names import ModelMap, layers
from anyshard._training.autocast import autocast, protect_layers
from anyshard._training.forward_pass import ForwardPass
from anyshard._training.session import TrainingSession


class SessionReference:
    """Weak, and empty in a copy of the model, whose hooks therefore do nothing."""

    def __init__(self, session: TrainingSession | None = None) -> None:
        self._reference = None if session is None else weakref.ref(session)

    def __call__(self) -> TrainingSession | None:
        return None if self._reference is None else self._reference()

    def __reduce__(self) -> tuple[Any, ...]:
        return SessionReference, ()


def install(session: TrainingSession, first_engine_hook: int) -> None:
    """`first_engine_hook` is the id that torch would have given a hook as the engine began."""
    model, precision = session.model, session.config.precision
    reference, keep = SessionReference(session), session.installed.enter_context
    # An engine may have put a wrapper of its own around a unit.
    wrappers = ModelMap(model.root, unwrap).outer
    around = {id(layer): outer for outer in wrappers.values() for layer in layers(outer, unwrap)}
    for index, unit in enumerate(session.forward.units):
        module, outer = unit.module, around.get(id(unit.module), unit.module)
        before, after = module._forward_pre_hooks, module._forward_hooks
        engine_before = [key for key in before if key >= first_engine_hook]
        engine_after = [key for key in after if key >= first_engine_hook]
        enter = partial(_enter_unit, reference, index)
        handle = keep(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
        if engine_before:
            _move(before, handle.id, list(before).index(engine_before[-1]))
        if not unit.path:
            continue
        handle = keep(module.register_forward_hook(partial(_leave_unit, reference, index)))
        if engine_after:
            _move(after, handle.id, list(after).index(engine_after[0]))
        first = partial(_before_engine, reference, index)
        keep(outer.register_forward_pre_hook(first, prepend=True, with_kwargs=True))
        keep(outer.register_forward_hook(partial(_after_engine, reference, index)))
    if precision.mixed:
        keep(around_forward(model.root, partial(_autocast_direct_call, reference)))
        keep(protect_layers(model, precision))
    for rnn in _recurrent_layers_in_engine(session):
        keep(shadowed(rnn, "flatten_parameters", partial(_flatten_if_copy, reference, rnn)))


def _move(hooks: Any, key: int, position: int) -> None:
    """Next to the engine's hook, so that the user's own hooks run on whole weights."""
    order = [other for other in hooks if other != key]
    order.insert(position, key)
    for each in order:
        hooks.move_to_end(each)


def refuse_calls_after_drop(session: TrainingSession) -> None:
    """For a model whose wrapper was collected without `close`. The user may not have meant it."""
    if session.backend.sharded:
        for module in _needing_gathers(session):
            module.register_forward_pre_hook(_refuse_dropped, prepend=True)
    elif session.peers.size > 1:
        session.model.root.register_forward_pre_hook(_refuse_dropped)


def _needing_gathers(session: TrainingSession) -> list[nn.Module]:
    """The modules that find whole weights only inside a call of the wrapper."""
    *units, root = session.forward.units
    owners = [slot.owner for name in root.names for slot in session.model.slots[name]]
    return list(dict.fromkeys([session.model.root, *owners, *(unit.module for unit in units)]))


def _recurrent_layers_in_engine(session: TrainingSession) -> set[nn.RNNBase]:
    owners = (slot.owner for name in session.weights.proxies for slot in session.model.slots[name])
    return {owner for owner in owners if isinstance(owner, nn.RNNBase)}


def _flatten_if_copy(reference: SessionReference, rnn: nn.RNNBase) -> None:
    """cuDNN would move the weights to a buffer of its own, which the engine never updates."""
    if reference() is None:
        type(rnn).flatten_parameters(rnn)


def recomputing(reference: SessionReference, path: str) -> AbstractContextManager[object]:
    forward = _running(reference)
    return nullcontext() if forward is None else forward.recomputing(path)


def _running(reference: SessionReference) -> ForwardPass | None:
    session = reference()
    return None if session is None or session.step_state.summoned is not None else session.forward


@eager
def _before_engine(
    reference: SessionReference, index: int, module: nn.Module, args: Any, kwargs: Any
) -> Any:
    forward = _running(reference)
    return forward and forward.before_engine(index, args, kwargs)


@eager
def _enter_unit(
    reference: SessionReference, index: int, module: nn.Module, args: Any, kwargs: Any
) -> None:
    if forward := _running(reference):
        forward.enter_unit(index, args, kwargs)


@eager
def _leave_unit(
    reference: SessionReference, index: int, module: nn.Module, args: Any, output: Any
) -> Any:
    forward = _running(reference)
    return forward and forward.leave_unit(index, output)


@eager
def _after_engine(
    reference: SessionReference, index: int, module: nn.Module, args: Any, output: Any
) -> Any:
    forward = _running(reference)
    return forward and forward.after_engine(index, output)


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
    reference: SessionReference, module: nn.Module, args: Any, kwargs: Any
) -> None:
    stack, session = open_stack(module), reference()
    if session is None or session.forward.calls_open:
        return
    summoned = session.step_state.summoned
    dtypes = {s.data.dtype for s in session.at_rest.values() if s.data.is_floating_point()}
    # Summoned masters of one dtype run as the plain model does.
    if summoned is None or summoned.compute or dtypes != {torch.float32}:
        device = (summoned and summoned.device) or session.device
        stack.enter_context(autocast(session.config.precision, device))
