"""Which positions lie along a dimension of a tensor: parts of split sequences, and whole ones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist

from anyshard._context_parallel import exchange


class Segment(NamedTuple):
    total: int
    """Its length in one process."""
    local: int
    """Its length on this rank."""

    @property
    def is_split(self) -> bool:
        return self.local != self.total


Layout = tuple[Segment, ...]
"""Segments in the order that they were concatenated in, which is the same on every rank."""


def split(total: int, group: dist.ProcessGroup) -> Layout:
    return (Segment(total, exchange.part_lengths(total, group.size())[group.rank()]),)


def whole(total: int) -> Layout:
    return (Segment(total, total),)


def is_split(layout: Layout) -> bool:
    return any(segment.is_split for segment in layout)


def local_length(layout: Layout) -> int:
    return sum(segment.local for segment in layout)


def total_length(layout: Layout) -> int:
    return sum(segment.total for segment in layout)


def describe(layout: Layout) -> str:
    return " + ".join(f"{s.total} {'split' if s.is_split else 'whole'}" for s in layout)


def joined(segments: Iterable[Segment]) -> Layout:
    """Whole neighbours are merged, so that equal layouts compare equal."""
    result: list[Segment] = []
    for segment in segments:
        if result and not segment.is_split and not result[-1].is_split:
            result += whole(result.pop().total + segment.total)
        elif segment.total:
            result.append(segment)
    return tuple(result)


def sliced(layout: Layout, start: int, stop: int) -> Layout | None:
    """What lies between two of this rank's indices. None if that cuts a split segment."""
    result: list[Segment] = []
    offset = 0
    for segment in layout:
        kept = min(stop, offset + segment.local) - max(start, offset)
        offset += segment.local
        if kept == segment.local:
            result.append(segment)
        elif kept > 0:
            if segment.is_split:
                return None
            result += whole(kept)
    return tuple(result)


def take_part(
    tensor: torch.Tensor, dim: int, layout: Layout, group: dist.ProcessGroup
) -> torch.Tensor:
    """This rank's positions of a whole tensor, in memory of their own."""
    pieces = tensor.split([segment.total for segment in layout], dim)
    mine = [
        piece.tensor_split(group.size(), dim)[group.rank()] if segment.is_split else piece
        for piece, segment in zip(pieces, layout, strict=True)
    ]
    return torch.cat(mine, dim)


def make_whole(
    tensor: torch.Tensor, dim: int, layout: Layout, group: dist.ProcessGroup
) -> torch.Tensor:
    pieces = list(tensor.split([segment.local for segment in layout], dim))
    for index, segment in enumerate(layout):
        if segment.is_split:
            lengths = exchange.part_lengths(segment.total, group.size())
            pieces[index] = exchange.gather(pieces[index], group, dim, lengths)
    return concatenated(pieces, dim)


def concatenated(pieces: list[torch.Tensor], dim: int) -> torch.Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
