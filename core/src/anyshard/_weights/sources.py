"""Saved tensors by key, whatever holds them, to be read in pieces."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import torch

from anyshard._foreign.requests import each
from anyshard._shards.pieces import copy_into
from anyshard._shards.regions import Index, Region
from anyshard._storage.location import Location
from anyshard._storage.ranges import Ranges, Stored

Read: TypeAlias = tuple[str, Region, torch.Tensor]
"""A key, a part of its tensor, and where to put that."""


class Source:
    def __init__(
        self,
        path: Location,
        ranges: Ranges,
        tensors: Mapping[str, Stored | torch.Tensor],
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        self.path, self.ranges, self._tensors = path, ranges, tensors
        specs = {k: t.spec if isinstance(t, Stored) else t for k, t in tensors.items()}
        self.shapes: dict[str, Index] = {key: tuple(spec.shape) for key, spec in specs.items()}
        self.dtypes: dict[str, torch.dtype] = {key: spec.dtype for key, spec in specs.items()}
        self.extras = dict(extras or {})
        """The values that are no tensors, such as a module's extra state."""
        self.is_torchs = False
        """Whether it is known to be a plain module's own `state_dict`."""
        self.is_adapter = False
        self.adapter_config: str | bytes | None = None
        self.adapter_name: str | None = None
        """The adapter that the config is of, if not the active one."""
        self.lora_configs: str | None = None
        """What diffusers keeps in a file's metadata."""
        self.component: str | None = None
        """The part of such a file that was asked for."""
        self.hint = ""
        """Why keys may be missing."""

    def verify(self, wanted: list[tuple[str, Region]]) -> None:
        """Planning opens the files that it needs. Only our own checkpoints have checksums too."""
        stored = [(t, part) for key, part in wanted if isinstance(t := self._tensors[key], Stored)]
        each(self.path, lambda piece: piece[0].plan(piece[1]), stored)

    def read(self, reads: Iterable[Read]) -> None:
        stored = []
        for key, region, out in reads:
            if isinstance(tensor := self._tensors[key], Stored):
                stored.append((tensor.plan(region), out))
            elif region.numel:
                copy_into(out, region.cut(tensor))
        self.ranges.read(stored)

    def whole(self, key: str) -> Region:
        return Region(self.shapes[key], 0, self.shapes[key])

    def load(self, key: str, region: Region | None = None) -> torch.Tensor:
        """A new tensor, verified."""
        region = region or self.whole(key)
        self.verify([(key, region)])
        out = torch.empty(region.sizes, dtype=self.dtypes[key], device="cpu")
        self.read([(key, region, out)])
        return out


class Derived(Source):
    """Another source's tensors under other keys, and some that are computed from them."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.path, source.ranges, {}, source.extras)
        self.source, self.hint, self.is_torchs = source, source.hint, source.is_torchs
        self.is_adapter, self.adapter_config = source.is_adapter, source.adapter_config
        self.adapter_name = source.adapter_name
        self.renamed: dict[str, str] = {}
        self._computed: dict[str, tuple[Callable[[Region], torch.Tensor], list[str]]] = {}

    def rename(self, saved: str, key: str) -> None:
        self.renamed[key] = saved
        self.shapes[key], self.dtypes[key] = self.source.shapes[saved], self.source.dtypes[saved]

    def compute(
        self,
        key: str,
        like: torch.Tensor,
        make: Callable[[Region], torch.Tensor],
        inputs: list[str],
    ) -> None:
        self._computed[key] = make, inputs
        self.shapes[key], self.dtypes[key] = tuple(like.shape), like.dtype

    def verify(self, wanted: list[tuple[str, Region]]) -> None:
        pieces = [(self.renamed[key], part) for key, part in wanted if key not in self._computed]
        inputs = [s for key, _ in wanted if key in self._computed for s in self._computed[key][1]]
        self.source.verify(pieces + [(saved, self.source.whole(saved)) for saved in inputs])

    def read(self, reads: Iterable[Read]) -> None:
        pieces = []
        for key, region, out in reads:
            if key not in self._computed:
                pieces.append((self.renamed[key], region, out))
            elif region.numel:
                copy_into(out, self._computed[key][0](region))
        self.source.read(pieces)
