"""One call of a wrapped model, and of each unit in it."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard._errors import AnyshardError, StateError
from anyshard._facade.session import Session
from anyshard._proxies.weights import Weights
from anyshard._shards.names import ancestors
from anyshard._training import double_backward, outputs, side_outputs
from anyshard._training.gradient_hooks import OutputHooks, ParameterHooks
from anyshard._training.lockstep import Lockstep
from anyshard._training.plan import Plan
from anyshard._training.step_sync import StepSync
from anyshard._training.thawing import Thawed
from anyshard._training.watcher import differentiable_tensors, in_backward, weakly


class _WithSideOutputs(NamedTuple):
    """What the engine sees a unit return."""

    output: Any
    side: list[torch.Tensor]


class _Start(NamedTuple):
    sequence_number: int
    side_outputs: int
    arguments: Any


class ForwardPass:
    def __init__(
        self,
        session: Session,
        plan: Plan,
        weights: Weights,
        lockstep: Lockstep,
        sync: StepSync,
        output_hooks: OutputHooks,
        parameter_hooks: ParameterHooks,
        thawed: Thawed,
    ) -> None:
        self._thawed = thawed
        self._session, self._weights, self._lockstep = weakref.proxy(session), weights, lockstep
        self._sync, self._output_hooks, self._parameter_hooks = sync, output_hooks, parameter_hooks
        self._sharded, self._dynamic = session.backend.sharded, plan.config.dynamic
        self.units = plan._units if self._sharded else []
        self._root = len(weights.slots.groups) - 1
        self.calls_open = 0
        self._lock = threading.RLock()
        self._starts: dict[int, _Start] = {}
        self._side: list[torch.Tensor] = []
        self._seen_by_hooks: list[Any] = []
        self._listened: set[nn.Module] = set()
        self.hooks = ExitStack()
        inner = {unit.module for unit in self.units}
        tops = [unit.module for unit in self.units] or [plan.model.root]
        self._own_modules = [list(_modules_within(module, inner)) for module in tops]
        shapes = plan._static.shapes
        self._sizes = [sum(math.prod(shapes[name]) for name in u.names) for u in self.units]
        self.follow_trainable()

    def follow_trainable(self) -> None:
        session, trainable = self._session, self._session.trainable()
        self._trainable = [session.parameters[name] for name in trainable]
        self._trainable_in = [
            [session.parameters[name] for name in unit.names if name in trainable]
            for unit in self.units
        ]

    @property
    def trains(self) -> bool:
        """Whether any parameter requires a gradient now."""
        return any(parameter.requires_grad for parameter in self._trainable)

    @contextmanager
    def call(self, what: str, arguments: object) -> Iterator[None]:
        if self._sharded and not self._lock.acquire(blocking=False):
            raise StateError(
                f"Another thread is in this model's forward, and {self._session.backend.name} has "
                "one set of gathered weights. Call it from one thread, or use an unsharded backend."
            )
        with ExitStack() as stack:
            if self._sharded:
                stack.callback(self._lock.release)
            if not self.calls_open:
                stack.enter_context(self._outermost(what, arguments))
            self.calls_open += 1
            try:
                yield
            finally:
                self.calls_open -= 1

    @contextmanager
    def _outermost(self, what: str, arguments: object) -> Iterator[None]:
        weights, trains = self._weights, torch.is_grad_enabled()
        if self._sharded:
            weights.require_in_place()
            phase = f"{what} {'with' if trains else 'without'} gradients"
            self._lockstep.announce_forward(phase, trains=trains and self.trains)
            weights.wholes.clear()
        weights.before_gather()
        weights.slots.enter(self._root)
        try:
            if not self.units:
                self._begin(self._root, arguments)
            with self._lockstep.explaining():
                yield
            if self._sharded:
                self._lockstep.announce_in_forward("the end of forward")
        except Exception as error:
            if trains and not isinstance(error, AnyshardError):
                self._sync.batches.add(1)
            raise
        finally:
            weights.end_forward()
            # The engine frees units after `autograd.grad` in forward, when they are covered.
            for group in weights.slots.groups if self.units else ():
                group.cover_again()
            weights.slots.leave_all()
            self._starts.clear()
            self._side, self._seen_by_hooks = [], []

    def before_engine(self, index: int, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The unit is called, and the engine has yet to gather it."""
        phase = f"the forward of a unit of {self._sizes[index]} elements"
        # In a recomputation too, or autograd would save other tensors than it did the first time.
        if torch.is_grad_enabled() and self._session.peers.size > 1:
            unit_trains = any(p.requires_grad for p in self._trainable_in[index])
            if unit_trains or (self._dynamic and self.trains):
                args, kwargs = _with_a_differentiable_input(args, kwargs)
            elif differentiable_tensors((args, kwargs)):
                phase += " whose input needs a gradient"
        if not in_backward():
            self._lockstep.announce_in_forward(phase)
        self._weights.before_gather()
        self._weights.slots.enter(index)
        return args, kwargs

    def enter_unit(self, index: int, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            self._parameter_hooks.add_gathered(self.units[index])
        if in_backward():
            return
        self._sync.units.add(index)
        for group in self._weights.slots.groups:
            group.cover_again()
        self._begin(index, (args, kwargs))

    def _begin(self, index: int, arguments: object) -> None:
        self._weights.begin_forward(index)
        if torch.is_grad_enabled() and self._session.backend.communicates:
            self._starts[index] = _Start(side_outputs.sequence_number(), len(self._side), arguments)
            self._listen_beside_hooks(index)

    def leave_unit(self, index: int, output: Any) -> Any:
        output, side = self._leave(index, output)
        output = outputs.without_views(output)
        if self._thawed.taken and not self._dynamic:
            self._thawed.reduce_when_reached(differentiable_tensors(output))
        # A hook cannot give back None.
        return _WithSideOutputs(output, side) if side and output is not None else output

    def after_engine(self, index: int, output: Any) -> Any:
        self._weights.slots.leave(index)
        return output.output if isinstance(output, _WithSideOutputs) else output

    def leave_model(self, output: Any) -> tuple[Any, list[torch.Tensor]]:
        """The output, and the tensors where backward may arrive."""
        side: list[torch.Tensor] = []
        if self._session.step_state.summoned is None:
            output, side = self._leave(self._root, output)
        return self._output_hooks.add(output, side)

    def _leave(self, index: int, output: Any) -> tuple[Any, list[torch.Tensor]]:
        """The output, safe to use once the engine has freed the weights; and the side outputs."""
        if self.units:
            self._weights.end_forward(index)
            weights = list(map(self._session.model.parameter, self.units[index].names))
            if torch.is_grad_enabled():
                double_backward.mark_gathered(index, weights)
            output = outputs.apart_from(weights, output)
        if (start := self._starts.pop(index, None)) is None:
            return output, []
        attributes = side_outputs.attributes(self._own_modules[index])
        places = [*attributes, start.arguments, *self._seen_by_hooks]
        self._side += side_outputs.made_since(start.sequence_number, places)
        return output, list({id(t): t for t in self._side[start.side_outputs :]}.values())

    def recomputing(self, path: str) -> AbstractContextManager[None]:
        """Enclose the second run of the module at `path`."""
        read, around = self._weights.read_by_others, {*ancestors(path), path}
        others = {
            index
            for index, unit in enumerate(self.units if read else ())
            if unit.path not in around and not read.isdisjoint(unit.names)
        }
        return self._weights.slots.covered(others)

    def _listen_beside_hooks(self, index: int) -> None:
        for module in self._own_modules[index]:
            if module not in self._listened and side_outputs.has_foreign_hook(module):
                self._listened.add(module)
                self.hooks.enter_context(module.register_forward_hook(_Listener(self)))

    def note_seen(self, args: Any, output: Any) -> None:
        if self._starts:
            self._seen_by_hooks += [args, output]


class _Listener:
    """Weak, and idle in a copy of the model."""

    def __init__(self, forward_pass: ForwardPass | None = None) -> None:
        self._note = None if forward_pass is None else weakly(forward_pass.note_seen)

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._note is not None:
            self._note(args, output)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Listener, ()


def _modules_within(module: nn.Module, units: set[nn.Module]) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if child not in units:
            yield from _modules_within(child, units)


def _with_a_differentiable_input(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Engines reduce a unit when its input gets a gradient, so that must happen on all ranks."""
    given = {**dict(enumerate(args)), **kwargs}
    floats = {k: v for k, v in given.items() if type(v) is torch.Tensor and v.is_floating_point()}
    if not floats or any(tensor.requires_grad for tensor in floats.values()):
        return args, kwargs
    if torch._C._are_functorch_transforms_active() or differentiable_tensors((args, kwargs)):
        return args, kwargs
    key, tensor = next(iter(floats.items()))
    given[key] = outputs.in_graph(tensor)
    return tuple(given[index] for index in range(len(args))), {name: given[name] for name in kwargs}
