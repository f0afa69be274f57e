"""Runs a context around a module's forward, through a pair of hooks."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

F = TypeVar("F", bound=Callable[..., Any])

_open = threading.local()


def eager(function: F) -> F:
    """Keep bookkeeping out of compiled graphs. Unlike `torch.compiler.disable`, imports nothing."""
    return cast(F, torch._disable_dynamo(function))


def around_forward(module: nn.Module, enter: Callable[..., Any]) -> list[RemovableHandle]:
    """Call `enter(module, args, kwargs)` before forward. Its `open_stack` closes afterwards."""
    return [
        module.register_forward_pre_hook(enter, with_kwargs=True),
        module.register_forward_hook(_leave, always_call=True),
    ]


def open_stack(module: nn.Module) -> ExitStack:
    stack = ExitStack()
    vars(_open).setdefault("stacks", []).append((module, stack))
    return stack


@eager
def _leave(module: nn.Module, args: Any, output: Any) -> None:
    stacks = vars(_open).get("stacks")
    if stacks and stacks[-1][0] is module:
        stacks.pop()[1].close()
