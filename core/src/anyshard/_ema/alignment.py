"""Brings one model's values to where another model's pieces lie, communicating only if it must."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import attrs
import torch

from anyshard._distributed.comparing import highest
from anyshard._facade.view import ModelView
from anyshard._shards.gathering import Gathering
from anyshard._shards.regions import Region
from anyshard._shards.shard import Shard


def elsewhere(
    view: ModelView, sources: Mapping[str, Shard], regions: Mapping[str, Region], call: str
) -> set[str]:
    """Collective. The keys for which some rank wants a region that it does not have of `view`."""
    lacks = [_at_hand(sources[key], region) is None for key, region in regions.items()]
    return {key for key, n in zip(regions, highest(view.peers, lacks, call), strict=True) if n}


def aligned(
    view: ModelView,
    sources: Mapping[str, Shard],
    regions: Mapping[str, Region],
    remote: Collection[str],
    call: str,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Those regions, to read. Collective if any key is `remote`: a bucket is gathered at a time."""
    for key, region in regions.items():
        if key not in remote and (part := _at_hand(sources[key], region)) is not None:
            yield key, part
    if moving := [attrs.evolve(sources[key], name=key) for key in regions if key in remote]:
        view.peers.check_collective(call)
        for key, whole in Gathering(moving, view.peers, call, via=view.device):
            yield key, regions[key].cut(whole)


def _at_hand(source: Shard, region: Region) -> torch.Tensor | None:
    own, data = source.region, source.data.detach()
    if source.whole is not None:
        return region.cut(source.whole.detach())
    if own == region:
        return data
    if not region.numel:
        return data.new_empty(region.sizes)
    if own.is_whole:
        return region.cut(data.reshape(own.shape))
    # Rows on one backend may be a flat range on another.
    if own.flat_start is None or region.flat_start is None:
        return None
    start = region.flat_start - own.flat_start
    if not 0 <= start <= own.numel - region.numel:
        return None
    return data.reshape(-1)[start : start + region.numel].view(region.sizes)
