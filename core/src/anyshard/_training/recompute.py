"""Activation checkpointing, without putting wrappers into the user's module tree."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from anyshard._patching import eager, shadowed
from anyshard._training import libraries
from anyshard._training.replay import Replay

Context = Callable[[], AbstractContextManager[Any]]


@contextmanager
def apply(module: nn.Module, device: torch.device, context: Context) -> Iterator[Replay]:
    """Recompute the module's forward during backward, inside what `context` gives in forward."""
    own, replay = vars(module).get("forward"), Replay(module)
    # torch cannot compile a checkpoint that has a context.
    run = _checkpointed if context is nullcontext else _checkpointed_eagerly
    with shadowed(module, "forward", functools.partial(run, module, own, device, context, replay)):
        yield replay


def _checkpointed(
    module: nn.Module,
    own: Any,
    device: torch.device,
    context: Context,
    replay: Replay,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    forward = own or functools.partial(type(module).forward, module)
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Transformers' layers append to their key-value cache, which must not happen twice.
    # An empty one is left out; a filled one is needed, so then nothing is recomputed.
    caches = [value for value in (*args, *kwargs.values()) if libraries.is_key_value_cache(value)]
    if any(cache.get_seq_length(replay.layer_index) for cache in caches):
        return forward(*args, **kwargs)
    compiling = torch.compiler.is_compiling()
    # In evaluation mode the caller may go on from the cache, so there the first run fills it.
    if module.training or compiling:
        args, kwargs = libraries.without_caches(args, kwargs)
    if compiling:
        # Compiled code makes a Python side effect once, in the first run, and that is what we want.
        allowing_side_effects = (
            torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
        )
        run: Callable[..., Any] = functools.partial(allowing_side_effects, forward, **kwargs)
    else:
        run = replay.of(forward, args, kwargs)
    extra: Any = (
        {} if context is nullcontext else {"context_fn": lambda: (nullcontext(), context())}
    )
    # torch keeps the random state only of devices that it finds among the positional arguments.
    marker = torch.empty(0, device=device)
    return checkpoint(lambda _, *given: run(*given), marker, *args, use_reentrant=False, **extra)


@eager
def _checkpointed_eagerly(*args: Any, **kwargs: Any) -> Any:
    return _checkpointed(*args, **kwargs)
