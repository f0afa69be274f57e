"""Counts the collectives that code starts, in Python or in C++."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def counted() -> Iterator[list[str]]:
    """Yield a list that has the name of each collective once the block has ended."""
    names: list[str] = []
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        yield names
    events = profile.function_events if profile is not None else []
    names += [event.name for event in events if event.name.startswith("c10d::")]
