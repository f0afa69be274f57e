"""What a checkpointer covers, and this rank's share of writing it."""

from __future__ import annotations

import heapq
import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from anyshard._checkpoint import objects
from anyshard._checkpoint.manifest import Key, Manifest
from anyshard._data.loader import PreparedLoader, differs_by_rank
from anyshard._distributed.peers import Peers
from anyshard._distributed.world import active_world
from anyshard._ema.average import EMA, averages_of, student_of, teacher_of
from anyshard._errors import ConfigError, StateError, require
from anyshard._facade.registry import handle_of, view_of
from anyshard._facade.view import ModelView
from anyshard._optim import optimizer_state, state_trees
from anyshard._optim.binding import OptimizerBinding
from anyshard._optim.optimizer import PreparedOptimizer, binding_of
from anyshard._optim.optimizer_state import Tables
from anyshard._shards.regions import Region
from anyshard._shards.shard import Shard
from anyshard._storage.tensor_file import dtype_name
from anyshard._weights import adapters, packaging
from anyshard._weights.descriptions import describe_exports

OUTLINED_OPTIONS = "anyshard.outlines"
"""The key in a saved group for the options that are no plain data."""
# What a model's export depends on, and may change as it trains.
_CONFIGS = ("config", "generation_config", "peft_config", "active_adapter")


class Piece(NamedTuple):
    key: Key
    region: Region
    data: torch.Tensor


class Listing(NamedTuple):
    """Live views of all that a rank may write."""

    own: list[Piece]
    alike: list[tuple[Key, Shard]]
    """Those that other ranks may hold too."""
    postponed: list[Callable[[], Iterator[tuple[Key, Shard]]]]
    """More of them, which take long to list."""

    def pieces(self) -> list[Piece]:
        """This rank's share, in the order of its file."""
        alike = [*self.alike, *(item for shards in self.postponed for item in shards())]
        pieces = [*self.own, *_own_share(alike)]
        for piece in pieces:
            dtype_name(piece.data.dtype, "/".join(piece.key))
        # Wide types first, so that every tensor is aligned in the file. Then a model's together,
        # so that they take few requests.
        return sorted(pieces, key=lambda piece: (-piece.data.itemsize, piece.key[:2]))


@attrs.define(eq=False)
class Contents:
    models: dict[str, nn.Module]
    optimizers: dict[str, PreparedOptimizer]
    states: dict[str, Any]
    rank_states: dict[str, Any]
    trainable_only: bool
    loaded: dict[str, set[str]] = attrs.field(factory=dict, init=False)
    """By model, the tensors that a trainable-only checkpoint had. They may be frozen by now."""
    _exports: dict[str, tuple[list[str], Any]] = attrs.field(factory=dict, init=False)

    @classmethod
    def checked(cls, trainable_only: bool, **groups: Mapping[str, Any] | None) -> Contents:
        given: dict[str, Any] = {}
        for role, group in groups.items():
            named = group is None or (
                isinstance(group, Mapping) and all(type(k) is str for k in group)
            )
            require(named, role, "a dict by name, such as {'model': model}", type(group))
            given[role] = dict(group or {})
        for name, model in given["models"].items():
            require(isinstance(model, nn.Module), f"models[{name!r}]", "an nn.Module", type(model))
        for name, optimizer in given["optimizers"].items():
            if not isinstance(optimizer, PreparedOptimizer):
                raise ConfigError(f"optimizers[{name!r}] must be what prepare_optimizer returned.")
        for name, state in (*given["states"].items(), *given["rank_states"].items()):
            stateful = hasattr(state, "state_dict") and hasattr(state, "load_state_dict")
            require(
                stateful,
                f"The state {name!r}",
                "an object with state_dict and load_state_dict",
                type(state),
            )
            if isinstance(state, PreparedOptimizer) or (
                isinstance(state, nn.Module) and handle_of(state).backend.communicates
            ):
                raise ConfigError(
                    f"The state {name!r} is distributed. Pass it in models or optimizers."
                )
        if not any(given.values()):
            raise ConfigError(
                "A Checkpointer needs something to save: pass models={'model': model}."
            )
        return cls(**given, trainable_only=trainable_only)

    def views(self) -> dict[str, ModelView]:
        return {name: view_of(model) for name, model in self.models.items()}

    def teachers(self) -> list[ModelView]:
        """The models that hold an EMA's averages."""
        found = (teacher_of(state) for state in self.states.values() if isinstance(state, EMA))
        return [view for view in found if view is not None]

    def peers(self) -> Peers:
        """The ranks that write one checkpoint together. Plain models alone involve no others."""
        averaged = [student_of(s) for s in self.states.values() if isinstance(s, EMA)]
        groups = [view.all_stages for view in (*self.views().values(), *averaged, *self.teachers())]
        for optimizer in self.optimizers.values():
            groups += binding_of(optimizer).all_stages
        shared = {tuple(group.ranks): group for group in groups if group.size > 1}
        if len(shared) == 1:
            return next(iter(shared.values()))
        has_loader = any(isinstance(state, PreparedLoader) for state in self.states.values())
        if groups and not (shared or has_loader or self.rank_states):
            return Peers()
        return Peers(dist.group.WORLD if dist.is_initialized() else None)

    def per_rank(self) -> dict[tuple[str, str], Any]:
        """The states that differ by rank, under their role and name."""
        loaders = {
            ("states", name): state
            for name, state in self.states.items()
            if isinstance(state, PreparedLoader) and differs_by_rank(state)
        }
        return loaders | {("rank_states", name): state for name, state in self.rank_states.items()}

    def listing(self, peers: Peers) -> Listing:
        """Nothing is communicated."""
        self._require_finished_steps()
        alike: list[tuple[Key, Shard]] = []
        pieces: list[Piece] = []
        postponed: list[Callable[[], Iterator[tuple[Key, Shard]]]] = []
        metadata: dict[str, Any] = {"models": {}, "optimizers": {}, "states": {}}
        speaks = peers.rank == 0
        for title, view in self.views().items():
            # A module with no group of its own is taken from the first rank.
            if view.all_stages.size > 1 or speaks:
                shards, entry = self._model(title, view)
                for key, shard in shards.items():
                    if shard.name in view.model.slots and shard.name not in view.session.quantized:
                        alike.append((("models", title, key), shard))
                    elif shard.owner:
                        pieces.append(Piece(("models", title, key), shard.region, shard.data))
                if view.peers.rank == 0:
                    metadata["models"][title] = entry
        for title, optimizer in self.optimizers.items():
            if speaks or any(group.size > 1 for group in binding_of(optimizer).all_stages):
                bound, entry = binding_of(optimizer), dict[str, Any]()
                bound.require_usable()
                if tables := optimizer_state.tables_of_tensors(bound):
                    postponed.append(partial(_state, title, bound, tables, entry))
                else:
                    alike += _state(title, bound, None, entry)
                if bound.peers.rank == 0:
                    entry |= _options(bound)
                if entry:
                    metadata["optimizers"][title] = entry
        per_rank = self.per_rank()
        for title, state in self.states.items():
            if isinstance(state, EMA):
                if speaks or (teacher_of(state) or student_of(state)).all_stages.size > 1:
                    alike += [(("states", title, key), s) for key, s in averages_of(state).items()]
                if speaks:
                    metadata["states"][title] = {"decay": state.decay}
            elif ("states", title) not in per_rank:
                # Every rank asks, because a state_dict may be collective.
                value = state.state_dict()
                if speaks:
                    metadata["states"][title] = value
        own: dict[str, Any] = {"random": _random_state(), "states": {}, "rank_states": {}}
        for (role, title), state in per_rank.items():
            own[role][title] = state.state_dict()
        if any(metadata.values()):
            pieces.append(_blob(("notes", str(peers.rank)), metadata))
        pieces.append(_blob(("ranks", str(peers.rank)), own))
        return Listing(pieces, alike, postponed)

    def step_states(self) -> list[Any]:
        stepped = [s for o in self.optimizers.values() for s, _ in binding_of(o).members]
        return [s.step_state for s in (*(view.session for view in self.views().values()), *stepped)]

    def is_between_micro_batches(self) -> bool:
        """By what happened last, since one model's backward may leave gradients in another."""
        sessions = [s for o in self.optimizers.values() for s, _ in binding_of(o).members]
        return max((s.step_state.latest for s in sessions), default=(0, False))[1]

    def subject(self) -> object:
        """The object that stands for the run."""
        roots = [view.root for view in self.views().values()]
        return [
            *roots,
            *self.optimizers.values(),
            *self.states.values(),
            *self.rank_states.values(),
        ][0]

    def is_like(self, saved: Manifest) -> bool:
        """Whether the checkpoint is of these models, as far as names and shapes tell."""
        theirs = {(*key, each.spec.shape) for key, each in saved.under("models").items()}
        views, own = self.views(), set[Any]()
        for title, view in views.items():
            own |= {(title, k, shard.shape) for k, shard in self._model(title, view)[0].items()}
        is_partial = self.trainable_only or any(
            v.all_stages.size > v.peers.size for v in views.values()
        )
        return not own.isdisjoint(theirs) if is_partial else own == theirs

    def _require_finished_steps(self) -> None:
        if any(state.unfinished_step for state in self.step_states()):
            raise StateError(
                "An optimizer's step raised or is still running, so some weights have taken it and "
                "others have not. Resume from the last checkpoint, or export() them as they are."
            )

    def _model(self, title: str, view: ModelView) -> tuple[dict[str, Shard], dict[str, Any]]:
        shards, extras, trainable = (
            view.state_shards(),
            view.model.extra_states(),
            view.trainable(),
        )
        first: dict[str, str] = {}
        aliases = {key: first.setdefault(name, key) for key, name in view.keys().items()}
        frozen = view.model.slots.keys() - trainable if self.trainable_only else set()
        frozen -= self.loaded.get(title, set())
        frozen |= {name + end for name in frozen for end in view.session.parts(name)}
        variant = [_text_of(getattr(view.root, name, None)) for name in _CONFIGS]
        if packaging.has_added_adapters(view.root):
            variant += adapters.active_names(view.root)
        if title not in self._exports or self._exports[title][0] != variant:
            self._exports[title] = variant, describe_exports(view)
        entry = {
            "aliases": {key: kept for key, kept in aliases.items() if key != kept},
            "omitted": [key for name, key in first.items() if name in frozen],
            "trainable_only": self.trainable_only,
            "extra": {
                key: extras[name].get_extra_state() for name, key in first.items() if name in extras
            },
            "export": self._exports[title][1],
        }
        return {
            key: shards[n] for n, key in first.items() if n in shards and n not in frozen
        }, entry


def _text_of(config: Any) -> str:
    """A library's own `repr` of a config takes milliseconds."""
    return repr(config if isinstance(config, Mapping) else getattr(config, "__dict__", config))


def _state(
    title: str, bound: OptimizerBinding, tables: Tables | None, entry: dict[str, Any]
) -> Iterator[tuple[Key, Shard]]:
    """The optimizer's tensors. The rest of its state goes into `entry`."""
    for name, key, outline, shards, speaks in optimizer_state.entries(bound, tables):
        if outline == optimizer_state.TENSOR:
            yield ("optimizers", title, name, key), shards[0]
            continue
        state_trees.require_restorable(outline, bound.local)
        for index, shard in enumerate(shards):
            yield ("optimizers", title, name, key, str(index)), shard
        if speaks and outline[0] == "value":
            entry.setdefault("values", []).append([name, key, outline[1]])
        elif speaks:
            entry.setdefault("outlines", []).append([name, key, outline])


def _options(bound: OptimizerBinding) -> dict[str, Any]:
    scale, groups = bound.loss_scale, optimizer_state.describe_groups(bound)
    for group in groups:
        _outline_objects(group, bound.local)
    return {"groups": groups, "loss_scale": scale and scale.state_dict()}


def _outline_objects(group: dict[str, Any], optimizer: torch.optim.Optimizer) -> None:
    """A function among the options is a setting, and stays that of the optimizer that loads."""
    for key in [key for key in group if key != "params"]:
        value = group[key]
        outline, tensors = state_trees.split(value)
        if callable(value) or state_trees.has_objects(outline):
            del group[key]
        if state_trees.has_objects(outline):
            state_trees.require_restorable(outline, optimizer)
            group.setdefault(OUTLINED_OPTIONS, {})[key] = outline, tensors


def _own_share(shards: list[tuple[Key, Shard]]) -> Iterator[Piece]:
    """Give each piece to one of the ranks that hold it. They all work out the same split."""
    loads: dict[int, list[tuple[int, int]]] = {}
    """By the number of copies, a heap of each one's bytes and place."""
    for key, shard in sorted(shards, key=lambda item: (-item[1].data.nbytes, item[0])):
        if shard.replicas not in loads:
            loads[shard.replicas] = [(0, replica) for replica in range(shard.replicas)]
        load, writer = loads[shard.replicas][0]
        heapq.heapreplace(loads[shard.replicas], (load + shard.data.nbytes, writer))
        if writer == shard.replica and (shard.data.numel() or shard.region.is_whole):
            yield Piece(key, shard.region, shard.data)


def _blob(key: Key, value: Any) -> Piece:
    data = torch.frombuffer(bytearray(objects.encode(value, "checkpoint")), dtype=torch.uint8)
    return Piece(key, Region(tuple(data.shape), 0, tuple(data.shape)), data)


def _random_state() -> dict[str, Any]:
    _, words, *rest = np.random.get_state()
    world = active_world()
    on_gpu = torch.cuda.is_initialized() or (world is not None and world.device.type == "cuda")
    return {
        "python": random.getstate(),
        "numpy": (np.asarray(words, dtype="<u4").tobytes(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if on_gpu else None,
    }


def restore_random_state(state: Mapping[str, Any]) -> None:
    words, position, has_gauss, gauss = state["numpy"]
    random.setstate(state["python"])
    np.random.set_state(("MT19937", np.frombuffer(words, dtype="<u4"), position, has_gauss, gauss))
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
