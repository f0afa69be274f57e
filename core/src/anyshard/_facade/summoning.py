"""Puts whole parameters into the user's module while the engine stands aside."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import attrs
import torch
from torch import nn

from anyshard._errors import ConfigError, StateError, listing, require_choice, require_flags
from anyshard._facade.session import Session
from anyshard._facade.view import ModelView
from anyshard._patching import around_forward, hooks_suspended, open_stack, replaced, shadowed
from anyshard._shards.layouts import parameter_like
from anyshard._shards.shard import Shard, fill_from
from anyshard._shards.showing import CALL, Place, can_hold, in_slots, refuse_absent
from anyshard._shards.whole_gradients import SummonedGradients


class Summoned:
    """The state of the open summons of one module."""

    def __init__(self, session: Session, place: Place) -> None:
        self.session, self.place, self.device = session, place, place.device
        self.shown: dict[str, bool] = {}
        """The parameters that are whole now, and whether in master precision."""
        self.compute = False
        self.with_grads: set[str] = set()
        session.hooks.reshard(engine=session.engine)
        self._at_rest = session.at_rest
        self._trainable = set(session.trainable())

    def shards(self) -> dict[str, Shard]:
        if self.shown and self.place.rank0_only:
            raise StateError(f"Save outside {CALL}(rank0_only=True), or through what it yields.")
        views = dict(self._at_rest)
        for name, is_master in self.shown.items():
            if is_master:
                whole = self._current(name)
                piece = views[name].region.cut(whole)
                views[name] = attrs.evolve(views[name], data=piece, whole=whole)
        return views

    @contextmanager
    def showing(self, names: Collection[str], *, writeback: bool, compute: bool) -> Iterator[None]:
        session = self.session
        if writeback and not all(self.shown.get(name, True) for name in names):
            raise StateError(f"{CALL} cannot write back inside one with dtype='compute'.")
        views = self.shards()
        # Where the whole tensor is at hand, edits can go straight into it.
        at_hand = {n: w.data for n in names if writeback and (w := views[n].whole) is not None}
        live = {n: w for n, w in at_hand.items() if self.device in (None, w.device)}
        copied = [views[name] for name in names if name not in live]
        dtype = session.compute_dtype if compute else lambda name: None
        wholes = live | self.place.copies(copied, dtype)
        edited: dict[str, torch.Tensor] = {}
        try:
            with ExitStack() as stack:
                stack.enter_context(shadowed(self, "compute", compute))
                for name in names:
                    self._install(stack, name, wholes[name], is_master=not compute)
                try:
                    yield
                finally:
                    edited = {name: self._current(name) for name in names if writeback}
        finally:
            for name, whole in edited.items():
                fill_from(views[name], whole)
            if any(views[name].whole is None for name in edited):
                session.hooks.publish(engine=session.engine, names=edited)

    def gather_as_they_run(self, stack: ExitStack) -> None:
        """Hook the modules whose parameters are still sharded."""
        model = self.session.model
        needs: dict[nn.Module, dict[str, None]] = defaultdict(dict)
        for name, shard in self._at_rest.items():
            is_sharded = self.session.backend.sharded and shard.whole is None
            if self.place.is_elsewhere or (is_sharded and name not in self.shown):
                for module in (
                    model.modules[shard.unit],
                    *(slot.owner for slot in model.slots[name]),
                ):
                    needs[module][name] = None

        def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
            running = open_stack(module)
            if missing := [name for name in needs[module] if name not in self.shown]:
                running.enter_context(self.showing(missing, writeback=False, compute=self.compute))

        hook: Any = refuse_absent if self.place.rank0_only else enter
        for module in needs:
            stack.enter_context(around_forward(module, hook))

    def _install(
        self, stack: ExitStack, name: str, whole: torch.Tensor, *, is_master: bool
    ) -> None:
        slots = self.session.model.slots[name]
        parameter = slots[0].get()
        made_whole = None if whole.is_meta else self.session.made_whole(name, whole)
        kept = made_whole is not None or can_hold(parameter, whole)
        if made_whole is not None:
            stack.enter_context(made_whole)
        elif kept:
            # Keeping the object keeps the user's references good.
            stack.callback(setattr, parameter, "data", parameter.data)
            parameter.data = whole
        else:
            example = parameter if self.session.owned and not whole.is_meta else whole
            parameter = parameter_like(example, whole, name in self._trainable)
        stack.enter_context(in_slots(slots, parameter, is_kept=kept))
        stack.enter_context(replaced(self.shown, name, is_master))

    def _current(self, name: str) -> torch.Tensor:
        """Read from the module, because an edit may have rebound the parameter or its data."""
        tensor, shape = self.session.model.parameter(name), self._at_rest[name].shape
        if tensor is None or tensor.shape != shape:
            raise StateError(
                f"{name!r} was removed or lost its shape {shape} inside {CALL}, so no edit was "
                "written back. Change the model's structure before wrap()."
            )
        return tensor.data


@contextmanager
def summon(view: ModelView, params: Any, dtype: str, device: Any, **flags: bool) -> Iterator[Any]:
    require_choice("dtype", dtype, ("master", "compute"))
    require_flags(**flags)
    writeback, with_grads, rank0_only = flags["writeback"], flags["with_grads"], flags["rank0_only"]
    if writeback and (rank0_only or dtype == "compute"):
        reason = (
            "rank0_only edits one rank" if rank0_only else "dtype='compute' would round the masters"
        )
        raise ConfigError(f"{reason}. Pass writeback=False with it.")
    session = view.session
    place = Place.asked(session.peers, session.device, device, rank0_only)
    names = [n for n in _choose(view, params, flags["recurse"]) if n not in session.quantized]
    outer = cast(Summoned | None, session.step_state.summoned)
    if outer and (rank0_only or outer.place.rank0_only or (device and place != outer.place)):
        raise StateError(
            f"{CALL} cannot nest with rank0_only, or on another device. Use one block."
        )
    asked = f"{len(names)} parameters, {writeback=}, {dtype=}, {with_grads=}, {rank0_only=}"
    session.peers.check_collective(f"{CALL}({asked})")
    if with_grads and outer and not outer.with_grads.issuperset(names):
        raise StateError(f"Pass with_grads=True to the outermost {CALL} too.")
    with ExitStack() as stack:
        outermost = outer is None
        if rank0_only:
            # Sampling may take longer than the next collective would wait.
            stack.callback(session.peers.check_collective, f"the end of {CALL}", patiently=True)
        if with_grads and outermost:
            shards, found = {n: session.at_rest[n] for n in names}, session.gradients()
            gradients = SummonedGradients(shards, found, session.used_gradients(), place)
            if writeback:
                stack.callback(_keep_gradients, session, gradients)
        stack.enter_context(session.summoning(writeback))
        later = stack.enter_context(ExitStack())
        if outermost:
            _set_engine_aside(Summoned(session, place), stack)
        summoned = cast(Summoned, session.step_state.summoned)
        stack.enter_context(summoned.place.buffers(session.model.modules.values(), writeback))
        stack.enter_context(
            summoned.showing(names, writeback=writeback, compute=dtype == "compute")
        )
        if outermost:
            summoned.gather_as_they_run(stack)
        if with_grads and outermost:
            summoned.with_grads.update(names)
            stack.enter_context(gradients.shown_on(session.model.parameter, later))
        yield view.root


def _keep_gradients(session: Session, gradients: SummonedGradients) -> None:
    for name, gradient in gradients.write_back(session.gradients()).items():
        if gradient is None:
            session.zero_grad([name], True)
        else:
            cast(torch.Tensor, session.visible(name)).grad = gradient


def _set_engine_aside(summoned: Summoned, stack: ExitStack) -> None:
    session = summoned.session
    stack.enter_context(session.hooks.summon(engine=session.engine))
    if session.backend.sharded:
        modules = session.model.modules.values()
        stack.enter_context(hooks_suspended(modules, "torch.distributed.tensor"))
    session.step_state.summoned = summoned
    stack.callback(setattr, session.step_state, "summoned", None)


def _choose(view: ModelView, params: Any, recurse: bool) -> list[str]:
    session = view.session
    names = list(view.parameter_keys().values())
    if params is None:
        if recurse or not session.backend.sharded:
            return names
        inside = f"{view.path}." if view.path else ""
        units = {name: session.at_rest[name].unit for name in names}
        return [name for name, unit in units.items() if not (unit and unit.startswith(inside))]
    known: dict[Any, str] = {
        key: name for key, name in view.model.keys(view.path).items() if name in session.at_rest
    }
    for name in names:
        at_rest, original = session.visible(name), session.originals.get(name)
        for tensor in (at_rest, original, session.model.parameter(name)):
            known[id(tensor)] = name
    items = [params] if isinstance(params, str | torch.Tensor) else list(params)
    chosen = {known.get(item if isinstance(item, str) else id(item)) for item in items}
    if None in chosen:
        unknown = [item for item in items if isinstance(item, str) and item not in known]
        raise ConfigError(
            f"{listing(unknown) or 'A tensor in params'} is not a parameter of this module. "
            f"Its parameters are {listing(view.parameter_keys())}."
        )
    return [name for name in names if name in chosen]
