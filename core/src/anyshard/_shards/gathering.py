"""Joins shard views into whole tensors, one collective round per bucket of bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial

import torch

from anyshard._distributed import comparing
from anyshard._distributed.doubling import has_gloo
from anyshard._distributed.peers import BUCKET_BYTES, Peers, batched_by_bytes
from anyshard._shards import survey
from anyshard._shards.shard import Shard
from anyshard._shards.survey import Whole
from anyshard._shards.transfers import Route, Sending, Summing


class Gathering:
    """Collective to make and to iterate. Yields fresh whole tensors on the receiving ranks."""

    def __init__(
        self,
        shards: Iterable[Shard],
        peers: Peers,
        call: str,
        *,
        via: torch.device,
        device: torch.device | None = None,
        dtype: Callable[[str], torch.dtype | None] = lambda name: None,
        everywhere: bool = True,
        bucket_bytes: int = BUCKET_BYTES,
        turn: Callable[[], AbstractContextManager[object]] | None = None,
    ) -> None:
        """`turn` encloses each collective of the iteration."""
        self._shards = {shard.name: shard for shard in shards}
        self._bucket_bytes = bucket_bytes
        turn = turn or partial(peers.talking, call)
        self._route = route = Route(peers, peers.carrier(via), device or via, everywhere, turn)
        pieces = {name: s for name, s in self._shards.items() if s.owner and s.data.numel()}
        self._transfer: Sending | Summing
        if _sends(route):
            found, parts = survey.by_each_rank(self._shards, peers, call, everywhere=everywhere)
            self._transfer = Sending(pieces, route, parts)
        else:
            found = survey.by_sums(self._shards, peers, call, everywhere=everywhere)
            self._transfer = Summing(pieces, route)
        self.wholes = {name: whole.cast(dtype) for name, whole in found.items()}
        """They come in this order."""

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        wholes = self.wholes.values()
        for bucket in batched_by_bytes(wholes, lambda w: w.travelling_bytes, self._bucket_bytes):
            yield from self._gather_bucket(bucket)

    def _gather_bucket(self, bucket: list[Whole]) -> Iterator[tuple[str, torch.Tensor]]:
        moving = [whole for whole in bucket if whole.travelling_bytes]
        arrived = self._transfer.fetch(moving) if moving else iter(())
        for whole in bucket if self._route.receives else ():
            yield whole.name, next(arrived) if whole.travelling_bytes else self._made_here(whole)

    @torch.no_grad()
    def _made_here(self, whole: Whole) -> torch.Tensor:
        made = self._route.empty(whole)
        if whole.is_at_hand:
            made.copy_(self._shards[whole.name].whole)  # type: ignore[arg-type]
        return made


def _sends(route: Route) -> bool:
    """Among few ranks, unless NCCL would have to connect each of them to the first."""
    if route.peers.size == 1:
        return True
    is_connected = route.everywhere or (route.via.type == "cpu" and has_gloo(route.peers.group))
    return is_connected and route.peers.size <= comparing.FEW_RANKS
