"""Activation checkpointing, without putting wrappers into the user's module tree."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from anyshard._patching import replaced, shadowed
from anyshard._training.watcher import in_backward

# The buffers that norm layers and spectral norm move in every forward.
_STATISTICS = {
    "running_mean",
    "running_var",
    "num_batches_tracked",
    "_u",
    "_v",
    "weight_u",
    "weight_v",
}

Context = Callable[[], AbstractContextManager[Any]]


def apply(
    module: nn.Module, device: torch.device, context: Context
) -> AbstractContextManager[None]:
    """Recompute the module's forward during backward, inside what `context` gives in forward."""
    own = vars(module).get("forward")
    return shadowed(
        module, "forward", functools.partial(_checkpointed, module, own, device, context)
    )


def _checkpointed(
    module: nn.Module,
    own: Any,
    device: torch.device,
    context: Context,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    forward = own or functools.partial(type(module).forward, module)
    # Transformers' layers append to their key-value cache, which must not happen twice.
    # An empty one is left out; a filled one is needed, so then nothing is recomputed.
    caches = filter(_is_cache, (*args, *kwargs.values()))
    if not (module.training and torch.is_grad_enabled()) or any(c.get_seq_length() for c in caches):
        return forward(*args, **kwargs)
    args = tuple(None if _is_cache(value) else value for value in args)
    kwargs = {name: None if _is_cache(value) else value for name, value in kwargs.items()}
    if not torch.compiler.is_compiling():
        forward = _from_the_same_buffers(module, forward)
    extra: Any = (
        {} if context is nullcontext else {"context_fn": lambda: (nullcontext(), context())}
    )
    # torch keeps the random state only of devices that it finds among the positional arguments.
    marker = torch.empty(0, device=device)
    return checkpoint(
        lambda _, *given: forward(*given, **kwargs), marker, *args, use_reentrant=False, **extra
    )


def _from_the_same_buffers(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Running statistics must move once, and the second run must see what the first saw."""
    before = [
        (inner._buffers, name, buffer.clone())
        for inner in module.modules()
        for name, buffer in inner._buffers.items()
        if buffer is not None and name in _STATISTICS
    ]

    def run(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for table, name, value in before if in_backward() else ():
                stack.enter_context(replaced(table, name, value.clone()))
            return forward(*args, **kwargs)

    return run


def _is_cache(value: Any) -> bool:
    kinds = ((kind.__module__, kind.__name__) for kind in type(value).__mro__)
    return ("transformers.cache_utils", "Cache") in kinds
