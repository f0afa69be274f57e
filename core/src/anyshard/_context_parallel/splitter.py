"""Carries out a plan: splits and gathers tensors at its points during a wrapped call."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from anyshard._context_parallel import diffusers_models, replicas
from anyshard._context_parallel import layout as layouts
from anyshard._context_parallel.attention import ExactAttention
from anyshard._context_parallel.marks import LOST, Marks, Positions, along
from anyshard._context_parallel.points import Point, of_plan
from anyshard._context_parallel.tracking import Tracker
from anyshard._errors import ConfigError, UnsupportedError, listing
from anyshard._patching import around_forward, eager, open_stack, shadowed
from anyshard._plan.config import ContextPlan
from anyshard._shards.names import ModelMap
from anyshard._training.watcher import in_backward

# These mix positions in ways that an exchange around attention does not cover.
_MIXERS = (nn.MultiheadAttention, nn.RNNBase, nn.Conv1d)
_CHECKED_CALLS = 2
_OPT_OUT = "To run this model without the plan that it declares, wrap it with context_plan=False."


def splitter_for(
    model: ModelMap, plan: ContextPlan | None, group: dist.ProcessGroup, device: torch.device
) -> Splitter | None:
    """For the plan, or else for those that the model declares. The model is not changed yet."""
    if plan is not None:
        points = of_plan(plan, model.modules)
        _require_splittable(dict(model.modules))
        return Splitter(model, points, [], group, device)
    declared = {m: diffusers_models.declared_points(m) for m in model.modules.values()}
    owners = [module for module, points in declared.items() if points]
    try:
        for owner in owners:
            _require_splittable(dict(owner.named_modules()))
    except UnsupportedError as error:
        warnings.warn(f"The sequence is not split. {error}", stacklevel=3)
        return None
    points = [point for owner in owners for point in declared[owner]]
    return Splitter(model, points, owners, group, device) if owners else None


def _require_splittable(modules: dict[str, nn.Module]) -> None:
    diffusers_models.require_plain_attention(modules)
    if mixers := [path for path, module in modules.items() if isinstance(module, _MIXERS)]:
        raise UnsupportedError(
            f"{listing(mixers)} would see only a part of the sequence. Context parallelism "
            "covers models that mix positions by calling scaled_dot_product_attention."
        )


class _Progress(NamedTuple):
    """How far a forward pass has come, with sequences named by their lengths."""

    split: frozenset[int] = frozenset()
    too_short: frozenset[int] = frozenset()
    gathered: bool = False


class Splitter:
    def __init__(
        self,
        model: ModelMap,
        points: list[Point],
        owners: list[nn.Module],
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        """`owners` declared the points, which apply only inside their forward."""
        self._model, self._owners, self._group, self._device = model, owners, group, device
        inside = {module for owner in owners or [model.root] for module in owner.modules()}
        self._covered = {path: module for path, module in model.modules.items() if module in inside}
        self._points: dict[nn.Module, list[Point]] = defaultdict(list)
        for point in points:
            self._points[point.module].append(point)
        self._marks = Marks()
        self._attention = ExactAttention(self._marks, group, is_declared=bool(owners))
        self._mode = _Interception(self._attend, Tracker(self._marks, group).run)
        self._progress = _Progress()
        self._in_call = self._running = False
        self._latest: _Progress | None = None
        """The last forward that a backward may follow. None if it ran whole, as in summon."""
        self._unchecked_calls = _CHECKED_CALLS
        self._gathers = not all(point.splits for point in points)

    def install(self) -> ExitStack:
        """Hook the model, until the result is closed."""
        hooks = ExitStack()
        hooked = [module for module in self._points if module not in self._owners]
        # In this order, a recomputation is intercepted from before a point's inputs to its output.
        for module in hooked:
            hooks.enter_context(module.register_forward_hook(self._on_output))
        for module in dict.fromkeys(self._model.modules.values()):
            if module._modules or module in self._points:
                hooks.enter_context(around_forward(module, self._on_recompute))
        if not self._owners:
            root = self._model.root
            hooks.enter_context(root.register_forward_pre_hook(self._on_call, with_kwargs=True))
        for module in hooked:
            hooks.enter_context(module.register_forward_pre_hook(self._on_inputs, with_kwargs=True))
        # A PeftModel calls its model's `forward`, which runs no hook.
        for owner in self._owners:
            forward = functools.partial(self._run_owner, owner, vars(owner).get("forward"))
            vars(forward)["__signature__"] = inspect.signature(owner.forward)
            hooks.enter_context(shadowed(owner, "forward", forward))
        return hooks

    def __deepcopy__(self, memo: Any) -> Splitter:
        """A copy of the model keeps our hooks, which do nothing outside a wrapped call."""
        return self

    # A forward pass

    @contextmanager
    def wrapped_call(self) -> Iterator[None]:
        if self._owners:
            outer, self._in_call = self._in_call, True
            try:
                yield
            finally:
                self._in_call = outer
            return
        with self._forward_pass():
            yield
        if not self._progress.split:
            raise ConfigError("No tensor reached a split point of context_plan. Check its names.")

    def _run_owner(self, owner: nn.Module, own: Any, /, *args: Any, **kwargs: Any) -> Any:
        forward = own or functools.partial(type(owner).forward, owner)
        if owner not in self._owners:
            return forward(*args, **kwargs)
        context: AbstractContextManager[None]
        if self._mode.is_on:
            context = nullcontext()
        elif in_backward() and self._latest is not None:
            context = self._as_before(_Progress())
        elif self._in_call:
            context = self._forward_pass()
        else:
            self._note_whole_forward()
            return forward(*args, **kwargs)
        try:
            with context:
                args, kwargs = self._on_inputs(owner, *self._on_call(owner, args, kwargs))
                output = self._on_output(owner, args, forward(*args, **kwargs))
                self._require_gathered(output)
        except (ConfigError, UnsupportedError) as error:
            raise type(error)(f"{error} {_OPT_OUT}") from None
        except RuntimeError as error:
            if self._progress.split:
                error.add_note(f"The sequence was split over the context ranks. {_OPT_OUT}")
            raise
        return output

    @contextmanager
    def _forward_pass(self) -> Iterator[None]:
        random_state = self._begin()
        try:
            with self._intercepting():
                yield
        finally:
            self._running = False
        self._end(random_state)

    @eager
    def _begin(self) -> torch.Tensor:
        diffusers_models.require_plain_attention(self._covered)
        self._running = True
        self._attention.begin_forward()
        self._marks.forward += 1
        self._progress = _Progress()
        return replicas.generator_of(self._device).get_state()

    @eager
    def _end(self, random_state: torch.Tensor) -> None:
        if torch.is_grad_enabled():
            self._latest = self._progress
        if any(total % self._group.size() for total in self._progress.split):
            replicas.bring_in_step(replicas.generator_of(self._device), random_state)
        if self._progress.split and not self._attention.exchanges:
            raise UnsupportedError(
                "The model never called scaled_dot_product_attention on the split sequence, so its "
                "attention saw only a part of it. In transformers, use attn_implementation='sdpa', "
                "and in diffusers, the attention backend 'native'."
            )

    def _attend(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        sequences = frozenset() if self._progress.gathered else self._progress.split
        return self._attention(sequences, *args, **kwargs)

    @eager
    def _require_gathered(self, output: Any) -> None:
        if any(self._marks.find(leaf) is not None for leaf in tree_leaves(output)):
            raise UnsupportedError(
                "The model returns a tensor that its plan splits and does not gather. Give a "
                "context_plan with a gather point for it."
            )

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        if self._mode.is_on:
            yield
            return
        self._mode.is_on, self._marks.recomputing = True, not self._running
        try:
            with self._mode:
                yield
        finally:
            self._mode.is_on = self._marks.recomputing = False

    # Recomputation

    def recomputing(self) -> AbstractContextManager[None]:
        """Called in a checkpointed forward; gives the context for running it again."""
        return self._as_before(self._progress) if self._mode.is_on else nullcontext()

    @contextmanager
    def _as_before(self, progress: _Progress) -> Iterator[None]:
        self._progress = progress
        with self._intercepting():
            yield

    @eager
    def _on_recompute(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """For checkpointing that the model does by itself."""
        stack = open_stack(module)
        if in_backward() and not self._mode.is_on and self._latest is not None:
            stack.enter_context(self._as_before(self._latest._replace(gathered=False)))

    def _note_whole_forward(self) -> None:
        if torch.is_grad_enabled() and not in_backward():
            self._latest = None

    # The points

    @eager
    def _on_call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if module is not self._model.root and module not in self._owners:
            return args, kwargs
        if not self._mode.is_on:
            self._note_whole_forward()
            return args, kwargs
        if not self._gathers:
            # The loss is this rank's own, and so may be its labels.
            return args, kwargs
        if self._running and self._unchecked_calls:
            self._unchecked_calls -= 1
            problem = replicas.difference((args, dict(sorted(kwargs.items()))), self._group)
            if problem and self._owners:
                raise ConfigError(problem)
            if problem:
                warnings.warn(problem, stacklevel=1)
        whole = functools.partial(replicas.with_whole_gradient, group=self._group)
        return tuple(map(whole, args)), {name: whole(value) for name, value in kwargs.items()}

    @eager
    def _on_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        args, kwargs = list(args), dict(kwargs)
        names = _argument_names(type(module).forward)[: len(args)]
        for point in self._active_points(module, outputs=False):
            if point.argument in kwargs:
                kwargs[point.argument] = point.changed(kwargs[point.argument], self._change)
            elif point.argument in names:
                index = names.index(point.argument)
                args[index] = point.changed(args[index], self._change)
        return tuple(args), kwargs

    @eager
    def _on_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        for point in self._active_points(module, outputs=True):
            output = point.changed(output, self._change)
        return output

    def _active_points(self, module: nn.Module, *, outputs: bool) -> list[Point]:
        points = self._points.get(module, []) if self._mode.is_on else []
        return [point for point in points if (point.argument == "output") == outputs]

    def _change(self, point: Point, tensor: torch.Tensor) -> torch.Tensor:
        if not -tensor.ndim <= point.dim < tensor.ndim:
            raise ConfigError(f"{point.name!r} is {tuple(tensor.shape)}: no dimension {point.dim}.")
        return (self._split if point.splits else self._gather)(point, tensor)

    def _split(self, point: Point, tensor: torch.Tensor) -> torch.Tensor:
        ranks, total, progress = self._group.size(), tensor.shape[point.dim], self._progress
        found = self._marks.find(tensor)
        if found is not None and found.layout:
            raise ConfigError(
                f"{point.name!r} comes from an earlier split. Split each tensor once, along its "
                "sequence."
            )
        if total < 2 * ranks:
            if not self._owners:
                raise ConfigError(
                    f"{point.name!r} has {total} positions; context={ranks} needs at least "
                    f"{2 * ranks}."
                )
            self._progress = progress._replace(too_short=progress.too_short | {total})
            return tensor
        self._progress = progress._replace(split=progress.split | {total}, gathered=False)
        layout = layouts.split(total, self._group)
        part = layouts.take_part(tensor, point.dim, layout, self._group)
        self._marks.put(part, Positions(point.dim % part.ndim, layout))
        return part

    def _gather(self, point: Point, tensor: torch.Tensor) -> torch.Tensor:
        progress, length = self._progress, tensor.shape[point.dim]
        found = self._marks.find(tensor)
        if found is None and (
            length in progress.too_short or (self._owners and not progress.split)
        ):
            return tensor
        layout = along(tensor, found, point.dim)
        if found in (None, LOST) and len(progress.split) == 1:
            # The plan says that it is split here, and there is only one sequence.
            layout = layouts.split(min(progress.split), self._group)
        if layout is None or length != layouts.local_length(layout):
            raise ConfigError(
                f"{point.name!r} is {tuple(tensor.shape)}: not split along dimension {point.dim}. "
                "Gather it before its positions are sliced or reshaped."
            )
        self._progress = progress._replace(gathered=True)
        whole = layouts.make_whole(tensor, point.dim, layout, self._group)
        self._marks.remove(whole)
        return whole


class _Interception(TorchFunctionMode):
    """Sees every operation of the model, however it imported the function."""

    def __init__(self, attend: Callable[..., Any], track: Callable[..., Any]) -> None:
        super().__init__()
        self._attend, self._track = attend, track
        self.is_on = False

    @eager
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Marks cannot be followed through a compiled graph, so each operation breaks it."""
        kwargs = kwargs or {}
        if not self.is_on:
            return func(*args, **kwargs)
        # After a graph break, torch leaves the mode on for our own operations too.
        self.is_on = False
        try:
            if func is scaled_dot_product_attention:
                return self._attend(*args, **kwargs)
            return self._track(func, args, kwargs)
        finally:
            self.is_on = True


@functools.cache
def _argument_names(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]
