"""Runs the checker in a process, and collects what it finds."""

import ctypes
import os
import threading
from collections import Counter
from contextlib import contextmanager

from simulated_gpu import build
from simulated_gpu.checker import Checker, Race

LOG_VARIABLE = "SIMULATED_GPU_RACES"

_caught = []
_lock = threading.RLock()


def _report(race):
    if _caught:
        _caught[-1].append(race)
    elif path := os.environ.get(LOG_VARIABLE):
        with open(path, "a") as log:
            log.write(f"{race}\n")


_checker = Checker(_report)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)
def _listen(line):
    method, *words = line.decode().split()
    with _lock:
        try:
            return bool(getattr(_checker, method)(*words))
        except Exception as error:  # ctypes would swallow it, and the run would look clean.
            _report(Race("the checker failed", repr(error), line.decode()))
            return True


def start():
    """From now on, this process and its forks append their races to the log."""
    build.load().simulated_observe(_listen)


def summary(log):
    """Each race in a log, with its count. Empty if there was none."""
    counts = Counter(log.read_text().splitlines() if log.exists() else ())
    return "\n".join(f"{count} x {race}" for race, count in counts.most_common())


@contextmanager
def expected():
    """Yields a list that gets the block's races, in place of the log."""
    _caught.append([])
    try:
        yield _caught[-1]
    finally:
        _caught.pop()


@contextmanager
def host_syncs():
    """Yields a list of the block's waits for unfinished work, each as (module, place).

    Unlike `torch.cuda.set_sync_debug_mode`, it also sees waits for an event or the whole device.
    """
    _checker.host_syncs = []
    try:
        yield _checker.host_syncs
    finally:
        _checker.host_syncs = None
