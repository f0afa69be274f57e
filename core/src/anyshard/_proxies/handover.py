"""Gives an engine copies of the parameter objects, so that the user's own can become proxies."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from anyshard._proxies.sources import placeholder
from anyshard._shards.layouts import dense_strides, laid_out, parameter_like, set_data
from anyshard._shards.names import ModelMap


class Handover:
    def __init__(self, model: ModelMap, names: Iterable[str]) -> None:
        self._model = model
        self.originals = {name: model.parameter(name) for name in model.slots}
        self.copies: dict[str, nn.Parameter] = {}
        """They have the memory, which the engine can therefore free."""
        self.strides = {}
        for name in names:
            original = self.originals[name]
            self.strides[name] = dense_strides(original)
            copy = parameter_like(original, original.data.contiguous(), original.requires_grad)
            self.copies[name] = copy
            self._put(name, copy)
            original.grad = None
            original.data = placeholder(original.shape, original.dtype, original.device)

    def take_back(self, names: Iterable[str]) -> None:
        """For those that the engine leaves alone."""
        for name in [name for name in names if name in self.copies]:
            original = self.originals[name]
            set_data(original, laid_out(self.copies.pop(name).data, self.strides[name]))
            self._put(name, original)

    def _put(self, name: str, parameter: nn.Parameter) -> None:
        for owner, attribute in self._model.slots[name]:
            owner._parameters[attribute] = parameter
