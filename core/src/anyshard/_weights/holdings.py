"""What a model has to export, by `state_dict` key and without its values."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import attrs
import torch

from anyshard._checkpoint import objects
from anyshard._errors import CheckpointError
from anyshard._facade.view import ModelView
from anyshard._shards.names import Include, join, select
from anyshard._storage.tensor_file import Spec
from anyshard._weights import skeleton
from anyshard._weights.production import Planned


class Holdings(NamedTuple):
    tensors: dict[str, Planned]
    """Tied keys have equal values."""
    extra: dict[str, Any]
    """Each module's extra state."""
    parameters: int | None
    """The number of their elements."""
    quantized: frozenset[str] = frozenset()
    """The keys of the parts of quantized parameters."""

    def select(self, include: Include) -> Collection[str]:
        return select({key: key for key in (*self.tensors, *self.extra)}, include)

    def cast(self, dtype: torch.dtype | None) -> Holdings:
        """Rounding a quantized parameter's scales would change all of its values."""
        tensors = {k: t if k in self.quantized else t.cast(dtype) for k, t in self.tensors.items()}
        return self._replace(tensors=tensors)


def of_view(view: ModelView, *, with_extra: bool = True) -> Holdings:
    shards, modules = view.state_shards(), view.model.extra_states()
    planned: dict[str, Planned] = {}
    tensors, extra = {}, {}
    for key, name in view.keys().items():
        if name not in modules:
            spec = Spec(shards[name].shape, shards[name].data.dtype)
            tensors[key] = planned.setdefault(name, Planned(spec, key))
        elif with_extra:
            extra[key] = modules[name].get_extra_state()
    counted = (item for name, item in planned.items() if name in view.model.slots)
    parts = {name + end for name in view.session.quantized for end in view.session.parts(name)}
    quantized = frozenset(key for key, name in view.keys().items() if name in parts)
    return Holdings(tensors, extra, elements(counted), quantized)


def elements(tensors: Iterable[Planned]) -> int:
    return sum(torch.Size(planned.spec.shape).numel() for planned in tensors)


def of_all_stages(view: ModelView, call: str) -> Holdings:
    """Collective. The first rank of each pipeline stage speaks for it."""

    def own() -> tuple[Holdings, bytes] | None:
        found = of_view(view)
        if view.peers.rank:
            return None
        return found._replace(extra={}), objects.encode(found.extra, "The extra state")

    stages = list(filter(None, view.all_stages.agree(call, own, CheckpointError)))
    return Holdings(
        _joined(stage.tensors for stage, _ in stages),
        _joined(objects.decode(extra) for _, extra in stages),
        sum(stage.parameters or 0 for stage, _ in stages),
        frozenset().union(*(stage.quantized for stage, _ in stages)),
    )


def of_several(parts: Mapping[str, Holdings]) -> Holdings:
    """As if they were the children of one module."""
    tensors = {
        join(path, key): attrs.evolve(planned, name=join(path, planned.name))
        for path, held in parts.items()
        for key, planned in held.tensors.items()
    }
    extra = {
        join(path, k): value for path, held in parts.items() for k, value in held.extra.items()
    }
    quantized = frozenset(join(path, key) for path, held in parts.items() for key in held.quantized)
    return Holdings(tensors, extra, sum(held.parameters or 0 for held in parts.values()), quantized)


def _joined(mappings: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for mapping in mappings for key, value in mapping.items()}


def blank_skeleton(view: ModelView) -> skeleton.Skeleton:
    """Its tensors have the shapes and the master dtypes of the model's, and no memory."""
    shards = view.state_shards()

    def blank(name: str) -> torch.Tensor:
        if name in shards:
            return skeleton.blank(Spec(shards[name].shape, shards[name].data.dtype))
        quantized = view.model.parameter(name)
        return skeleton.blank(Spec(tuple(quantized.shape), quantized.dtype))

    return skeleton.Skeleton(view.model, skeleton.tensors_by_module(view.model), blank)
