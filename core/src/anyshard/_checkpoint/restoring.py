"""One load: everything is planned and verified on every rank before anything changes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from anyshard._checkpoint import manifest
from anyshard._checkpoint.contents import OUTLINED_OPTIONS, Contents, restore_random_state
from anyshard._checkpoint.manifest import Key
from anyshard._checkpoint.metadata import read_metadata
from anyshard._checkpoint.reader import Reader
from anyshard._distributed.peers import Peers
from anyshard._ema.average import EMA, averages_of, writing_averages
from anyshard._errors import CheckpointError, StateError, listing
from anyshard._facade.view import ModelView
from anyshard._optim import optimizer_state, state_trees
from anyshard._optim.optimizer import PreparedOptimizer, binding_of
from anyshard._shards.own_loading import Rewritten
from anyshard._shards.shard import Shard
from anyshard._storage.ranges import Wanted
from anyshard._weights.opening import CheckpointSource
from anyshard._weights.rehearsed import rehearsed
from anyshard._weights.sources import Derived


class Restore:
    def __init__(self, reader: Reader, contents: Contents, peers: Peers) -> None:
        """Plan and verify this rank's part. Nothing is communicated."""
        self._reader, self._contents, self._peers = reader, contents, peers
        self._wanted: list[Wanted] = []
        self._fills: list[Callable[[], tuple[Wanted, torch.Tensor]]] = []
        self._average_fills: list[Callable[[], tuple[Wanted, torch.Tensor]]] = []
        """They come after the others, since a teacher's may be of the same memory."""
        self._unused_memory: list[tuple[Wanted, torch.Tensor]] = []
        """What can be filled as it is verified, and so is read once."""
        self._user_states: list[Callable[[], object]] = []
        self._reads: list[Callable[[], object]] = [self._fill]
        self._written: list[tuple[ModelView, Collection[str]]] = []
        self._omitted: dict[str, list[str]] = {}
        self.unclaimed: set[Key] = set()
        """Saved tensors that this rank has no place for. Another pipeline stage may."""
        self.claimed: set[Key] = set()
        reader.check_sizes(reader.files[peers.rank :: peers.size])
        self._metadata = read_metadata(reader)
        same_ranks = len(reader.manifest.files) == peers.size
        self._own = reader.load_object("ranks", str(peers.rank)) if same_ranks else None
        try:
            for title, view in contents.views().items():
                self._plan_model(title, view)
            for title, optimizer in contents.optimizers.items():
                self._plan_optimizer(title, optimizer)
            self._plan_states(contents)
        except StateError as error:
            raise CheckpointError(f"{reader.folder} does not fit: {error}") from error
        reader.verify(self._wanted)
        reader.read_verified(self._unused_memory)

    def apply(self, call: str) -> None:
        """Collective. The user's objects go first: if one refuses, the model is untouched."""
        self._peers.agree(call, partial(run_all, self._user_states), CheckpointError)
        with ExitStack() as stack:
            for view, names in self._written:
                stack.enter_context(view.writing(call, names))
            for state in self._contents.states.values():
                if isinstance(state, EMA):
                    stack.enter_context(writing_averages(state, call))
            self._peers.agree(call, partial(run_all, self._reads), CheckpointError)
        for state in self._contents.step_states():
            state.unfinished_step, state.latest = False, (0, False)
        if self._own is not None:
            restore_random_state(self._own["random"])
        for title, omitted in self._omitted.items():
            warnings.warn(
                f"{self._reader.folder} is trainable-only. It lacks {len(omitted)} frozen tensors "
                f"of {title!r}, which keep their present values: {listing(omitted, 4)}.",
                stacklevel=4,
            )

    def _fill(self) -> None:
        try:
            for fills in filter(None, (self._fills, self._average_fills)):
                self._reader.ranges.read([fill() for fill in fills])
        except CheckpointError as error:
            raise CheckpointError(
                f"The checkpoint could not be read again once it was verified, so the model is "
                f"loaded only in part. Call load() again. {error}"
            ) from error

    def _entry(self, role: str, title: str, metadata: Any = None) -> Any:
        present = (self._metadata if metadata is None else metadata)[role]
        if title not in present:
            raise StateError(
                f"it has no {title!r} among its {role} ({listing(present) or 'none'})."
            )
        return present[title]

    def _plan_shards(
        self, prefix: Key, shards: dict[str, Shard], excused: Collection[str] = ()
    ) -> None:
        saved = self._reader.manifest.under(*prefix)
        fills = self._average_fills if prefix[0] == "states" else self._fills
        if missing := [key for key in shards if (key,) not in saved and key not in excused]:
            raise StateError(f"{manifest.label(prefix)} lacks {listing(missing)}.")
        self.unclaimed |= {(*prefix, *key) for key in saved if key[0] not in shards}
        for key, shard in shards.items():
            if (found := saved.get((key,))) is None:
                continue
            if found.spec.shape != shard.shape:
                raise StateError(
                    f"{key!r} was saved with shape {found.spec.shape}, not {shard.shape}."
                )
            self.claimed.add((*prefix, key))
            self._wanted.append(self._reader.plan((*prefix, key), shard.region))
            fills.append(partial(tuple, (self._wanted[-1], shard.data)))  # type: ignore[arg-type]

    def _plan_model(self, title: str, view: ModelView) -> None:
        entry = self._entry("models", title)
        view.require_not_summoned("load")
        shards, extras = view.state_shards(), view.model.extra_states()
        source = CheckpointSource(self._reader, title, entry)
        spelt = {key: key for key in (*source.shapes, *source.extras)}
        own = rehearsed(source, spelt, view.model, view.path, shards)
        keys, states = view.keys(), entry["extra"]
        if own is not None:
            keys, states = self._plan_own_loading(view, *own), states | own[1].state
        wanted: dict[str, Shard] = {}
        for key, name in keys.items():
            if name in extras:
                if key not in states:
                    raise StateError(f"models/{title} lacks {key!r}.")
                self._user_states.append(partial(extras[name].set_extra_state, states[key]))
            elif (
                wanted.setdefault(entry["aliases"].get(key, key), shards[name]) is not shards[name]
            ):
                raise StateError(f"{key!r} was tied to another tensor, and now is not.")
        if len({shard.name for shard in wanted.values()}) < len(wanted):
            raise StateError(f"models/{title} has separate tensors that are tied now.")
        # Some checkpoints have a quantized weight without its scales, which then stay as they are.
        saved = self._reader.manifest.under("models", title)
        packed = tuple(f"{key}." for key in wanted if view.session.quantized and (key,) in saved)
        excused = {*entry["omitted"], *(key for key in wanted if key.startswith(packed))}
        self._plan_shards(("models", title), wanted, excused)
        if own is not None:
            unused = own[1].state.keys() - view.keys().keys()
            used = (key for (key,) in saved if key not in unused)
            self.unclaimed -= {("models", title, key) for key in used}
        self._written.append((view, set(view.keys().values()) & shards.keys()))
        if entry["omitted"]:
            self._omitted[title] = entry["omitted"]
        if self._contents.trainable_only and (entry["omitted"] or entry.get("trainable_only")):
            stored = {shard.name for key, shard in wanted.items() if (key,) in saved}
            self._reads.append(partial(self._contents.loaded.__setitem__, title, stored))

    def _plan_own_loading(
        self, view: ModelView, source: Derived, outcome: Rewritten
    ) -> dict[str, str]:
        """Take what the model's own code has changed, and give the keys that it left as saved."""
        keys, shards = view.keys(), view.state_shards()
        changed = [k for k in source.shapes if keys.get(k) in shards and source.renamed.get(k) != k]
        reads = [(key, shards[keys[key]].region, shards[keys[key]].data) for key in changed]
        for key, region, _ in reads:
            if source.shapes[key] != region.shape:
                raise StateError(f"{key!r} has shape {source.shapes[key]}, not {region.shape}.")
        source.verify([(key, region) for key, region, _ in reads])
        self._reads.append(partial(source.read, reads))
        self._reads.append(partial(outcome.replace_buffers, view.model, view.device))
        taken = outcome.excused.union(changed)
        return {key: name for key, name in keys.items() if key not in taken}

    def _plan_optimizer(self, title: str, optimizer: PreparedOptimizer) -> None:
        bound = binding_of(optimizer)
        bound.require_usable("load")
        entry = self._entry("optimizers", title)
        for group in entry["groups"]:
            for key, (outline, tensors) in group.pop(OUTLINED_OPTIONS, {}).items():
                group[key] = state_trees.join(outline, tensors, {}, bound.local)
        restoring = optimizer_state.Restoring(bound, entry["groups"])

        # With state, its memory is used again.
        is_fresh = not any(bound.local.state.values())

        def fill(name: str, key: str, index: int, wanted: Wanted) -> tuple[Wanted, torch.Tensor]:
            return wanted, restoring.target(name, key, index, wanted.region.shape, wanted.dtype)

        for (name, key, *inner), saved in self._reader.manifest.under("optimizers", title).items():
            full = ("optimizers", title, name, key, *inner)
            is_known = name == optimizer_state.SHARED or name in bound.parameters
            (self.claimed if is_known else self.unclaimed).add(full)
            if restoring.wants(name):
                wanted = self._reader.plan(full, restoring.region(name, key, saved.spec.shape))
                target = partial(fill, name, key, int(inner[0]) if inner else 0, wanted)
                if is_fresh:
                    self._unused_memory.append(target())
                else:
                    self._wanted.append(wanted)
                    self._fills.append(target)
        for name, key, outline in entry["outlines"]:
            restoring.set_outline(name, key, outline)
        for name, key, value in entry["values"]:
            self._reads.append(partial(restoring.set_value, name, key, value))
        self._reads.append(restoring.commit)
        if bound.loss_scale is not None and entry["loss_scale"] is not None:
            self._reads.append(partial(bound.loss_scale.load_state_dict, entry["loss_scale"]))

    def _plan_states(self, contents: Contents) -> None:
        per_rank = contents.per_rank()
        for (role, title), state in per_rank.items():
            if self._own is None:
                raise StateError(
                    f"{title!r} is kept per rank, and was saved on "
                    f"{len(self._reader.manifest.files)} ranks, not {self._peers.size}. "
                    "Use as many ranks, or leave it out."
                )
            self._user_states.append(
                partial(state.load_state_dict, self._entry(role, title, self._own))
            )
        for title, state in contents.states.items():
            if isinstance(state, EMA):
                self._reads.append(
                    partial(setattr, state, "decay", self._entry("states", title)["decay"])
                )
                self._plan_shards(("states", title), averages_of(state))
            elif ("states", title) not in per_rank:
                self._user_states.append(
                    partial(state.load_state_dict, self._entry("states", title))
                )


def run_all(actions: list[Callable[[], object]]) -> None:
    for action in actions:
        action()
