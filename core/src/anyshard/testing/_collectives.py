"""Counts the collectives that code starts, in Python or in C++."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from torch.distributed import distributed_c10d


@contextmanager
def counted() -> Iterator[SimpleNamespace]:
    """Afterwards, `.count` is the number of collectives in the block, over all groups."""

    def started() -> int:
        groups: Any = distributed_c10d._world.pg_map
        return sum(group._get_sequence_number_for_group() for group in groups)

    before, collectives = started(), SimpleNamespace(count=0)
    yield collectives
    collectives.count = started() - before
