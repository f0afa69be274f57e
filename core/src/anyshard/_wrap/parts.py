"""Lets the user's own modules be called, copied and saved directly, as the wrapper can."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from anyshard._facade.view import ModelView
from anyshard._proxies import state_values
from anyshard._shards.layouts import has_own_storage
from anyshard._shards.names import ancestors
from anyshard._training.autocast import autocast
from anyshard._training.session import TrainingSession


def install(session: TrainingSession, run: Callable[..., Any]) -> None:
    """`run(module, method, ...)` makes a call through the engine."""
    model, precision = session.model, session.config.precision
    keys = [key for key, name in model.aliases.items() if name in session.weights.proxies]
    holding = {path for key in keys for path in ancestors(key)}
    units = {unit.path for unit in session.forward.units if unit.path}
    above_units = {path for unit in units for path in ancestors(unit)} | units
    paths = {model.modules[path]: path for path in model.modules if path in holding}
    for module, path in paths.items():
        is_in_unit = not units.isdisjoint(ancestors(path))
        is_layer = bool(path) and not any(True for _ in module.children())
        # A single layer, or a part of a unit, gathers its own weights through their proxies.
        if path in above_units or not (session.backend.sharded and (is_in_unit or is_layer)):
            session.direct_calls.add(module, partial(_through_engine, run, module))
        elif precision.mixed:
            context = partial(autocast, precision, session.device)
            session.direct_calls.add(module, partial(_within, context))
        if session.backend.sharded:
            copier = partial(_copy_without_engine, weakref.proxy(session), module)
            session.direct_calls.add_copier(module, copier)
        hook = module._register_state_dict_hook(state_values.gather_values)
        session.installed.enter_context(hook)
    session.direct_calls.intercept()


def _through_engine(
    run: Callable[..., Any], module: nn.Module, own_call: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return run(module, "__call__", *args, **kwargs)


def _copy_without_engine(session: Any, module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Collective. A plain module with whole parameters."""
    with session.direct_calls.suspended(), ModelView(session).without_engine():
        return copy.deepcopy(module, memo)


def _within(context: Callable[[], Any], own_call: Any, /, *args: Any, **kwargs: Any) -> Any:
    with context():
        return own_call(*args, **kwargs)


def linked(session: TrainingSession, state: dict[str, Any]) -> dict[str, Any]:
    """The copies in `state`, such that an edit of one reaches the model."""
    model, weights = session.model, weakref.ref(session.weights)
    live = model.buffers() | {key: model.parameter(name) for key, name in model.aliases.items()}

    def writes() -> int | None:
        return getattr(weights(), "writes", None)

    values: dict[int, Any] = {}
    for key, value in state.items():
        if key in live and isinstance(value, torch.Tensor) and not has_own_storage(value):
            values.setdefault(id(value), state_values.linked(key, value, live[key], writes))
    return {key: values.get(id(value), value) for key, value in state.items()}
