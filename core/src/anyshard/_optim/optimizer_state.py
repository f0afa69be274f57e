"""An optimizer's state as shard views and plain values, by parameter name; and restoring it."""

from __future__ import annotations

import copy
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from anyshard._errors import StateError, listing
from anyshard._optim import state_trees, wrappers
from anyshard._optim.binding import OptimizerBinding, OptimizerView
from anyshard._optim.preparing import seed_state
from anyshard._optim.state_trees import Outline
from anyshard._proxies.tensors import Proxy, View, plain
from anyshard._shards.huge_pages import in_huge_pages
from anyshard._shards.regions import Index, Region
from anyshard._shards.shard import Shard, local_tensor
from anyshard._training.step_options import LOCAL_OPTIONS

SHARED = ""
"""In place of a parameter's name, for state that belongs to the optimizer as a whole."""
TENSOR: Outline = ("tensor", 0)
# Beside a parameter of shape (), only the name tells these from per-element state.
_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})

Tables = dict[str, dict[Any, Any]]


class Entry(NamedTuple):
    """One value of the state, as far as this rank has it."""

    name: str
    key: str
    outline: Outline
    shards: list[Shard]
    """Its tensors. Each is named by the JSON of the name, the key and its index."""
    speaks: bool
    """Whether this rank is the one that counts for the outline."""


def entries(bound: OptimizerBinding, tables: Tables | None = None) -> Iterator[Entry]:
    names, tables = state_trees.parameter_names(bound), tables or wrappers.states(bound.local)
    for name, view in held_here(bound).items():
        replica, replicas = _among_copies(bound, view)
        place: Any = {"replica": replica, "replicas": replicas}
        speaks = replica == 0 and (view.mode != "shards" or view.shard.region.has_first_element)
        for prefix, table in tables.items():
            for key, value in table.get(view.shown, {}).items():
                if type(key) is not str:
                    raise StateError(
                        f"The optimizer's state of {name!r} has the key {key!r}; "
                        "keys must be strings."
                    )
                outline, tensors = state_trees.split(value, names, layouts=view.mode != "shards")
                shards = []
                for index, tensor in enumerate(tensors):
                    label, shard = _label(name, prefix + key, index), view.shard
                    is_piece = view.mode == "shards" and key not in _COUNTERS
                    if is_piece and tensor.shape == view.holder.shape:
                        piece = _piece(view, tensor)
                        shards.append(Shard(label, shard.shape, piece, shard.at, **place))
                    else:
                        shards.append(_whole_shard(label, tensor, speaks))
                yield Entry(name, prefix + key, outline, shards, speaks)
    shared = {
        f"{prefix}state": others
        for prefix, table in tables.items()
        if (others := {k: v for k, v in table.items() if not isinstance(k, torch.Tensor)})
    }
    for key, value in (shared | state_trees.changed_attributes(bound)).items():
        outline, tensors = state_trees.split(value, names)
        speaks = bound.peers.rank == 0
        shards = [_whole_shard(_label(SHARED, key, i), t, speaks) for i, t in enumerate(tensors)]
        yield Entry(SHARED, key, outline, shards, speaks)


def tables_of_tensors(bound: OptimizerBinding) -> Tables | None:
    """A copy that `entries` can read later, if the state has nothing but tensors for pieces."""
    if not bound.is_plain or len(bound.by_mode["shards"]) < len(bound.parameters):
        return None
    tables = wrappers.states(bound.local)
    for table in tables.values():
        for holder, state in table.items():
            if not isinstance(holder, torch.Tensor) or {*map(type, state.values())} - {
                torch.Tensor
            }:
                return None
    return {prefix: {k: dict(v) for k, v in table.items()} for prefix, table in tables.items()}


def tensors(bound: OptimizerBinding) -> Iterator[torch.Tensor]:
    """The very objects that the tables have for the parameters."""
    for table in wrappers.states(bound.local).values():
        for state in table.values():
            if isinstance(state, dict):
                yield from (value for value in state.values() if isinstance(value, torch.Tensor))


def _label(name: str, key: str, index: int) -> str:
    return f"[{json.dumps(name)}, {json.dumps(key)}, {index}]"


def _whole_shard(label: str, tensor: torch.Tensor, speaks: bool) -> Shard:
    is_plain = not (isinstance(tensor, Proxy | View) or tensor.requires_grad)
    whole = tensor if is_plain else plain(tensor)
    return Shard(label, whole.shape, whole, replica=int(not speaks))


def _among_copies(bound: OptimizerBinding, view: OptimizerView) -> tuple[int, int]:
    """This rank's place among those that have this very state, and their number."""
    if view.owner is not None or _kept_once(bound, view.shard):
        return 0, 1
    if view.mode != "shards":
        return int(bound.peers.rank > 0), 1
    if view.session.peers.size == 1:
        return bound.peers.rank, bound.peers.size
    return view.shard.replica, view.shard.replicas


def _kept_once(bound: OptimizerBinding, shard: Shard) -> bool:
    return bound.engine_runs_it and shard.whole is not None


def held_here(bound: OptimizerBinding) -> dict[str, OptimizerView]:
    """The parameters of which this rank has state."""
    local = {id(tensor) for group in bound.local.param_groups for tensor in group["params"]}

    def is_held(view: OptimizerView) -> bool:
        if view.mode != "shards":
            return view.is_stepped_here
        is_elsewhere = _kept_once(bound, view.shard) and id(view.holder) not in local
        return bool(view.shard.data.numel()) and not is_elsewhere

    return {name: view for name, view in bound.parameters.items() if is_held(view)}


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


class Restoring:
    """New state for an optimizer. It is checked and filled first, and takes effect at `commit`."""

    def __init__(self, bound: OptimizerBinding, groups: Any) -> None:
        self._bound, self._held = bound, held_here(bound)
        self._groups = _match_groups(bound, groups)
        self._group_of = {
            n: g for g, names in zip(bound.options, bound.groups, strict=True) for n in names
        }
        self._tables = wrappers.states(bound.local)
        self._outlines: dict[tuple[str, str], Outline] = {}
        self._tensors: dict[tuple[str, str], dict[int, torch.Tensor]] = defaultdict(dict)
        self._made: dict[tuple[torch.Tensor, str, int], torch.Tensor] = {}
        """By holder, which several parameters may share."""

    def wants(self, name: str) -> bool:
        return name == SHARED or name in self._held

    def region(self, name: str, key: str, shape: Index) -> Region:
        """The part of a saved tensor of `shape` that this rank needs."""
        view = self._bound.parameters.get(name)
        if view is not None and view.mode == "shards":
            if self._per_element(name, key, shape):
                return view.shard.region
            if len(shape) and self._bound.is_plain and view.shard.whole is not view.shard.data:
                raise StateError(
                    f"The state {key!r} of {name!r} has shape {shape}; the parameter's is "
                    f"{view.shard.shape}."
                )
        return Region(shape, 0, shape)

    def target(
        self, name: str, key: str, index: int, shape: Index, dtype: torch.dtype
    ) -> torch.Tensor:
        """The tensor to copy that part into. It reuses the optimizer's memory where it can."""
        self._outlines.setdefault((name, key), TENSOR)
        view, per_element = self._held.get(name), self._per_element(name, key, shape)
        if view is not None and per_element and dtype.is_floating_point:
            # As torch's own loading does. Other classes may keep 16-bit state on purpose.
            casts = view.mode == "shards" or type(self._bound.local).__module__.startswith("torch.")
            dtype = view.step_dtype if casts else dtype
        if view is None or view.mode != "shards" or not per_element:
            made = torch.empty(shape, dtype=dtype, device=self._device(name, key, shape))
            self._tensors[name, key][index] = made
            return made
        if (view.holder, key, index) not in self._made:
            self._made[view.holder, key, index] = self._like_holder(view, key, dtype)
        made = self._tensors[name, key][index] = self._made[view.holder, key, index]
        return _piece(view, made)

    def _like_holder(self, view: OptimizerView, key: str, dtype: torch.dtype) -> torch.Tensor:
        holder, old = view.holder, self._tables[""].get(view.shown, {}).get(key)
        # A holder that several parameters share has padding, and parts that may get no state.
        exact = local_tensor(holder).numel() == view.shard.data.numel()
        if isinstance(old, torch.Tensor) and (old.shape, old.dtype) == (holder.shape, dtype):
            return old if exact else old.zero_()
        made = torch.empty_like(holder.detach(), dtype=dtype, memory_format=torch.contiguous_format)
        return in_huge_pages(made) if exact else made.zero_()

    def _device(self, name: str, key: str, shape: Index) -> torch.device:
        if name == SHARED:
            first = next(iter(self._bound.parameters.values())).shard.data
            # A scalar on the host goes with tensors on any device.
            return first.device if shape else torch.device("cpu")
        group = self._group_of[name]
        if key.rpartition(".")[2] == "step" and not (group.get("fused") or group.get("capturable")):
            return torch.device("cpu")
        return self._held[name].shard.data.device

    def set_outline(self, name: str, key: str, outline: Outline) -> None:
        state_trees.require_restorable(outline, self._bound.local)
        if self.wants(name):
            self._outlines[name, key] = copy.deepcopy(outline)

    def set_value(self, name: str, key: str, value: Any) -> None:
        """One that was saved whole, with any tensors inside it."""
        outline, tensors = state_trees.split(value)
        self.set_outline(name, key, outline)
        for index, tensor in enumerate(tensors) if self.wants(name) else ():
            shape = tuple(tensor.shape)
            piece = self.region(name, key, shape).cut(tensor)
            self.target(name, key, index, shape, tensor.dtype).copy_(piece)

    def commit(self) -> None:
        bound, members = self._bound, wrappers.nest(self._bound.local)
        parameters = state_trees.references(bound)
        values = {}
        for (name, key), outline in self._outlines.items():
            tensors = [tensor for _, tensor in sorted(self._tensors[name, key].items())]
            values[name, key] = state_trees.join(outline, tensors, parameters, bound.local)
        for table in self._tables.values():
            for holder in [key for key in table if isinstance(key, torch.Tensor)]:
                del table[holder]
        for (name, key), value in values.items():
            known = members if name == SHARED else self._tables
            prefix = max((path for path in known if key.startswith(path)), key=len)
            key = key.removeprefix(prefix)
            if name != SHARED:
                self._tables[prefix].setdefault(self._held[name].shown, {})[key] = value
            elif key == "state":
                members[prefix].state.update(value)
            elif key != "param_groups" and not callable(getattr(members[prefix], key, None)):
                vars(members[prefix])[key] = value
        with bound.on_holders():
            seed_state(bound.local, present=bound.local.state)
        for group, saved in self._groups:
            for key, value in saved.items():
                if key not in LOCAL_OPTIONS:
                    group[key] = self._placed(value, group.get(key))

    def _placed(self, option: Any, present: Any) -> Any:
        if not isinstance(option, torch.Tensor):
            return copy.deepcopy(option)
        if isinstance(present, torch.Tensor):
            return option.to(present.device, copy=True)
        return option.to(self._device(SHARED, "", option.shape), copy=True)

    def _per_element(self, name: str, key: str, shape: Index) -> bool:
        view = self._bound.parameters.get(name)
        return view is not None and shape == view.shard.shape and key not in _COUNTERS


def _match_groups(bound: OptimizerBinding, saved: Sequence[Any]) -> list[tuple[Any, Any]]:
    trainable = {id(session): set(session.trainable()) for session, _ in bound.members}
    trained = {n for n, s in bound.parameters.items() if s.shard.name in trainable[id(s.session)]}
    mine = list(zip(bound.options, bound.groups, strict=True))
    if len(saved) != len(mine):
        count = len(saved)
        is_ahead = any(
            name not in bound.parameters for g in saved[len(mine) :] for name in g["params"]
        )
        # Some engines delete the groups that have nothing to train.
        mine = [(group, names) for group, names in mine if trained.intersection(names)]
        saved = [group for group in saved if trained.intersection(group["params"])]
        if len(saved) != len(mine) or not mine or (is_ahead and not bound.engine_runs_it):
            raise StateError(
                f"The saved optimizer has {count} groups and this one has {len(bound.groups)}. "
                "Build it with the same groups; if the run added some, unfreeze and add them "
                "again before loading."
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
        lacking = getattr(bound.local, "defaults", {}).keys() - other.keys() - LOCAL_OPTIONS
        if lacking & group.keys() and other.keys() - group.keys() - {"initial_lr"}:
            raise StateError(
                f"The saved optimizer lacks the options {listing(sorted(lacking))}: "
                f"it was not a {type(bound.local).__name__}."
            )
    return [(group, other) for (group, _), other in zip(mine, saved, strict=True)]
