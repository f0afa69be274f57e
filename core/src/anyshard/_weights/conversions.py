"""A weights file as `from_pretrained` sees it, with tensors renamed, fused or split."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from anyshard._shards.regions import Index, Region
from anyshard._weights.sources import Source


class Converted(Source):
    """A renamed tensor is still read in pieces. A fused or split one is made whole, then cut."""

    def __init__(self, source: Source, root: Any, shapes: Mapping[str, Index]) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        super().__init__(source.path)
        self._source, self.hint, self._config = source, source.hint, root.config
        # Some conversions ask for a parameter's shape, and a sharded one would mislead them.
        self._model = SimpleNamespace(get_parameter=lambda key: _blank(shapes[key]))
        self._renamed: dict[str, str] = {}
        self._inputs: dict[str, list[tuple[str, str]]] = defaultdict(list)
        """By the first key that a conversion makes: its saved keys, each with its pattern."""
        self._made_with: dict[str, str] = {}

        rules = get_model_conversion_mapping(root)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._converters = {pattern: c for c in converters for pattern in c.source_patterns}
        known = dict(shapes)
        for saved in sorted(source.shapes, key=loading.dot_natural_key):
            key, pattern = loading.rename_source_key(
                saved, renamings, converters, root.base_model_prefix, known
            )
            if key not in shapes or key in self._renamed:
                key, pattern = saved, None
            if pattern is None:
                self._renamed[key], self.shapes[key] = saved, source.shapes[saved]
            else:
                self._inputs[key].append((saved, pattern))
        for first in self._inputs:
            for key, made in self._convert(first, lambda s: _blank(source.shapes[s])).items():
                self._made_with[key], self.shapes[key] = first, tuple(made.shape)

    def verify(self, wanted: list[tuple[str, Region]]) -> None:
        pieces = [(self._renamed[key], part) for key, part in wanted if key not in self._made_with]
        inputs = (saved for group in self._inputs.values() for saved, _ in group)
        self._source.verify([*pieces, *((saved, self._whole(saved)) for saved in inputs)])

    def read(self, key: str, region: Region, out: torch.Tensor) -> None:
        def load(saved: str) -> torch.Tensor:
            whole = torch.empty(self._source.shapes[saved], dtype=out.dtype, device="cpu")
            self._source.read(saved, self._whole(saved), whole)
            return whole

        if key not in self._made_with:
            self._source.read(self._renamed[key], region, out)
        elif region.numel:
            out.copy_(region.cut(self._convert(self._made_with[key], load)[key]))

    def _whole(self, saved: str) -> Region:
        shape = self._source.shapes[saved]
        return Region(shape, 0, shape)

    def _convert(self, first: str, load: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        inputs = self._inputs[first]
        converter: Any = copy.deepcopy(self._converters[inputs[0][1]])
        for saved, pattern in inputs:
            converter.add_tensor(first, saved, pattern, partial(load, saved))
        made = converter.convert(first, model=self._model, config=self._config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


def _blank(shape: Index) -> torch.Tensor:
    return torch.empty(shape, device="meta")
