"""Checks a call of `wrap` and turns it into a plan. Nothing here changes the model."""

from __future__ import annotations

import warnings
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard._distributed.peers import Peers
from anyshard._distributed.world import World
from anyshard._errors import ConfigError, UnsupportedError, listing
from anyshard._facade.registry import get_facade, registered_handle
from anyshard._facade.session import unwrap
from anyshard._plan import precision, units
from anyshard._plan.config import WrapConfig
from anyshard._plugins.declarations import Backend
from anyshard._shards.dtypes import HALF
from anyshard._shards.names import ModelMap
from anyshard._training.plan import Plan
from anyshard._wrap.module import Entry


def make_plan(module: nn.Module, backend: Backend, config: WrapConfig, world: World) -> Plan:
    _require_unwrapped(module)
    model = ModelMap(module, unwrap)
    _check_features(backend, config, world)
    _check_model(model, backend, config)
    mesh, peers = _ranks(backend, config, world)
    return Plan(
        backend=backend.name,
        config=config,
        model=model,
        device=world.device,
        peers=peers,
        mesh=mesh,
        ignored=_ignored(model, config),
        entry=Entry(module, config.precision, world.device),
        unit_paths=units.unit_paths(model, config),
        fp32=precision.fp32_names(model, config.precision),
    )


def require_same_model(plan: Plan) -> None:
    """Ranks with different models or settings would abort inside the engine."""
    model, config = plan.model, plan.config
    tensors = {name: model.parameter(name) for name in model.slots} | model.buffers()
    facts: dict[str, Any] = {
        name: (tuple(t.shape), t.dtype, t.requires_grad, t.is_meta) for name, t in tensors.items()
    }
    facts["the settings"] = (plan.backend, config.precision.compute, config.dynamic)
    facts["the units"] = (list(plan._unit_paths), sorted(plan.ignored))
    plan.peers.check_collective("wrap")
    if len(set(plan.peers.exchange(zlib.crc32(repr(facts).encode()), "wrap"))) > 1:
        first, *others = plan.peers.exchange(facts, "wrap")
        rank, other = next((r, o) for r, o in enumerate(others, 1) if repr(o) != repr(first))
        key = next((k for k in first | other if first.get(k) != other.get(k)), "the order")
        raise ConfigError(
            f"wrap() needs the same model on every rank, but {key} is {first.get(key)} on rank "
            f"{plan.peers.ranks[0]} and {other.get(key)} on rank {plan.peers.ranks[rank]}."
        )


def _require_unwrapped(module: nn.Module) -> None:
    handles = [
        handle
        for inner in module.modules()
        if (handle := registered_handle(inner)) and handle.current
    ]
    try:
        owner = handles[0].backend.name if handles else get_facade(module).backend
    except UnsupportedError:
        owner = "an engine"
    if handles or owner != "single":
        raise ConfigError(
            f"This module, or a part of it, is already wrapped by {owner}. "
            "Use get_facade(module), or wrap a fresh copy."
        )


def _check_features(backend: Backend, config: WrapConfig, world: World) -> None:
    staged = world.pipeline.enabled and config.mesh is None
    asked = {
        "dynamic": config.dynamic,
        "pipeline": staged,
        "reduce_dtype": config.precision.reduce in HALF,
        "tensor_plan": config.tensor_plan is not None,
    }
    for feature, reason in backend.lacks.items():
        if asked.get(feature):
            raise UnsupportedError(f"The backend {backend.name} lacks {feature}: {reason}.")
    if staged and config.precision.compute == torch.float16:
        raise UnsupportedError("A pipeline schedule runs backward unscaled, so use bf16, not fp16.")
    for setting, axis in (("context_plan", world.context), ("tensor_plan", world.tensor)):
        if getattr(config, setting) is not None and axis.enabled:
            if config.mesh is not None or not backend.communicates:
                raise UnsupportedError(f"{setting} needs the world's own mesh and an engine on it.")
        elif getattr(config, setting) is not None:
            name = setting.removesuffix("_plan")
            warnings.warn(f"{setting} has no effect without init({name}=N).", stacklevel=4)
    defaults = WrapConfig()
    if idle := [s for s in backend.ignores if getattr(config, s) != getattr(defaults, s)]:
        if "options" in idle and backend.communicates:
            raise ConfigError(f"{backend.name} takes no options; got {listing(config.options)}.")
        warnings.warn(f"{listing(idle)}: no effect on the backend {backend.name}.", stacklevel=4)


def _check_model(model: ModelMap, backend: Backend, config: WrapConfig) -> None:
    if missing := [
        name for name in config.methods if not callable(getattr(model.root, name, None))
    ]:
        raise ConfigError(f"methods: {type(model.root).__name__} has no method {listing(missing)}.")
    parameters = {name: model.parameter(name) for name in model.slots}
    if lazy := [name for name, p in parameters.items() if nn.parameter.is_lazy(p)]:
        raise ConfigError(f"{listing(lazy)} has no shape yet. Run one forward before wrap().")
    blank = [name for name, tensor in (parameters | model.buffers()).items() if tensor.is_meta]
    if blank and config.weights is None:
        raise ConfigError(f"{listing(blank)} is on the meta device. Pass wrap(weights=PATH).")
    for path, module in model.modules.items() if backend.communicates else ():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (
            module.max_norm is not None or (module.sparse and module.weight.requires_grad)
        ):
            raise UnsupportedError(
                f"{path!r} has sparse gradients or renormalises the rows that its rank reads. "
                "Build it with sparse=False and max_norm=None."
            )


def _ignored(model: ModelMap, config: WrapConfig) -> frozenset[str]:
    names = {id(model.parameter(name)): name for name in model.slots}
    ignored: set[str] = set()
    for item in config.ignore:
        known = model.path_of(item) if isinstance(item, nn.Module) else names.get(id(item))
        if known is None:
            raise ConfigError(f"ignore has a {type(item).__name__} that is not part of this model.")
        ignored.update(
            names[id(p)] for p in (item.parameters() if isinstance(item, nn.Module) else [item])
        )
    return frozenset(ignored)


def _ranks(backend: Backend, config: WrapConfig, world: World) -> tuple[DeviceMesh, Peers]:
    given = config.mesh
    if given is None:
        # Ranks of an axis that the model has no plan for hold more shards of the same batch.
        split = config.tensor_plan is not None and world.tensor.enabled
        dimensions = {"replicate": ("replicate",)} if world.replicate.enabled else {}
        shard = ("shard", "context") if split else ("shard", "context", "tensor")
        layout = {**dimensions, "shard": shard, **({"tensor": ("tensor",)} if split else {})}
        mesh = world._mesh.mesh(layout)
        group = world._mesh.group(("replicate", "shard", "context", "tensor"))
    else:
        mesh, group = _given_ranks(given, world)
    return mesh, Peers(group if backend.communicates else None)


def _given_ranks(given: Any, world: World) -> tuple[DeviceMesh, dist.ProcessGroup]:
    kind = world.device.type
    if isinstance(given, dist.ProcessGroup):
        return DeviceMesh.from_group(given, kind, mesh_dim_names=("shard",)), given
    if given.get_coordinate() is None:
        raise ConfigError(
            f"Rank {world.rank} is not in mesh. Call wrap() only on the mesh's ranks."
        )
    if given.ndim == 1:
        return _given_ranks(given.get_group(), world)
    if given.ndim > 2:
        raise ConfigError(
            f"mesh must be (shard) or (replicate, shard), not {given.ndim}-dimensional."
        )
    ranks = sorted(given.mesh.flatten().tolist())
    group = (
        dist.group.WORLD
        if len(ranks) == world.size
        else dist.new_group(ranks, use_local_synchronization=True)
    )
    names = ("replicate", "shard")
    return DeviceMesh.from_group(
        given.get_all_groups(), kind, given.mesh, mesh_dim_names=names
    ), group  # type: ignore[return-value]
