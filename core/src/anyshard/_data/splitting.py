"""Splits an epoch's samples over the ranks, so that each rank gets as many batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any


def rounds(
    start: int, end: int, ranks: int, batch_size: int, drop_last: bool
) -> Iterator[tuple[int, int]]:
    """The spans of the epoch's order that the ranks take together, one batch each.

    A last span with fewer samples than ranks borrows from the one before it, so that no sample is
    dropped or repeated. That is impossible with batches of one, and then it is left out.
    """
    full = ranks * batch_size
    while end - start >= (full if drop_last else ranks):
        stop = min(start + full, end)
        if not drop_last and 0 < end - stop < ranks and end - start >= 2 * ranks:
            stop = end - ranks
        yield start, stop
        start = stop


def count_rounds(end: int, ranks: int, batch_size: int, drop_last: bool) -> int:
    full = ranks * batch_size
    plain = max(0, end // full - 1)
    return plain + len(list(rounds(plain * full, end, ranks, batch_size, drop_last)))


def take_round(
    order: Iterator[Any], waiting: list[Any], ranks: int, batch_size: int, drop_last: bool
) -> list[Any]:
    """The next span's items. `order` may be endless; what is read ahead stays in `waiting`."""
    waiting += itertools.islice(order, ranks * (batch_size + 1) - len(waiting))
    _, stop = next(rounds(0, len(waiting), ranks, batch_size, drop_last), (0, 0))
    taken, waiting[:] = waiting[:stop], waiting[stop:]
    return taken


def share(items: list[Any], rank: int, ranks: int) -> list[Any]:
    """One rank's part of a span. Joined in rank order, the parts are one process's batch."""
    size, extra = divmod(len(items), ranks)
    first = rank * size + min(rank, extra)
    return items[first : first + size + (rank < extra)]
