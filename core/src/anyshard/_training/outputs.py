"""Makes what a unit returns safe to use once the engine has freed the unit's weights."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterable, MutableMapping
from typing import Any

import torch
from torch import nn

from anyshard._shards.layouts import memory_address


class _Alias(torch.autograd.Function):
    """The same memory and version counter, but no view as far as autograd knows."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor | None) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def in_graph(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, which now need a gradient, though it goes nowhere."""
    anchor = torch.empty(0, device=tensor.device, requires_grad=True)
    return _Alias.apply(tensor, anchor)  # type: ignore[no-untyped-call,no-any-return]


def without_views(output: Any) -> Any:
    """Engines gather for backward from a hook on the output; `x += y` drops it from a view."""
    if type(output) in (tuple, list):
        return type(output)(map(without_views, output))
    is_view = type(output) is torch.Tensor and output.requires_grad and output._base is not None
    return _Alias.apply(output, None) if is_view else output  # type: ignore[no-untyped-call]


def apart_from(weights: Iterable[torch.Tensor], output: Any) -> Any:
    """`output`, with a copy in place of each tensor that shares a gathered weight's memory."""
    return _copied(output, set(map(memory_address, weights)) - {0}, depth=4)


def _copied(value: Any, freed: Container[int], depth: int) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone() if memory_address(value) in freed else value
    if not depth or isinstance(value, type | nn.Module):
        return value
    if isinstance(value, list | tuple):
        items = [_copied(item, freed, depth - 1) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        return value
    is_mapping = isinstance(value, MutableMapping)
    table = value if is_mapping else getattr(value, "__dict__", {})
    copies = {
        key: new for key, old in table.items() if (new := _copied(old, freed, depth - 1)) is not old
    }
    # The model or the caller may keep the container, and must find the parameter in it again.
    value = copy.copy(value) if copies else value
    for key, new in copies.items():
        (value if is_mapping else vars(value))[key] = new
    return value
