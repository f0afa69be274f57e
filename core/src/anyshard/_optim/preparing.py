"""Makes an optimizer's binding: names its parameters, chooses their modes, moves its state."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from anyshard._distributed.peers import Peers
from anyshard._errors import ConfigError, UnsupportedError, listing
from anyshard._facade.registry import handle_of, view_of
from anyshard._facade.session import Session
from anyshard._optim import modes, owners, state_trees, wrappers
from anyshard._optim.binding import OptimizerBinding, OptimizerView, is_widened
from anyshard._optim.modes import Mode, StepOn
from anyshard._plugins.declarations import Binding
from anyshard._proxies.sources import placeholder
from anyshard._proxies.tensors import plain
from anyshard._shards.names import join
from anyshard._shards.shard import Shard

Known = dict[str, tuple[Session, Shard]]
"""Every parameter of the modules, by its key."""


def bind(
    given: Optimizer,
    modules: Mapping[str, nn.Module],
    step_on: StepOn,
    *,
    wrapped_since: bool = False,
    grown: OptimizerBinding | None = None,
) -> OptimizerBinding:
    """Collective. Checks everything before it changes the optimizer.

    `grown` is the binding from before a group was added; what it covers stays as it is.
    """
    optimizer = wrappers.without_trainer(given)
    model_views = {prefix: view_of(module) for prefix, module in modules.items()}
    known = {
        join(prefix, key): (view.session, view.session.at_rest[name])
        for prefix, view in model_views.items()
        for key, name in view.parameter_keys().items()
    }
    sessions = list(dict.fromkeys(view.session for view in model_views.values()))
    _check_together(sessions)
    ours, handles = sessions[0].owned, [handle_of(module) for module in modules.values()]
    if any(session.peers.size > 1 for session in sessions):
        for member in wrappers.nest(optimizer).values():
            modes.require_usable_on_ranks(member)
    if ours:
        _name_groups(optimizer, known)
    keeps_state = wrapped_since and not any(_is_split(*found) for found in known.values())
    must_be_fresh = ours and not keeps_state and grown is None
    if must_be_fresh:
        _require_fresh(optimizer)

    asked = [_asked(optimizer, group, step_on) for group in optimizer.param_groups]
    # An engine splits the work in its own way and may build the class anew. Only a known
    # element-wise class is sure not to notice.
    offered = not ours or (modes.is_plain(optimizer) and all(mode == "shards" for mode in asked))
    offered &= not any(is_widened(*found) for found in known.values())
    if offered and (binding := _engine_binding(sessions, optimizer)) is not None:
        _check_for_engine(optimizer, asked, sessions[0])
        groups = _engine_groups(binding, optimizer, known)
        views = {key: _engines_view(*known[key]) for keys in groups for key in keys}
        options = (optimizer if binding.groups is None else binding.local).param_groups
        on_shards: list[Mode] = ["shards" for _ in groups]
        return OptimizerBinding(
            binding.local, options, binding.step, groups, on_shards, views, handles, None, True
        )

    groups = _name_groups(optimizer, known)
    chosen = _choose(
        optimizer, asked, step_on, [[known[k] for k in keys] for keys in groups], grown
    )
    views = dict(grown.parameters) if grown else {}
    new = {
        key: _view(*known[key], mode)
        for keys, mode in zip(groups, chosen, strict=True)
        for key in keys
        if key not in views
    }
    if not ours and grown is None and any(view.is_lent for view in new.values()):
        _require_fresh(optimizer)
    views |= new
    peers = max((session.peers for session in sessions), key=lambda each: each.size)
    routes = _give_owners(views, peers, unifies=not modes.is_plain(optimizer))
    if not keeps_state:
        _carry_state(optimizer, {key: v for key, v in new.items() if v.session.owned or v.is_lent})
    else:
        _drop_unowned_state(optimizer, new)
    for group, keys in zip(optimizer.param_groups, groups, strict=True) if ours else ():
        # In place, so that a scheduler that was built on the optimizer keeps steering it.
        group["params"][:] = [views[key].shown for key in keys]
    bound = OptimizerBinding(
        optimizer,
        optimizer.param_groups,
        lambda *args, **kwargs: given.step(*args, **kwargs),
        groups,
        chosen,
        views,
        handles,
        routes,
        attributes_at_start=grown.attributes_at_start if grown else {},
    )
    if ours and not keeps_state:
        with bound.on_holders():
            seed_state(optimizer, present=optimizer.state)
    if grown is None:
        bound.attributes_at_start.update(state_trees.attribute_outlines(bound))
    return bound


def _asked(optimizer: Optimizer, group: dict[str, object], step_on: StepOn) -> Mode | None:
    """None where the class is not known."""
    return modes.known_mode(optimizer, group) if step_on == "auto" else step_on


def _choose(
    optimizer: Optimizer,
    asked: list[Mode | None],
    step_on: StepOn,
    groups: list[list[tuple[Session, Shard]]],
    grown: OptimizerBinding | None,
) -> list[Mode]:
    kind, found = type(optimizer).__name__, [each for group in groups for each in group]
    split = [(s, shard) for s, shard in found if _is_split(s, shard) and s.peers.size > 1]
    is_stage = any(session.all_stages.size > session.peers.size for session, _ in found)
    chosen: list[Mode] = [mode or "model" for mode in asked]
    if is_stage and "model" in asked:
        raise UnsupportedError(
            f"{kind} couples all parameters, and a pipeline stage has only some. "
            "Use an optimizer that steps each parameter by itself."
        )
    if "model" in chosen:
        chosen = ["model" for _ in chosen]
    if step_on == "auto" and not split:
        # The engine splits nothing, so every rank keeps all the state, as in plain torch.
        chosen = [mode if mode == "shards" else "model" for mode in chosen]
    if grown is not None:
        chosen[: len(grown.groups)] = grown.group_modes
        if "model" in asked and set(grown.group_modes) != {"model"}:
            raise ConfigError(
                f"The new group makes {kind} couple all parameters. "
                "Prepare it with step_on='model' from the start."
            )
        return chosen
    vouch = (
        " If it steps each element by itself, pass step_on='shards'; if each parameter, "
        "step_on='parameters'."
    )
    if split and "model" in chosen:
        size = sum(math.prod(shard.shape) * shard.data.itemsize for _, shard in found)
        warnings.warn(
            f"{kind} steps on the whole model: every rank holds all of its state, and in each "
            f"step {2 * size / 1e6:,.0f} MB of weights and gradients."
            + (vouch if None in asked else ""),
            stacklevel=6,
        )
    if is_stage and None in asked:
        warnings.warn(f"{kind} sees only this pipeline stage's parameters.{vouch}", stacklevel=6)
    return chosen


def _view(session: Session, shard: Shard, mode: Mode) -> OptimizerView:
    visible = session.visible(shard.name)
    is_proxy = session.owned and shard.data is not visible
    if visible is not None and is_proxy:
        holder = nn.Parameter(shard.data.detach(), False) if mode == "shards" else visible
        return OptimizerView(session, shard, mode, holder, visible, is_lent=True)
    if mode != "shards" and _is_split(session, shard):
        holder = nn.Parameter(placeholder(shard.shape, shard.data.dtype, shard.data.device))
        return OptimizerView(session, shard, mode, holder, holder, is_lent=True)
    return _engines_view(session, shard, mode)


def _engines_view(session: Session, shard: Shard, mode: Mode = "shards") -> OptimizerView:
    holder = shard.data if shard.holder is None else shard.holder
    return OptimizerView(session, shard, mode, holder, holder, shard.holder_offset)


def _give_owners(
    views: Mapping[str, OptimizerView], peers: Peers, *, unifies: bool
) -> owners.Routes | None:
    """Collective if it gives routes. A module with no ranks of its own is stepped where it is."""
    shared = {key: view for key, view in views.items() if view.session.peers.size > 1}
    owned = {key: view for key, view in shared.items() if view.mode == "parameters"}
    taken = {key: view.owner for key, view in owned.items() if view.owner is not None}
    trainable = {s: set(s.trainable()) for s in {view.session for view in owned.values()}}
    # The frozen ones apart, so that the work is even both before and after they are thawed.
    for trains in (True, False):
        shapes = {
            key: view.shard.shape
            for key, view in owned.items()
            if (view.shard.name in trainable[view.session]) == trains
        }
        taken |= owners.assign(shapes, taken, peers.size)
    for key, owner in taken.items():
        owned[key].owner = owner
    copied = {k: v for k, v in shared.items() if v.mode == "shards" and v.shard.replicas > 1}
    routed = {key: view.shard for key, view in (owned | (copied if unifies else {})).items()}
    return owners.Routes(routed, taken, peers) if routed else None


def _carry_state(optimizer: Optimizer, views: Mapping[str, OptimizerView]) -> None:
    """Collective. What a constructor made, from the first rank's weights as `wrap` gave them."""
    for table in wrappers.states(optimizer).values():
        for view in views.values():
            given = (view.session.originals.get(view.shard.name), view.shard.holder, view.shown)
            states = [table.pop(key) for key in given if key is not None and key in table]
            if not states or not states[0] or isinstance(optimizer, torch.optim.Adagrad):
                continue
            outline, tensors = state_trees.split(states[0])
            wholes = [plain(tensor).to(_place(tensor, view), copy=True) for tensor in tensors]
            view.session.peers.broadcast(wholes)
            if view.mode == "shards":
                region = view.shard.region
                wholes = [region.cut(t).clone() if t.shape == region.shape else t for t in wholes]
            if view.is_stepped_here:
                table[view.shown] = state_trees.join(outline, wholes, {}, optimizer)


def _place(tensor: torch.Tensor, view: OptimizerView) -> torch.device:
    return view.shard.data.device if tensor.ndim else tensor.device


def _drop_unowned_state(optimizer: Optimizer, views: Mapping[str, OptimizerView]) -> None:
    for table in wrappers.states(optimizer).values():
        for view in views.values():
            if not view.is_stepped_here:
                table.pop(view.shown, None)


def seed_state(optimizer: Optimizer, present: Container[torch.Tensor]) -> None:
    """Adagrad expects state that its constructor made. Make it for tensors not in `present`."""
    if isinstance(optimizer, torch.optim.Adagrad):
        groups = [
            {"params": [p for p in group["params"] if p not in present], "fused": group["fused"]}
            for group in optimizer.param_groups
        ]
        start = optimizer.defaults["initial_accumulator_value"]
        optimizer.state.update(torch.optim.Adagrad(groups, initial_accumulator_value=start).state)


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


def _check_for_engine(optimizer: Optimizer, asked: Sequence[Mode | None], session: Session) -> None:
    text = f"This {session.backend.name} engine steps {type(optimizer).__name__} on its own pieces"
    if {"parameters", "model"}.intersection(asked):
        raise UnsupportedError(f"{text}, and it needs whole tensors. Use anyshard.wrap.")
    if None in asked:
        warnings.warn(
            f"{text}, which is right only if it steps each element by itself. "
            "If it does, pass step_on='shards'; otherwise use anyshard.wrap.",
            stacklevel=6,
        )


def _engine_groups(binding: Binding, optimizer: Optimizer, known: Known) -> list[list[str]]:
    if binding.groups is None:
        return _name_groups(optimizer, known)
    keys = {shard.name: key for key, (_, shard) in known.items()}
    return [[keys[name] for name in names] for names in binding.groups]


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
    if len({tuple(s.all_stages.ranks) for s in sessions if s.all_stages.size > 1}) > 1:
        raise UnsupportedError("Modules on different ranks need an optimizer each.")
    if len({s.owned for s in sessions if s.backend.communicates}) > 1:
        raise UnsupportedError(
            "Modules wrapped by wrap() and by other code need an optimizer each."
        )
    sessions.sort(key=lambda session: not session.owned)


def _name_groups(optimizer: Optimizer, known: Known) -> list[list[str]]:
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
    """Some classes make state up front, so an unknown one's counts only if it has a step."""
    unknown_count = 1 if modes.is_plain(optimizer) else 0
    for table in wrappers.states(optimizer).values():
        states = (state for state in table.values() if state and isinstance(state, dict))
        if any(state.get("step", unknown_count) != 0 for state in states):
            raise ConfigError(
                "This optimizer has already stepped or loaded a state. Prepare a fresh one after "
                "wrap(), then call load_state_dict on what prepare_optimizer returns."
            )


def _is_split(session: Session, shard: Shard) -> bool:
    """The same answer on every rank. Flattening alone changes what a matrix method computes."""
    return shard.data is not session.parameters.get(shard.name) and shard.whole is not shard.data
