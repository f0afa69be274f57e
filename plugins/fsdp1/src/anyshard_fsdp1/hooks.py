"""What FullyShardedDataParallel does differently."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import BackwardPrefetch, CPUOffload, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from anyshard import UnsupportedError
from anyshard.backend import (
    REMOVED,
    ModelMap,
    Peers,
    Plan,
    Shard,
    Unit,
    hookimpl,
    hooks_suspended,
    replaced,
    require_choice,
    shadowed,
)
from anyshard_fsdp1 import internals

_REFUSED = {
    **dict.fromkeys(("process_group", "device_mesh"), "use mesh"),
    **dict.fromkeys(("ignored_modules", "ignored_states"), "use ignore"),
    "sharding_strategy": "use reshard_after_forward and init(replicate=...)",
    "cpu_offload": "use the setting of that name",
    "auto_wrap_policy": "use units",
    "mixed_precision": "use precision",
    "param_init_fn": "use weights",
    "device_id": "use init(device=...)",
    "sync_module_states": "ranks always start from the first rank's values",
}


@hookimpl
def check(plan: Plan) -> None:
    plan.refuse_options(_REFUSED, list(inspect.signature(FSDP).parameters)[1:])
    _options(plan)
    if plan.config.cpu_offload and plan.device.type == "cpu":
        raise UnsupportedError(
            "fsdp1 offloads through pinned memory, which needs a GPU. "
            "On the CPU the parameters are there already: drop cpu_offload."
        )


@hookimpl
def wrap(module: nn.Module, plan: Plan) -> nn.Module:
    config, model, options = plan.config, plan.model, _options(plan)
    dtypes = {name: plan.compute_dtype(name) for name in model.slots}

    def kind(name: str) -> object:
        """A flat parameter has one dtype and, without `use_orig_params`, one `requires_grad`."""
        trainable = options["use_orig_params"] or model.parameter(name).requires_grad
        return plan.master_dtype(name), dtypes[name], trainable

    units = plan.units(accepts=lambda p: p.ndim > 0 and p.is_floating_point(), kind=kind)
    unmanaged = model.slots.keys() - {name for unit in units for name in unit.names}
    plan.place(name for name in model.slots if name in unmanaged)
    places: list[tuple[nn.Module, str, FSDP]] = []
    emptied: dict[FSDP, list[nn.Parameter]] = {}
    for unit in units:
        plan.place(unit.names)
        originals = [model.parameter(name) for name in unit.names]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "FSDP is switching to use `NO_SHARD`")
            warnings.filterwarnings("ignore", "The `NO_SHARD` sharding strategy is deprecated")
            wrapper = FSDP(
                unit.module,
                **_placement(plan, unit),
                device_id=plan.device,
                cpu_offload=CPUOffload(config.cpu_offload),
                mixed_precision=MixedPrecision(
                    param_dtype=dtypes[unit.names[0]]
                    if config.precision.mixed and unit.names
                    else None,
                    reduce_dtype=config.precision.reduce,
                    cast_root_forward_inputs=False,
                    _module_classes_to_ignore=(),
                ),
                ignored_states=[model.parameter(name) for name in unmanaged] or None,
                **options,
            )
        for parent in list(module.modules()):
            for name, child in parent._modules.items():
                if child is unit.module:
                    parent._modules[name] = wrapper
                    places.append((parent, name, wrapper))
        if originals and not options["use_orig_params"]:
            emptied[wrapper] = originals
            for original in originals:
                original.data = original.new_empty(0)
    internals.Accumulator.attach(wrapper, plan, emptied)
    # The root now knows its units, so the user's own modules can go back into the tree.
    for parent, name, inner in places:
        parent._modules[name] = internals.held(inner)
    return wrapper


def _options(plan: Plan) -> dict[str, Any]:
    options: dict[str, Any] = {"use_orig_params": True, **plan.config.options}
    if isinstance(prefetch := options.get("backward_prefetch"), str):
        require_choice("backward_prefetch", prefetch.upper(), BackwardPrefetch.__members__)
        options["backward_prefetch"] = BackwardPrefetch[prefetch.upper()]
    return options


def _placement(plan: Plan, unit: Unit) -> dict[str, Any]:
    shard_group, reshard = plan.mesh.get_group("shard"), unit.reshard_after_forward or not unit.path
    if shard_group.size() == 1:
        return {"process_group": plan.peers.group, "sharding_strategy": ShardingStrategy.NO_SHARD}
    if plan.mesh.ndim == 1:
        strategy = ShardingStrategy.FULL_SHARD if reshard else ShardingStrategy.SHARD_GRAD_OP
        return {"process_group": shard_group, "sharding_strategy": strategy}
    strategy = ShardingStrategy.HYBRID_SHARD if reshard else ShardingStrategy._HYBRID_SHARD_ZERO2
    groups = (shard_group, plan.mesh.get_group("replicate"))
    return {"process_group": groups, "sharding_strategy": strategy}


@hookimpl
def shards(engine: nn.Module, model: ModelMap, peers: Peers) -> list[Shard]:
    return internals.describe(engine, model, peers)


@hookimpl
def no_sync(engine: nn.Module) -> AbstractContextManager[object]:
    return internals.deferring(engine)


@hookimpl
def gradients(engine: nn.Module, shards: Sequence[Shard]) -> dict[str, torch.Tensor]:
    pieces = internals.gradient_pieces(engine)
    return {
        s.name: g.view(s.data.shape) for s, g in zip(shards, pieces, strict=True) if g is not None
    }


@hookimpl
def zero_grad(engine: nn.Module) -> None:
    internals.drop_gradients(engine)


@hookimpl
def reshard(engine: nn.Module) -> None:
    internals.reshard(engine)


@hookimpl
def publish(engine: nn.Module) -> None:
    internals.gather_after_writes(engine)
    internals.forget_graphs(engine)


@hookimpl
@contextmanager
def summon(engine: nn.Module) -> Iterator[None]:
    """Take the wrappers and flat parameters out, so that names and `state_dict` are plain too."""
    with ExitStack() as stack:
        for wrapper in internals.wrappers(engine):
            stack.enter_context(shadowed(wrapper, "forward", wrapper.module))
            stack.enter_context(replaced(wrapper.module._parameters, "_flat_param", REMOVED))
        stack.enter_context(hooks_suspended(engine.modules(), internals.__name__))
        for parent in list(engine.modules()):
            stack.enter_context(shadowed(parent, "_is_fsdp_managed_module", REMOVED))
            for name, child in list(parent._modules.items()):
                if isinstance(child, FSDP):
                    stack.enter_context(replaced(parent._modules, name, child.module))
        yield


@hookimpl
def close(engine: nn.Module) -> None:
    internals.unhook(engine)
