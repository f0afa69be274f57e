"""Ties a torch optimizer's groups to the shards of one or more modules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import attrs
import torch
from torch import nn
from torch.optim import Optimizer

from anyshard._distributed.peers import Peers
from anyshard._errors import ConfigError, UnsupportedError, listing
from anyshard._facade.handle import SessionHandle
from anyshard._facade.session import Session
from anyshard._facade.view import ModelView
from anyshard._optim.elementwise import require_elementwise, seed_state
from anyshard._plugins.declarations import Binding
from anyshard._shards.names import join
from anyshard._shards.shard import Shard
from anyshard._training import loss_scale as loss_scales
from anyshard._training.loss_scale import LossScale


@attrs.define(eq=False)
class OptimizerView:
    """One parameter as the optimizer sees it."""

    session: Session
    shard: Shard
    holder: torch.Tensor
    """The tensor in the optimizer's group. Its state has the piece at `offset`."""
    offset: int = 0
    is_separate: bool = False
    """Whether the holder is the core's own view, whose gradient must be set for each step."""

    @property
    def shown(self) -> torch.Tensor:
        """What the groups and the state have in the holder's place between steps."""
        visible = self.session.visible(self.shard.name) if self.is_separate else None
        return self.holder if visible is None else visible


@attrs.define(eq=False)
class OptimizerBinding:
    local: Optimizer
    """Holds this rank's state."""
    options: list[dict[str, Any]]
    """The groups that the user and schedulers change."""
    step: Callable[[], object]
    groups: list[list[str]]
    parameters: dict[str, OptimizerView]
    engine_runs_it: bool = False
    handles: Sequence[SessionHandle] = ()

    @property
    def loss_scale(self) -> LossScale | None:
        scales = (loss_scales.of_session(session) for session, _ in self.members)
        return next(filter(None, scales), None)

    @property
    def all_stages(self) -> list[Peers]:
        """For each module, its ranks."""
        return [session.all_stages for session, _ in self.members]

    def require_usable(self, call: str | None = None) -> None:
        """Raise if a module is gone; or, for a `call` that changes something, is summoned."""
        for handle in self.handles:
            handle.module()
        if call is not None:
            for session, _ in self.members:
                session.require_not_summoned(call)

    @contextmanager
    def on_holders(self) -> Iterator[None]:
        """Between steps the optimizer shows proxies, so that a loop over its groups is right."""
        self._swap(self._replacements[0])
        try:
            yield
        finally:
            self.show_proxies()

    def show_proxies(self) -> None:
        self._swap(self._replacements[1])

    @cached_property
    def _replacements(self) -> tuple[dict[int, torch.Tensor], dict[int, torch.Tensor]]:
        """From the id of each proxy to its holder, and the other way."""
        pairs = [(view.shown, view.holder) for view in self.parameters.values() if view.is_separate]
        return {id(a): b for a, b in pairs}, {id(b): a for a, b in pairs}

    def _swap(self, replacements: dict[int, torch.Tensor]) -> None:
        if not replacements:
            return
        for group in self.local.param_groups:
            group["params"][:] = [replacements.get(id(p), p) for p in group["params"]]
        state = {replacements.get(id(key), key): value for key, value in self.local.state.items()}
        self.local.state.clear()
        self.local.state.update(state)

    @cached_property
    def members(self) -> list[tuple[Session, dict[str, None]]]:
        """Each module's session, with the names of its parameters that are stepped."""
        names: dict[Session, dict[str, None]] = defaultdict(dict)
        for view in self.parameters.values():
            names[view.session][view.shard.name] = None
        return list(names.items())


def innermost(optimizer: Optimizer) -> Optimizer:
    """accelerate and Fabric hand out wrappers."""
    while isinstance(vars(optimizer).get("optimizer"), Optimizer):
        optimizer = vars(optimizer)["optimizer"]
    return optimizer


def bind(
    given: Optimizer, views: Mapping[str, ModelView], *, again: bool = False
) -> OptimizerBinding:
    """Checks everything before it changes the optimizer. `again` is for a model wrapped since."""
    optimizer = innermost(given)
    known = {
        join(prefix, key): (view.session, view.session.at_rest[name])
        for prefix, view in views.items()
        for key, name in view.parameter_keys().items()
    }
    sessions = list(dict.fromkeys(view.session for view in views.values()))
    _check_together(sessions)
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UnsupportedError("LBFGS runs the loss itself, out of step with other ranks.")

    first = sessions[0]
    ours = first.owned
    groups = _name_groups(optimizer, known) if ours else None
    keeps_state = again and not any(_is_split(*found) for found in known.values())
    if ours and not keeps_state:
        _require_fresh(optimizer)
    binding = _engine_binding(sessions, optimizer)
    if binding is not None and binding.groups is not None:
        keys = {shard.name: key for key, (_, shard) in known.items()}
        groups = [[keys[name] for name in names] for names in binding.groups]
    groups = _name_groups(optimizer, known) if groups is None else groups
    keys_in_use = [key for names in groups for key in names]
    if binding is None and any(_is_split(*known[key]) for key in keys_in_use):
        require_elementwise(optimizer, first.device)

    parameters = {}
    for key in keys_in_use:
        session, shard = known[key]
        if binding is None and session.owned and shard.data is not session.visible(shard.name):
            holder: torch.Tensor = nn.Parameter(
                shard.data.detach(), shard.name in session.trainable()
            )
            parameters[key] = OptimizerView(session, shard, holder, is_separate=True)
        else:
            holder = shard.data if shard.holder is None else shard.holder
            parameters[key] = OptimizerView(session, shard, holder, shard.holder_offset)
    if binding is not None:
        options = (optimizer if binding.groups is None else binding.local).param_groups
        return OptimizerBinding(
            binding.local, options, binding.step, groups, parameters, engine_runs_it=True
        )
    if ours and not keeps_state:
        _rebind(optimizer, groups, parameters)
    bound = OptimizerBinding(
        optimizer, optimizer.param_groups, lambda: given.step(), groups, parameters
    )
    bound.show_proxies()
    return bound


def _engine_binding(sessions: list[Session], optimizer: Optimizer) -> Binding | None:
    for session in sessions:
        binding: Binding | None = session.hooks.bind_optimizer(
            engine=session.engine,
            optimizer=optimizer,
            shards=list(session.at_rest.values()),
            peers=session.peers,
        )
        if binding is not None and len(sessions) > 1:
            raise _needs_its_own(session, "its engine runs the optimizer")
    return binding


def _needs_its_own(session: Session, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"The backend {session.backend.name} lacks joint_optimizer: {reason}. "
        "Give each module its own optimizer, or wrap them as one module."
    )


def _check_together(sessions: list[Session]) -> None:
    if len(sessions) == 1:
        return
    for session in sessions:
        if (reason := session.backend.lacks.get("joint_optimizer")) is not None:
            raise _needs_its_own(session, reason)
    if (
        len(
            {tuple(session.all_stages.ranks) for session in sessions if session.all_stages.size > 1}
        )
        > 1
    ):
        raise UnsupportedError("Modules on different ranks need an optimizer each.")
    if len({s.owned for s in sessions if s.backend.communicates}) > 1:
        raise UnsupportedError(
            "Modules wrapped by wrap() and by other code need an optimizer each."
        )
    sessions.sort(key=lambda session: not session.owned)


def _name_groups(optimizer: Optimizer, known: dict[str, tuple[Session, Shard]]) -> list[list[str]]:
    keys: dict[int, list[str]] = defaultdict(list)
    for key, (session, shard) in known.items():
        tensors = [shard.holder]
        if session.owned:
            tensors += [session.visible(shard.name), session.originals[shard.name]]
        for identity in set(map(id, tensors)):
            keys[identity].append(key)
    groups = []
    for index, group in enumerate(optimizer.param_groups):
        if unknown := [tuple(p.shape) for p in group["params"] if id(p) not in keys]:
            raise ConfigError(
                f"Group {index} of the optimizer has parameters of shape {listing(unknown)} that "
                "are not this model's, or it is prepared already. Build it on model.parameters(), "
                "or pass all its modules as a dict."
            )
        groups.append(list(dict.fromkeys(key for p in group["params"] for key in keys[id(p)])))
    return groups


def _require_fresh(optimizer: Optimizer) -> None:
    # Adagrad makes its state up front, with a step count of 0.
    if any(state and state.get("step", 1) != 0 for state in optimizer.state.values()):
        raise ConfigError(
            "This optimizer has already stepped or loaded a state. Prepare a fresh one after "
            "wrap(), then call load_state_dict on what prepare_optimizer returns."
        )


def _rebind(
    optimizer: Optimizer, groups: list[list[str]], parameters: dict[str, OptimizerView]
) -> None:
    """In place, so that a scheduler that was built on the optimizer keeps steering it."""
    optimizer.state.clear()
    for group, keys in zip(optimizer.param_groups, groups, strict=True):
        group["params"] = [parameters[key].holder for key in keys]
        if "param_names" in group:
            group["param_names"] = list(keys)
    seed_state(optimizer)


def _is_split(session: Session, shard: Shard) -> bool:
    """The same answer on every rank. Flattening alone changes what a matrix method computes."""
    return shard.data is not session.parameters.get(shard.name) and shard.whole is not shard.data
