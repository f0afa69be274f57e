"""`prepare_optimizer`, and the optimizer that it returns."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from anyshard._distributed.world import active_world
from anyshard._errors import ConfigError, UnsupportedError, require
from anyshard._facade import clipping
from anyshard._facade.facade import Facade, StateScope
from anyshard._facade.handle import SessionHandle
from anyshard._facade.registry import get_facade
from anyshard._optim import optimizer_state
from anyshard._optim.binding import OptimizerBinding, bind
from anyshard._training import global_hooks
from anyshard._training.loss_scale import LossScale
from anyshard._training.watcher import weakly


class PreparedOptimizer(Optimizer):
    """Steps the user's optimizer on this rank's pieces. Groups and hooks are the original's."""

    def __init__(self, original: Optimizer, bound: OptimizerBinding, facades: list[Facade]) -> None:
        self.step_skipped = False
        """Whether the last `step` met a non-finite gradient, and so changed nothing."""
        self._original, self._bound, self._facades = original, bound, facades
        self._modules = [facade._handle.module() for facade in facades]
        self._members = bound.members()
        scales = [session.loss_scale for session, _ in self._members if session.loss_scale]
        self._loss_scale: LossScale | None = scales[0] if scales else None

    def __getattr__(self, name: str) -> Any:
        if name in ("_original", "_bound"):
            raise AttributeError(name)
        own = name != "state" and hasattr(self._original, name)
        found = getattr(self._original if own else self._bound.local, name)
        # Schedule-free optimizers move the weights in these.
        return self._writing()(found) if name in ("train", "eval") else found

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state":
            self._bound.local.state = value
        elif name == "param_groups":
            self.param_groups[:] = value
        else:
            super().__setattr__(name, value)

    @contextmanager
    def _writing(self, used: Mapping[Any, Any] | None = None) -> Iterator[None]:
        """Enclose the optimizer's changes to its tensors, and bring them to the engine."""
        with ExitStack() as stack:
            for session, names in self._members if not self._bound.engine_runs_it else ():
                stack.enter_context(session.writing("step", (used or {}).get(session) or names))
            yield
            for view in self._bound.parameters.values():
                # `p.data = ...` leaves the shard behind.
                if view.is_separate and view.holder.data_ptr() != view.shard.data.data_ptr():
                    view.holder.data = view.shard.data.copy_(view.holder)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._require_usable("step")
        if self._loss_scale is not None and not all(
            name in session.step_state.clipped_at
            for session, names in self._members
            for name in names
        ):
            clipping.clip_grad_norm(self._members, float("inf"), 2.0)
        ready = {session: (session.gradients(), session.used()) for session, _ in self._members}
        self.step_skipped = self._met_non_finite_norm()
        if self._loss_scale is not None:
            self._loss_scale.update(self.step_skipped)
        # Schedulers warn unless they have seen their optimizer step.
        vars(self._original)["_opt_called"] = True
        if not self.step_skipped:
            self._apply(ready)
        return loss

    def _apply(self, ready: Mapping[Any, Any]) -> None:
        bound = self._bound
        with (
            global_hooks.prepared_step(),
            self._writing({s: used for s, (_, used) in ready.items()}),
        ):
            given = []
            for view in bound.parameters.values():
                gradients, used = ready[view.session]
                holder, name = view.holder, view.shard.name
                if used is not None and name not in used:
                    holder.grad = None
                elif (
                    view.is_separate
                    and holder.numel()
                    and (gradient := gradients.get(name)) is not None
                ):
                    holder.grad = gradient.to(holder)
                    given.append(holder)
            try:
                bound.step()
            finally:
                for holder in given:
                    holder.grad = None

    def _met_non_finite_norm(self) -> bool:
        norms = {
            id(norm): norm
            for session, names in self._members
            for name in names
            if (norm := session.step_state.clipped_at.pop(name, None)) is not None
        }
        if not norms:
            return False
        # Joined where the first one lies, so that the host waits at most once.
        device = next(iter(norms.values())).device
        return not torch.stack([norm.to(device) for norm in norms.values()]).isfinite().all()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._require_usable("zero_grad")
        # accelerate's optimizer skips this, and its step, between the micro-batches.
        if not getattr(getattr(self._original, "gradient_state", None), "sync_gradients", True):
            return
        for session, names in self._members:
            session.zero_grad(names, set_to_none)

    def clip_grad_norm(self, max_norm: float | None, norm_type: float = 2.0) -> torch.Tensor:
        """As on the facade, over this optimizer's parameters in all of its modules."""
        self._require_usable("clip_grad_norm")
        return clipping.clip_grad_norm(self._members, max_norm, norm_type)

    def state_dict(self, scope: StateScope = "sharded") -> dict[str, Any]:
        """State and groups by parameter name. Collective, unless `scope` is "sharded"."""
        self._require_usable(None)
        return optimizer_state.state_dict(self._bound, scope, self._loss_scale)

    def load_state_dict(self, state: Mapping[str, Any] | None, *, from_rank0: bool = False) -> None:
        """Collective. Load a state of any scope; a full one may come from any backend."""
        self._require_usable(None)
        optimizer_state.load_state_dict(self._bound, state, from_rank0, self._loss_scale)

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

    def _require_usable(self, call: str | None) -> None:
        for facade in self._facades:
            facade._handle.module()
        for session, _ in self._members if call else ():
            session.require_not_summoned(str(call))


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
    facades = {prefix: get_facade(module) for prefix, module in modules.items()}
    if len({id(facade) for facade in facades.values()}) < len(facades):
        raise ConfigError("The dict has the same module twice. Give each one once.")
    with global_hooks.prepared_step():
        bound = bind(optimizer, {prefix: facade._scope() for prefix, facade in facades.items()})
    prepared = PreparedOptimizer(optimizer, bound, list(facades.values()))
    handles = [facade._handle for facade in facades.values()]
    if any(handle.owned for handle in handles):
        global_hooks.retire(optimizer)
        vars(optimizer)["zero_grad"] = weakly(prepared.zero_grad)
    _warn_of_unshared(handles)
    return prepared


def _warn_of_unshared(handles: list[SessionHandle]) -> None:
    world, mixed = active_world(), any(handle.backend.communicates for handle in handles)
    for handle in handles if world and world.size > 1 else ():
        if not handle.backend.communicates and (handle.owned or mixed):
            warnings.warn(
                f"The backend {handle.backend.name} never communicates: each rank will train its "
                "own copy of that module. Wrap it with ddp to train one.",
                stacklevel=3,
            )
