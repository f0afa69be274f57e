"""Shard views: what a backend says about each tensor, so that the core can do the rest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import attrs
import torch

from anyshard._shards.regions import Index, Region

if TYPE_CHECKING:
    from anyshard._distributed.peers import Peers


def _as_index(shape: Iterable[int]) -> Index:
    return tuple(shape)


@attrs.frozen(eq=False)
class Shard:
    """This rank's piece of one tensor. A rank that holds none of it gives an empty `data`."""

    name: str
    """The canonical name."""
    shape: Index = attrs.field(converter=_as_index)
    """The true shape."""
    data: torch.Tensor
    """A live view of the piece, in master precision, without padding."""
    at: int | Index = 0
    """Where it lies: an index into the flattened tensor, or the corner of an N-d box."""
    replica: int = attrs.field(default=0, kw_only=True)
    """This rank's place among the `replicas` ranks that hold this very piece."""
    replicas: int = attrs.field(default=1, kw_only=True)
    unit: str = attrs.field(default="", kw_only=True)
    """The path of the module that gathers the tensor; "" for the root."""
    whole: torch.Tensor | None = attrs.field(default=None, kw_only=True)
    """The live whole tensor, if every rank has it in master precision. It saves a gather."""
    holder: torch.Tensor | None = attrs.field(default=None, kw_only=True)
    """The tensor that the engine's own optimizer would step, with the piece at `holder_offset`."""
    holder_offset: int = attrs.field(default=0, kw_only=True)

    @classmethod
    def replicated(cls, name: str, tensor: torch.Tensor, peers: Peers) -> Shard:
        """A tensor that every rank holds whole and alike."""
        return cls(
            name,
            tensor.shape,
            tensor,
            replica=peers.rank,
            replicas=peers.size,
            whole=tensor,
            holder=tensor,
        )

    @property
    def owner(self) -> bool:
        """Whether this rank is the one that counts for the piece."""
        return self.replica == 0

    @property
    def region(self) -> Region:
        return Region(self.shape, self.at, tuple(self.data.shape))

    def like(self, data: torch.Tensor, name: str | None = None) -> Shard:
        """The same piece of another tensor, such as a moment or a moving average."""
        return Shard(
            self.name if name is None else name,
            self.shape,
            data,
            self.at,
            replica=self.replica,
            replicas=self.replicas,
        )


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The live local part of a DTensor; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def fill_from(shard: Shard, whole: torch.Tensor) -> None:
    for target, source in ((shard.whole, whole), (shard.data, shard.region.cut(whole))):
        if target is not None and target.data_ptr() != source.data_ptr():
            target.data.copy_(source)
