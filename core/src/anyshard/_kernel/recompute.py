"""Activation checkpointing, without putting wrappers into the user's module tree."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from anyshard._kernel import units
from anyshard._kernel.config import WrapConfig
from anyshard._kernel.names import ModelMap

Context = Callable[[], AbstractContextManager[Any]]


def choose(model: ModelMap, config: WrapConfig) -> list[nn.Module]:
    selector = config.checkpoint_activations
    paths: list[str] = []
    if selector is True:
        paths = units.choose_modules(model, config.units, "units") or [""]
    elif selector:
        paths = units.choose_modules(model, selector, "checkpoint_activations") or [""]
    chosen = {model.modules[path]: True for path in paths}
    for module in model.modules.values():
        if (marked := units.override(module, "checkpoint_activations")) is not None:
            chosen[module] = marked
    return [module for module, wanted in chosen.items() if wanted]


def apply(modules: list[nn.Module], recompute_context: Context = nullcontext) -> None:
    for module in modules:
        own = vars(module).get("forward")
        vars(module)["forward"] = functools.partial(_checkpointed, module, own, recompute_context)


def _checkpointed(
    module: nn.Module, own: Any, context: Context, /, *args: Any, **kwargs: Any
) -> Any:
    forward = own or functools.partial(type(module).forward, module)
    if not (module.training and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    # Transformers' layers append to their key-value cache, which must not happen twice.
    args = tuple(map(_without_cache, args))
    kwargs = {name: _without_cache(value) for name, value in kwargs.items()}
    extra: Any = (
        {} if context is nullcontext else {"context_fn": lambda: (nullcontext(), context())}
    )
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False, **extra)


def _without_cache(value: Any) -> Any:
    kinds = ((kind.__module__, kind.__name__) for kind in type(value).__mro__)
    return None if ("transformers.cache_utils", "Cache") in kinds else value
