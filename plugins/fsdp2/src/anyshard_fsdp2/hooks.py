"""What `fully_shard` does differently."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from anyshard.backend import ModelMap, Plan, Shard, hookimpl, hooks_suspended
from anyshard_fsdp2 import internals, pieces, tensor_parallel

_REFUSED = {
    "mesh": "use mesh",
    "dp_mesh_dims": "use mesh",
    "mp_policy": "use precision",
    "offload_policy": "use cpu_offload",
    "reshard_after_forward": "use the setting of that name",
    "ignored_params": "use ignore",
}


@hookimpl
def check(plan: Plan) -> None:
    plan.refuse_options(_REFUSED, list(inspect.signature(fully_shard).parameters)[1:])
    tensor_parallel.match_styles(plan)


@hookimpl
def wrap(module: nn.Module, plan: Plan) -> nn.Module:
    config, model = plan.config, plan.model
    mixed = config.precision.mixed
    dtypes = {name: plan.compute_dtype(name) for name in model.slots}
    units = plan.units(
        accepts=lambda p: p.ndim > 0 and (p.is_floating_point() or not mixed),
        kind=lambda name: dtypes[name] if mixed or model.parameter(name).requires_grad else None,
    )
    unmanaged = model.slots.keys() - {name for unit in units for name in unit.names}
    plan.place(name for name in model.slots if name in unmanaged)
    styles = tensor_parallel.match_styles(plan)
    dimensions = tuple(name for name in plan.mesh.mesh_dim_names or () if name != "tensor")
    options: dict[str, Any] = dict(config.options)
    if config.cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=plan.device.type != "cpu")
    for unit in units:
        plan.place(unit.names)
        originals = [model.parameter(name) for name in unit.names]
        tensor_parallel.apply_within(unit, styles, plan)
        fully_shard(
            unit.module,
            mesh=plan.mesh[dimensions],
            reshard_after_forward=unit.reshard_after_forward,
            mp_policy=MixedPrecisionPolicy(
                param_dtype=dtypes[unit.names[0]] if mixed and unit.names else None,
                reduce_dtype=config.precision.reduce,
                cast_forward_inputs=False,
            ),
            ignored_params={model.parameter(name) for name in unmanaged},
            **options,
        )
        for original in originals:
            # The core keeps the object, but needs none of its memory.
            original.data = original.new_empty(0)
    internals.start(module, fill_always=config.dynamic)
    return module


@hookimpl
def shards(model: ModelMap) -> list[Shard]:
    return pieces.describe(model)


@hookimpl
def no_sync(engine: nn.Module) -> AbstractContextManager[object]:
    return internals.reducing(engine, False)


@hookimpl
def gradients(engine: nn.Module, shards: Sequence[Shard]) -> dict[str, torch.Tensor]:
    internals.reduce_deferred(engine)
    held = ((shard.name, shard.holder.grad) for shard in shards if shard.holder is not None)
    return {name: internals.local(grad) for name, grad in held if isinstance(grad, DTensor)}


@hookimpl
def zero_grad(engine: nn.Module) -> None:
    internals.drop_deferred(engine)


@hookimpl
def reshard(engine: nn.Module) -> None:
    internals.reshard(engine)


@hookimpl
def publish(engine: nn.Module) -> None:
    internals.gather_after_writes(engine)


@hookimpl
@contextmanager
def summon(engine: nn.Module) -> Iterator[None]:
    with (
        hooks_suspended(engine.modules(), "torch.distributed.fsdp"),
        internals.plain_classes(engine),
    ):
        yield
