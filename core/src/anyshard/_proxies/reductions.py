"""Norms and sums over all elements, from each rank's partial results, with one all-reduce."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist

from anyshard._proxies.sources import Source, describe_use


@torch.no_grad()
def reduce(name: str, sources: Sequence[Source], order: float = 2.0) -> list[torch.Tensor]:
    """Collective. A 0-dim fp64 result for each source. `order` is that of a norm, above 0."""
    by_ranks: dict[object, list[Source]] = defaultdict(list)
    for source in sources:
        by_ranks[source.split.peers].append(source)
    results: dict[Source, torch.Tensor] = {}
    for alike in by_ranks.values():
        results.update(zip(alike, _reduce(name, alike, order).unbind(), strict=True))
    return [results[source] for source in sources]


def _reduce(name: str, sources: list[Source], order: float) -> torch.Tensor:
    split = sources[0].split
    partial = torch.stack([_partial(name, source, order) for source in sources]).to(split.device)
    split.peers.check_collective(describe_use(sources))
    if name == "norm" and order == math.inf:
        # A NaN could be lost in the all-reduce's comparisons.
        both = torch.stack([partial, partial.isnan().double()])
        largest, is_nan = split.peers.all_reduce(both, dist.ReduceOp.MAX).unbind()
        return largest.masked_fill(is_nan.bool(), math.nan)
    if name == "norm":
        return split.peers.all_reduce(partial.pow(order)).pow(1 / order)
    total = split.peers.all_reduce(partial)
    return total == 0 if name == "all" else total


def _partial(name: str, source: Source, order: float) -> torch.Tensor:
    piece = source.piece()
    if source.split.replica or not piece.numel():
        return piece.new_zeros((), dtype=torch.float64)
    if name == "norm":
        wide = torch.promote_types(piece.dtype, torch.float32)
        return torch.linalg.vector_norm(piece, order, dtype=wide).double()  # type: ignore[no-any-return]
    if name in ("any", "all"):
        return (piece.any() if name == "any" else ~piece.all()).double()
    total = piece.sum(dtype=torch.float64)
    return total / math.prod(source.split.region.shape) if name == "mean" else total
