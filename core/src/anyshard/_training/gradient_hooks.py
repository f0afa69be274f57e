"""Autograd hooks on a model's outputs and parameters, which tell the watcher of a backward pass."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from anyshard._errors import ModuleFreedError, UnsupportedError
from anyshard._facade.session import Session
from anyshard._plan.units import Unit
from anyshard._training import outputs
from anyshard._training.loss_scale import LossScale
from anyshard._training.plan import Plan
from anyshard._training.watcher import BackwardWatcher, differentiable_tensors, weakly


class OutputHooks:
    """Starts the watcher when backward reaches what a forward returned."""

    def __init__(self, watcher: BackwardWatcher, *, sharded: bool) -> None:
        self._watcher, self._sharded, self._closed = watcher, sharded, False
        self.await_backward = False
        """Whether a forward has given outputs with a graph since the last backward pass."""
        self.engine_expects_pass = False
        """Whether the running pass is the first after a forward outside `no_sync`. Some engines
        decide in forward whether to reduce, and so miss any other."""

    def add(self, output: Any) -> tuple[Any, list[torch.Tensor]]:
        """The output, and the tensors in it where backward will arrive."""
        tensors = differentiable_tensors(output) if torch.is_grad_enabled() else []
        # A parameter that is returned as it is has no place in the graph for an engine's hook.
        if returned := [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]:
            output = outputs.apart_from(returned, output)
            tensors = [t for t in differentiable_tensors(output) if not isinstance(t, nn.Parameter)]
        # An in-place change of a view drops its hooks, but not those of its base.
        tensors = [t if t._base is None or t._base.is_leaf else t._base for t in tensors]
        self.await_backward |= bool(tensors)
        reference, sharded, synced = weakref.ref(self), self._sharded, self._watcher.syncing

        def reached(gradient: torch.Tensor) -> None:
            hooks = reference()
            if hooks is not None and not hooks._closed:
                hooks._watcher._start()
                hooks.engine_expects_pass = synced and hooks.await_backward
            elif sharded:
                raise ModuleFreedError(
                    "Backward reached a sharded module that was closed or dropped. "
                    "Keep what wrap() returned until backward is done, or detach its output."
                )

        for tensor in tensors:
            if not tensor.is_leaf:
                tensor.register_hook(reached)
        return output, tensors

    def close(self) -> None:
        self._closed = True


class ParameterHooks:
    """Hooks each trainable parameter, or the gathered tensor that stands for it in a forward."""

    def __init__(
        self, session: Session, plan: Plan, scale: LossScale, installed: ExitStack
    ) -> None:
        self._session, self._watcher = weakref.proxy(session), plan.watcher
        self._scale, self._installed = scale, installed
        self._hooked: dict[str, torch.Tensor] = {}
        self.bypassed: dict[str, None] = {}
        """The parameters whose gradient goes to a gathered tensor, not to the one at rest."""
        in_units = {name for unit in plan._units for name in unit.names}
        for name in session.trainable():
            parameter, holder = session.parameters[name], session.at_rest[name].holder
            if holder is not None:
                scale.exempt(holder)
            if name in in_units:
                check = weakly(self._require_gathered, name)
                installed.enter_context(parameter.register_hook(check))
            else:
                self._hook(name, parameter)

    def add_gathered(self, unit: Unit) -> None:
        """Called as the unit's forward begins, since its tensors may be new each time."""
        slots = self._session.model.slots
        for name in unit.names:
            tensor = slots[name][0].get()
            if tensor.requires_grad and self._hooked.get(name) is not tensor:
                self._hook(name, tensor)

    def _hook(self, name: str, tensor: Any) -> None:
        parameter = self._session.parameters[name]
        if tensor is not parameter:
            self.bypassed[name] = None
        if tensor.is_leaf:
            self._hooked[name] = tensor
            self._installed.enter_context(self._watcher._watch_leaf(name, tensor))
            self._scale.exempt(tensor)
        elif parameter.requires_grad:
            self._watcher._watch_view(name, tensor)
        else:
            # A frozen view of a trainable flat parameter.
            tensor.register_hook(lambda gradient: None if gradient is None else gradient * 0)

    def _require_gathered(self, name: str, gradient: torch.Tensor | None) -> None:
        session = self._session
        session.require_not_summoned("Backward")
        gathered = self._hooked.get(name) is session.parameters[name]
        if gradient is not None and not (
            gathered and gradient.shape == session.at_rest[name].shape
        ):
            raise UnsupportedError(
                f"The loss uses {name!r} outside its unit's forward, where it is only a shard. "
                "Compute that term in that forward, or wrap with the parameter in `ignore`."
            )
