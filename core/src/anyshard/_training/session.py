"""The session of a model that `wrap` made. Its methods stand in the order of a training step."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from anyshard._distributed.peers import Peers
from anyshard._errors import StateError
from anyshard._facade.session import Session, StepState
from anyshard._patching import shadowed
from anyshard._plugins.declarations import Backend
from anyshard._training import gradient_checks, loss_scale, outputs
from anyshard._training.gradient_hooks import OutputHooks, ParameterHooks
from anyshard._training.gradient_state import Event, GradientState, State
from anyshard._training.loss_scale import LossScale
from anyshard._training.lost_edits import LostEdits
from anyshard._training.plan import Plan
from anyshard._training.used_parameters import UnitOrder, UsedParameters
from anyshard._training.watcher import in_backward, weakly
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
        originals: Mapping[str, nn.Parameter],
    ) -> None:
        super().__init__(backend, hooks, engine, plan.peers, StepState())
        self.model, self.device, self.all_stages = plan.model, plan.device, all_stages
        self.config, self.units, self.originals = plan.config, plan._units, originals
        self.installed = ExitStack()
        """Undoes all that was done to the user's modules and to torch for this model."""
        self.calls_open = 0
        self._plan, self._watcher, self._world_scale = plan, plan.watcher, world_scale
        plan.place(self.unmanaged)
        if plan.config.precision.compute == torch.float16:
            loss_scale.attach(self, world_scale)
        self._trainable = {name: None for name, p in self.parameters.items() if p.requires_grad}
        self._frozen = [name for name in self.parameters if name not in self._trainable]
        self._unit_of = {name: i for i, unit in enumerate(self.units) for name in unit.names}

        self._state = GradientState()
        self._used, self._unit_order = UsedParameters(), UnitOrder()
        self._views: dict[str, torch.Tensor] | None = None
        """The averaged gradients, from when the engine gives them until they next change."""
        self._gradient_scale = 1.0
        """The loss scale that the gradients carry."""
        self._steps = 0
        self._edits = LostEdits(self)
        self._outputs = OutputHooks(plan.watcher, sharded=backend.sharded)
        self._parameter_hooks = ParameterHooks(self, plan, world_scale, self.installed)
        self.installed.callback(self._outputs.close)
        # A backend's own listeners may refuse the pass too, so it begins only after them.
        plan.watcher.on_start.insert(0, weakly(self._before_backward))
        plan.watcher.on_start.append(weakly(self._state.advance, Event.BACKWARD_BEGINS))
        plan.watcher.on_end.append(weakly(self._after_backward))

    def trainable(self) -> Collection[str]:
        return self._trainable

    def compute_dtype(self, name: str) -> torch.dtype | None:
        return self._plan.compute_dtype(name)

    def weights_written(self) -> None:
        self._edits.accept()

    def require_no_lost_edits(self) -> None:
        if self.step_state.summoned is None:
            self._edits.refuse()

    # Forward

    def begin_call(self) -> None:
        gradient_checks.require_still_frozen(self, self._frozen)
        self._require_no_failed_pass()
        self._edits.refuse()
        self.calls_open += 1

    def enter_unit(self, index: int) -> None:
        if not in_backward():
            self._unit_order.add(index)
        if torch.is_grad_enabled():
            self._parameter_hooks.add_gathered(self.units[index])

    def leave_unit(self, index: int, output: Any) -> Any:
        """The output, safe to use once the engine has freed the unit's weights."""
        weights = (self.model.parameter(name) for name in self.units[index].names)
        return outputs.apart_from(weights, output)

    def leave_model(self, output: Any) -> tuple[Any, list[torch.Tensor]]:
        """The output, and the tensors in it where backward will arrive."""
        if self.backend.sharded and self.step_state.summoned is None:
            output = self.leave_unit(-1, output)
        return self._outputs.add(output)

    def end_call(self) -> None:
        self.calls_open -= 1
        backward_may_follow = torch.is_grad_enabled() and self._outputs.await_backward
        if self.backend.sharded and not (backward_may_follow or self.calls_open or in_backward()):
            self.hooks.reshard(engine=self.engine)

    # Backward

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        with shadowed(self._watcher, "syncing", False), self.hooks.no_sync(engine=self.engine):
            yield

    def backward(self, loss: torch.Tensor) -> None:
        self._require_no_failed_pass()
        scale = loss_scale.of_session(self)
        try:
            with scale.scaled(loss) if scale else nullcontext(loss) as scaled:
                super().backward(scaled)
        except RuntimeError as error:
            gradient_checks.explain_freed_weight(self, error)
            raise

    def _before_backward(self) -> None:
        self.require_not_summoned("Backward")
        gradient_checks.refuse_create_graph(self)
        if self._state.current is State.STEPPED:
            gradient_checks.warn_of_hidden_gradients(self, self._used.names)
        self._rescale(self._world_scale.applied or 1.0)
        self._outputs.engine_expects_pass = False

    def _after_backward(self) -> None:
        reached = self._watcher.reached
        # With `dynamic`, another rank may have reached what this one did not.
        if not (reached or self.config.dynamic):
            self._state.advance(Event.BACKWARD_ADDS_NOTHING)
            return
        self._state.advance(self._how_backward_ended())
        self._used.add(reached)
        self._views, self._outputs.await_backward = None, False
        if self.units and not self.config.dynamic:
            self._unit_order.add(frozenset(self._unit_of[n] for n in reached if n in self._unit_of))
        if self._watcher.syncing:
            trainable = [p for name, p in self.unmanaged.items() if name in self._trainable]
            self.peers.average_gradients(trainable, self.config.precision.reduce)
            gradient_checks.refuse_bypassed_hooks(self, self._parameter_hooks.bypassed)
        gradient_checks.require_scaled(loss_scale.of_session(self))

    def _how_backward_ended(self) -> Event:
        if not self._watcher.syncing:
            return Event.BACKWARD_DEFERS
        has_engine = self.backend.sharded or self.engine is not self._plan._entry
        if has_engine and self._outputs.engine_expects_pass:
            return Event.BACKWARD_REDUCES
        return Event.BACKWARD_BYPASSES_ENGINE

    def _require_no_failed_pass(self) -> None:
        if self._state.current is State.ACCUMULATING and not in_backward():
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

    # Clip and step

    def gradients(self) -> Mapping[str, torch.Tensor]:
        self.require_not_summoned("Reading gradients")
        self._require_no_failed_pass()
        if self._state.current is State.ACCUMULATING:
            gradient_checks.refuse_use_during_backward(self)
            return self.reduce(deferred=False, unmanaged_too=False)
        if self._state.current is State.EMPTY and (assigned := gradient_checks.assigned(self)):
            self._views = self.reduce(deferred=True, unmanaged_too=True)
            self._used.add(assigned)
            self._state.advance(Event.ASSIGN)
        self._rescale(1.0)
        return self._reduced()

    def _reduced(self) -> dict[str, torch.Tensor]:
        state = self._state.current
        if state is State.EMPTY:
            return {}
        if self._views is None:
            self._views = self.reduce(
                deferred=state in (State.DEFERRED, State.PARTLY_REDUCED),
                unmanaged_too=state is State.DEFERRED,
            )
            self._state.advance(Event.REDUCE)
        return self._views

    def _rescale(self, scale: float) -> None:
        if scale != self._gradient_scale and (gradients := self._reduced()):
            with torch.no_grad():
                torch._foreach_mul_(list(gradients.values()), scale / self._gradient_scale)
        self._gradient_scale = scale

    def begin_step(self) -> Collection[str]:
        if self._state.current is State.ACCUMULATING:
            return self._used.names | self._watcher.reached
        missed = self._state.current is State.EMPTY and self._outputs.await_backward
        if missed and self._parameter_hooks.bypassed:
            gradient_checks.report_no_gradients(self)
        if self.peers.size > 1 and not self._used.synced:
            self._used.sync(self, self._unit_order)
            if self.config.tensor_plan and self._steps < _STEPS_TO_CHECK:
                gradient_checks.require_copies_alike(self, self.gradients())
        self._steps += 1
        self._state.advance(Event.STEP)
        return self._used.names

    def zero_grad(self, names: Collection[str], set_to_none: bool) -> None:
        self._require_no_failed_pass()
        super().zero_grad(names, set_to_none)
        self._state.advance(Event.ZERO_SOME)
        if set_to_none:
            self._used.names.difference_update(names)
            self._views = None

    def drop_all_gradients(self) -> None:
        super().drop_all_gradients()
        self._state.advance(Event.ZERO_ALL)

    def close(self) -> None:
        with self.installed:
            super().close()
