"""Interleaved timing on ranks, and the figures that come of it."""

import statistics
import time
from typing import NamedTuple

import torch
import torch.distributed as dist


class Figure(NamedTuple):
    work: str
    beside: str
    values: list[float]
    """One per round: our time over theirs, unless there is a unit."""
    target: float | None = None
    """The most that the median may be."""
    detail: str = ""
    unit: str = "x"

    @property
    def median(self):
        return statistics.median(self.values)

    @property
    def spread(self):
        """The quartiles."""
        if len(self.values) < 2:
            return self.median, self.median
        low, _, high = statistics.quantiles(self.values, method="inclusive")
        return low, high

    @property
    def met(self):
        return self.target is None or self.median <= self.target


def interleaved(contenders, rounds, *, warmup=1, before=None, after=None):
    """Seconds on the slowest rank, by contender. The order turns round, so that drift cancels."""
    seconds, names = {name: [] for name in contenders}, list(contenders)
    for index in range(-warmup, rounds):
        for name in names if index % 2 else reversed(names):
            if before:
                before(name)
            _settle()
            start = time.perf_counter()
            result = contenders[name]()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            elapsed = torch.tensor(time.perf_counter() - start)
            if after:
                after(name, result)
            del result
            dist.all_reduce(elapsed, dist.ReduceOp.MAX)
            if index >= 0:
                seconds[name].append(elapsed.item())
    return seconds


def _settle():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    dist.all_reduce(torch.zeros(1))


def compared(work, seconds, beside, target=None, more="", turns=1):
    """A round is the median of the ratios of `turns` turns."""
    ours, theirs = seconds["anyshard"], seconds[beside]
    rounded = (float(f"{1000 * statistics.median(each):.4g}") for each in (ours, theirs))
    times = " / ".join(f"{milliseconds:g}" for milliseconds in rounded)
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    ratios = [statistics.median(ratios[at : at + turns]) for at in range(0, len(ratios), turns)]
    return Figure(work, beside, ratios, target, f"{times} ms{more}")
