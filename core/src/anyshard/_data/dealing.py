"""Deals an epoch's samples to the ranks, so that each rank gets as many batches."""

from __future__ import annotations

from collections.abc import Iterator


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


def share(span: tuple[int, int], rank: int, ranks: int) -> slice:
    """One rank's part of a span. Joined in rank order, the parts are one process's batch."""
    start, stop = span
    size, extra = divmod(stop - start, ranks)
    first = start + rank * size + min(rank, extra)
    return slice(first, first + size + (rank < extra))
