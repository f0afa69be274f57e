"""Takes this process's device and joins the job that a launcher started."""

from __future__ import annotations

import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from anyshard._distributed import collective_check, launchers
from anyshard._errors import CollectiveError, ConfigError, listing, require


def rank_and_size() -> tuple[int, int]:
    """In the process group; before there is one, as the launcher says."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return launchers.rank_and_size()


def choose_device(wanted: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"device must be 'cpu' or 'cuda', not {wanted!r}.") from error
    require(device.type in ("cpu", "cuda"), "device", "'cpu' or 'cuda'", wanted)
    if device.type == "cpu":
        return torch.device("cpu")
    index = _own_gpu() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise ConfigError(
            f"This rank needs GPU {index}, but the host has {torch.cuda.device_count()}. "
            "Launch one rank per GPU, or pass device='cpu'."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _own_gpu() -> int:
    local_rank = launchers.local_rank(rank_and_size()[1])
    by_torchrun = launchers.find_launcher() is launchers.TORCHRUN
    # With srun's --gpus-per-task=1, each task sees its own GPU and no other.
    bound = torch.cuda.device_count() == 1 and "CUDA_VISIBLE_DEVICES" in os.environ
    if launchers.TORCHRUN.gives_local_rank:
        return 0 if bound and not by_torchrun else local_rank or 0
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    # The script has chosen with `set_device`, as one that makes its own process group does.
    if current or local_rank is None or (dist.is_initialized() and torch.cuda.is_initialized()):
        return current
    return 0 if bound else local_rank


def start_group(device: torch.device, timeout: timedelta) -> None:
    launcher, (rank, size) = launchers.find_launcher(), launchers.rank_and_size()
    store: Any = dist.HashStore()
    if launcher is not None and size > 1:
        store = _fresh_namespace(_connect(launcher, rank, size, timeout), rank, size)
    launchers.warn_of_slurm_terminal()
    # gloo beside NCCL lets ranks agree on host values without waiting for the GPU.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _connect(launcher: launchers.Launcher, rank: int, size: int, timeout: timedelta) -> Any:
    """The job's key-value store. torchrun may host it; under other launchers, rank 0 does."""
    address, port = launcher.meeting_point()
    if launcher is launchers.TORCHRUN:
        return next(dist.rendezvous("env://", timeout=timeout))[0]
    if launchers.local_rank(size) is None:
        launcher.text(launcher.local_rank)
    try:
        listener = None
        if rank == 0 and address == launchers.LOOPBACK:
            # torch would listen on every interface.
            listener = socket.create_server((address, port), backlog=size).detach()
        return dist.TCPStore(
            address, port, size, rank == 0, timeout, False, master_listen_fd=listener
        )
    except (OSError, dist.DistError) as error:
        raise CollectiveError(
            f"The ranks of {launcher.name} cannot meet at {address}:{port}. On every rank, set "
            f"MASTER_ADDR to rank 0's host and MASTER_PORT to a port that is free there. ({error})"
        ) from error


def _fresh_namespace(store: Any, rank: int, size: int) -> Any:
    """torchrun's store outlives a restart, and its stale addresses would misdirect new ranks.

    Restart counts differ between hosts, so each rank asks rank 0 for the name with a nonce.
    """
    if rank == 0:
        name = f"anyshard-{store.add('anyshard/starts', 1)}"
        waiting = set(range(1, size))

        def all_answered() -> bool:
            for other in list(waiting):
                if store.check([f"{name}/joined/{other}"]):
                    waiting.remove(other)
                elif store.check([f"anyshard/ask/{other}"]):
                    store.set(
                        f"anyshard/answer/{store.get(f'anyshard/ask/{other}').decode()}", name
                    )
            return not waiting

        if not collective_check.poll(all_answered, store.timeout.total_seconds()):
            raise CollectiveError(f"init needs every rank; absent: {listing(sorted(waiting))}.")
    else:
        nonce = os.urandom(8).hex()
        store.set(f"anyshard/ask/{rank}", nonce)
        name = store.get(f"anyshard/answer/{nonce}").decode()
        store.set(f"{name}/joined/{rank}", "")
    return dist.PrefixStore(name, store)
