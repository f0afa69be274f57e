"""The session of a model that `wrap` made. Its methods stand in the order of a training step."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import cast

import torch
from torch import nn

from anyshard._distributed.peers import Peers
from anyshard._errors import StateError
from anyshard._facade.session import Session, StepState
from anyshard._patching import shadowed
from anyshard._plugins.declarations import Backend
from anyshard._proxies import write_barrier
from anyshard._proxies.gradients import ProxyGradients
from anyshard._proxies.handover import Handover
from anyshard._proxies.weights import Weights
from anyshard._shards import quantized
from anyshard._training import gradient_checks, libraries, loss_scale
from anyshard._training.direct_calls import DirectCalls
from anyshard._training.forward_pass import ForwardPass
from anyshard._training.gradient_hooks import OutputHooks, ParameterHooks
from anyshard._training.gradient_state import Event, GradientState, State
from anyshard._training.lockstep import Lockstep
from anyshard._training.loss_scale import LossScale
from anyshard._training.plan import Plan
from anyshard._training.step_options import StepOptions
from anyshard._training.step_sync import StepSync
from anyshard._training.thawing import Thawed
from anyshard._training.uncovering import UncoveringHooks
from anyshard._training.used_parameters import UsedParameters
from anyshard._training.watcher import in_backward, weakly
from anyshard._training.whole_parameters import WholeParameters
from anyshard.hookspecs import BackendHooks

# Two, because a new LoRA matrix gets its first gradient in the second.
_STEPS_TO_CHECK = 2


class TrainingSession(Session):
    owned = True

    def __init__(
        self,
        backend: Backend,
        hooks: BackendHooks,
        engine: nn.Module,
        plan: Plan,
        *,
        all_stages: Peers,
        world_scale: LossScale,
        handover: Handover,
    ) -> None:
        super().__init__(backend, hooks, engine, plan.peers, StepState())
        self.model, self.device, self.all_stages = plan.model, plan.device, all_stages
        self.config, self.originals = plan.config, handover.originals
        self.batch_ranks = Peers()
        """Those that share BatchNorm's statistics."""
        self.installed = ExitStack()
        """Undoes all that was done to the user's modules and to torch for this model."""
        self._plan, self._watcher, self._world_scale = plan, plan.watcher, world_scale
        self._take_parameters(handover)
        if plan.config.precision.compute == torch.float16:
            loss_scale.attach(self, world_scale)
        self._unit_of = {name: i for i, unit in enumerate(plan._units) for name in unit.names}

        self._state = GradientState()
        self._views: dict[str, torch.Tensor] | None = None
        """The averaged gradients, from when the engine gives them until they next change."""
        self._gradient_scale = 1.0
        """The loss scale that the gradients carry."""
        self._steps, self._announced = 0, False
        self._pass = ExitStack()
        """Open while a backward pass runs."""
        self.direct_calls, self.lockstep = DirectCalls(), Lockstep(self.peers)
        self._sync = StepSync(self.model, self.peers)
        self._used = UsedParameters(list(self.at_rest), self.peers, self.lockstep.store)
        whole = {n: self.parameters[n] for n in self._trainable if n not in self.weights.proxies}
        self._whole = WholeParameters(whole, self._used, weakly(self._finish_whole_gradients))
        self._proxy_gradients = ProxyGradients(self.weights, self._used, weakly(self._from_engine))
        self.weights.gradients = self._proxy_gradients
        self._outputs = OutputHooks(plan.watcher, sharded=backend.sharded)
        self._thawed = Thawed(self, self.weights, self._proxy_gradients, plan, world_scale)
        self.weights.add_thawed = weakly(self._add_thawed)
        self._parameter_hooks = ParameterHooks(
            self,
            plan,
            self.weights,
            self._proxy_gradients,
            self._thawed,
            world_scale,
            self.installed,
        )
        self.forward = ForwardPass(
            self,
            plan,
            self.weights,
            self.lockstep,
            self._sync,
            self._outputs,
            self._parameter_hooks,
            self._thawed,
        )
        for undo in (self._outputs.close, self.direct_calls.close, self.forward.hooks.close):
            self.installed.callback(undo)
        # A backend's own listeners may refuse the pass too, so it begins only after them.
        plan.watcher.on_start.insert(0, weakly(self._before_backward))
        plan.watcher.on_start.append(weakly(self._begin_backward))
        plan.watcher._on_first_gradient = weakly(self._announce_backward)
        plan.watcher.on_end.append(weakly(self._after_backward))

    def _take_parameters(self, handover: Handover) -> None:
        """From here on `parameters` has the engine's objects, and the modules have proxies."""
        managed = {shard.name for shard in self.managed}
        unmanaged = [name for name in self.model.slots if name not in managed]
        self._plan.place(unmanaged)
        handover.take_back(unmanaged)
        self.parameters |= {n: p for n, p in handover.copies.items() if self._is_original(n)}
        self._trainable = {name: None for name, p in self.parameters.items() if p.requires_grad}
        self.quantized = {
            n for n in self._plan.ignored if quantized.is_quantized(self.parameters[n])
        }
        units = self._plan._units if self.backend.sharded else []
        self.weights = Weights(self, handover, [unit.names for unit in units])
        self._trainable_at_wrap = [self.parameters[name] for name in self._trainable]
        # An unsharded backend that places the parameters holds them by itself.
        if self.weights.proxies and (self.backend.sharded or not self.backend.places_parameters):
            self.hooks = cast(BackendHooks, UncoveringHooks(self.hooks, self.weights.slots))

    def _is_original(self, name: str) -> bool:
        return self.parameters[name] is self.originals[name]

    def visible(self, name: str) -> torch.Tensor:
        return self.weights.proxies.get(name, self.parameters[name])

    def parts(self, name: str) -> Mapping[str, torch.Tensor]:
        return quantized.parts(self.model.slots[name][0]) if name in self.quantized else {}

    def trainable(self) -> Collection[str]:
        """Those that require a gradient, or have done so in any pass."""
        pending = self._thawed.pending()
        return {*self._trainable, *pending} if pending else self._trainable

    def _add_thawed(self) -> None:
        if self.step_state.summoned is not None or not (names := self._thawed.pending()):
            return
        self._thawed.add(names)
        self._trainable = {n: None for n in self.at_rest if n in self._trainable or n in names}
        for name in names:
            if name not in self.weights.proxies:
                self._whole.add(name, self.parameters[name])
            self._parameter_hooks.add(name)
        self.forward.follow_trainable()

    def compute_dtype(self, name: str) -> torch.dtype | None:
        return self._plan.compute_dtype(name)

    def announced(self, phase: str) -> AbstractContextManager[object]:
        self.lockstep.announce(phase)
        return self.lockstep.explaining()

    # Forward

    @contextmanager
    def call(self, what: str, arguments: object) -> Iterator[None]:
        if torch.is_grad_enabled():
            self._add_thawed()
        self._require_no_failed_pass()
        self._publish_edits()
        if self.weights.freezing_changed and not (self.forward.calls_open or in_backward()):
            # A unit that is still gathered would keep its old `requires_grad`.
            self.weights.freezing_changed = False
            self.hooks.reshard(engine=self.engine)
        self._whole.pending.lift()
        try:
            with (
                self._idle_if_frozen(),
                self.direct_calls.suspended(),
                self.forward.call(what, arguments),
            ):
                yield
            self._publish_edits()
        finally:
            if not (self.forward.calls_open or in_backward()):
                backward_may_follow = torch.is_grad_enabled() and self._outputs.await_backward
                if self.backend.sharded and not backward_may_follow:
                    self.hooks.reshard(engine=self.engine)
                self._guard_whole_gradients()

    def _idle_if_frozen(self) -> AbstractContextManager[object]:
        """An engine that prepares its reduction in forward would wait for gradients in vain."""
        is_busy = any(p.requires_grad for p in self._trainable_at_wrap) or self.forward.calls_open
        if is_busy or self.backend.sharded or not self._watcher.syncing:
            return nullcontext()
        return self.hooks.no_sync(engine=self.engine)

    def _publish_edits(self) -> None:
        if self.weights.unpublished and not (self.forward.calls_open or in_backward()):
            self.lockstep.announce("the first forward after an edit of the weights")
            with super().writing("An edit", self._take_unpublished()):
                pass

    def _take_unpublished(self) -> set[str]:
        names, self.weights.unpublished = set(self.weights.unpublished), {}
        return names

    # Backward

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        with shadowed(self._watcher, "syncing", False), self.hooks.no_sync(engine=self.engine):
            yield

    def backward(self, loss: torch.Tensor) -> None:
        self._require_no_failed_pass()
        scale = loss_scale.of_session(self)
        try:
            scaling = scale.scaled(loss) if scale else nullcontext(loss)
            with scaling as scaled, self.lockstep.explaining():
                super().backward(scaled)
        except RuntimeError as error:
            gradient_checks.explain_freed_weight(self, error)
            raise

    def _before_backward(self) -> None:
        self.require_not_summoned("Backward")
        gradient_checks.refuse_create_graph(self, bool(self.config.tensor_plan))
        if not self.backend.sharded:
            # A part of the model may have been called by itself.
            self._add_thawed()
        self._parameter_hooks.follow_new_hooks()
        self._note_assignments()
        self._rescale(self._world_scale.applied or 1.0)
        self._outputs.engine_expects_pass = self._announced = False
        if self.backend.sharded or self.config.dynamic:
            self._announce_backward()

    def _begin_backward(self) -> None:
        self._state.advance(Event.BACKWARD_BEGINS)
        self._whole.forget_step()
        self.weights.before_gather()
        self._pass.enter_context(self.direct_calls.suspended())
        # The hook of the last unit's output may have run before that of the model's.
        self._pass.enter_context(self.weights.slots.uncovered(engine_wrote=self.backend.sharded))

    def _announce_backward(self) -> None:
        """An unsharded engine communicates only in a syncing pass that gives it a gradient."""
        if not self._announced:
            self._announced, syncing = True, self._watcher.syncing
            if syncing or self.backend.sharded:
                phase = "backward" if syncing else "backward under no_sync"
                self.lockstep.announce(phase + self._thawed.label)

    def _after_backward(self) -> None:
        self._pass.close()
        if not self.forward.calls_open:
            # A recomputed forward stops as soon as it has what backward needs.
            self.weights.slots.leave_all()
        reached = self._watcher.reached
        # With `dynamic`, another rank may have reached what this one did not.
        if not (reached or self.config.dynamic):
            self._state.advance(Event.BACKWARD_ADDS_NOTHING)
            self._guard_whole_gradients()
            return
        self._state.advance(self._how_backward_ended())
        self.step_state.latest = time.monotonic_ns(), True
        # Autograd calls the hooks of a parameter that was frozen since forward, but adds nothing.
        given = reached - self._parameter_hooks.passed_over
        self._used.add(name for name in given if self.parameters[name].requires_grad)
        self._proxy_gradients.changes += 1
        self._views, self._outputs.await_backward = None, False
        if self._unit_of and not self.config.dynamic:
            self._sync.units.add(frozenset(self._unit_of[n] for n in reached if n in self._unit_of))
        if self._watcher.syncing:
            self.peers.average_gradients(self._averaged_here(), self.config.precision.reduce)
            self._thawed.reduce()
            self._note_reduction()
        self._guard_whole_gradients()
        if given:
            gradient_checks.require_scaled(loss_scale.of_session(self))
        self._parameter_hooks.run_after(given)

    def _averaged_here(self) -> list[torch.Tensor]:
        """The whole parameters that the engine leaves alone, or did not know to be trainable."""
        names = dict.fromkeys((*self.unmanaged, *self._thawed.names))
        return [self.parameters[name] for name in names if name in self._whole.parameters]

    def _how_backward_ended(self) -> Event:
        if not self._watcher.syncing:
            return Event.BACKWARD_DEFERS
        has_engine = self.backend.sharded or self.engine is not self._plan._entry
        if has_engine and self._outputs.engine_expects_pass:
            return Event.BACKWARD_REDUCES
        return Event.BACKWARD_BYPASSES_ENGINE

    def _require_no_failed_pass(self) -> None:
        if self._state.current is State.ACCUMULATING and not in_backward():
            self._pass.close()
            if self.backend.communicates:
                self._state.advance(Event.BACKWARD_FAILS)
            else:
                # With no engine, nothing is left half done.
                self._watcher._abandon()
                self._state.advance(Event.BACKWARD_ADDS_NOTHING)
        if self._state.current is State.FAILED:
            raise StateError(
                f"A backward pass failed midway, and {self.backend.name} cannot pick up from "
                "there. The weights are whole: save them, then wrap a new model and load."
            )

    # Gradients

    def gradients(self) -> Mapping[str, torch.Tensor]:
        self.require_not_summoned("Reading gradients")
        self._require_no_failed_pass()
        if self._state.current is State.ACCUMULATING:
            gradient_checks.refuse_use_during_backward(self)
            return self.reduce(deferred=False, unmanaged_too=False)
        if any(self.parameters[name].grad is not None for name in self._thawed.pending()):
            self._add_thawed()
        self._note_assignments()
        if self._state.current is State.EMPTY and self._whole.has_gradients():
            self.lockstep.announce("the averaging of assigned gradients")
            self._views = self.reduce(deferred=True, unmanaged_too=True)
            self._state.advance(Event.ASSIGN)
        elif self._state.current is State.REDUCED and (own := self._whole.assigned_since_step()):
            self.lockstep.announce("the averaging of assigned gradients")
            self.peers.average_gradients(own, self.config.precision.reduce)
            self._whole.note_step()
        return self._present_gradients()

    def _present_gradients(self) -> dict[str, torch.Tensor]:
        # The caller may scale them.
        self._proxy_gradients.changes += 1
        pieces = self._proxy_gradients.pieces()
        self._whole.pending.lift()
        pieces = self._whole.as_they_are_now(pieces)
        self._guard_whole_gradients()
        return pieces

    def _from_engine(self) -> Mapping[str, torch.Tensor]:
        self._require_no_failed_pass()
        if self._state.current is State.ACCUMULATING:
            return self.gradients()
        self._rescale(1.0)
        return self._reduced()

    def _reduced(self) -> dict[str, torch.Tensor]:
        state = self._state.current
        if state is State.EMPTY:
            return {}
        if self._views is None:
            gradient_checks.refuse_use_during_forward(self, self.forward.calls_open)
            deferred = state in (State.DEFERRED, State.PARTLY_REDUCED)
            if deferred:
                self.lockstep.announce("the averaging of gradients for a clip, a step or `.grad`")
            self._whole.pending.lift()
            with self.lockstep.explaining(), self._whole.thawed() if deferred else nullcontext():
                self._views = self.reduce(deferred=deferred, unmanaged_too=state is State.DEFERRED)
                if state is State.DEFERRED:
                    self._thawed.reduce()
            self._state.advance(Event.REDUCE)
            if state is State.DEFERRED:
                self._note_reduction()
            self._guard_whole_gradients()
        return self._views

    def _rescale(self, scale: float) -> None:
        if scale != self._gradient_scale and (gradients := self._reduced()):
            with torch.no_grad():
                torch._foreach_mul_(list(gradients.values()), scale / self._gradient_scale)
            self._whole.pending.lift()
        changed, self._gradient_scale = scale != self._gradient_scale, scale
        if changed and scale == 1:
            self._guard_whole_gradients()

    def _note_reduction(self) -> None:
        self._used.post()
        self._whole.note_reduction()

    def _note_assignments(self) -> None:
        self._whole.pending.lift()
        self._whole.note_assignments()

    def _guard_whole_gradients(self) -> None:
        state = self._state.current
        is_deferred = state is State.DEFERRED and self.peers.size > 1
        self._whole.pending.lift()
        if state is not State.EMPTY:
            is_pending = is_deferred or self._gradient_scale != 1
            self._whole.pending.guard(self._whole.parameters if is_pending else self._whole.filled)

    def _finish_whole_gradients(self) -> bool:
        """Inside `no_sync`, `.grad` is this rank's own."""
        is_pending = self._state.current is State.DEFERRED or self._gradient_scale != 1
        if is_pending and self._watcher.syncing:
            self._from_engine()
        return self._watcher.syncing

    # Step

    def begin_step(self, options: StepOptions) -> None:
        """Collective. The ranks agree on the optimizer's options, and on what was used."""
        if self._state.current is State.ACCUMULATING:
            return
        missed = self._state.current is State.EMPTY and self._outputs.await_backward
        if missed and self.weights.bypassed and not self._used.names:
            gradient_checks.report_no_gradients(self)
        if self.peers.size > 1:
            self.lockstep.announce_step(options.label)
            with self.lockstep.explaining():
                self._sync.run(self, self._used, options)
            if self.config.tensor_plan and self._steps < _STEPS_TO_CHECK:
                gradient_checks.require_copies_alike(self, self.gradients())
        self._steps += 1
        self.step_state.latest = time.monotonic_ns(), False
        self.weights.written()
        self._whole.drop_unused()
        self._whole.note_step()
        self._state.advance(Event.STEP)

    def outdate_graphs(self, names: Collection[str]) -> None:
        if self.weights.proxies:
            self._parameter_hooks.outdate(names)

    def used_gradients(self) -> Mapping[str, torch.Tensor]:
        """A rank with no piece of one gets an empty tensor."""
        if self._state.current is State.ACCUMULATING:
            pieces, used = self.gradients(), self._used.names | self._watcher.reached
        else:
            pieces, used = self._present_gradients(), self._used.names
        absent = ((name, self.at_rest[name].data) for name in used if name not in pieces)
        zeros = {name: torch.zeros_like(data) if data.numel() else data for name, data in absent}
        return {name: pieces[name] for name in used if name in pieces} | zeros

    @contextmanager
    def writing(self, call: str, names: Collection[str]) -> Iterator[None]:
        self.require_not_summoned(call)
        write_barrier.before_write()
        if self.weights.unpublished:
            names = self._take_unpublished().union(names)
        self.weights.written()
        with super().writing(call, names):
            yield
        self.weights.engine_rests()

    def zero_grad(self, names: Collection[str], set_to_none: bool) -> None:
        self.require_not_summoned("zero_grad")
        self._require_no_failed_pass()
        self._sync.batches.add(0)
        if set_to_none:
            self._proxy_gradients.forget(names)
            self._thawed.forget(names)
        self._whole.pending.lift()
        super().zero_grad(names, set_to_none)
        if set_to_none:
            self._used.discard(names)
            self._whole.filled.difference_update(names)
            self._views = None
        self._guard_whole_gradients()

    def drop_all_gradients(self) -> None:
        super().drop_all_gradients()
        self._state.advance(Event.ZERO_ALL)
        self._gradient_scale, self.step_state.latest = 1.0, (self.step_state.latest[0], False)

    # Summon and close

    @contextmanager
    def summoning(self, writeback: bool) -> Iterator[None]:
        self._whole.pending.lift()
        with ExitStack() as stack:
            stack.enter_context(self.direct_calls.suspended())
            if self.step_state.summoned is None:
                stack.callback(self._guard_whole_gradients)
            if writeback:
                write_barrier.before_write()
                stack.callback(self.weights.written)
            else:
                stack.enter_context(libraries.discarding_merges(self.model, self.quantized))
            yield

    def made_whole(self, name: str, whole: torch.Tensor) -> AbstractContextManager[object] | None:
        return self.weights.made_whole(name, whole)

    def close(self) -> None:
        write_barrier.before_write()
        self._whole.pending.lift()
        self._pass.close()
        with self.installed:
            try:
                super().close()
            finally:
                self.weights.close()
