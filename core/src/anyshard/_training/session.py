"""The session of a module that `wrap` wrapped: it also sees each forward and backward."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from anyshard._distributed.peers import Peers
from anyshard._errors import ModuleFreedError, StateError, UnsupportedError, listing
from anyshard._facade.session import Session, StepState
from anyshard._plugins.declarations import Backend
from anyshard._shards.shard import Shard
from anyshard._training import gradient_checks, outputs, used_parameters
from anyshard._training.loss_scale import LossScale
from anyshard._training.lost_edits import LostEdits
from anyshard._training.plan import Plan
from anyshard._training.watcher import differentiable_tensors, in_backward, weakly

# Two, because a new LoRA matrix gets its first gradient in the second.
_CHECKED_STEPS = 2


class TrainingSession(Session):
    def __init__(
        self,
        backend: Backend,
        hooks: Any,
        engine: nn.Module,
        plan: Plan,
        *,
        span: Peers,
        world_scale: LossScale,
        originals: Mapping[str, nn.Parameter],
        compute: Mapping[str, torch.dtype],
    ) -> None:
        super().__init__(backend, hooks, engine, plan.peers, StepState())
        self.model, self.device, self.all_stages = plan.model, plan.device, span
        self.config, self.units, self.watcher = plan.config, plan._units, plan.watcher
        self.loss_scale = world_scale if plan.config.precision.compute == torch.float16 else None
        plan.place(self.unmanaged)
        # Where the engine has taken a parameter out of its module, the original stands in.
        self.parameters = {**originals, **self.parameters}
        self.originals = originals
        self._original_names = {id(p): name for name, p in originals.items()}
        self.calls_open = 0
        self.closed = False
        self.reduces = True
        """False where the backend put no engine around the model."""
        self.handles: list[RemovableHandle] = []
        self._world_scale, self._compute_dtypes = world_scale, compute
        self._trainable = {name: None for name, p in self.parameters.items() if p.requires_grad}
        self._frozen = [name for name, p in self.parameters.items() if not p.requires_grad]
        self._unit_of = {name: i for i, unit in enumerate(self.units) for name in unit.names}
        self._watched: dict[str, torch.Tensor] = {}
        self._bypassed: dict[str, None] = {}
        """The parameters whose gradient goes to a gathered tensor, not to the one at rest."""
        self._used: set[str] = set()
        self._trail = 0
        """A hash of the units that ran. Ranks that differ in it have mixed up their shards."""
        self._agreed = True
        self._carried = 1.0
        """The loss scale that the accumulated gradients carry."""
        self._has_gradients = self._assigned = self._stepped = False
        self._steps = 0
        self._edits = LostEdits(self)
        self._finished: dict[str, torch.Tensor] | None = None
        self._unmanaged_pending = False
        self._synced_forward = self.awaits_backward = False
        self.watcher.on_start.insert(0, weakly(self._backward_started))
        self.watcher.on_end.append(weakly(self._backward_ended))
        for name in self._trainable:
            if (holder := self.at_rest[name].holder) is not None:
                world_scale.exempt(holder)
            if name in self._unit_of:
                hook = weakly(self._check_gathered_use, name)
                self.handles.append(self.parameters[name].register_hook(hook))
            else:
                self._watch(name, self.parameters[name])

    def trainable(self) -> Collection[str]:
        return self._trainable

    def name_of(self, stale: object) -> str | None:
        return self._original_names.get(id(stale))

    def compute_dtype(self, name: str) -> torch.dtype | None:
        return self._compute_dtypes[name]

    def before_forward(self) -> None:
        if thawed := [name for name in self._frozen if self.parameters[name].requires_grad]:
            raise UnsupportedError(
                f"{listing(thawed)} did not require a gradient at wrap(), and the engine cannot "
                "add it now. Wrap with it trainable, and freeze it afterwards until it is needed."
            )
        self._require_no_failed_pass()
        self._edits.refuse()

    def state_shards(self) -> dict[str, Shard]:
        if self.step_state.summoned is None:
            self._edits.refuse()
        return super().state_shards()

    def weights_written(self) -> None:
        self._edits.accept()

    def unit_entered(self, index: int) -> None:
        """Watch the gathered parameters, which may be new tensors each time."""
        if not in_backward():
            self._trail = hash((self._trail, index))
        for name in self.units[index].names if torch.is_grad_enabled() else ():
            tensor = self.model.slots[name][0].get()
            if tensor.requires_grad and self._watched.get(name) is not tensor:
                self._watch(name, tensor)

    def unit_left(self, index: int, output: Any) -> Any:
        weights = (self.model.parameter(name) for name in self.units[index].names)
        return outputs.apart_from(weights, output)

    def after_forward(self, output: Any) -> tuple[Any, list[torch.Tensor]]:
        """The output, and the tensors in it where backward will arrive."""
        if self.backend.sharded and self.step_state.summoned is None:
            output = self.unit_left(-1, output)
        tensors = differentiable_tensors(output) if torch.is_grad_enabled() else []
        # A parameter that is returned as it is has no place in the graph for an engine's hook.
        if returned := [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]:
            output = outputs.apart_from(returned, output)
            tensors = [t for t in differentiable_tensors(output) if not isinstance(t, nn.Parameter)]
        # An in-place change of a view drops its hooks, but not those of its base.
        tensors = [t if t._base is None or t._base.is_leaf else t._base for t in tensors]
        self.awaits_backward |= bool(tensors)
        reference, sharded, synced = weakref.ref(self), self.backend.sharded, self.watcher.syncing

        def reached(gradient: torch.Tensor) -> None:
            if (session := reference()) is not None and not session.closed:
                session._output_reached(synced)
            elif sharded:
                raise ModuleFreedError(
                    "Backward reached a sharded module that was closed or dropped. "
                    "Keep what wrap() returned until backward is done, or detach its output."
                )

        for tensor in tensors:
            if not tensor.is_leaf:
                tensor.register_hook(reached)
        return output, tensors

    def backward(self, loss: torch.Tensor) -> None:
        self._require_no_failed_pass()
        try:
            with self.loss_scale.scaled(loss) if self.loss_scale else nullcontext(loss) as scaled:
                super().backward(scaled)
        except RuntimeError as error:
            if self.backend.sharded and "storage of size 0" in str(error):
                error.add_note(
                    "A freed weight was needed. Each unit must return every tensor of its own that "
                    "the loss uses, such as an auxiliary loss; or else put it in `ignore`."
                )
            raise

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self.watcher.syncing = False
        try:
            with self.hooks.no_sync(engine=self.engine):
                yield
        finally:
            self.watcher.syncing = True

    def gradients(self) -> Mapping[str, torch.Tensor]:
        self.require_not_summoned("Reading gradients")
        self._require_no_failed_pass()
        if not self._has_gradients and (assigned := gradient_checks.assigned_gradients(self)):
            self._used.update(assigned)
            self._has_gradients = self._assigned = self.step_state.deferred = (
                self._unmanaged_pending
            ) = True
            self._agreed, self._finished = False, None
        return self._rescaled(1.0)

    def used(self) -> Collection[str]:
        """Engines fill in zeros for unused parameters, which torch would not step at all."""
        if self._bypassed and self.awaits_backward and not self._has_gradients:
            gradient_checks.report_no_gradients(self)
        if not self._agreed and self.peers.size > 1:
            trail, self._trail = self._trail, 0
            self._used = used_parameters.used_on_any_rank(self, self._used, trail)
            if self.config.tensor_plan and self._steps < _CHECKED_STEPS:
                gradient_checks.require_copies_alike(self, self.gradients())
        self._agreed, self._stepped, self._steps = True, True, self._steps + 1
        # The next ones will be assigned too, with no backward to tell of it.
        self._has_gradients, self._assigned = self._has_gradients and not self._assigned, False
        return self._used

    def zero_grad(self, names: Collection[str], set_to_none: bool) -> None:
        self._require_no_failed_pass()
        super().zero_grad(names, set_to_none)
        self._stepped = False
        if set_to_none:
            self._used.difference_update(names)
            self._finished = None

    def close(self) -> None:
        self.closed = True
        super().close()
        for handle in self.handles:
            handle.remove()

    def _drop_all_gradients(self) -> None:
        super()._drop_all_gradients()
        self._has_gradients = self._unmanaged_pending = False

    def _require_no_failed_pass(self) -> None:
        if not self.watcher._running or in_backward():
            return
        if self.backend.communicates:
            raise StateError(
                f"A backward pass failed midway, and {self.backend.name} cannot pick up from "
                "there. The weights are whole: save them, then wrap a new model and load."
            )
        self.watcher._running = False

    def _rescaled(self, scale: float) -> dict[str, torch.Tensor]:
        if not self._has_gradients:
            self._carried = scale
            return {}
        if self._finished is None:
            self._finished = self._finish(
                self.step_state.deferred, average_unmanaged=self._unmanaged_pending
            )
            self._unmanaged_pending = False
        if scale != self._carried and self._finished:
            with torch.no_grad():
                torch._foreach_mul_(list(self._finished.values()), scale / self._carried)
        self._carried = scale
        return self._finished

    def _watch(self, name: str, tensor: Any) -> None:
        if tensor is not self.parameters[name]:
            self._bypassed[name] = None
        if tensor.is_leaf:
            self._watched[name] = tensor
            self.handles.append(self.watcher._watch_leaf(name, tensor))
            self._world_scale.exempt(tensor)
        elif self.parameters[name].requires_grad:
            self.watcher._watch_view(name, tensor)
        else:
            # A frozen view of a trainable flat parameter.
            tensor.register_hook(lambda gradient: None if gradient is None else gradient * 0)

    def _check_gathered_use(self, name: str, gradient: torch.Tensor | None) -> None:
        self.require_not_summoned("Backward")
        gathered = self._watched.get(name) is self.parameters[name]
        if gradient is not None and not (gathered and gradient.shape == self.at_rest[name].shape):
            raise UnsupportedError(
                f"The loss uses {name!r} outside its unit's forward, where it is only a shard. "
                "Compute that term in that forward, or wrap with the parameter in `ignore`."
            )

    def _hides_gradients(self) -> bool:
        held = (self.parameters[name].grad for name in self._used)
        return bool(self._used) and all(gradient is None for gradient in held)

    def _output_reached(self, synced: bool) -> None:
        self.watcher._start()
        self._synced_forward = synced and self.awaits_backward

    def _backward_started(self) -> None:
        self.require_not_summoned("Backward")
        if self.backend.sharded and torch.is_grad_enabled():
            raise UnsupportedError(
                f"{self.backend.name} frees parameters during backward, so it cannot do "
                "create_graph=True. Wrap this model with an unsharded backend."
            )
        stepped, self._stepped = self._stepped, False
        if stepped and self._hides_gradients():
            warnings.warn(
                f"The last step's gradients are still there. {self.backend.name} keeps them "
                "outside `p.grad`, so clear them with zero_grad() on the optimizer or a module.",
                stacklevel=2,
            )
        if (scale := self._world_scale.applied or 1.0) != self._carried:
            self._rescaled(scale)
        self._synced_forward = False

    def _backward_ended(self) -> None:
        reached = self.watcher.reached
        if not (reached or self.config.dynamic):
            return
        self._used |= reached
        self.awaits_backward = False
        self._has_gradients, self._assigned, self._agreed, self._finished = True, False, False, None
        # Some engines decide at forward whether to reduce, and miss calls of the inner module.
        self.step_state.deferred = not (
            self.reduces and self.watcher.syncing and self._synced_forward
        )
        self._unmanaged_pending = not self.watcher.syncing
        if self.units and not self.config.dynamic:
            units = frozenset(self._unit_of[name] for name in reached if name in self._unit_of)
            self._trail = hash((self._trail, units))
        if self.watcher.syncing and self.unmanaged:
            trainable = [self.unmanaged[name] for name in self._trainable if name in self.unmanaged]
            self.peers.average_gradients(trainable, self.config.precision.reduce)
        for name in self._bypassed if self.watcher.syncing else ():
            gradient_checks.refuse_bypassed_hooks(
                name, (self.parameters[name], self.originals[name])
            )
        if self.loss_scale is not None and self.loss_scale.applied is None:
            raise StateError(
                "This fp16 model got gradients from an unscaled loss, and they may have "
                "underflowed. Call backward(loss) on its facade instead."
            )
