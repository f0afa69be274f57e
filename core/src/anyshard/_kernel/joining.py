"""Takes this process's device and joins the job that torchrun started."""

from __future__ import annotations

import os
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from anyshard._kernel import roll_call
from anyshard._kernel.config import require
from anyshard._kernel.errors import CollectiveError, ConfigError, listing


def choose_device(wanted: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"device must be 'cpu' or 'cuda', not {wanted!r}.") from error
    require(device.type in ("cpu", "cuda"), "device", "'cpu' or 'cuda'", wanted)
    if device.type == "cpu":
        return torch.device("cpu")
    index = device.index
    if index is None:
        # Without torchrun, a script that starts its own ranks has chosen with `set_device`.
        chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        index = int(os.environ.get("LOCAL_RANK", chosen))
    if index >= torch.cuda.device_count():
        raise ConfigError(
            f"This rank needs GPU {index}, but the host has {torch.cuda.device_count()}. "
            "Launch one rank per GPU, or pass device='cpu'."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def start_group(device: torch.device, timeout: timedelta) -> None:
    store: Any = dist.HashStore()
    rank, size = 0, 1
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if missing := [v for v in ("RANK", "MASTER_ADDR", "MASTER_PORT") if v not in os.environ]:
            raise ConfigError(
                f"WORLD_SIZE is set but {listing(missing)} not. Launch with torchrun."
            )
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store = _fresh_namespace(store, rank, size)
    elif "WORLD_SIZE" not in os.environ:
        _warn_of_other_launchers()
    # gloo beside NCCL lets ranks agree on host values without waiting for the GPU.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _warn_of_other_launchers() -> None:
    """Each task of mpirun or srun would train alone, and all would write the same files."""
    for variable in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"):
        if os.environ.get(variable, "1") != "1":
            warnings.warn(
                f"{variable} is {os.environ[variable]}, but WORLD_SIZE is not set, so this process "
                "trains alone. Launch with torchrun, or make the process group before init(). "
                "If the tasks are separate runs, set WORLD_SIZE=1.",
                stacklevel=4,
            )
            return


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

        if not roll_call.poll(all_answered, store.timeout.total_seconds()):
            raise CollectiveError(f"init needs every rank; absent: {listing(sorted(waiting))}.")
    else:
        nonce = os.urandom(8).hex()
        store.set(f"anyshard/ask/{rank}", nonce)
        name = store.get(f"anyshard/answer/{nonce}").decode()
        store.set(f"{name}/joined/{rank}", "")
    return dist.PrefixStore(name, store)
