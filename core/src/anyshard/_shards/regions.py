"""The geometry of a piece: which elements of the true tensor it holds."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

import torch

Index: TypeAlias = tuple[int, ...]


class Box(NamedTuple):
    offsets: Index
    sizes: Index

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(o, o + s) for o, s in zip(self.offsets, self.sizes, strict=True))


class Region(NamedTuple):
    """`sizes` elements of a tensor of `shape`, from a flat index or from a box's corner."""

    shape: Index
    at: int | Index
    sizes: Index

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_whole(self) -> bool:
        return self.numel == math.prod(self.shape)

    @property
    def lies_inside(self) -> bool:
        if not self.numel:
            return True
        if isinstance(self.at, int):
            return 0 <= self.at <= math.prod(self.shape) - self.numel
        if not len(self.at) == len(self.sizes) == len(self.shape):
            return False
        edges = zip(self.at, self.sizes, self.shape, strict=True)
        return all(0 <= start <= length - size for start, size, length in edges)

    @property
    def has_first_element(self) -> bool:
        """True for exactly one of the pieces that tile a tensor."""
        return self.numel > 0 and not (self.at if isinstance(self.at, int) else any(self.at))

    @property
    def flat_start(self) -> int | None:
        """Where the region starts in the flattened tensor; None if it is not one run."""
        if isinstance(self.at, int):
            return self.at
        first_long = next((d for d, size in enumerate(self.sizes) if size > 1), len(self.sizes))
        if self.sizes[first_long + 1 :] != self.shape[first_long + 1 :]:
            return None
        return sum(offset * math.prod(self.shape[d + 1 :]) for d, offset in enumerate(self.at))

    def boxes(self) -> list[Box]:
        """The same elements as boxes that follow each other in the piece's memory."""
        if self.numel == 0:
            return []
        if isinstance(self.at, int):
            return _range_as_boxes(self.shape, self.at, self.at + self.numel)
        return [Box(self.at, self.sizes)]

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """This region of `whole`: a view, if `whole` is contiguous."""
        if self.sizes == self.shape:
            return whole
        if isinstance(self.at, int):
            return whole.reshape(-1)[self.at : self.at + self.numel].view(self.sizes)
        return whole[Box(self.at, self.sizes).slices]


def _range_as_boxes(shape: Index, start: int, stop: int) -> list[Box]:
    """A ragged first row, full rows, and a ragged last row: at most 2 * ndim - 1 boxes."""
    if start == stop:
        return []
    if not shape:
        return [Box((), ())]
    row = math.prod(shape[1:])

    def within(index: int, begin: int, end: int) -> list[Box]:
        inner = _range_as_boxes(shape[1:], begin - index * row, end - index * row)
        return [Box((index, *box.offsets), (1, *box.sizes)) for box in inner]

    first, last = -(-start // row), stop // row
    if first > last:
        return within(last, start, stop)
    full = Box((first,) + (0,) * len(shape[1:]), (last - first, *shape[1:]))
    middle = [full] if last > first else []
    return within(first - 1, start, first * row) + middle + within(last, last * row, stop)
