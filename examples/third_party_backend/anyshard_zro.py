"""The backend `zro`: DDP, with each parameter's optimizer state on one rank only."""

import inspect
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from anyshard.backend import Backend, Binding, Peers, Plan, hookimpl


@hookimpl
def backends() -> list[Backend]:
    return [
        Backend(
            "zro",
            api_version=1,
            lacks={
                "joint_optimizer": "it binds an optimizer to one module",
                "reduce_dtype": "it reduces gradients in their own dtype",
                "tensor_plan": "use fsdp2",
            },
            ignores=("units", "reshard_after_forward", "cpu_offload", "options"),
        )
    ]


@hookimpl
def wrap(module: nn.Module, plan: Plan) -> nn.Module | None:
    if not any(parameter.requires_grad for parameter in module.parameters()):
        return None  # DDP refuses a frozen model, and the default serves it.
    return DistributedDataParallel(
        module,
        process_group=plan.peers.group,
        bucket_cap_mb=plan.config.bucket_mb,
        find_unused_parameters=True,
    )


@hookimpl
def no_sync(engine: nn.Module) -> AbstractContextManager[object] | None:
    return engine.no_sync() if isinstance(engine, DistributedDataParallel) else None


@hookimpl
def bind_optimizer(optimizer: torch.optim.Optimizer, peers: Peers) -> Binding:
    # Imported here, so that finding this plugin costs nothing.
    from torch.distributed.optim import ZeroRedundancyOptimizer

    class AnyDtypes(ZeroRedundancyOptimizer):
        def _verify_same_dense_param_type(self) -> None:
            """One dtype matters only to bucket views, which are off."""

    kind = type(optimizer)
    accepted = inspect.signature(kind).parameters
    defaults: dict[str, Any] = {k: v for k, v in optimizer.defaults.items() if k in accepted}
    # It shares the user's group dicts, so schedulers keep working.
    sharded = AnyDtypes(optimizer.param_groups, kind, peers.group, **defaults)
    optimizer.state.clear()
    return Binding(step=sharded.step, local=sharded.optim)
