"""Gives a living tensor further behaviour, and takes it away again, by changing its class."""

from __future__ import annotations

import functools
from typing import Any

import torch


def extend(tensor: torch.Tensor, mixin: type) -> None:
    tensor.__class__ = _extended(type(tensor), mixin)


def restore(tensor: torch.Tensor) -> None:
    tensor.__class__ = plain_class(tensor)


def plain_class(tensor: torch.Tensor) -> Any:
    return vars(type(tensor)).get("_anyshard_extends", type(tensor))


@functools.cache
def _extended(base: type, mixin: type) -> Any:
    members: dict[str, Any] = {"_anyshard_extends": base}
    if base is torch.Tensor:
        # Results stay plain tensors, as they do for a Parameter.
        members["__torch_function__"] = torch._C._disabled_torch_function_impl
    return type(base.__name__, (mixin, base), members)
