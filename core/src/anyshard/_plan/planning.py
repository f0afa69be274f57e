"""Checks the settings of `wrap` against a model and a backend, and works out a plan.

It needs no process group and no device, and changes nothing.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import nn

from anyshard._errors import ConfigError, UnsupportedError, listing, nearest
from anyshard._plan import precision, selection, units
from anyshard._plan.config import WrapConfig
from anyshard._plugins.declarations import Backend
from anyshard._shards.dtypes import HALF
from anyshard._shards.names import ModelMap
from anyshard._shards.quantized import is_quantized


@attrs.frozen(kw_only=True)
class StaticPlan:
    """What follows from a model's structure and the settings. It holds no module or tensor."""

    shapes: Mapping[str, torch.Size]
    master_dtypes: Mapping[str, torch.dtype]
    compute_dtypes: Mapping[str, torch.dtype]
    ignored: frozenset[str]
    unit_paths: tuple[str, ...]
    recomputed_paths: tuple[str, ...]
    mesh_axes: Mapping[str, tuple[str, ...]]
    """Each dimension of the backend's mesh, with the axes of the world that it spans."""
    is_stage: bool
    """Whether the model is one stage of a pipeline."""


def plan_model(
    model: ModelMap, backend: Backend, config: WrapConfig, axes: Mapping[str, int]
) -> StaticPlan:
    """`axes` has the size of each axis of the world."""
    is_stage = axes["pipeline"] > 1 and config.mesh is None
    _check_features(backend, config, is_stage)
    _check_axes(backend, config, axes)
    _check_tunings(backend, config)
    _check_model(model, backend, config)
    master_dtypes, compute_dtypes = precision.parameter_dtypes(model, config.precision)
    return StaticPlan(
        shapes={name: model.parameter(name).shape for name in model.slots},
        master_dtypes=master_dtypes,
        compute_dtypes=compute_dtypes,
        ignored=_ignored(model, config),
        unit_paths=tuple(units.unit_paths(model, config)),
        recomputed_paths=tuple(units.recomputed_paths(model, config)),
        mesh_axes=_mesh_axes(config, axes),
        is_stage=is_stage,
    )


def _mesh_axes(config: WrapConfig, axes: Mapping[str, int]) -> dict[str, tuple[str, ...]]:
    """Ranks of an axis that the model has no plan for hold more shards of the same batch."""
    replicate = {"replicate": ("replicate",)} if axes["replicate"] > 1 else {}
    if config.tensor_plan is not None and axes["tensor"] > 1:
        return {**replicate, "shard": ("shard", "context"), "tensor": ("tensor",)}
    return {**replicate, "shard": ("shard", "context", "tensor")}


def _check_features(backend: Backend, config: WrapConfig, is_stage: bool) -> None:
    asked = {
        "dynamic": config.dynamic,
        "pipeline": is_stage,
        "reduce_dtype": config.precision.reduce in HALF,
        "tensor_plan": config.tensor_plan is not None,
    }
    for feature, reason in backend.lacks.items():
        if asked.get(feature):
            raise UnsupportedError(f"The backend {backend.name} lacks {feature}: {reason}.")
    if is_stage and config.precision.compute == torch.float16:
        raise UnsupportedError("A pipeline schedule runs backward unscaled, so use bf16, not fp16.")


def _check_axes(backend: Backend, config: WrapConfig, axes: Mapping[str, int]) -> None:
    for axis, plan in (("context", config.context_plan), ("tensor", config.tensor_plan)):
        if plan is None or plan is False:
            continue
        if axes[axis] == 1:
            warnings.warn(f"{axis}_plan has no effect without init({axis}=N).", stacklevel=4)
        elif config.mesh is not None or not backend.communicates:
            raise UnsupportedError(f"{axis}_plan needs the world's own mesh and an engine on it.")


def _check_tunings(backend: Backend, config: WrapConfig) -> None:
    defaults = WrapConfig()
    idle = [name for name in backend.ignores if getattr(config, name) != getattr(defaults, name)]
    if "options" in idle and backend.communicates:
        raise ConfigError(f"{backend.name} takes no options; got {listing(config.options)}.")
    if idle:
        warnings.warn(f"{listing(idle)}: no effect on the backend {backend.name}.", stacklevel=4)


def _check_model(model: ModelMap, backend: Backend, config: WrapConfig) -> None:
    missing = [name for name in config.methods if not callable(getattr(model.root, name, None))]
    if missing:
        raise ConfigError(
            f"methods: {type(model.root).__name__} has no method {listing(missing)}."
            + nearest(missing[0], dir(type(model.root)))
        )
    parameters = {name: model.parameter(name) for name in model.slots}
    if lazy := [name for name, p in parameters.items() if nn.parameter.is_lazy(p)]:
        raise ConfigError(f"{listing(lazy)} has no shape yet. Run one forward before wrap().")
    blank = [name for name, tensor in (parameters | model.buffers()).items() if tensor.is_meta]
    if blank and config.weights is None:
        raise ConfigError(f"{listing(blank)} is on the meta device. Pass wrap(weights=PATH).")
    for path, module in model.modules.items():
        if backend.communicates and _differs_by_rank(module):
            raise UnsupportedError(
                f"{path!r} has sparse gradients or renormalises the rows that its rank reads. "
                "Build it with sparse=False and max_norm=None."
            )


def _differs_by_rank(module: nn.Module) -> bool:
    if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return False
    return module.max_norm is not None or (module.sparse and module.weight.requires_grad)


def _ignored(model: ModelMap, config: WrapConfig) -> frozenset[str]:
    names = {id(model.parameter(name)): name for name in model.slots}
    ignored = {name for name in model.slots if is_quantized(model.parameter(name))}
    for item in (found for given in config.ignore for found in _resolved(model, given)):
        known = model.path_of(item) if isinstance(item, nn.Module) else names.get(id(item))
        if known is None:
            raise ConfigError(f"ignore has a {type(item).__name__} that is not part of this model.")
        parameters = item.parameters() if isinstance(item, nn.Module) else [item]
        ignored.update(names[id(parameter)] for parameter in parameters)
    return frozenset(ignored)


def _resolved(model: ModelMap, given: Any) -> list[nn.Module | nn.Parameter]:
    if not isinstance(given, str | type):
        return [given]
    keys = selection.paths_matching(model.aliases, given) if isinstance(given, str) else []
    parameters = [model.parameter(model.aliases[key]) for key in keys]
    modules = selection.modules_matching(model, given)
    if isinstance(given, str) and not (parameters or modules):
        raise selection.no_match(given, "ignore", model, model.aliases)
    return [*parameters, *modules]
