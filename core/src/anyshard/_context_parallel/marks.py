"""Notes on a tensor's memory where the positions of split sequences lie in it.

A mark is on the storage, so every view has it, and so have the aliases that engines and
checkpointing make out of sight. A view's strides tell which of its dimensions has the positions.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from anyshard._context_parallel import layout as layouts
from anyshard._context_parallel.layout import Layout

_ATTRIBUTE = "anyshard_positions"


class Positions(NamedTuple):
    """Where they lie in one tensor."""

    dim: int
    layout: Layout
    inner: int = 1
    """Indices for each position, if `dim` was flattened with later dimensions."""


LOST = Positions(-1, ())
"""Of a tensor that comes from a split one by a step that could not be followed."""
CUT = Positions(-2, ())
"""Of one that holds some of this rank's part, which is other positions on each rank."""
POOLED = Positions(-3, ())
"""Of one that sums over this rank's positions, where one process would sum over all."""


class _Mark(NamedTuple):
    positions: Positions
    stride: int
    """In bytes, since a view may have another dtype, as with complex rotary positions."""
    forward: int


class Marks:
    def __init__(self) -> None:
        self.forward = 0
        """Counts forward passes. What an earlier one left, as in a key-value cache, is lost."""
        self.recomputing = False

    def put(self, tensor: torch.Tensor, positions: Positions) -> None:
        """If the positions are known, the tensor must start where its storage does."""
        stride = tensor.stride(positions.dim) * positions.inner if positions.layout else 0
        stride *= tensor.element_size()
        if (storage := plain_storage(tensor)) is not None:
            setattr(storage, _ATTRIBUTE, _Mark(positions, stride, self.forward))

    def remove(self, tensor: torch.Tensor) -> None:
        if hasattr(storage := plain_storage(tensor), _ATTRIBUTE):
            delattr(storage, _ATTRIBUTE)

    def find(self, tensor: Any) -> Positions | None:
        """None if nothing split was seen to go into the tensor."""
        mark: _Mark | None = getattr(plain_storage(tensor), _ATTRIBUTE, None)
        if mark is None:
            return None
        if mark.forward != self.forward and not self.recomputing:
            return LOST
        if not mark.stride:
            return LOST if mark.positions.layout else mark.positions
        step, rest = divmod(mark.stride, tensor.element_size())
        return CUT if rest else _in_view(tensor, step, mark.positions.layout)


def plain_storage(tensor: Any) -> torch.UntypedStorage | None:
    """Subclasses, sparse tensors and those of `torch.func` have none that we could follow."""
    if type(tensor) is not torch.Tensor:
        return None
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return None


def _in_view(tensor: torch.Tensor, step: int, layout: Layout) -> Positions | None:
    """In the storage, one position follows another after `step` elements."""
    length = layouts.local_length(layout)
    start = int(tensor.storage_offset()) // step % length
    dim, count = -1, 1
    for index, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if size > 1 and step < stride < step * length:
            return CUT
        if stride <= step < stride * size:
            inner, rest = divmod(step, stride)
            if not rest and not start and size % (inner * length) == 0:
                return Positions(index, layout, inner)
            if stride != step or start + size > length:
                return CUT
            dim, count = index, size
    kept = layouts.sliced(layout, start, start + count)
    if kept is None:
        return CUT
    return Positions(dim, kept) if layouts.is_split(kept) else None


def along(tensor: torch.Tensor, positions: Positions | None, dim: int) -> Layout | None:
    """The layout, if that dimension holds the positions and nothing else."""
    if positions is None or positions.dim != dim % tensor.ndim:
        return None
    is_alone = tensor.shape[dim] == layouts.local_length(positions.layout)
    return positions.layout if is_alone else None
