"""The settings of `wrap`, validated."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from types import MappingProxyType
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

import attrs
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard._errors import ConfigError, is_number, listing, nearest, require
from anyshard._numbers import as_count, as_number
from anyshard._plan.selection import Selection, as_items, as_selection, is_module_class
from anyshard._shards.dtypes import HALF, SHORT_NAMES, as_float_dtype

T = TypeVar("T")
ModuleChoice: TypeAlias = type[nn.Module] | str | Iterable[type[nn.Module] | str]
ModulePredicate: TypeAlias = Callable[[nn.Module], bool]
_Ignored: TypeAlias = nn.Module | nn.Parameter | type[nn.Module] | str
PlainData: TypeAlias = Mapping[str, Any]


@attrs.frozen
class Precision:
    """Mixed precision in detail. `Precision("bf16")` is what `precision="bf16"` means."""

    compute: torch.dtype | None = attrs.field(default=None, converter=as_float_dtype)
    reduce: torch.dtype | None = attrs.field(default=torch.float32, converter=as_float_dtype)
    buffer: torch.dtype | None = attrs.field(default=None, converter=as_float_dtype)
    master: torch.dtype | None = attrs.field(default=torch.float32, converter=as_float_dtype)
    keep_fp32: Selection = attrs.field(default=(), converter=as_selection)

    def __attrs_post_init__(self) -> None:
        for role in ("compute", "reduce", "master"):
            dtype = getattr(self, role)
            require(
                dtype in (None, *SHORT_NAMES.values()),
                role,
                f"one of {listing(SHORT_NAMES)}",
                dtype,
            )
        if self.master in HALF and self.compute != self.master:
            name = next(name for name, dtype in SHORT_NAMES.items() if dtype == self.master)
            raise ConfigError(f"master={name!r} needs compute={name!r}.")

    @property
    def mixed(self) -> bool:
        """Whether forward runs in a 16-bit dtype."""
        return self.compute in (torch.bfloat16, torch.float16)


def _as_min_params(value: int | float | str) -> int:
    return as_count("min_params", value)


@attrs.frozen
class SizePolicy:
    """Makes a unit of each module with `min_params` parameters that no unit below it has taken.

    Classes in `leaves` are never split; classes in `exclude` are never units themselves.
    """

    min_params: int = attrs.field(converter=_as_min_params)
    leaves: Selection = attrs.field(default=(), converter=as_selection)
    exclude: Selection = attrs.field(default=(), converter=as_selection)


@attrs.frozen
class ContextPlan:
    """Where tensors are split along the sequence and where they are joined again.

    Both map a point to the sequence dimension there. A point is `"module.path:argument"`,
    `"module.path:output"` or `"module.path:output.key"`; the root module needs no `"path:"`.
    A `*` in a path stands for one name.
    """

    split: Mapping[str, int]
    gather: Mapping[str, int] = attrs.field(factory=dict)

    def __attrs_post_init__(self) -> None:
        for role, points in (("split", self.split), ("gather", self.gather)):
            holds = isinstance(points, Mapping) and all(
                isinstance(point, str) and isinstance(dim, Integral)
                for point, dim in points.items()
            )
            require(holds, role, "a dict such as {'tokens': 1}", points)
        require(bool(self.split), "split", "a dict with at least one point", self.split)


def _from_plain(kind: type[T], fields: PlainData, setting: str) -> T:
    """A settings class from a dict of its fields."""
    valid = attrs.fields_dict(kind)  # type: ignore[arg-type]
    for key in fields:
        if key not in valid:
            raise ConfigError(
                f"Unknown {setting} {key!r}.{nearest(key, valid)} Valid are: {', '.join(valid)}."
            )
    for key, field in valid.items():
        if field.default is attrs.NOTHING and key not in fields:
            raise ConfigError(f"A {kind.__name__} needs the key {key!r}, and {fields!r} lacks it.")
    return kind(**fields)


# With torch's names, Lightning's and accelerate's.
_PRECISIONS: dict[str, PlainData] = {
    **{name: {"compute": "fp32"} for name in ("fp32", "float32", "float", "32", "32-true")},
    **{name: {"compute": "bf16"} for name in ("bf16", "bfloat16", "bf16-mixed")},
    **{name: {"compute": "fp16"} for name in ("fp16", "float16", "half", "16", "16-mixed")},
    "bf16-true": {"compute": "bf16", "master": "bf16"},
    **{name: {"compute": "fp16", "master": "fp16"} for name in ("16-true", "fp16-true")},
    **{name: {"reduce": None, "master": None} for name in ("none", "no")},
}


def _as_precision(value: Any) -> Precision:
    if isinstance(value, Precision):
        return value
    if isinstance(value, Mapping):
        return _from_plain(Precision, value, "key of precision")
    # YAML reads `no` as False.
    name = "no" if value is False else str(value).strip().lower().removeprefix("torch.")
    if name not in _PRECISIONS:
        raise ConfigError(
            f"precision must be None, {listing(SHORT_NAMES)}, a dict or an anyshard.Precision, "
            f"not {value!r}.{nearest(name, _PRECISIONS)}"
        )
    return Precision(**_PRECISIONS[name])


def _as_selector(value: Any) -> Any:
    """Classes and names become a tuple, and a dict a size policy."""
    if value is None or isinstance(value, bool | SizePolicy):
        return value
    if isinstance(value, Mapping):
        return _from_plain(SizePolicy, value, "key of a size policy")
    is_predicate = callable(value) and not isinstance(value, type | nn.Module)
    return value if is_predicate else as_selection(value)


def _as_context_plan(value: Any) -> Any:
    is_plain = isinstance(value, Mapping)
    return _from_plain(ContextPlan, value, "key of context_plan") if is_plain else value


def _as_mesh(value: Any) -> Any:
    """A list of ranks, or of rows of ranks, becomes a tuple of rows."""
    if not isinstance(value, list | tuple | range | str):
        return value
    items = as_items(value)
    rows = items if all(isinstance(row, list | tuple | range) for row in items) else [items]
    mesh = tuple(tuple(as_count("A rank of mesh", rank, least=0) for rank in row) for row in rows)
    ranks = [rank for row in mesh for rank in row]
    holds = bool(ranks) and ranks == sorted(set(ranks)) and len(set(map(len, mesh))) == 1
    require(holds, "mesh", "ranks in rising order, or equal rows of them", value)
    return mesh


def _as_options(value: Mapping[str, Any] | None) -> Mapping[str, Any]:
    require(value is None or isinstance(value, Mapping), "options", "a dict", value)
    return MappingProxyType(_with_numbers(value or {}))


def _with_numbers(value: Any) -> Any:
    """YAML reads `5e8` as text."""
    if isinstance(value, Mapping):
        return {key: _with_numbers(item) for key, item in value.items()}
    return as_number(value)


@attrs.frozen(kw_only=True)
class WrapConfig:
    """The settings of `wrap`; docs/api.md describes each."""

    precision: Precision = attrs.field(default=None, converter=_as_precision)
    units: Selection | ModulePredicate | SizePolicy | None = attrs.field(
        default=None, converter=_as_selector
    )
    reshard_after_forward: bool | None = None
    cpu_offload: bool = False
    bucket_mb: float | None = attrs.field(default=None, converter=as_number)
    checkpoint_activations: bool | Selection | ModulePredicate | SizePolicy = attrs.field(
        default=False, converter=_as_selector
    )
    mesh: DeviceMesh | dist.ProcessGroup | tuple[tuple[int, ...], ...] | None = attrs.field(
        default=None, converter=_as_mesh
    )
    methods: Sequence[str] = attrs.field(default=(), converter=as_items)
    ignore: Sequence[_Ignored] = attrs.field(default=(), converter=as_items)
    dynamic: bool = False
    weights: str | os.PathLike[str] | None = None
    options: Mapping[str, Any] = attrs.field(default=None, converter=_as_options)
    context_plan: ContextPlan | Literal[False] | None = attrs.field(
        default=None, converter=_as_context_plan
    )
    tensor_plan: Mapping[str, Any] | None = None
    sync_batchnorm: bool = False

    @classmethod
    def parse(cls, settings: PlainData) -> WrapConfig:
        """As `WrapConfig(**settings)`, but an unknown key is refused with the nearest right one."""
        return _from_plain(cls, settings, "setting")

    def __attrs_post_init__(self) -> None:
        kinds: dict[str, tuple[Any, str]] = {
            "reshard_after_forward": (bool | None, "True, False or None"),
            "cpu_offload": (bool, "True or False"),
            "dynamic": (bool, "True or False"),
            "sync_batchnorm": (bool, "True or False"),
            "mesh": (
                (DeviceMesh, dist.ProcessGroup, tuple, type(None)),
                "a DeviceMesh, ProcessGroup or list of ranks that this rank belongs to",
            ),
            "weights": (str | os.PathLike | None, "a path"),
            "tensor_plan": (Mapping | None, "a dict from module paths to parallel styles"),
        }
        for setting, (kind, expected) in kinds.items():
            value = getattr(self, setting)
            require(isinstance(value, kind), setting, expected, value)
        plan = self.context_plan
        holds = plan is False or isinstance(plan, ContextPlan | None)
        require(holds, "context_plan", "a dict or an anyshard.ContextPlan, or False", plan)
        size = self.bucket_mb
        sized = size is None or (is_number(size) and 0 < size < math.inf)
        require(sized, "bucket_mb", "a positive number", size)
        units = self.units
        require(
            not isinstance(units, bool),
            "units",
            "classes, names, a predicate or a SizePolicy",
            units,
        )
        for method in self.methods:
            require(isinstance(method, str), "Each of methods", "a name", method)
        for item in self.ignore:
            holds = isinstance(item, nn.Module | nn.Parameter | str) or is_module_class(item)
            require(holds, "Each of ignore", "a module, parameter, class or name", item)


class WrapSettings(TypedDict, total=False):
    """What `wrap` takes for each field of `WrapConfig`, for editors and type checkers."""

    precision: (
        Literal["fp32", "bf16", "fp16"] | str | int | torch.dtype | Precision | PlainData | None
    )
    units: ModuleChoice | ModulePredicate | SizePolicy | PlainData | None
    reshard_after_forward: bool | None
    cpu_offload: bool
    bucket_mb: float | None
    checkpoint_activations: bool | ModuleChoice | ModulePredicate | SizePolicy | PlainData | None
    mesh: DeviceMesh | dist.ProcessGroup | Sequence[int] | Sequence[Sequence[int]] | None
    methods: str | Iterable[str] | None
    ignore: _Ignored | Iterable[_Ignored] | None
    dynamic: bool
    weights: str | os.PathLike[str] | None
    options: Mapping[str, Any] | None
    context_plan: ContextPlan | PlainData | Literal[False] | None
    tensor_plan: Mapping[str, Any] | None
    sync_batchnorm: bool
