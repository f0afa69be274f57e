"""Whole gradients on the parameters that a summon shows, and the way of their edits back."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import attrs
import torch

from anyshard._distributed.comparing import highest
from anyshard._shards.shard import Shard
from anyshard._shards.showing import Place

_CALL = "summon_full_parameters(with_grads=True)"
_RAW_GRAD: Any = torch._C.TensorBase.grad


class SummonedGradients:
    def __init__(
        self,
        shards: Mapping[str, Shard],
        pieces: Mapping[str, torch.Tensor],
        used: Mapping[str, torch.Tensor],
        place: Place,
    ) -> None:
        """Collective. `pieces` may have zeros for what no rank has `used`."""
        self._shards = shards
        anywhere = highest(place.peers, [name in used for name in shards], _CALL)
        self._present = set(itertools.compress(shards, anywhere))
        parts = []
        for name, shard in shards.items():
            if name in self._present:
                piece = pieces[name] if name in pieces else torch.zeros_like(shard.data)
                part = shard.like(piece.detach().to(shard.data.dtype))
                parts.append(
                    attrs.evolve(part, whole=part.data) if shard.whole is shard.data else part
                )
        self._wholes: dict[str, Any] = place.copies(parts)
        self._edited: dict[str, torch.Tensor | None] = {}

    @contextmanager
    def shown_on(
        self, parameter: Callable[[str], torch.Tensor], later: ExitStack
    ) -> Iterator[None]:
        """An object that the engine keeps gets its own gradient back as `later` closes."""
        shown = {name: parameter(name) for name in self._shards}
        for name, tensor in shown.items():
            if _RAW_GRAD.__get__(tensor) is not None:
                later.callback(_RAW_GRAD.__set__, tensor, _RAW_GRAD.__get__(tensor))
            whole = self._wholes.pop(name, None)
            tensor.grad = None if whole is None else whole.to(tensor)
        try:
            yield
        finally:
            self._edited = {name: parameter(name).grad for name in shown}
            for tensor in shown.values():
                tensor.grad = None

    @torch.no_grad()
    def write_back(self, pieces: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor | None]:
        """Give those that were set to None, or got their first value, for the caller to assign."""
        for name, whole in self._edited.items():
            if whole is not None and name in self._present and name in pieces:
                pieces[name].copy_(self._shards[name].region.cut(whole))
        return {n: g for n, g in self._edited.items() if (g is None) == (n in self._present)}
