"""What a checkpointer covers, and this rank's share of writing it."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from anyshard._checkpoint import objects
from anyshard._checkpoint.manifest import Key
from anyshard._data.loader import PreparedLoader
from anyshard._distributed.peers import Peers
from anyshard._distributed.world import active_world
from anyshard._ema import EMA
from anyshard._errors import ConfigError, StateError, require
from anyshard._facade.registry import get_facade
from anyshard._facade.session import ModelView
from anyshard._optim import optimizer_state
from anyshard._optim.optimizer import PreparedOptimizer
from anyshard._shards.regions import Region
from anyshard._shards.shard import Shard
from anyshard._storage.tensor_file import dtype_name
from anyshard._weights.adapters import describe_exports
from anyshard._weights.packaging import is_peft, root_of


class Piece(NamedTuple):
    key: Key
    region: Region
    data: torch.Tensor


@attrs.define(eq=False)
class Contents:
    models: dict[str, nn.Module]
    optimizers: dict[str, PreparedOptimizer]
    states: dict[str, Any]
    rank_states: dict[str, Any]
    trainable_only: bool
    _exports: dict[tuple[str, ...], Any] = attrs.field(factory=dict, init=False)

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
                isinstance(state, nn.Module) and get_facade(state)._handle.backend.communicates
            ):
                raise ConfigError(
                    f"The state {name!r} is distributed. Pass it in models or optimizers."
                )
        if not any(given.values()):
            raise ConfigError(
                "A Checkpointer needs something to save: pass models={'model': model}."
            )
        return cls(**given, trainable_only=trainable_only)

    def scopes(self) -> dict[str, ModelView]:
        return {name: get_facade(model)._scope() for name, model in self.models.items()}

    def peers(self) -> Peers:
        """The ranks that write one checkpoint together. Plain models alone involve no others."""
        sessions = [scope.session for scope in self.scopes().values()]
        sessions += [s for optimizer in self.optimizers.values() for s, _ in optimizer._members]
        sessions += [
            state._scope().session for state in self.states.values() if isinstance(state, EMA)
        ]
        spans = {tuple(s.all_stages.ranks): s.all_stages for s in sessions if s.all_stages.size > 1}
        loaders = any(isinstance(state, PreparedLoader) for state in self.states.values())
        if len(spans) == 1 or (sessions and not (spans or loaders or self.rank_states)):
            return next(iter(spans.values()), Peers())
        return Peers(dist.group.WORLD if dist.is_initialized() else None)

    def per_rank(self) -> dict[tuple[str, str], Any]:
        """The states that differ by rank, under their role and name."""
        loaders = {
            ("states", name): state
            for name, state in self.states.items()
            if isinstance(state, PreparedLoader) and state._differs_by_rank
        }
        return loaders | {("rank_states", name): state for name, state in self.rank_states.items()}

    def pieces(self, peers: Peers) -> list[Piece]:
        """Live views of all that this rank writes. Nothing is communicated."""
        alike: list[tuple[Key, Shard]] = []
        pieces: list[Piece] = []
        notes: dict[str, Any] = {"models": {}, "optimizers": {}, "states": {}}
        speaks = peers.rank == 0
        for title, scope in self.scopes().items():
            session = scope.session
            # A module with no group of its own is taken from the first rank.
            if session.all_stages.size > 1 or speaks:
                shards, note = self._model(title, scope)
                for key, shard in shards.items():
                    if shard.name in session.at_rest:
                        alike.append((("models", title, key), shard))
                    elif shard.owner:
                        pieces.append(Piece(("models", title, key), shard.region, shard.data))
                if session.peers.rank == 0:
                    notes["models"][title] = note
        for title, optimizer in self.optimizers.items():
            if speaks or any(session.all_stages.size > 1 for session, _ in optimizer._members):
                alike += _optimizer(title, optimizer, notes["optimizers"])
        per_rank = self.per_rank()
        for title, state in self.states.items():
            if isinstance(state, EMA):
                if speaks or state._scope().session.all_stages.size > 1:
                    alike += [(("states", title, key), s) for key, s in state._at_rest().items()]
                if speaks:
                    notes["states"][title] = {"decay": state.decay}
            elif ("states", title) not in per_rank:
                # Every rank asks, because a state_dict may be collective.
                value = state.state_dict()
                if speaks:
                    notes["states"][title] = value
        own: dict[str, Any] = {"random": _random_state(), "states": {}, "rank_states": {}}
        for (role, title), state in per_rank.items():
            own[role][title] = state.state_dict()
        if any(notes.values()):
            pieces.append(_blob(("notes", str(peers.rank)), notes))
        pieces.append(_blob(("ranks", str(peers.rank)), own))
        pieces += _dealt(alike)
        for piece in pieces:
            dtype_name(piece.data.dtype, "/".join(piece.key))
        # Wide types first, so that every tensor is aligned in the file.
        return sorted(pieces, key=lambda piece: -piece.data.itemsize)

    def _model(self, title: str, scope: ModelView) -> tuple[dict[str, Shard], dict[str, Any]]:
        session = scope.session
        shards, extras, trainable = (
            session.state_shards(),
            session.model.extra_states(),
            set(session.trainable()),
        )
        first: dict[str, str] = {}
        aliases = {key: first.setdefault(name, key) for key, name in scope.keys().items()}
        frozen = session.at_rest.keys() - trainable if self.trainable_only else set()
        variant = (title, *root.active_adapters) if is_peft(root := root_of(scope)) else (title,)
        if variant not in self._exports:
            self._exports[variant] = describe_exports(scope)
        note = {
            "aliases": {key: kept for key, kept in aliases.items() if key != kept},
            "omitted": [key for name, key in first.items() if name in frozen],
            "extra": {
                key: extras[name].get_extra_state() for name, key in first.items() if name in extras
            },
            "export": self._exports[variant],
        }
        return {key: shards[n] for n, key in first.items() if n in shards and n not in frozen}, note


def _optimizer(
    title: str, optimizer: PreparedOptimizer, notes: dict[str, Any]
) -> Iterator[tuple[Key, Shard]]:
    optimizer._require_usable(None)
    bound = optimizer._bound
    note: dict[str, Any] = {}
    for name, key, value, speaks in optimizer_state.views(bound):
        if type(key) is not str:
            raise StateError(
                f"The optimizer's state of {name!r} has the key {key!r}; keys must be strings."
            )
        if isinstance(value, Shard):
            yield ("optimizers", title, name, key), value
        elif speaks:
            note.setdefault("values", []).append([name, key, value])
    if optimizer_state.widest_peers(bound).rank == 0:
        scale = optimizer._loss_scale
        note |= {
            "groups": optimizer_state.describe_groups(bound),
            "loss_scale": scale and scale.state_dict(),
        }
    if note:
        notes[title] = note


def _dealt(shards: list[tuple[Key, Shard]]) -> Iterator[Piece]:
    """Give each piece to one of the ranks that hold it. They all work out the same deal."""
    loads: dict[int, list[int]] = defaultdict(list)
    for key, shard in sorted(shards, key=lambda item: (-item[1].data.nbytes, item[0])):
        load = loads[shard.replicas] = loads[shard.replicas] or [0] * shard.replicas
        writer = load.index(min(load))
        load[writer] += shard.data.nbytes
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
