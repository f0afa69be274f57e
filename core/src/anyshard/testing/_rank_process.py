"""What a rank's process does: it carries out orders, and leaves the outcomes in files."""

from __future__ import annotations

import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import attrs
import torch
import torch.distributed as dist


@attrs.frozen
class Order:
    job: bytes
    """A pickled function and its arguments."""
    environment: dict[str, str]
    directory: str
    device: str | None
    """With None, no process group is made."""
    timeout: float
    last: bool


def serve(pipe: Connection) -> None:
    """Each message is the stem of an order's files. A failure ends the process."""
    os.setpgid(0, 0)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    multiprocessing.set_start_method(None, force=True)
    while True:
        # A collection would otherwise visit, and so copy, every page shared with the forkserver.
        gc.freeze()
        stem: Path = pipe.recv()
        order: Order = pickle.loads(stem.with_suffix(".order").read_bytes())
        failed = True
        try:
            _enter(order, stem.with_suffix(".log"))
            stem.with_suffix(".result").write_bytes(_carry_out(order))
            failed = False
        except BaseException:
            stem.with_suffix(".error").write_text(traceback.format_exc())
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            if failed or order.last:
                os._exit(failed)
        pipe.send(None)


def _enter(order: Order, log_path: Path) -> None:
    with open(log_path, "wb") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2)
    os.environ.clear()
    os.environ.update(order.environment)
    os.chdir(order.directory)
    torch.set_num_threads(1)


def _carry_out(order: Order) -> bytes:
    fn, args = pickle.loads(order.job)
    if order.device is not None:
        _join(order.device, order.timeout)
    result = pickle.dumps(fn(*args))
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    if not order.last:
        # Models that were left in cycles must go now, and not in the middle of the next job.
        gc.collect()
        if dist.is_initialized():
            dist.destroy_process_group()
    return result


def _join(device: str, timeout: float) -> None:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
    # A rank that returns at once must not close a connection that another is still opening.
    dist.all_reduce(torch.zeros(1, device="cpu"))


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os.killpg(0, signal.SIGKILL)
