"""The one collective that a step adds: which parameters were used, and which units ran."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist

from anyshard._errors import CollectiveError
from anyshard._facade.session import Session


class UnitOrder:
    """A hash of the units that ran. Ranks that differ in it have mixed up their shards."""

    def __init__(self) -> None:
        self._hash = 0

    def add(self, ran: int | frozenset[int]) -> None:
        """The index of a unit that begins its forward, or those that a backward pass reached."""
        self._hash = hash((self._hash, ran))

    def take(self) -> int:
        """Small enough to be negated in an int64. The hash then starts again."""
        value, self._hash = self._hash >> 2, 0
        return value


class UsedParameters:
    """Engines fill in zeros for an unused parameter, which torch would not step at all."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        """Those that got a gradient since `zero_grad`: on this rank, or after `sync` on any."""
        self.synced = True

    def add(self, names: Iterable[str]) -> None:
        self.names.update(names)
        self.synced = False

    def sync(self, session: Session, unit_order: UnitOrder) -> None:
        """Collective. One all-reduce of a small host tensor, which also compares the unit order."""
        trainable, order = session.trainable(), unit_order.take()
        flags = [name in self.names for name in trainable]
        sent = torch.tensor([order, -order, *flags], device="cpu")
        highest, negated_lowest, *flags = session.peers.all_reduce(sent, dist.ReduceOp.MAX).tolist()
        if highest != -negated_lowest:
            raise CollectiveError(
                f"The ranks ran different units of the model, so {session.backend.name} has mixed "
                "up their shards; no weight was changed. Wrap with dynamic=True, and name as "
                "units only modules that every rank runs, in the same order."
            )
        self.names = {name for name, used in zip(trainable, flags, strict=True) if used}
        self.synced = True
