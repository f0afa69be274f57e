"""Keeps what a forward writes into gathered weights, as a codebook's or a key encoder's update."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from anyshard._patching import eager
from anyshard._proxies.classes import extend, restore
from anyshard._proxies.parameters import ParameterSource
from anyshard._proxies.tensors import Pieces, plain

_DATA: Any = torch._C.TensorBase.data
_by_tensor: dict[int, Gathered] = {}


class Gathered:
    """The tensor that an engine gives one forward for a weight."""

    __slots__ = ("_before", "_memory", "_version", "source", "tensor")

    def __init__(self, tensor: torch.Tensor, source: ParameterSource) -> None:
        self.tensor, self.source = tensor, source
        self._version = tensor._version
        self._before: torch.Tensor | None = None
        _by_tensor[id(tensor)] = self
        extend(tensor, _Watched)

    @property
    def is_rounded(self) -> bool:
        """Then edits go to the masters, since a small one would be lost in this dtype."""
        return self.tensor.dtype != self.source.dtype

    def data(self) -> torch.Tensor:
        """torch counts no edit through `.data`, so keep the values to compare with."""
        data: torch.Tensor = _DATA.__get__(self.tensor)
        if self._before is None:
            self._memory, self._before = data, data.clone()
        return data

    def load(self, whole: torch.Tensor) -> None:
        _DATA.__get__(self.tensor).copy_(whole)

    def finish(self) -> None:
        tensor = self.tensor
        del _by_tensor[id(tensor)]
        restore(tensor)
        if self._before is not None:
            if tensor.data_ptr() != self._memory.data_ptr():
                tensor.data = self._memory.copy_(tensor.data)
            if not torch.equal(self._memory, self._before):
                self._write_back()
                return
        if tensor._version != self._version:
            self._write_back()

    def _write_back(self) -> None:
        source, data = self.source, self.tensor.data
        if self.is_rounded:
            # Only what differs from the rounded master: the rest has not been edited.
            source.before_edit()
            piece = source.piece()
            now = source.split.region.cut(data).to(piece.device)
            piece.copy_(torch.where(now == piece.to(now.dtype), piece, now))
            source.edited()
        else:
            source.assign(data)


def _is_below_autograd() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(
        torch._C.DispatchKey.AutogradFunctionality
    )


class _Watched(torch.Tensor):
    @property
    def _is_param(self) -> bool:  # type: ignore[override]
        """Compiled code refuses an input of another class, unless that says it is a Parameter."""
        return _is_below_autograd()

    @property
    def data(self) -> torch.Tensor:
        return _data_of(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        _set_data(self, value)


@eager
def _data_of(tensor: torch.Tensor) -> torch.Tensor:
    gathered = _by_tensor.get(id(tensor))
    if gathered is None:
        return _DATA.__get__(tensor)  # type: ignore[no-any-return]
    if gathered.is_rounded and not _is_below_autograd():
        return Pieces.of(gathered.source.alias())
    return gathered.data()


@eager
def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    gathered = _by_tensor.get(id(tensor))
    if gathered is not None and gathered.is_rounded:
        gathered.source.replace(value.to(gathered.source.dtype))
        return
    if gathered is not None:
        gathered.data()
    _DATA.__set__(tensor, value if type(value) is torch.Tensor else plain(value).clone())


def _through_data(name: str) -> Callable[..., torch.Tensor]:
    @eager
    def edit(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.requires_grad and torch.is_grad_enabled():
            getattr(torch.Tensor, name)(self, *args, **kwargs)
        else:
            with torch.no_grad():
                getattr(self.data, name)(*args, **kwargs)
        return self

    return edit


_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
for _name in dir(torch.Tensor):
    _is_edit = _name.endswith("_") and not _name.startswith("_")
    if _name in _OPERATORS or (_is_edit and _name not in ("requires_grad_", "detach_")):
        setattr(_Watched, _name, _through_data(_name))
