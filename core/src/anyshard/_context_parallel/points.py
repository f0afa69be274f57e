"""The points of a plan: which tensors of which modules are split or gathered."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard._errors import ConfigError, listing
from anyshard._plan.config import ContextPlan


class Point(NamedTuple):
    name: str
    module: nn.Module
    target: str
    """An argument's name or `output`, then any keys, joined by dots."""
    dim: int
    splits: bool
    ndim: int | None = None
    """If given, a tensor with another number of dimensions is left alone."""

    @property
    def argument(self) -> str:
        return self.target.partition(".")[0]

    def changed(self, value: Any, change: Callable[[Point, torch.Tensor], torch.Tensor]) -> Any:
        """The argument or output, with `change` applied to this point's tensors in it."""
        return _changed(value, self.target.split(".")[1:], self, change)


def of_plan(plan: ContextPlan, modules: Mapping[str, nn.Module]) -> list[Point]:
    points = []
    for dims, splits in ((plan.split, True), (plan.gather, False)):
        for name, dim in dims.items():
            pattern, _, target = name.rpartition(":")
            paths = matching(pattern, modules)
            if not paths:
                raise ConfigError(
                    f"context_plan: {name!r} names no module. The model has {listing(modules, 12)}."
                )
            points += [Point(name, modules[path], target, dim, splits) for path in paths]
    for point in points:
        parameters = inspect.signature(point.module.forward).parameters
        open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        if point.argument not in ("output", *parameters) and not open_ended:
            raise ConfigError(
                f"context_plan: {point.name!r} must end in 'output' or one of "
                f"{listing(parameters)}."
            )
    return points


def matching(pattern: str, paths: Iterable[str]) -> list[str]:
    """A `*` stands for one name, and does not reach past a dot."""
    if "*" not in pattern:
        return [pattern] if pattern in paths else []
    depth = pattern.count(".")
    return [path for path in paths if path.count(".") == depth and fnmatchcase(path, pattern)]


def _changed(value: Any, keys: list[str], point: Point, change: Callable[..., Any]) -> Any:
    if value is None:
        return None
    if isinstance(value, torch.Tensor) and keys in ([], ["0"]):
        return change(point, value) if point.ndim in (None, value.ndim) else value
    key, rest = (keys[0], keys[1:]) if keys else (None, [])
    if type(value) in (tuple, list) and (key is None or key.isdigit()):
        return type(value)(
            _changed(item, rest, point, change) if key in (None, str(index)) else item
            for index, item in enumerate(value)
        )
    if key is None:
        raise ConfigError(
            f"context_plan points at a {type(value).__name__}. Name a tensor in it: 'output.key'."
        )
    if isinstance(value, dict) and key in value:
        # An argument's dict is the caller's, who may pass it again.
        value = value if point.argument == "output" else dict(value)
        value[key] = _changed(value[key], rest, point, change)
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and hasattr(value, key):
        inner = _changed(getattr(value, key), rest, point, change)
        return dataclasses.replace(value, **{key: inner})
    raise ConfigError(f"context_plan: {point.name!r} is not in the {type(value).__name__} there.")
