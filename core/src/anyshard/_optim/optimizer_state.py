"""Optimizer state as shard views, by parameter name, and its state dicts."""

from __future__ import annotations

import copy
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from anyshard._distributed.peers import Peers
from anyshard._errors import StateError, listing
from anyshard._facade.state_dicts import require_scope
from anyshard._optim.binding import OptimizerBinding, OptimizerView
from anyshard._optim.elementwise import seed_state
from anyshard._shards.gathering import Gathering
from anyshard._shards.pieces import CPU, as_piece, fitted, from_first_rank, is_from_rank0, is_piece
from anyshard._shards.regions import Index, Region
from anyshard._shards.shard import Shard, local_tensor

# Beside a parameter of shape (), only the name tells these from per-element state.
_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
# How this optimizer runs here, as opposed to what it computes.
_LOCAL_OPTIONS = frozenset({"params", "param_names", "foreach", "fused", "capturable"})


def widest_peers(bound: OptimizerBinding) -> Peers:
    return max(
        (session.peers for session, _ in bound.members), key=lambda p: p.size, default=Peers()
    )


def views(bound: OptimizerBinding) -> Iterator[tuple[str, str, Shard | Any, bool]]:
    """This rank's state: name, key, a shard or a plain value, and whether it speaks for it."""
    peers = widest_peers(bound)
    for name, view in held_here(bound).items():
        shard = view.shard
        replica, replicas = (0, 1) if _kept_once(bound, shard) else (shard.replica, shard.replicas)
        if view.session.peers.size == 1:
            replica, replicas = peers.rank, peers.size
        speaks = replica == 0 and shard.region.has_first_element
        for key, value in bound.local.state.get(view.shown, {}).items():
            label = json.dumps([name, key])
            if not isinstance(value, torch.Tensor):
                yield name, key, value, speaks
            elif value.shape == view.holder.shape and key not in _COUNTERS:
                data = _piece(view, value)
                piece = Shard(
                    label, shard.shape, data, shard.at, replica=replica, replicas=replicas
                )
                yield name, key, piece, replica == 0
            else:
                yield name, key, Shard(label, value.shape, value, replica=int(not speaks)), speaks


def _kept_once(bound: OptimizerBinding, shard: Shard) -> bool:
    return bound.engine_runs_it and shard.whole is not None


def held_here(bound: OptimizerBinding) -> dict[str, OptimizerView]:
    """The parameters of which this rank has state."""
    local = {id(tensor) for group in bound.local.param_groups for tensor in group["params"]}
    return {
        name: view
        for name, view in bound.parameters.items()
        if view.shard.data.numel()
        and (id(view.holder) in local or not _kept_once(bound, view.shard))
    }


def _piece(view: OptimizerView, like_holder: torch.Tensor) -> torch.Tensor:
    local, data = local_tensor(like_holder), view.shard.data
    if local.shape == data.shape:
        return local
    return local.view(-1)[view.offset : view.offset + data.numel()].view(data.shape)


def describe_groups(bound: OptimizerBinding) -> list[dict[str, Any]]:
    return [
        copy.deepcopy(
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
        )
        | {"params": list(names)}
        for group, names in zip(bound.options, bound.groups, strict=True)
    ]


def state_dict(bound: OptimizerBinding, scope: str) -> dict[str, Any]:
    require_scope(scope)
    call, peers = "optimizer.state_dict", widest_peers(bound)
    state: dict[str, dict[str, Any]] = defaultdict(dict)
    entries = list(views(bound))
    if scope == "sharded":
        for name, key, value, _ in entries:
            is_shard = isinstance(value, Shard)
            state[name][key] = as_piece(value) if is_shard else copy.deepcopy(value)
    else:
        peers.check_collective(f"{call}({scope!r})")
        plain = [(n, k, v) for n, k, v, speaks in entries if speaks and not isinstance(v, Shard)]
        shards = [value for _, _, value, _ in entries if isinstance(value, Shard)]
        via = next(iter(bound.parameters.values())).session.device
        for label, whole in Gathering(
            shards, peers, call, via=via, device=CPU, everywhere=scope == "full"
        ):
            name, key = json.loads(label)
            state[name][key] = whole
        for name, key, value in (entry for part in peers.exchange(plain, call) for entry in part):
            state[name][key] = copy.deepcopy(value)
        if scope == "rank0" and peers.rank:
            return {}
    ordered = {name: state[name] for name in bound.parameters if name in state}
    result = {"state": ordered, "param_groups": describe_groups(bound)}
    return result | ({"loss_scale": bound.loss_scale.state_dict()} if bound.loss_scale else {})


class Restoring:
    """New state for an optimizer. It is checked and filled first, and takes effect at `commit`."""

    def __init__(self, bound: OptimizerBinding, groups: Any) -> None:
        self._bound, self.held = bound, held_here(bound)
        self._groups = _match_groups(bound, groups)
        self._group_of = {
            n: g for g, names in zip(bound.options, bound.groups, strict=True) for n in names
        }
        self._state: dict[torch.Tensor, dict[str, Any]] = defaultdict(dict)

    def region(self, name: str, key: str, shape: Index) -> Region:
        """The part of a saved tensor of `shape` that this rank needs."""
        shard = self._bound.parameters[name].shard
        if self._per_element(name, key, shape):
            return shard.region
        if shape and shard.whole is not shard.data:
            raise StateError(
                f"The state {key!r} of {name!r} has shape {shape}; the parameter's is "
                f"{shard.shape}."
            )
        return Region(shape, 0, shape)

    def target(self, name: str, key: str, shape: Index, dtype: torch.dtype) -> torch.Tensor:
        """The tensor to copy that part into. It reuses the optimizer's memory where it can."""
        view = self.held[name]
        holder, state = view.holder, self._state[view.holder]
        if not self._per_element(name, key, shape):
            group = self._group_of[name]
            on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
            state[key] = torch.empty(shape, dtype=dtype, device="cpu" if on_host else holder.device)
            return state[key]  # type: ignore[no-any-return]
        if key not in state:
            dtype = holder.dtype if dtype.is_floating_point else dtype
            old = self._bound.local.state.get(view.shown, {}).get(key)
            # A holder that several parameters share has padding, and parts that may get no state.
            exact = local_tensor(holder).numel() == view.shard.data.numel()
            if isinstance(old, torch.Tensor) and (old.shape, old.dtype) == (holder.shape, dtype):
                state[key] = old if exact else old.zero_()
            else:
                make = torch.empty_like if exact else torch.zeros_like
                state[key] = make(
                    holder.detach(), dtype=dtype, memory_format=torch.contiguous_format
                )
        return _piece(view, state[key])

    def set_value(self, name: str, key: str, value: Any) -> None:
        if name in self.held:
            self._state[self.held[name].holder][key] = copy.deepcopy(value)

    def commit(self) -> None:
        with self._bound.on_holders():
            self._bound.local.state.clear()
            seed_state(self._bound.local, present=self._state)
            self._bound.local.state.update(self._state)
        for group, saved in self._groups:
            group.update({k: copy.deepcopy(v) for k, v in saved.items() if k not in _LOCAL_OPTIONS})

    def _per_element(self, name: str, key: str, shape: Index) -> bool:
        return shape == self._bound.parameters[name].shard.shape and key not in _COUNTERS


def _match_groups(bound: OptimizerBinding, saved: Sequence[Any]) -> list[tuple[Any, Any]]:
    trainable = {id(session): set(session.trainable()) for session, _ in bound.members}
    trained = {n for n, s in bound.parameters.items() if s.shard.name in trainable[id(s.session)]}
    mine = list(zip(bound.options, bound.groups, strict=True))
    if len(saved) != len(mine):
        # Some engines delete the groups that have nothing to train.
        mine = [(group, names) for group, names in mine if trained.intersection(names)]
        count, saved = (
            len(saved),
            [group for group in saved if trained.intersection(group["params"])],
        )
        if len(saved) != len(mine) or not mine:
            raise StateError(
                f"The saved optimizer has {count} groups and this one has {len(bound.groups)}. "
                "Build it with the same groups."
            )
    for index, ((group, names), other) in enumerate(zip(mine, saved, strict=True)):
        theirs = set(other["params"])
        differing = trained.intersection(names) - theirs
        differing |= (theirs & trained) - set(names)
        if differing:
            raise StateError(
                f"Group {index} of the saved optimizer and of this one differ in "
                f"{listing(sorted(differing, key=str))}. Build it with the same groups, "
                "and save state with a prepared optimizer, which names its parameters."
            )
        lacking = bound.local.defaults.keys() - other.keys() - _LOCAL_OPTIONS
        if lacking and other.keys() - group.keys() - {"initial_lr"}:
            raise StateError(
                f"The saved optimizer lacks the options {listing(sorted(lacking))}: "
                f"it was not a {type(bound.local).__name__}."
            )
    return [(group, other) for (group, _), other in zip(mine, saved, strict=True)]


def require_known(bound: OptimizerBinding, names: Any) -> None:
    if unknown := [name for name in names if name not in bound.parameters]:
        raise StateError(
            f"The saved optimizer has state for {listing(unknown)}; this one does not step it."
        )


def load_state_dict(bound: OptimizerBinding, state: Any, from_rank0: bool) -> None:
    call, peers = "optimizer.load_state_dict", widest_peers(bound)
    peers.check_collective(call)
    from_rank0 = is_from_rank0(peers, state, from_rank0, call)
    tensors: dict[str, Any] = {}
    outlines: list[Any] = []

    def outline() -> Any:
        """Check the state, and give all of it but the tensors."""
        if from_rank0 and peers.rank:
            return None
        if not (isinstance(state, Mapping) and {"state", "param_groups"} <= state.keys()):
            raise StateError("An optimizer's state must be a dict with 'state' and 'param_groups'.")
        restoring = Restoring(bound, state["param_groups"])
        require_known(bound, state["state"])
        plain = []
        for name, entries in state["state"].items():
            for key, value in entries.items():
                if not (is_piece(value) or isinstance(value, torch.Tensor)):
                    plain.append((name, key, value))
                    continue
                shape = tuple(value["shape"] if is_piece(value) else value.shape)
                region = restoring.region(name, key, shape)
                whole = Region(shape, 0, shape)
                piece = fitted(f"{name}: {key}", value, whole if from_rank0 else region)
                tensors[json.dumps([name, key, shape])] = piece
        outlines.append((state["param_groups"], plain, state.get("loss_scale")))
        return outlines[0] if from_rank0 else None

    shared = peers.agree(call, outline)[0]
    groups, plain, scale = shared if from_rank0 else outlines[0]
    restoring = Restoring(bound, groups)
    via = next(iter(bound.parameters.values())).session.device
    arriving = from_first_rank(tensors, peers, call, via) if from_rank0 else tensors.items()
    with torch.no_grad():
        for label, tensor in arriving:
            name, key, sizes = json.loads(label)
            if name in restoring.held:
                piece = (
                    restoring.region(name, key, tuple(sizes)).cut(tensor) if from_rank0 else tensor
                )
                restoring.target(name, key, tuple(sizes), tensor.dtype).copy_(piece)
    for name, key, value in plain:
        restoring.set_value(name, key, value)
    restoring.commit()
    if bound.loss_scale is not None and scale is not None:
        bound.loss_scale.load_state_dict(scale)
