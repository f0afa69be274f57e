"""What a parameter carries besides its values: its order in memory, its class, its attributes."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import nn

from anyshard._shards.regions import Index


def dense_strides(tensor: torch.Tensor) -> Index:
    """Its own strides, as for `channels_last`, unless they leave gaps or overlap."""
    return torch.empty_like(tensor, device="meta").stride()


def laid_out(tensor: torch.Tensor, strides: Index) -> torch.Tensor:
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def parameter_like(
    parameter: torch.Tensor, data: torch.Tensor, requires_grad: bool
) -> nn.Parameter:
    """A new parameter of the same class and attributes. A subclass's constructor is not run."""
    is_usual = isinstance(parameter, nn.Parameter) and not has_own_storage(parameter)
    kind = (
        type(parameter) if is_usual and issubclass(type(parameter), nn.Parameter) else nn.Parameter
    )
    made: Any = torch.Tensor._make_subclass(kind, data, requires_grad)
    if is_usual:
        vars(made).update(vars(parameter))
    return cast(nn.Parameter, made)


def set_data(parameter: torch.Tensor, data: torch.Tensor) -> None:
    """`parameter.data = data`, for a parameter on the meta device too."""
    if parameter.is_meta:
        torch.utils.swap_tensors(
            parameter, parameter_like(parameter, data, parameter.requires_grad)
        )
    else:
        parameter.data = data


def has_own_storage(tensor: torch.Tensor) -> bool:
    """Whether its class keeps the values in other tensors, as a DTensor or a quantized one does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The same for a tensor and its views. None if it has no memory of its own."""
    if has_own_storage(tensor):
        return None
    try:
        with torch._C.DisableTorchFunctionSubclass():
            return torch.Tensor.untyped_storage(tensor) if tensor.layout == torch.strided else None
    except RuntimeError:
        # Under vmap and the like.
        return None


def memory_address(tensor: torch.Tensor) -> int:
    """That of its storage, or 0."""
    storage = storage_of(tensor)
    try:
        return 0 if storage is None else storage.data_ptr()
    except RuntimeError:
        return 0
