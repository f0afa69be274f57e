"""Checks that all ranks make a collective call before any of them enters it.

A mismatched collective hangs or aborts the process, so the check uses the group's key-value store.
"""

from __future__ import annotations

import time
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from anyshard._errors import CollectiveError

DEFAULT_TIMEOUT = 600.0
timeout: float | None = None
"""Set by `init`."""

_rounds: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()
_AGREED = b"agreed"


def timeout_of(group: dist.ProcessGroup | None) -> float:
    """Seconds to wait for other ranks: the world's timeout, or else the group's own."""
    if timeout is not None:
        return timeout
    try:
        backend: Any = group._get_backend(torch.device("cpu"))  # type: ignore[union-attr]
        return float(backend.options._timeout.total_seconds())
    except (RuntimeError, AttributeError):
        return DEFAULT_TIMEOUT


def poll(ready: Callable[[], bool], seconds: float) -> bool:
    """Wait until `ready()`, checking often at first. False if the time ran out."""
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(0.05, max(1e-4, waited / 10)))
    return True


def require_same_call(group: dist.ProcessGroup, call: str) -> None:
    try:
        verdict = _compare_calls(group, call)
    except dist.DistError as error:
        raise CollectiveError(
            f"{call} needs every rank, but the store on rank 0 or the launcher is gone: "
            f"that process has ended. ({error})"
        ) from error
    if verdict != _AGREED:
        raise CollectiveError(
            f"The ranks made different collective calls: {verdict.decode()}. "
            "Make the same call, with the same arguments, on every rank."
        )


def _compare_calls(group: dist.ProcessGroup, call: str) -> bytes:
    store: Any = group.get_group_store()
    ranks = dist.get_process_group_ranks(group)
    number = _rounds.get(group, 0)
    prefix = f"anyshard/{number}/"
    mine = f"{prefix}{dist.get_rank()}"
    store.set(mine, call)
    if store.add(prefix + "count", 1) == len(ranks):
        calls = [value.decode() for value in store.multi_get([f"{prefix}{r}" for r in ranks])]
        first = {name: rank for rank, name in reversed(list(zip(ranks, calls, strict=True)))}
        report = "; ".join(f"rank {rank} called {name}" for name, rank in first.items())
        store.set(prefix + "verdict", _AGREED if len(first) == 1 else report)
        for key in ("count", "verdict"):
            store.delete_key(f"anyshard/{number - 1}/{key}")

    # Give up a little early, before ranks stuck in a real collective time out less clearly.
    seconds = 0.9 * timeout_of(group)
    if not poll(lambda: store.check([prefix + "verdict"]), seconds):
        absent = [rank for rank in ranks if not store.check([f"{prefix}{rank}"])]
        # Withdraw from the round, so that the ranks can still make a later call together.
        if store.add(prefix + "count", -1) < len(ranks) - 1:
            store.delete_key(mine)
            raise CollectiveError(
                f"{call} is a collective call, but {', '.join(f'rank {r}' for r in absent)} did "
                f"not make it within {seconds:.3g} s. Call it on every rank, not only the main one."
            )
    verdict: bytes = store.get(prefix + "verdict")
    store.delete_key(mine)
    _rounds[group] = number + 1
    return verdict


def digest(keys: Iterable[str]) -> str:
    """For the text of a call, so that the check notices ranks that ask for different tensors."""
    return f"keys {zlib.crc32(repr(list(keys)).encode()):08x}"
