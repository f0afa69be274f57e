"""Ranks that stay for a backend's next case, because starting them costs as much as most cases."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Iterable
from typing import Any

from anyshard.testing._ranks import TIMEOUT_SECONDS, RankError, Ranks, pickled_job


class KeptRanks:
    """One set of ranks for each size. A failure ends that set; another backend ends them all."""

    def __init__(self, preload: Iterable[str], device: str) -> None:
        self._preload, self._device = preload, device
        self._backend: str | None = None
        self._idle: dict[int, Ranks] = {}
        # Before multiprocessing's own handler, which would wait for them.
        atexit.register(self.close)

    def run(self, backend: str | None, size: int, fn: Callable[..., None], *args: Any) -> None:
        if backend != self._backend:
            self.close()
        self._backend, job = backend, pickled_job(fn, args)
        used = size in self._idle
        ranks = self._idle.pop(size) if used else Ranks(size, self._preload)
        # An idle rank would hold on to its GPU's memory.
        last = self._device != "cpu"
        try:
            ranks.run(job, timeout=TIMEOUT_SECONDS, device=self._device, init=True, last=last)
        except RankError as error:
            if not used:
                raise
            raise RankError(
                f"{error}\nEarlier cases ran on these ranks. If this one passes alone (-k), "
                "one of them left something behind in the process."
            ) from None
        if not last:
            self._idle[size] = ranks

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()
