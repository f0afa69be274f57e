"""Changes to modules that are undone afterwards: attributes, hooks, contexts around forward."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)
F = TypeVar("F", bound=Callable[..., Any])

REMOVED: Any = object()
_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_open = threading.local()


def eager(function: F) -> F:
    """Keep bookkeeping out of compiled graphs. Unlike `torch.compiler.disable`, imports nothing."""
    return cast(F, torch._disable_dynamo(function))


@contextmanager
def around_forward(module: nn.Module, enter: Callable[..., Any]) -> Iterator[None]:
    """Call `enter(module, args, kwargs)` before each forward. Its `open_stack` closes after it."""
    with (
        module.register_forward_pre_hook(enter, with_kwargs=True),
        module.register_forward_hook(_close_stack, always_call=True),
    ):
        yield


def open_stack(module: nn.Module) -> ExitStack:
    stack = ExitStack()
    vars(_open).setdefault("stacks", []).append((module, stack))
    return stack


@eager
def _close_stack(module: nn.Module, args: Any, output: Any) -> None:
    stacks = vars(_open).get("stacks")
    if stacks and stacks[-1][0] is module:
        stacks.pop()[1].close()


@contextmanager
def replaced(mapping: MutableMapping[Any, Any], key: Any, value: Any) -> Iterator[None]:
    """Set `mapping[key]`, or with `REMOVED` delete it, for the length of the block."""

    def put(item: Any) -> None:
        if item is REMOVED:
            mapping.pop(key, None)
        else:
            mapping[key] = item

    before = mapping.get(key, REMOVED)
    put(value)
    try:
        yield
    finally:
        put(before)


def shadowed(target: object, attribute: str, value: Any) -> AbstractContextManager[None]:
    """Hide an attribute or method behind `value`, bypassing `nn.Module.__setattr__`."""
    return replaced(vars(target), attribute, value)


@contextmanager
def hooks_suspended(modules: Iterable[nn.Module], *packages: str) -> Iterator[None]:
    """Take out the forward and state-dict hooks that were defined in one of `packages`."""
    taken: list[tuple[dict[int, Any], list[int], dict[int, Any]]] = []
    for module in modules:
        for hooks in (getattr(module, table) for table in _HOOK_TABLES):
            order = list(hooks)
            theirs = [key for key in order if _package(hooks[key]).startswith(packages)]
            if theirs:
                taken.append((hooks, order, {key: hooks.pop(key) for key in theirs}))
    try:
        yield
    finally:
        for hooks, order, removed in taken:
            hooks.update(removed)
            for key in [*order, *(key for key in hooks if key not in order)]:
                if key in hooks:
                    hooks[key] = hooks.pop(key)


def _package(hook: Any) -> str:
    function = getattr(hook, "func", None) or getattr(hook, "hook", hook)
    return getattr(function, "__module__", None) or ""


def find_enclosing(module: nn.Module, kind: type[M]) -> M | None:
    """The largest living module of `kind` that contains `module`.

    Modules do not point to their parents, so this scans the heap. Call it only when sure that
    there is one.
    """
    candidates = [item for item in gc.get_objects() if issubclass(type(item), kind)]
    around = [
        candidate
        for candidate in candidates
        if "_modules" in vars(candidate) and any(inner is module for inner in candidate.modules())
    ]
    return max(around, key=lambda found: sum(1 for _ in found.modules()), default=None)
