"""The settings of `wrap`, validated."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, TypeAlias, TypedDict

import attrs
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard._errors import ConfigError, is_number, listing, require, require_count
from anyshard._shards.dtypes import SHORT_NAMES, as_float_dtype

ModuleClasses: TypeAlias = type[nn.Module] | Iterable[type[nn.Module]]
ModulePredicate: TypeAlias = Callable[[nn.Module], bool]


def _as_classes(value: ModuleClasses) -> tuple[type[nn.Module], ...]:
    classes: tuple[Any, ...] = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(isinstance(item, type) and issubclass(item, nn.Module) for item in classes):
        raise ConfigError(f"Expected classes of nn.Module, such as [Block], not {value!r}.")
    return classes


@attrs.frozen
class Precision:
    """Mixed precision in detail. `Precision("bf16")` is what `precision="bf16"` means."""

    compute: torch.dtype | None = attrs.field(default=None, converter=as_float_dtype)
    reduce: torch.dtype | None = attrs.field(default=torch.float32, converter=as_float_dtype)
    buffer: torch.dtype | None = attrs.field(default=None, converter=as_float_dtype)
    master: torch.dtype | None = attrs.field(default=torch.float32, converter=as_float_dtype)
    keep_fp32: tuple[type[nn.Module], ...] = attrs.field(default=(), converter=_as_classes)

    def __attrs_post_init__(self) -> None:
        for role in ("compute", "reduce", "master"):
            dtype = getattr(self, role)
            require(
                dtype in (None, *SHORT_NAMES.values()),
                role,
                f"one of {listing(SHORT_NAMES)}",
                dtype,
            )
        if self.master == torch.float16:
            raise ConfigError("fp16 masters lose small updates. Use master='bf16' or 'fp32'.")
        if self.master == torch.bfloat16 and self.compute != torch.bfloat16:
            raise ConfigError("master='bf16' needs compute='bf16'.")

    @property
    def mixed(self) -> bool:
        """Whether forward runs in a 16-bit dtype."""
        return self.compute in (torch.bfloat16, torch.float16)


@attrs.frozen
class SizePolicy:
    """Makes a unit of each module with `min_params` parameters that no unit below it has taken.

    Classes in `leaves` are never split; classes in `exclude` are never units themselves.
    """

    min_params: int
    leaves: tuple[type[nn.Module], ...] = attrs.field(default=(), converter=_as_classes)
    exclude: tuple[type[nn.Module], ...] = attrs.field(default=(), converter=_as_classes)

    def __attrs_post_init__(self) -> None:
        require_count("min_params", self.min_params)


@attrs.frozen
class ContextPlan:
    """Where tensors are split along the sequence and where they are joined again.

    Both map a point to the sequence dimension there. A point is `"module.path:argument"`,
    `"module.path:output"` or `"module.path:output.key"`; the root module needs no `"path:"`.
    """

    split: Mapping[str, int]
    gather: Mapping[str, int] = attrs.field(factory=dict)

    def __attrs_post_init__(self) -> None:
        for role, points in (("split", self.split), ("gather", self.gather)):
            holds = isinstance(points, Mapping) and all(
                isinstance(point, str) and isinstance(dim, int) for point, dim in points.items()
            )
            require(holds, role, "a dict such as {'tokens': 1}", points)
        require(bool(self.split), "split", "a dict with at least one point", self.split)


def _as_precision(value: str | torch.dtype | Precision | None) -> Precision:
    if isinstance(value, Precision):
        return value
    if value is None:
        return Precision(reduce=None, master=None)
    known = isinstance(value, str | torch.dtype) and value in (*SHORT_NAMES, *SHORT_NAMES.values())
    require(known, "precision", f"None, {listing(SHORT_NAMES)} or an anyshard.Precision", value)
    return Precision(value)


def _as_selector(value: Any) -> Any:
    """Normalise classes to a tuple; leave predicates, policies and flags."""
    if value is None or isinstance(value, bool | SizePolicy):
        return value
    is_predicate = callable(value) and not isinstance(value, type | nn.Module)
    return value if is_predicate else _as_classes(value)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    single = isinstance(value, str | nn.Module | torch.Tensor) or not isinstance(value, Iterable)
    return (value,) if single else tuple(value)


def _as_options(value: Mapping[str, Any] | None) -> Mapping[str, Any]:
    require(value is None or isinstance(value, Mapping), "options", "a dict", value)
    return MappingProxyType(dict(value or {}))


@attrs.frozen(kw_only=True)
class WrapConfig:
    """The settings of `wrap`; docs/api.md describes each."""

    precision: Precision = attrs.field(default=None, converter=_as_precision)
    units: tuple[type[nn.Module], ...] | ModulePredicate | SizePolicy | None = attrs.field(
        default=None, converter=_as_selector
    )
    reshard_after_forward: bool | None = None
    cpu_offload: bool = False
    bucket_mb: float | None = None
    checkpoint_activations: bool | tuple[type[nn.Module], ...] | ModulePredicate | SizePolicy = (
        attrs.field(default=False, converter=_as_selector)
    )
    mesh: DeviceMesh | dist.ProcessGroup | None = None
    methods: Sequence[str] = attrs.field(default=(), converter=_as_tuple)
    ignore: Sequence[nn.Module | nn.Parameter] = attrs.field(default=(), converter=_as_tuple)
    dynamic: bool = False
    weights: str | os.PathLike[str] | None = None
    options: Mapping[str, Any] = attrs.field(default=None, converter=_as_options)
    context_plan: ContextPlan | None = None
    tensor_plan: Mapping[str, Any] | None = None
    sync_batchnorm: bool = False

    def __attrs_post_init__(self) -> None:
        kinds: dict[str, tuple[Any, str]] = {
            "reshard_after_forward": (bool | None, "True, False or None"),
            "cpu_offload": (bool, "True or False"),
            "dynamic": (bool, "True or False"),
            "sync_batchnorm": (bool, "True or False"),
            "mesh": (
                (DeviceMesh, dist.ProcessGroup, type(None)),
                "a DeviceMesh or ProcessGroup that this rank belongs to",
            ),
            "weights": (str | os.PathLike | None, "a path"),
            "context_plan": (ContextPlan | None, "an anyshard.ContextPlan"),
            "tensor_plan": (Mapping | None, "a dict from module paths to parallel styles"),
        }
        for setting, (kind, expected) in kinds.items():
            value = getattr(self, setting)
            require(isinstance(value, kind), setting, expected, value)
        size = self.bucket_mb
        sized = size is None or (is_number(size) and 0 < size < math.inf)
        require(sized, "bucket_mb", "a positive number", size)
        units = self.units
        require(not isinstance(units, bool), "units", "classes, a predicate or a SizePolicy", units)
        for method in self.methods:
            require(isinstance(method, str), "Each of methods", "a name", method)
        for item in self.ignore:
            holds = isinstance(item, nn.Module | nn.Parameter)
            require(holds, "Each of ignore", "a module or parameter of the model", item)


class WrapSettings(TypedDict, total=False):
    """What `wrap` takes for each field of `WrapConfig`, for editors and type checkers."""

    precision: Literal["fp32", "bf16", "fp16"] | torch.dtype | Precision | None
    units: ModuleClasses | ModulePredicate | SizePolicy | None
    reshard_after_forward: bool | None
    cpu_offload: bool
    bucket_mb: float | None
    checkpoint_activations: bool | ModuleClasses | ModulePredicate | SizePolicy | None
    mesh: DeviceMesh | dist.ProcessGroup | None
    methods: str | Iterable[str] | None
    ignore: nn.Module | nn.Parameter | Iterable[nn.Module | nn.Parameter] | None
    dynamic: bool
    weights: str | os.PathLike[str] | None
    options: Mapping[str, Any] | None
    context_plan: ContextPlan | None
    tensor_plan: Mapping[str, Any] | None
    sync_batchnorm: bool


def parse_settings(settings: Mapping[str, Any]) -> WrapConfig:
    valid = attrs.fields_dict(WrapConfig)
    if unknown := [name for name in settings if name not in valid]:
        raise ConfigError(f"Unknown setting {listing(unknown)}. Valid are: {', '.join(valid)}.")
    return WrapConfig(**settings)
