"""Finds memory accesses that a real GPU could run in the wrong order.

Each stream, and the host, has a vector clock: for every stream, how many of its ops are sure to be
over before this one's next op starts. Waiting merges clocks. Two accesses to the same bytes, one
of them a write, race unless the later one's clock covers the earlier one. Timing plays no part.
"""

import sys
from collections import Counter, defaultdict
from typing import NamedTuple

HOST = "host"
VERBS = ("read", "write")
# An event that the host has not waited for counts as unfinished, until it is polled this often.
POLLS_UNTIL_DONE = 16
LIBRARIES = ("anyshard", "autograd", "deepspeed", "torch")
# Modules that only pass a call on, so that their caller is the one to name.
GO_BETWEENS = (
    "contextlib",
    "simulated_gpu.",
    "torch._tensor",
    "torch.accelerator",
    "torch.cuda",
    "torch.distributed.c10d_logger",
    "torch.distributed.distributed_c10d",
    "torch.utils._device",
)


class Access(NamedTuple):
    stream: str
    tick: int
    op: str
    place: str


class Race(NamedTuple):
    kind: str
    earlier: str
    later: str

    def __str__(self):
        return f"{self.kind}: {self.later} is not ordered after {self.earlier}"


class Block:
    """One allocation. Pinned memory, and what was there before the checker, has no home stream."""

    def __init__(self, size=0, home=None):
        self.size, self.home = size, home
        self.accesses = {}  # The last one, by (start, end, is_write, stream).
        self.recorded = set()  # The streams named to record_stream.


class Checker:
    """Its public methods are the lines that the native library sends."""

    def __init__(self, report):
        self._report = report
        self.host_syncs = None
        """If a list: for each wait that could hold the host up, the caller's module and place."""
        self._clocks = defaultdict(Counter)
        self._events, self._polls = {}, Counter()
        self._blocks = defaultdict(Block)
        self._freed = defaultdict(list)  # By home stream: (size, an access that may still run).

    def join(self, source, waiter):
        self._clocks[waiter] |= self._clocks[source]

    def synchronize(self):
        everything = Counter()
        for clock in self._clocks.values():
            everything |= clock
        self._host_waits(everything)

    def synchronize_stream(self, stream):
        self._host_waits(self._clocks[stream])

    def synchronize_event(self, event):
        self._host_waits(self._events.get(event, Counter()))

    def stall(self, stream):
        """`.item()` or a blocking copy. A user may leave theirs out, so it must order nothing."""
        if _is_library(next(_callers(), None)):
            self._host_waits(self._clocks[stream])

    def record(self, event, stream):
        self._events[event], self._polls[event] = self._clocks[stream].copy(), 0

    def wait(self, event, waiter):
        self._clocks[waiter] |= self._events.get(event, Counter())

    def query(self, event):
        self._polls[event] += 1
        if self._polls[event] >= POLLS_UNTIL_DONE:
            self.wait(event, HOST)
        return self._events.get(event, Counter()) <= self._clocks[HOST]

    def allocate(self, address, size, stream):
        self._blocks[address] = Block(int(size), stream)

    def record_stream(self, address, stream):
        self._blocks[address].recorded.add(stream)

    def free(self, address):
        """CUDA's allocator may hand the block to its home stream again at once. It waits only for
        the streams named to record_stream, so work on any other may still be using the bytes."""
        block = self._blocks.pop(address, Block())
        for access in block.accesses.values() if block.home else ():
            if not any(self._is_over(access, s) for s in (HOST, block.home, *block.recorded)):
                self._freed[block.home].append((block.size, access))

    def op(self, name, stream, *spans):
        self.join(HOST, stream)  # What the host has seen finish is over before anything it starts.
        self._clocks[stream][stream] += 1
        now = Access(stream, self._clocks[stream][stream], name, _place())
        races = set()
        for span in spans:
            mode, address, start, end = span.split(",")
            block, start, end, writes = self._blocks[address], int(start), int(end), mode == "w"
            if block.home and not block.accesses:
                races |= {("reuse after free", before) for before in self._reused(block, stream)}
            for (low, high, wrote, _), before in block.accesses.items():
                conflicts = (writes or wrote) and low < end and start < high
                if conflicts and not self._is_over(before, stream):
                    races.add((f"{VERBS[writes]} after {VERBS[wrote]}", before))
            block.accesses[start, end, writes, stream] = now
        for race in sorted({Race(kind, _told(before), _told(now)) for kind, before in races}):
            self._report(race)

    def _host_waits(self, clock):
        if self.host_syncs is not None and not clock <= self._clocks[HOST]:
            self.host_syncs.append((_module(next(_callers(), None)), _place()))
        self._clocks[HOST] |= clock

    def _reused(self, block, stream):
        """The accesses to freed memory that this new block's first use could collide with."""
        running = [f for f in self._freed[block.home] if not self._is_over(f[1], block.home)]
        hit = [f for f in running if f[0] >= block.size and not self._is_over(f[1], stream)]
        self._freed[block.home] = [f for f in running if f not in hit]
        return [access for _, access in hit]

    def _is_over(self, access, stream):
        return self._clocks[stream][access.stream] >= access.tick


def _told(access):
    kind = "the host" if access.stream == HOST else "a side stream"
    kind = "the default stream" if access.stream.endswith("/0") else kind
    return f"{access.op} on {kind} at {access.place}"


def _callers():
    frame = sys._getframe()
    while frame := frame.f_back:
        if not _module(frame).startswith(GO_BETWEENS):
            yield frame


def _module(frame):
    return "autograd" if frame is None else frame.f_globals.get("__name__", "")


def _is_library(frame):
    module = _module(frame)
    return module.startswith(LIBRARIES) and not module.startswith("anyshard.testing")


def _place():
    """The innermost caller and, if that is in an installed package, the nearest that is not."""
    found = []
    for frame in _callers():
        installed = "site-packages" in frame.f_code.co_filename
        if not found or not installed:
            found.append(f"{_module(frame)}:{frame.f_lineno}")
        if not installed:
            break
    return " < ".join(found) or "autograd"
