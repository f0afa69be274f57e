"""Runs a function on fresh ranks of this machine."""

from __future__ import annotations

import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from anyshard._kernel.config import is_number, require, require_count
from anyshard._kernel.errors import AnyshardError, ConfigError

T = TypeVar("T")

# Imported once, by the forkserver, so that a rank starts in a tenth of a second.
_PRELOAD = [
    "torch",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "anyshard._wrap",
    "anyshard._kernel.optimizer",
    __name__,
]
# After one rank fails, the others get this long to say whether they were the cause.
_GRACE_SECONDS = 0.5


class RankError(AnyshardError, RuntimeError):
    """A rank raised, died or missed the deadline."""


def run_ranks(
    fn: Callable[..., T],
    world_size: int,
    *args: Any,
    timeout: float = 120.0,
    device: str = "cpu",
    init: bool = True,
    preload: Iterable[str] = (),
) -> list[T]:
    """Call `fn(*args)` on `world_size` fresh ranks, and return their results in rank order.

    The ranks have torchrun's environment and, with `init`, a process group. They see GPUs only
    with `device="cuda"`. `preload` names slow imports, and counts in a process's first call only.
    """
    require_count("world_size", world_size)
    require(is_number(timeout) and timeout > 0, "timeout", "seconds above 0", timeout)
    require(device in ("cpu", "cuda"), "device", "'cpu' or 'cuda'", device)
    try:
        job = pickle.dumps((fn, args))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"run_ranks needs a function defined at the top of a module, and arguments that "
            f"can be pickled: {error}"
        ) from error
    context = multiprocessing.get_context("forkserver")
    _PRELOAD.extend(name for name in preload if name not in _PRELOAD)
    context.set_forkserver_preload(_PRELOAD)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="anyshard-ranks-")))
        store = _loopback_store()
        environment = _environment(world_size, store.port, device)
        processes = []
        for rank in range(world_size):
            mine = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            arguments = (job, mine, folder / str(rank), device if init else None, timeout)
            process = context.Process(target=_rank_main, args=arguments)
            process.start()
            stack.callback(_end, process)
            processes.append(process)
        failure = _supervise(processes, folder, timeout)
        outputs = [_read(folder / f"{rank}.log") for rank in range(world_size)]
        if failure is not None:
            shown = (
                f"\n--- output of rank {r} ---\n{o[-6000:]}" for r, o in enumerate(outputs) if o
            )
            raise RankError(failure + "".join(shown))
        sys.stdout.write("".join(outputs))
        results = (folder / f"{rank}.result" for rank in range(world_size))
        return [pickle.loads(path.read_bytes()) for path in results]


def _loopback_store() -> Any:
    """Listens on a port that is already ours, so parallel test runs cannot race for it."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _environment(world_size: int, port: int, device: str) -> dict[str, str]:
    return {
        **os.environ,
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    }


def _supervise(processes: list[Any], folder: Path, timeout: float) -> str | None:
    """Wait for the ranks; describe what went wrong, if anything did."""
    deadline, failed = time.monotonic() + timeout, False
    while (running := [p for p in processes if p.exitcode is None]) and time.monotonic() < deadline:
        multiprocessing.connection.wait([p.sentinel for p in running], deadline - time.monotonic())
        if not failed and any(p.exitcode for p in processes):
            deadline, failed = min(deadline, time.monotonic() + _GRACE_SECONDS), True
    reports = []
    for rank, process in enumerate(processes):
        error, code = folder / f"{rank}.error", process.exitcode
        if error.exists():
            reports.append((error.stat().st_mtime_ns, f"rank {rank} failed:\n{_read(error)}"))
        elif code is not None and (code or not (folder / f"{rank}.result").exists()):
            how = signal.Signals(-code).name if code < 0 else f"exit code {code}"
            reports.append((0, f"rank {rank} died with {how}.\n"))
    if reports:
        return "\n".join(report for _, report in sorted(reports))
    late = [rank for rank, process in enumerate(processes) if process.exitcode is None]
    for rank in late:
        with suppress(ProcessLookupError):
            os.kill(processes[rank].pid, signal.SIGUSR1)
    if late:
        time.sleep(0.2)
        return f"{', '.join(f'rank {r}' for r in late)} timed out after {timeout:g} s."
    return None


def _end(process: Any) -> None:
    """A rank leads a process group, so this also ends its data-loader workers."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def _rank_main(
    job: bytes, environment: dict[str, str], stem: Path, device: str | None, timeout: float
) -> None:
    os.setpgid(0, 0)
    # A collection would otherwise copy every page that is shared with the forkserver.
    gc.freeze()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with open(stem.with_suffix(".log"), "wb") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(1)
    code = 1
    try:
        fn, args = pickle.loads(job)
        if device is not None:
            _join(device, timeout)
        result = pickle.dumps(fn(*args))
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join()
        stem.with_suffix(".result").write_bytes(result)
        code = 0
    except BaseException:
        stem.with_suffix(".error").write_text(traceback.format_exc())
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def _join(device: str, timeout: float) -> None:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
    # A rank that returns at once must not close a connection that another is still opening.
    dist.all_reduce(torch.zeros(1))


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os.killpg(0, signal.SIGKILL)
