"""Which parameters have a gradient on some rank. Engines fill in zeros for the others."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from anyshard._distributed import collective_check
from anyshard._distributed.peers import Peers
from anyshard._errors import CollectiveError

_COUNT_BYTES = 8


class UsedParameters:
    def __init__(self, parameters: Collection[str], peers: Peers, store: Any) -> None:
        self.names: set[str] = set()
        """Those that got a gradient since `zero_grad`: on this rank, or after `sync` on any."""
        self._all, self._peers, self._store = parameters, peers, store
        self._reductions = 0
        self._unheard: set[str] = set()
        """Those that only the other ranks' posts can tell of."""

    def add(self, names: Iterable[str]) -> None:
        self.names.update(names)

    def discard(self, names: Iterable[str]) -> None:
        names = set(names)
        self.names -= names
        self._unheard -= names

    def flags(self) -> list[bool]:
        return [name in self.names for name in self._all]

    def sync(self, flags: Iterable[int]) -> None:
        """Take the flags of all ranks, joined by "or"."""
        self.names = {name for name, used in zip(self._all, flags, strict=True) if used}
        self._unheard = set()

    def post(self) -> None:
        """After each reduction. Any one rank can then tell `p.grad is None` without the others."""
        if self._store is not None:
            self._reductions += 1
            self._unheard = set(self._all) - self.names
            count = self._reductions.to_bytes(_COUNT_BYTES)
            self._store.set(f"used/{self._peers.rank}", count + bytes(self.flags()))

    def __contains__(self, name: str) -> bool:
        if name in self._unheard and name not in self.names:
            for post in self._posts():
                flags = zip(self._all, post[_COUNT_BYTES:], strict=True)
                self.names.update(name for name, used in flags if used and name in self._unheard)
            self._unheard = set()
        return name in self.names

    def _posts(self) -> list[bytes]:
        keys = [f"used/{rank}" for rank in range(self._peers.size)]
        posts: list[bytes] = []

        def are_current() -> bool:
            posts[:] = self._store.multi_get(keys) if self._store.check(keys) else [b""]
            return all(int.from_bytes(post[:_COUNT_BYTES]) >= self._reductions for post in posts)

        if not collective_check.poll(are_current, collective_check.timeout_of(self._peers.group)):
            raise CollectiveError(
                "`.grad` depends on a backward pass that another rank has not finished. "
                "See that rank's log."
            )
        return posts
