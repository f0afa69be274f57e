"""`prepare_optimizer`, and the optimizer that it returns."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from anyshard._distributed.world import active_world
from anyshard._errors import ConfigError, UnsupportedError, require
from anyshard._facade import clipping
from anyshard._facade.facade import StateScope
from anyshard._facade.handle import SessionHandle
from anyshard._facade.registry import get_facade, handle_of, registered_handle, view_of
from anyshard._facade.session import Session
from anyshard._optim import optimizer_state
from anyshard._optim.binding import OptimizerBinding, bind, innermost
from anyshard._training import global_hooks
from anyshard._training.watcher import weakly

Used = Mapping[Session, Collection[str] | None]
"""For each session, the parameters that got a gradient; None where that is not known."""


class PreparedOptimizer(Optimizer):
    """Steps the user's optimizer on this rank's pieces. Groups and hooks are the original's."""

    def __init__(self, original: Optimizer, modules: Mapping[str, nn.Module]) -> None:
        self.step_skipped = False
        """Whether the last `step` met a non-finite gradient, and so changed nothing."""
        self._original, self._given = original, dict(modules)
        self._bind(again=False)

    def _bind(self, *, again: bool) -> None:
        optimizer, views = self._original, {key: view_of(m) for key, m in self._given.items()}
        with global_hooks.prepared_step():
            bound = bind(optimizer, views, again=again)
        bound.handles = [handle_of(module) for module in self._given.values()]
        self._binding = bound
        # An optimizer keeps its models alive, as it would their parameters.
        self._modules = [handle.module() for handle in bound.handles]
        self._plain = [m for m, h in zip(self._modules, bound.handles, strict=True) if not h.owned]
        if any(handle.owned for handle in bound.handles):
            vars(optimizer)["zero_grad"] = weakly(self.zero_grad)
            # An optimizer that skips torch's constructor has no hooks.
            if hasattr(innermost(optimizer), "_optimizer_step_pre_hooks"):
                innermost(optimizer).register_step_pre_hook(global_hooks.refuse_own_step)

    @property
    def _bound(self) -> OptimizerBinding:
        """A module that was plain at `prepare_optimizer` may have been wrapped since."""
        handles = filter(None, map(registered_handle, self._plain))
        if any(handle.owned and handle.current for handle in handles):
            self._bind(again=True)
        return self._binding

    def __getattr__(self, name: str) -> Any:
        if name in ("_original", "_bound", "_binding", "_plain"):
            raise AttributeError(name)
        own = name != "state" and hasattr(self._original, name)
        found = getattr(self._original if own else self._bound.local, name)
        # Schedule-free optimizers move the weights in these.
        return self._writing({})(found) if name in ("train", "eval") else found

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state":
            self._bound.local.state = value
        elif name == "param_groups":
            self.param_groups[:] = value
        else:
            super().__setattr__(name, value)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        bound, scale = self._bound, self._bound.loss_scale
        bound.require_usable("step")
        if scale is not None and not self._is_all_clipped():
            # Only to measure the norm, which shows an overflow.
            clipping.clip_grad_norm(bound.members, float("inf"), 2.0)
        gradients = {session: session.gradients() for session, _ in bound.members}
        used = {session: session.begin_step() for session, _ in bound.members}
        self.step_skipped = self._met_non_finite_norm()
        if scale is not None:
            scale.update(self.step_skipped)
        # Schedulers warn unless they have seen their optimizer step.
        vars(self._original)["_opt_called"] = True
        if not self.step_skipped:
            with global_hooks.prepared_step(), self._writing(used):
                self._step_on(gradients, used)
        return loss

    def _step_on(self, gradients: Mapping[Session, Mapping[str, torch.Tensor]], used: Used) -> None:
        lent = []
        for view in self._bound.parameters.values():
            holder, name, names = view.holder, view.shard.name, used[view.session]
            if names is not None and name not in names:
                holder.grad = None
            elif view.is_separate and holder.numel() and name in gradients[view.session]:
                holder.grad = gradients[view.session][name].to(holder)
                lent.append(holder)
        try:
            self._bound.step()
        finally:
            for holder in lent:
                holder.grad = None

    @contextmanager
    def _writing(self, used: Used) -> Iterator[None]:
        """Enclose the optimizer's changes to its tensors, and bring them to the engine."""
        with ExitStack() as stack:
            stack.enter_context(self._bound.on_holders())
            if not self._bound.engine_runs_it:
                for session, names in self._bound.members:
                    stack.enter_context(session.writing("step", used.get(session) or names))
            yield
            for view in self._bound.parameters.values():
                # `p.data = ...` leaves the shard behind.
                if view.is_separate and view.holder.data_ptr() != view.shard.data.data_ptr():
                    view.holder.data = view.shard.data.copy_(view.holder)

    def _is_all_clipped(self) -> bool:
        members = self._bound.members
        return all(
            names.keys() <= session.step_state.clip_norms.keys() for session, names in members
        )

    def _met_non_finite_norm(self) -> bool:
        norms: dict[int, torch.Tensor] = {}
        for session, names in self._bound.members:
            clip_norms = session.step_state.clip_norms
            for name in names:
                if name in clip_norms:
                    norm = clip_norms.pop(name)
                    norms[id(norm)] = norm
        if not norms:
            return False
        # Joined where the first one lies, so that the host waits at most once.
        device = next(iter(norms.values())).device
        return not torch.stack([norm.to(device) for norm in norms.values()]).isfinite().all()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._bound.require_usable("zero_grad")
        # accelerate's optimizer skips this, and its step, between the micro-batches.
        if not getattr(getattr(self._original, "gradient_state", None), "sync_gradients", True):
            return
        for session, names in self._bound.members:
            session.zero_grad(names, set_to_none)

    def clip_grad_norm(self, max_norm: float | None, norm_type: float = 2.0) -> torch.Tensor:
        """As on the facade, over this optimizer's parameters in all of its modules."""
        self._bound.require_usable("clip_grad_norm")
        return clipping.clip_grad_norm(self._bound.members, max_norm, norm_type)

    def state_dict(self, scope: StateScope = "sharded") -> dict[str, Any]:
        """State and groups by parameter name. Collective, unless `scope` is "sharded"."""
        self._bound.require_usable()
        return optimizer_state.state_dict(self._bound, scope)

    def load_state_dict(self, state: Mapping[str, Any] | None, *, from_rank0: bool = False) -> None:
        """Collective. Load a state of any scope; a full one may come from any backend."""
        self._bound.require_usable()
        optimizer_state.load_state_dict(self._bound, state, from_rank0)

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise UnsupportedError(
            "Add groups before prepare_optimizer, or prepare a second optimizer."
        )

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UnsupportedError(
            "A prepared optimizer cannot be copied or pickled. Use state_dict()."
        )

    def __repr__(self) -> str:
        return f"Prepared{self._original!r}"


def binding_of(optimizer: PreparedOptimizer) -> OptimizerBinding:
    return optimizer._bound


def prepare_optimizer(
    optimizer: Optimizer, model: nn.Module | Mapping[str, nn.Module]
) -> PreparedOptimizer:
    """Bind a torch optimizer to a wrapped module, or a dict of them; return the one to use."""
    require(
        isinstance(getattr(optimizer, "param_groups", None), list),
        "optimizer",
        "a torch optimizer",
        type(optimizer),
    )
    if isinstance(optimizer, PreparedOptimizer):
        raise ConfigError("This optimizer is prepared already. Use it as it is.")
    modules = {"": model} if isinstance(model, nn.Module) else model
    named = (
        isinstance(modules, Mapping) and modules and all(isinstance(key, str) for key in modules)
    )
    require(bool(named), "model", "a module, or a dict of modules by name", type(model))
    if len({id(get_facade(module)) for module in modules.values()}) < len(modules):
        raise ConfigError("The dict has the same module twice. Give each one once.")
    prepared = PreparedOptimizer(optimizer, modules)
    _warn_of_unshared(binding_of(prepared).handles)
    return prepared


def _warn_of_unshared(handles: Sequence[SessionHandle]) -> None:
    world = active_world()
    if world is None or world.size == 1:
        return
    beside_shared = any(handle.backend.communicates for handle in handles)
    for handle in handles:
        if not handle.backend.communicates and (handle.owned or beside_shared):
            warnings.warn(
                f"The backend {handle.backend.name} never communicates: each rank will train its "
                "own copy of that module. Wrap it with ddp to train one.",
                stacklevel=3,
            )
