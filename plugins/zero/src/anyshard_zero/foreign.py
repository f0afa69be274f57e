"""The hooks for a DeepSpeed engine that other code made. It keeps its own backward and step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from anyshard import ConfigError, UnsupportedError
from anyshard.backend import (
    Binding,
    Found,
    ModelMap,
    Shard,
    find_enclosing,
    hookimpl,
    hooks_suspended,
    shadowed,
)
from anyshard_zero.internals import Partitions
from anyshard_zero.startup import deepspeed


def recognise(module: nn.Module) -> Found | None:
    engine: Any = module
    if not isinstance(module, deepspeed.DeepSpeedEngine):
        marks = ("ds_tensor", "_hp_mapping")
        managed = any(hasattr(p, mark) for p in module.parameters() for mark in marks)
        engine = find_enclosing(module, deepspeed.DeepSpeedEngine) if managed else None
    if engine is None or getattr(engine, "_destroyed", False):
        return None
    stage = int(engine.zero_optimization_stage())
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    unreadable = {
        "zero_optimization.stage=0": stage == 0,
        "zero_optimization.round_robin_gradients": stage < 3
        and engine.zero_round_robin_gradients(),
        "zero_quantized_nontrainable_weights": engine.zero_quantized_nontrainable_weights(),
        "an offload to nvme": any(offload and offload.device == "nvme" for offload in offloads),
        "tensor, pipeline or expert parallelism": engine.mp_world_size > 1
        or engine.pipeline_parallelism
        or engine.has_moe_layers,
    }
    for key, present in unreadable.items():
        if present:
            raise UnsupportedError(
                f"anyshard cannot find the shards of a DeepSpeed engine with {key}."
            )
    compute = engine.get_data_types()[0]
    return Found(
        f"zero{stage}",
        engine,
        engine.seq_data_parallel_group,
        compute_dtype=compute,
        hooks=__name__,
    )


def _require(
    engine: Any,
    call: str,
    *,
    accumulation: bool = False,
    clipping: bool = False,
    scaling: bool = False,
) -> None:
    """Refuse a call whose meaning the engine's own config would change."""
    in_the_way = {
        "gradient_accumulation_steps to 1": accumulation
        and engine.gradient_accumulation_steps() != 1,
        "gradient_clipping to 0": clipping and engine.gradient_clipping() > 0,
        "fp16.enabled to false": scaling and engine.fp16_enabled(),
    }
    if changes := [change for change, needed in in_the_way.items() if needed]:
        raise UnsupportedError(
            f"{call} cannot keep its promise on this DeepSpeed engine. "
            f"In its config, set {' and '.join(changes)}; or use anyshard.wrap."
        )


@hookimpl
def shards(engine: Any, model: ModelMap) -> list[Shard]:
    partitions = Partitions.of(engine)
    flattened = {parameter for group, _, _ in partitions.flats() for parameter in group}
    named = ((name, model.parameter(name)) for name in model.slots)
    return [partitions.shard(n, p) for n, p in named if p in flattened or hasattr(p, "ds_tensor")]


@hookimpl
def no_sync(engine: Any) -> None:
    """The engine reduces anyway, with the same result."""
    _require(engine, "no_sync", accumulation=True)


@hookimpl
def backward(engine: Any, loss: torch.Tensor) -> bool:
    _require(engine, "backward", accumulation=True)
    engine.backward(loss.reshape(()))
    return True


@hookimpl
def gradients(engine: Any, model: ModelMap, shards: Sequence[Shard]) -> dict[str, torch.Tensor]:
    return Partitions.of(engine).gradients({model.parameter(shard.name): shard for shard in shards})


@hookimpl
def clip(engine: Any, max_norm: float | None) -> None:
    clips = max_norm is not None
    _require(engine, "clip_grad_norm", accumulation=True, clipping=clips, scaling=True)


@hookimpl
def zero_grad(engine: Any) -> None:
    Partitions.of(engine).drop_gradients()


@hookimpl
def publish(engine: Any) -> None:
    Partitions.of(engine).publish()


@hookimpl
def bind_optimizer(engine: Any, optimizer: Any, shards: Sequence[Shard]) -> Binding:
    _require(engine, "prepare_optimizer", accumulation=True, clipping=True)
    local = getattr(engine.optimizer, "optimizer", None)
    if local is None or not any(optimizer is own for own in (local, engine.client_optimizer)):
        raise ConfigError(
            "Pass the optimizer that was given to deepspeed.initialize, or its result."
        )
    partitions = Partitions.of(engine)
    groups: list[list[str]] = [[] for _ in local.param_groups]
    for index, (_, master, _) in enumerate(partitions.flats()):
        groups[partitions.group_of(index)] += [s.name for s in shards if s.holder is master]
    return Binding(engine.step, local, groups)


@hookimpl
@contextmanager
def summon(engine: Any) -> Iterator[None]:
    """DeepSpeed must not count the summoned tensors as its own gathered ones."""
    if engine.zero_optimization_stage() == 3:
        engine.empty_partition_cache()
    with hooks_suspended(engine.modules(), "deepspeed"), shadowed(engine, "forward", engine.module):
        yield


@hookimpl
def close(engine: Any) -> None:
    engine.destroy()
