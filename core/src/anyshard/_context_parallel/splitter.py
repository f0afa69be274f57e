"""Carries out a `ContextPlan`: splits and joins tensors at its points during a wrapped call."""

from __future__ import annotations

import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from anyshard._context_parallel import exchange
from anyshard._context_parallel.attention import ExactAttention
from anyshard._errors import ConfigError, UnsupportedError, listing
from anyshard._patching import around_forward, eager, open_stack
from anyshard._plan.config import ContextPlan
from anyshard._shards.names import ModelMap
from anyshard._training.watcher import in_backward

# These mix positions in ways that an exchange around attention does not cover.
_MIXERS = (nn.MultiheadAttention, nn.RNNBase, nn.Conv1d)


class _Point(NamedTuple):
    name: str
    target: str
    change: Callable[[torch.Tensor], torch.Tensor]


class Splitter:
    def __init__(self, model: ModelMap, plan: ContextPlan, group: dist.ProcessGroup) -> None:
        """Check the plan against the model, which is not changed yet."""
        self._model, self._group = model, group
        self._points: dict[nn.Module, list[_Point]] = defaultdict(list)
        self._lengths: list[int] | None = None
        self._running = self._is_split = False
        self._mode = ExactAttention(group, lambda: self._lengths if self._is_split else None)
        self._mode_on = False
        for points, change in ((plan.split, self._split), (plan.gather, self._join)):
            for name, dim in points.items():
                path, _, target = name.rpartition(":")
                self._check_point(name, path, target)
                self._points[model.modules[path]].append(
                    _Point(name, target, partial(change, name, dim))
                )
        if mixers := [
            path for path, module in model.modules.items() if isinstance(module, _MIXERS)
        ]:
            raise UnsupportedError(
                f"{listing(mixers)} would see only a part of the sequence. Context parallelism "
                "covers models that mix positions by calling scaled_dot_product_attention."
            )

    def _check_point(self, name: str, path: str, target: str) -> None:
        if path not in self._model.modules:
            raise ConfigError(
                f"context_plan: {name!r} names no module. The model has "
                f"{listing(self._model.modules, 12)}."
            )
        parameters = inspect.signature(self._model.modules[path].forward).parameters
        open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        if target.partition(".")[0] != "output" and target not in parameters and not open_ended:
            raise ConfigError(
                f"context_plan: {name!r} must end in 'output' or one of {listing(parameters)}."
            )

    def install(self) -> ExitStack:
        """Hook the model, until the result is closed."""
        hooks = ExitStack()
        for module in self._points:
            hooks.enter_context(module.register_forward_pre_hook(self._on_inputs, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(self._on_output))
        for module in dict.fromkeys(self._model.modules.values()):
            if module._modules:
                hooks.enter_context(around_forward(module, self._on_recompute))
        return hooks

    def __deepcopy__(self, memo: Any) -> Splitter:
        """A copy of the model keeps our hooks, which do nothing outside a wrapped call."""
        return self

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        self._running, self._is_split, self._lengths = True, False, None
        self._mode.calls = 0
        try:
            with self._intercepting():
                yield
        finally:
            self._running = False
        if self._lengths is None:
            raise ConfigError("No tensor reached a split point of context_plan. Check its names.")
        if not self._mode.calls:
            raise UnsupportedError(
                "The model never called scaled_dot_product_attention, so its attention saw only a "
                "part of the sequence. In transformers, use attn_implementation='sdpa'."
            )

    def recomputing(self) -> AbstractContextManager[None]:
        """Called in a checkpointed forward; gives the context for running it again."""
        return self._as_before(self._lengths, self._is_split)

    @contextmanager
    def _as_before(self, lengths: list[int] | None, is_split: bool) -> Iterator[None]:
        self._lengths, self._is_split = lengths, is_split
        with self._intercepting():
            yield

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        self._mode_on = True
        try:
            with self._mode:
                yield
        finally:
            self._mode_on = False

    @eager
    def _on_recompute(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """For checkpointing that the model does by itself, which reruns its latest forward."""
        stack = open_stack(module)
        if in_backward() and not self._mode_on and self._lengths is not None:
            stack.enter_context(self._as_before(self._lengths, True))

    def _split(self, name: str, dim: int, tensor: torch.Tensor) -> torch.Tensor:
        ranks, total = self._group.size(), tensor.shape[dim]
        if total < 2 * ranks:
            raise ConfigError(
                f"{name!r} has {total} positions; context={ranks} needs at least {2 * ranks}."
            )
        lengths = exchange.part_lengths(total, ranks)
        if self._lengths not in (None, lengths):
            raise ConfigError(
                f"{name!r} has {total} positions along dimension {dim}, but an earlier split had "
                f"{sum(self._lengths or ())}. Split each tensor once, along its sequence."
            )
        self._lengths, self._is_split = lengths, True
        rank = self._group.rank()
        return tensor.narrow(dim, sum(lengths[:rank]), lengths[rank])

    def _join(self, name: str, dim: int, tensor: torch.Tensor) -> torch.Tensor:
        if self._lengths is None or tensor.shape[dim] != self._lengths[self._group.rank()]:
            raise ConfigError(
                f"{name!r} is {tuple(tensor.shape)}: not split along dimension {dim}."
            )
        self._is_split = False
        return exchange.gather(tensor, self._group, dim, self._lengths)

    def _active_points(self, module: nn.Module, *, outputs: bool) -> list[_Point]:
        points = self._points.get(module, []) if self._running or in_backward() else []
        return [
            point for point in points if (point.target.partition(".")[0] == "output") == outputs
        ]

    @eager
    def _on_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        args, kwargs = list(args), dict(kwargs)
        names = list(inspect.signature(type(module).forward).parameters)[1 : 1 + len(args)]
        for point in self._active_points(module, outputs=False):
            if point.target in kwargs:
                kwargs[point.target] = _mapped(kwargs[point.target], point.change)
            elif point.target in names:
                index = names.index(point.target)
                args[index] = _mapped(args[index], point.change)
        return tuple(args), kwargs

    @eager
    def _on_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        for point in self._active_points(module, outputs=True):
            output = _changed_at(output, point.target.split(".")[1:], point)
        return output


def _mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(_mapped(item, change) for item in value)
    if value is not None:
        raise ConfigError(
            f"context_plan points at a {type(value).__name__}. Name a tensor in it: 'output.key'."
        )
    return None


def _changed_at(value: Any, keys: list[str], point: _Point) -> Any:
    if not keys:
        return _mapped(value, point.change)
    key, *rest = keys
    if isinstance(value, dict) and key in value:
        value[key] = _changed_at(value[key], rest, point)
        return value
    if type(value) in (tuple, list) and key.isdigit():
        return type(value)(
            _changed_at(item, rest, point) if i == int(key) else item
            for i, item in enumerate(value)
        )
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and hasattr(value, key):
        return dataclasses.replace(value, **{key: _changed_at(getattr(value, key), rest, point)})
    raise ConfigError(
        f"context_plan: {point.name!r} is not in the {type(value).__name__} that was returned."
    )
