"""Autograd hooks on a model's outputs and parameters, which tell the watcher of a backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from anyshard._errors import ModuleFreedError, UnsupportedError
from anyshard._facade.session import Session
from anyshard._plan.units import Unit
from anyshard._proxies import write_barrier
from anyshard._proxies.gradients import ProxyGradients
from anyshard._proxies.tensors import natively
from anyshard._proxies.weights import Weights
from anyshard._training import double_backward, outputs
from anyshard._training.loss_scale import LossScale
from anyshard._training.plan import Plan
from anyshard._training.thawing import Thawed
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

    def add(self, output: Any, side: list[torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
        """The output, and the tensors in it or in `side` where backward may arrive."""
        tensors = differentiable_tensors(output) if torch.is_grad_enabled() else []
        # A parameter that is returned as it is has no place in the graph for an engine's hook.
        if returned := [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]:
            output = outputs.apart_from(returned, output)
            tensors = [t for t in differentiable_tensors(output) if not isinstance(t, nn.Parameter)]
        # An in-place change of a view drops its hooks, but not those of its base.
        tensors = [t if t._base is None or t._base.is_leaf else t._base for t in tensors]
        self.await_backward |= bool(tensors or side)
        reference, sharded, synced = weakref.ref(self), self._sharded, self._watcher.syncing

        def reached(engine_notices: bool, gradient: torch.Tensor) -> None:
            hooks = reference()
            if hooks is not None and not hooks._closed:
                hooks._watcher._start()
                if engine_notices:
                    hooks.engine_expects_pass = synced and hooks.await_backward
            elif sharded:
                raise ModuleFreedError(
                    "Backward reached a sharded module that was closed or dropped. "
                    "Keep what wrap() returned until backward is done, or detach its output."
                )

        for tensor in tensors:
            if not tensor.is_leaf:
                tensor.register_hook(partial(reached, True))
        # An unsharded engine may wait for the gradients that the main output would have brought.
        for tensor in side:
            tensor.register_hook(partial(reached, sharded))
        if sharded:
            double_backward.mark_outputs(tensors + side)
        return output, tensors + side

    def close(self) -> None:
        self._closed = True


class ParameterHooks:
    """Hooks each trainable parameter, or the gathered tensor that stands for it in a forward.

    The user's own hooks are on the proxies, and are run from here.
    """

    def __init__(
        self,
        session: Session,
        plan: Plan,
        weights: Weights,
        gradients: ProxyGradients,
        thawed: Thawed,
        scale: LossScale,
        installed: ExitStack,
    ) -> None:
        self._session, self._watcher = weakref.proxy(session), plan.watcher
        self._weights, self._gradients, self._parameters = weights, gradients, session.parameters
        self._thawed, self._scale, self._installed = thawed, scale, installed
        self._hooked: dict[str, torch.Tensor] = {}
        self._flats: dict[str, torch.Tensor] = {}
        """For a parameter that forward gets as a view, what it is a view of."""
        self._before: dict[str, Any] = {}
        """By name, the proxy's live table of `register_hook`."""
        self._after: dict[str, Any] = {}
        """The same for `register_post_accumulate_grad_hook`."""
        self._unfollowed: dict[str, Any] = {}
        self.passed_over: set[str] = set()
        """Those that the pass has reached only with None in place of a gradient."""
        self._own_keys: set[int] = set()
        self._in_units = {name for unit in plan._units for name in unit.names}
        for name in session.trainable():
            self.add(name)

    def add(self, name: str) -> None:
        session, proxies = self._session, self._weights.proxies
        if (holder := session.at_rest[name].holder) is not None:
            self._scale.exempt(holder)
        if name in proxies:
            self._hook_proxy(name, proxies[name])
        if name not in self._in_units or not session.backend.sharded:
            self._hook(name, session.parameters[name])

    def _hook_proxy(self, name: str, proxy: Any) -> None:
        self._scale.exempt(proxy)
        with natively():
            proxy.register_hook(lambda gradient: None).remove()
            handle = proxy.register_post_accumulate_grad_hook(weakly(self._used_outside, name))
            self._before[name], self._after[name] = (
                proxy._backward_hooks,
                proxy._post_accumulate_grad_hooks,
            )
        self._own_keys.add(self._installed.enter_context(handle).id)

    def _used_outside(self, name: str, proxy: torch.Tensor) -> None:
        self._gradients.take_from_leaf(name, self._scale.applied or 1.0)

    def add_gathered(self, unit: Unit) -> None:
        """Called as the unit's forward begins, since its tensors may be new each time."""
        slots = self._session.model.slots
        for name in unit.names:
            tensor = slots[name][0].get()
            if tensor.requires_grad and self._hooked.get(name) is not tensor:
                self._hook(name, tensor)
            elif self._thawed.names and self._parameters[name].requires_grad > tensor.requires_grad:
                raise UnsupportedError(
                    f"{name!r} requires a gradient, but {self._session.backend.name} gathers it "
                    "without one. Wrap with it trainable, and freeze it until it is needed."
                )

    def _hook(self, name: str, tensor: Any) -> None:
        parameter = self._parameters[name]
        if tensor is not parameter:
            self._weights.bypassed[name] = None
        if tensor.is_leaf:
            self._hooked[name] = tensor
            if tensor is not parameter:
                self._follow(name)
            else:
                self._unfollowed[name] = self._before.get(name)
            self._installed.enter_context(self._watcher._watch_leaf(name, tensor))
            self._scale.exempt(tensor)
            if tensor is parameter and name in self._before and name in self._thawed.names:
                take = weakly(self._thawed.take, name)
                self._installed.enter_context(tensor.register_post_accumulate_grad_hook(take))
                self._thawed.taken.add(name)
        elif parameter.requires_grad:
            self._flats[name] = tensor if tensor._base is None else tensor._base
            self._watcher._watch_view(name, tensor, weakly(self._run_before, name))
        else:
            # A frozen view of a trainable flat parameter.
            tensor.register_hook(lambda gradient: None if gradient is None else gradient * 0)

    def _follow(self, name: str) -> None:
        hook = weakly(self._run_before, name)
        self._installed.enter_context(self._hooked[name].register_hook(hook))

    def follow_new_hooks(self) -> None:
        """Called before a backward pass. A parameter with no hook of the user's costs nothing."""
        self.passed_over.clear()
        expects_none = double_backward.has_run()
        for name in [name for name, hooks in self._unfollowed.items() if hooks or expects_none]:
            if self._hooked[name].requires_grad:
                del self._unfollowed[name]
                self._follow(name)

    def _run_before(self, name: str, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            self.passed_over.update({name} - self._watcher.reached)
            return None
        self.passed_over.discard(name)
        hooks = self._before.get(name)
        if not self._parameters[name].requires_grad:
            # It was frozen since forward, which the gathered tensor does not know.
            return torch.zeros_like(gradient)
        if not hooks:
            return None
        # In backward the modules have the engine's own tensors, which a hook may edit.
        write_barrier.before_write()
        result = gradient.to(self._weights.sources[name].dtype)
        for hook in list(hooks.values()):
            result = result if (changed := hook(result)) is None else changed
        return result.to(gradient.dtype)

    def outdate(self, names: Collection[str]) -> None:
        """Have autograd refuse an older graph that saved these weights, as it does in one process.

        A step writes the masters, which it does not see. Views of one tensor share a version.
        """
        stepped = {self._hooked[name] for name in names if name in self._hooked}
        if self._flats:
            others = {flat for name, flat in self._flats.items() if name not in names}
            stepped |= {self._flats[name] for name in names if name in self._flats} - others
        torch.autograd.graph.increment_version(stepped)

    def run_after(self, names: Collection[str]) -> None:
        """Only when the pass has ended does an engine have the gradient that these hooks expect."""
        for name, hooks in self._after.items():
            if len(hooks) > 1 and name in names:
                for key, hook in list(hooks.items()):
                    if key not in self._own_keys:
                        hook(self._weights.proxies[name])
