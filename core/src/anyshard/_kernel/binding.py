"""Ties a torch optimizer's groups to the shards of one or more modules."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from typing import Any

import attrs
import torch
from torch import nn
from torch.optim import Optimizer

from anyshard._kernel.declarations import Binding
from anyshard._kernel.errors import ConfigError, UnsupportedError, listing
from anyshard._kernel.names import join
from anyshard._kernel.session import Scope, Session
from anyshard._kernel.shards import Shard
from anyshard._kernel.wrapped_session import WrappedSession


@attrs.define(eq=False)
class Stepped:
    """One parameter as the optimizer sees it."""

    session: Session
    shard: Shard
    holder: torch.Tensor
    """The tensor in the optimizer's group. Its state has the piece at `offset`."""
    offset: int = 0
    fed: bool = False
    """Whether the holder is the core's own view, whose gradient must be set for each step."""


@attrs.define(eq=False)
class Bound:
    local: Optimizer
    """Holds this rank's state."""
    options: list[dict[str, Any]]
    """The groups that the user and schedulers change."""
    step: Callable[[], object]
    groups: list[list[str]]
    parameters: dict[str, Stepped]
    engine_runs_it: bool = False

    def members(self) -> list[tuple[Session, dict[str, None]]]:
        names: dict[Session, dict[str, None]] = defaultdict(dict)
        for stepped in self.parameters.values():
            names[stepped.session][stepped.shard.name] = None
        return list(names.items())


def bind(given: Optimizer, scopes: Mapping[str, Scope]) -> Bound:
    """Checks everything before it changes the optimizer."""
    optimizer = given
    # accelerate and Fabric hand out wrappers.
    while isinstance(vars(optimizer).get("optimizer"), Optimizer):
        optimizer = vars(optimizer)["optimizer"]
    known = {
        join(prefix, key): (scope.session, scope.session.resting[name])
        for prefix, scope in scopes.items()
        for key, name in scope.parameter_keys().items()
    }
    sessions = list(dict.fromkeys(scope.session for scope in scopes.values()))
    _check_together(sessions)
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UnsupportedError("LBFGS runs the loss itself, out of step with other ranks.")

    first = sessions[0]
    ours = isinstance(first, WrappedSession)
    groups = _name_groups(optimizer, known) if ours else None
    binding = _engine_binding(sessions, optimizer)
    if binding is not None and binding.groups is not None:
        keys = {shard.name: key for key, (_, shard) in known.items()}
        groups = [[keys[name] for name in names] for names in binding.groups]
    groups = _name_groups(optimizer, known) if groups is None else groups
    keys_in_use = [key for names in groups for key in names]
    if binding is None and any(_is_split(*known[key]) for key in keys_in_use):
        _require_elementwise(optimizer, first.device)

    parameters = {}
    for key in keys_in_use:
        session, shard = known[key]
        if (
            binding is None
            and isinstance(session, WrappedSession)
            and shard.data is not session.parameters[shard.name]
        ):
            view = nn.Parameter(shard.data.detach(), shard.name in session.trainable())
            parameters[key] = Stepped(session, shard, view, fed=True)
        else:
            holder = shard.data if shard.holder is None else shard.holder
            parameters[key] = Stepped(session, shard, holder, shard.holder_offset)
    if binding is not None:
        options = (optimizer if binding.groups is None else binding.local).param_groups
        return Bound(binding.local, options, binding.step, groups, parameters, engine_runs_it=True)
    if ours:
        _rebind(optimizer, groups, parameters)
    return Bound(optimizer, optimizer.param_groups, lambda: given.step(), groups, parameters)


def _engine_binding(sessions: list[Session], optimizer: Optimizer) -> Binding | None:
    for session in sessions:
        binding: Binding | None = session.hooks.bind_optimizer(
            engine=session.engine,
            optimizer=optimizer,
            shards=list(session.resting.values()),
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
    if len({tuple(session.span.ranks) for session in sessions if session.span.size > 1}) > 1:
        raise UnsupportedError("Modules on different ranks need an optimizer each.")
    if len({isinstance(s, WrappedSession) for s in sessions if s.backend.communicates}) > 1:
        raise UnsupportedError(
            "Modules wrapped by wrap() and by other code need an optimizer each."
        )
    sessions.sort(key=lambda session: not isinstance(session, WrappedSession))


def _name_groups(optimizer: Optimizer, known: dict[str, tuple[Session, Shard]]) -> list[list[str]]:
    keys: dict[int, list[str]] = defaultdict(list)
    for key, (session, shard) in known.items():
        tensors = [shard.holder]
        if isinstance(session, WrappedSession):
            tensors += [session.parameters[shard.name], session.originals[shard.name]]
        for identity in set(map(id, tensors)):
            keys[identity].append(key)
    groups = []
    for index, group in enumerate(optimizer.param_groups):
        if strangers := [tuple(p.shape) for p in group["params"] if id(p) not in keys]:
            raise ConfigError(
                f"Group {index} of the optimizer has parameters of shape {listing(strangers)} that "
                "are not this model's, or it is prepared already. Build it on model.parameters(), "
                "or pass all its modules as a dict."
            )
        groups.append(list(dict.fromkeys(key for p in group["params"] for key in keys[id(p)])))
    if any(isinstance(session, WrappedSession) for session, _ in known.values()):
        _require_fresh(optimizer)
    return groups


def _require_fresh(optimizer: Optimizer) -> None:
    # Adagrad makes its state up front, with a step count of 0.
    if any(state and state.get("step", 1) != 0 for state in optimizer.state.values()):
        raise ConfigError(
            "This optimizer has already stepped or loaded a state. Prepare a fresh one, "
            "then call load_state_dict on what prepare_optimizer returns."
        )


def _rebind(optimizer: Optimizer, groups: list[list[str]], parameters: dict[str, Stepped]) -> None:
    """In place, so that a scheduler that was built on the optimizer keeps steering it."""
    optimizer.state.clear()
    for group, keys in zip(optimizer.param_groups, groups, strict=True):
        group["params"] = [parameters[key].holder for key in keys]
        if "param_names" in group:
            group["param_names"] = list(keys)
    seed_state(optimizer)


def seed_state(optimizer: Optimizer, present: Container[torch.Tensor] = frozenset()) -> None:
    """Adagrad expects state that its constructor made. Make it for tensors not in `present`."""
    if isinstance(optimizer, torch.optim.Adagrad):
        groups = [
            {"params": [p for p in group["params"] if p not in present], "fused": group["fused"]}
            for group in optimizer.param_groups
        ]
        start = optimizer.defaults["initial_accumulator_value"]
        optimizer.state.update(torch.optim.Adagrad(groups, initial_accumulator_value=start).state)


def _is_split(session: Session, shard: Shard) -> bool:
    """The same answer on every rank. Flattening alone changes what a matrix method computes."""
    return shard.data is not session.parameters.get(shard.name) and shard.whole is not shard.data


def _require_elementwise(optimizer: Optimizer, device: torch.device) -> None:
    """Try it out: on two flat pieces of a matrix it must do what it does on the matrix."""
    if type(optimizer) in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        return
    generator = torch.Generator().manual_seed(0)
    rows = torch.linspace(0.1, 3, 130, device="cpu")[:, None]
    noise = torch.randn(3, 130, 130, generator=generator, device="cpu")
    start, *gradients = (noise * rows).to(device)

    def trained(group: dict[str, Any], cut: Callable[[torch.Tensor], Any]) -> torch.Tensor:
        pieces = [nn.Parameter(piece.clone()) for piece in cut(start)]
        trial = object.__new__(type(optimizer))
        shared = {k: v for k, v in vars(optimizer).items() if k not in ("step", "zero_grad")}
        vars(trial).update(shared, state=defaultdict(dict))
        vars(trial).update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
        options = copy.deepcopy(
            {k: v for k, v in group.items() if k not in ("params", "param_names")}
        )
        trial.param_groups = [options | {"params": pieces, "lr": 0.01}]
        seed_state(trial)
        for gradient in gradients:
            for piece, part in zip(pieces, cut(gradient), strict=True):
                piece.grad = part.clone()
            trial.step()
        return torch.cat([piece.detach().flatten() for piece in pieces]).sub_(start.flatten())

    refusal = UnsupportedError(
        f"{type(optimizer).__name__} needs whole tensors, and this backend steps pieces of them. "
        "Use an element-wise optimizer, an unsharded backend, or put its parameters in `ignore`."
    )
    for group in optimizer.param_groups:
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                whole = trained(group, lambda tensor: [tensor])
                split = trained(group, lambda tensor: tensor.flatten().tensor_split([5001]))
        except Exception as error:
            raise refusal from error
        if not torch.allclose(whole, split, rtol=1e-4, atol=1e-6):
            raise refusal
