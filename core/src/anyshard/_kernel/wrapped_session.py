"""The session of a module that `wrap` wrapped: it also sees each forward and backward."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from anyshard._kernel.declarations import Backend
from anyshard._kernel.errors import (
    CollectiveError,
    ModuleFreedError,
    StateError,
    UnsupportedError,
    listing,
)
from anyshard._kernel.loss_scale import LossScale
from anyshard._kernel.peers import Peers
from anyshard._kernel.plan import Plan
from anyshard._kernel.session import Ledger, Session
from anyshard._kernel.watcher import in_backward, weakly


class WrappedSession(Session):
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
        super().__init__(backend, hooks, engine, plan.peers, Ledger())
        self.model, self.device, self.span = plan.model, plan.device, span
        self.config, self.units, self.watcher = plan.config, plan._units, plan.watcher
        self.loss_scale = world_scale if plan.config.precision.compute == torch.float16 else None
        plan.place(self.loose)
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
        self._used: set[str] = set()
        self._trail = 0
        """A hash of the units that ran. Ranks that differ in it have mixed up their shards."""
        self._agreed = True
        self._carried = 1.0
        """The loss scale that the accumulated gradients carry."""
        self._has_gradients = False
        self._finished: dict[str, torch.Tensor] | None = None
        self._loose_pending = False
        self._synced_forward = self._forward_since_backward = False
        self.watcher.on_start.insert(0, weakly(self._backward_started))
        self.watcher.on_end.append(weakly(self._backward_ended))
        for name in self._trainable:
            if (holder := self.resting[name].holder) is not None:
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
        self.watcher._forget_failed_pass()

    def unit_entered(self, index: int) -> None:
        """Watch the gathered parameters, which may be new tensors each time."""
        if not in_backward():
            self._trail = hash((self._trail, index))
        for name in self.units[index].names if torch.is_grad_enabled() else ():
            tensor = self.model.slots[name][0].get()
            if tensor.requires_grad and self._watched.get(name) is not tensor:
                self._watch(name, tensor)

    def after_forward(self, outputs: list[torch.Tensor]) -> None:
        self._forward_since_backward |= bool(outputs)
        reference, sharded, synced = weakref.ref(self), self.backend.sharded, self.watcher.syncing

        def reached(gradient: torch.Tensor) -> None:
            if (session := reference()) is not None and not session.closed:
                session._output_reached(synced)
            elif sharded:
                raise ModuleFreedError(
                    "Backward reached a sharded module that was closed or dropped. "
                    "Keep what wrap() returned until backward is done, or detach its output."
                )

        for tensor in outputs:
            if not tensor.is_leaf:
                tensor.register_hook(reached)

    def backward(self, loss: torch.Tensor) -> None:
        if self.loss_scale is None:
            return super().backward(loss)
        with self.loss_scale.scaled(loss) as scaled:
            return super().backward(scaled)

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
        return self._rescaled(1.0)

    def used(self) -> Collection[str]:
        """Engines fill in zeros for unused parameters, which torch would not step at all."""
        if not self._agreed and self.peers.size > 1:
            trail, self._trail = self._trail >> 2, 0
            flags = [name in self._used for name in self._trainable]
            votes = self.peers.all_reduce(torch.tensor([trail, -trail, *flags]), dist.ReduceOp.MAX)
            highest, negated_lowest, *flags = votes.tolist()
            if highest != -negated_lowest:
                raise CollectiveError(
                    f"The ranks ran different units of the model, so {self.backend.name} has mixed "
                    "up their shards; no weight was changed. Wrap with dynamic=True, and name as "
                    "units only modules that every rank runs, in the same order."
                )
            self._used = {name for name, flag in zip(self._trainable, flags, strict=True) if flag}
        self._agreed = True
        return self._used

    def zero_grad(self, names: Collection[str], set_to_none: bool) -> None:
        super().zero_grad(names, set_to_none)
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
        self.watcher._forget_failed_pass()
        self._has_gradients = self._loose_pending = False

    def _rescaled(self, scale: float) -> dict[str, torch.Tensor]:
        if not self._has_gradients:
            self._carried = scale
            return {}
        if self._finished is None:
            self._finished = self._finish(self.ledger.deferred, average_loose=self._loose_pending)
            self._loose_pending = False
        if scale != self._carried and self._finished:
            with torch.no_grad():
                torch._foreach_mul_(list(self._finished.values()), scale / self._carried)
        self._carried = scale
        return self._finished

    def _watch(self, name: str, tensor: Any) -> None:
        if tensor.is_leaf:
            self._watched[name] = tensor
            self.handles.append(self.watcher._watch_parameter(name, tensor))
            self._world_scale.exempt(tensor)
        elif self.parameters[name].requires_grad:
            self.watcher._watch_parameter(name, tensor)
        else:
            # A frozen view of a trainable flat parameter.
            tensor.register_hook(lambda gradient: None if gradient is None else gradient * 0)

    def _check_gathered_use(self, name: str, gradient: torch.Tensor | None) -> None:
        self.require_not_summoned("Backward")
        gathered = self._watched.get(name) is self.parameters[name]
        if gradient is not None and not (gathered and gradient.shape == self.resting[name].shape):
            raise UnsupportedError(
                f"The loss uses {name!r} outside the model's forward, where it is only a shard. "
                "Compute that term inside forward, or wrap with the parameter in `ignore`."
            )

    def _output_reached(self, synced: bool) -> None:
        self.watcher._start()
        self._synced_forward = synced and self._forward_since_backward

    def _backward_started(self) -> None:
        self.require_not_summoned("Backward")
        if self.backend.sharded and torch.is_grad_enabled():
            raise UnsupportedError(
                f"{self.backend.name} frees parameters during backward, so it cannot do "
                "create_graph=True. Wrap this model with an unsharded backend."
            )
        if (scale := self._world_scale.applied or 1.0) != self._carried:
            self._rescaled(scale)
        self._synced_forward = False

    def _backward_ended(self) -> None:
        reached = self.watcher.reached
        if not (reached or self.config.dynamic):
            return
        self._used |= reached
        self._forward_since_backward = False
        self._has_gradients, self._agreed, self._finished = True, False, None
        # Some engines decide at forward whether to reduce, and miss calls of the inner module.
        self.ledger.deferred = not (self.reduces and self.watcher.syncing and self._synced_forward)
        self._loose_pending = not self.watcher.syncing
        if self.units and not self.config.dynamic:
            units = frozenset(self._unit_of[name] for name in reached if name in self._unit_of)
            self._trail = hash((self._trail, units))
        if self.watcher.syncing and self.loose:
            trainable = [self.loose[name] for name in self._trainable if name in self.loose]
            self.peers.average_gradients(trainable, self.config.precision.reduce)
        if self.loss_scale is not None and self.loss_scale.applied is None:
            raise StateError(
                "This fp16 model got gradients from an unscaled loss, and they may have "
                "underflowed. Call backward(loss) on its facade instead."
            )
