"""Imports and starts DeepSpeed quietly, on given ranks, and without a compiler."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from anyshard import UnsupportedError
from anyshard.backend import replaced, shadowed

with ExitStack() as _importing:
    if not torch.cuda.is_available() and "DS_ACCELERATOR" not in os.environ:
        _importing.enter_context(replaced(os.environ, "DS_ACCELERATOR", "cpu"))
    _importing.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", r"`torch\.jit\.script(_method)?` is deprecated")
    import deepspeed
    from deepspeed.accelerator import get_accelerator
    from deepspeed.utils import groups

    # `initialize` imports these anyway. Here a forkserver can do it once for all ranks.
    for _name in ("engine", "zero.muon.muon_optimizer", "superoffload.superoffload_stage3"):
        importlib.import_module(f"deepspeed.runtime.{_name}")
    get_accelerator()

__all__ = [
    "deepspeed",
    "device_announced",
    "initialize",
    "partition",
    "record_event",
    "require_device",
]


def require_device(device: torch.device) -> None:
    if (chosen := get_accelerator().device_name()) != device.type:
        raise UnsupportedError(
            f"DeepSpeed was imported for {chosen}, but the world is on {device.type}. "
            f"Set DS_ACCELERATOR={device.type} before starting Python."
        )


def record_event() -> Any:
    """The end of the current stream's work so far. None on a device without streams."""
    accelerator = get_accelerator()
    return (
        None
        if accelerator.is_synchronized_device()
        else accelerator.current_stream().record_event()
    )


@contextmanager
def device_announced() -> Iterator[None]:
    """DeepSpeed takes its device from a launcher's variables, which may be absent or disagree."""
    index = str(torch.cuda.current_device() if get_accelerator().device_name() == "cuda" else 0)
    with (
        replaced(os.environ, "LOCAL_RANK", index),
        replaced(os.environ, "OMPI_COMM_WORLD_LOCAL_RANK", index),
    ):
        yield


@contextmanager
def confined_to(group: dist.ProcessGroup) -> Iterator[Any]:
    """DeepSpeed finds its ranks through globals. Point them at `group`, and yield that `mpu`."""
    mpu = SimpleNamespace(
        get_data_parallel_group=lambda: group,
        get_data_parallel_world_size=group.size,
        get_data_parallel_rank=group.rank,
        get_model_parallel_group=lambda: None,
        get_model_parallel_world_size=lambda: 1,
        get_model_parallel_rank=lambda: 0,
    )
    barrier = functools.partial(deepspeed.comm.barrier, group=group)
    with (
        # Otherwise it probes for compilers and builds an operator that training does not use.
        shadowed(deepspeed.ops, "__compatible_ops__", {}),
        device_announced(),
        # It makes its host buffers without naming a device.
        torch.device("cpu"),
        shadowed(groups, "mpu", mpu),
        shadowed(deepspeed.comm, "barrier", barrier),
    ):
        deepspeed.comm.init_distributed(auto_mpi_discovery=False, verbose=False)
        _use_current_names(deepspeed.comm.comm.cdb)
        yield mpu


def _use_current_names(backend: Any) -> None:
    """Newer torch warns of the names that DeepSpeed calls these by."""
    if hasattr(dist, "all_gather_single"):
        backend.all_gather_function = dist.all_gather_single
        backend.reduce_scatter_function = dist.reduce_scatter_single


def partition(holder: torch.nn.Module, config: dict[str, Any], group: dist.ProcessGroup) -> None:
    with confined_to(group) as mpu:
        deepspeed.zero.Init(holder, data_parallel_group=group, config_dict_or_path=config, mpu=mpu)


def initialize(
    holders: torch.nn.Module,
    trained: list[list[torch.nn.Parameter]],
    config: dict[str, Any],
    group: dist.ProcessGroup,
) -> Any:
    # Never stepped: it only tells DeepSpeed which parameters to flatten together.
    layout = torch.optim.AdamW([{"params": p} for p in trained]) if trained else None
    # The partitions are on the host already. Told so, the engine would cast them all to fp32.
    zero = {key: v for key, v in config["zero_optimization"].items() if key != "offload_param"}
    config = config | {"zero_optimization": zero}
    with confined_to(group) as mpu:
        return deepspeed.initialize(
            model=holders, optimizer=layout, config=config, mpu=mpu, dist_init_required=False
        )[0]
