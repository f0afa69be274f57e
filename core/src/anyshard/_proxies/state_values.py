"""The values of a module's `state_dict()`. They are whole, and an edit of one reaches the model."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from anyshard._errors import StateError
from anyshard._proxies.sources import Whole, gathered
from anyshard._proxies.tensors import Pieces, View, source_of
from anyshard._shards.pieces import CPU


class _Copy(Whole):
    """It keeps its values as the model goes on, so that it can serve as a snapshot."""

    def __init__(
        self, tensor: torch.Tensor, key: str, live: torch.Tensor, version: Callable[[], Hashable]
    ) -> None:
        self.tensor, self._key, self._live, self._live_version = tensor, key, live, version
        self._accept()

    def refresh(self) -> None:
        pass

    def write_back(self, *, always: bool = False) -> None:
        if self._version == self.tensor._version:
            return
        self._version = self.tensor._version
        if self._source_version != self._live_version():
            raise StateError(
                f"The model has changed since this state_dict() was taken, so the edit of "
                f"{self._key!r} was not written to it. Take a new one to edit the model, or use "
                "the facade's state_dict() for copies."
            )
        self._live.detach().copy_(self.tensor)
        self._accept()

    def _accept(self) -> None:
        self._version, self._source_version = self.tensor._version, self._live_version()


def linked(
    key: str, copy: torch.Tensor, live: torch.Tensor, version: Callable[[], Hashable]
) -> torch.Tensor:
    """`copy`, whose edits go on to `live` for as long as `version()` stays the same."""
    with torch.inference_mode(False):
        copy = copy.clone() if copy.is_inference() else copy
    return View.of(copy.detach(), _Copy(copy, key, live, version))


def gather_values(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A state-dict hook. All ranks gather now, since often only the first goes on to save."""
    proxies = {key: value for key, value in state.items() if isinstance(value, Pieces)}
    if prefix or not proxies:
        return
    sources = list(dict.fromkeys(map(source_of, proxies.values())))
    copies = {s: whole.to(CPU, copy=True) for s in sources if (whole := s.at_hand()) is not None}
    split = [source for source in sources if source not in copies]
    for peers in dict.fromkeys(source.split.peers for source in split):
        together = [source for source in split if source.split.peers is peers]
        copies.update(zip(together, gathered(together, CPU), strict=True))
    for key, proxy in proxies.items():
        source = source_of(proxy)
        state[key] = linked(key, copies[source], proxy, lambda s=source: s.version)  # type: ignore[misc]
