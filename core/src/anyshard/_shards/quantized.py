"""Frozen quantized parameters. They stay whole, and are saved as the plain tensors inside them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from anyshard._shards.layouts import has_own_storage
from anyshard._shards.names import Slot


def is_quantized(tensor: Any) -> bool:
    """Its class holds the values in other tensors, or takes them along when it is moved."""
    if type(tensor) is nn.Parameter or not isinstance(tensor, nn.Parameter) or tensor.requires_grad:
        return False
    if has_own_storage(tensor):
        return hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "device_mesh")
    return type(tensor).to is not torch.Tensor.to


def parts(slot: Slot) -> dict[str, torch.Tensor]:
    """The live plain tensors, each by what is added to the parameter's name."""
    parameter = slot.get()
    if has_own_storage(parameter):
        return flattened(parameter)
    found = {"": parameter.data, **dict(_tensors_in(".quant_state", parameter, "quant_state"))}
    # bitsandbytes moves int8 scales from the parameter to its layer in the first forward.
    for holder in (parameter, getattr(slot.owner, "state", None)):
        found.update(_tensors_in(".SCB", holder, "SCB"))
    return found


def _tensors_in(path: str, holder: Any, attribute: str) -> Iterator[tuple[str, torch.Tensor]]:
    value = getattr(holder, "__dict__", {}).get(attribute)
    if isinstance(value, torch.Tensor):
        yield path, value
    else:
        for inner in getattr(value, "__dict__", ()):
            yield from _tensors_in(f"{path}.{inner}", value, inner)


def flattened(tensor: Any) -> dict[str, torch.Tensor]:
    if not has_own_storage(tensor):
        return {"": tensor}
    inner = ((name, flattened(getattr(tensor, name))) for name in tensor.__tensor_flatten__()[0])
    return {f".{name}{rest}": part for name, found in inner for rest, part in found.items()}


def rebuilt(like: Any, key: str, state: dict[str, Any]) -> Any:
    """The inverse of `flattened`, from parts that are taken out of `state`."""
    if not has_own_storage(like):
        return state.pop(key)
    names, context = like.__tensor_flatten__()
    inner = {name: rebuilt(getattr(like, name), f"{key}.{name}", state) for name in names}
    return like.__tensor_unflatten__(inner, copy.copy(context), like.shape, like.stride())


def joined(state: dict[str, Any], quantized: Mapping[str, Any]) -> dict[str, Any]:
    """`state` with tensors of their own classes, as the plain model's has them."""
    for key, like in quantized.items():
        if has_own_storage(like) and all(key + part in state for part in flattened(like)):
            state[key] = rebuilt(like, key, state)
    return state


def split(state: Mapping[str, Any], quantized: Mapping[str, Any]) -> Mapping[str, Any]:
    """The inverse of `joined`."""
    whole = [k for k, like in quantized.items() if type(state.get(k)) is type(like)]
    rest = {key: value for key, value in state.items() if key not in whole}
    return rest | {key + part: t for key in whole for part, t in flattened(state[key]).items()}


def move(slot: Slot, device: torch.device) -> None:
    """As `Module.to` would, which is also when bitsandbytes quantizes."""
    parameter = slot.get()
    if parameter.device != device or not has_own_storage(parameter):
        slot.owner._apply(lambda t: t.to(device) if t is parameter else t, recurse=False)
