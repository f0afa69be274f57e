"""The one way for a tool to reach a model: its names, its shards, its ranks, and writing."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import attrs
import torch

from anyshard._distributed.peers import Peers
from anyshard._facade.session import Session, unwrap
from anyshard._shards.names import ModelMap, require_same_structure
from anyshard._shards.shard import Shard


@attrs.frozen(eq=False)
class ModelView:
    """A session's whole model, or the submodule at `path`.

    A key names a tensor within the view; a name is its canonical one in the whole model.
    """

    session: Session
    path: str = ""

    @property
    def model(self) -> ModelMap:
        return self.session.model

    @property
    def root(self) -> Any:
        """The user's own module."""
        return self.model.modules[self.path]

    @property
    def device(self) -> torch.device:
        return self.session.device

    @property
    def peers(self) -> Peers:
        return self.session.peers

    @property
    def all_stages(self) -> Peers:
        return self.session.all_stages

    def keys(self) -> dict[str, str]:
        """From each `state_dict` key to its name. A quantized parameter has one for each part."""
        keys, parts = self.model.keys(self.path).items(), self.session.parts
        return {key + end: name + end for key, name in keys for end in parts(name) or [""]}

    def parameter_keys(self) -> dict[str, str]:
        """Each parameter once, under its first key."""
        if not self.path:
            return {name: name for name in self.model.slots}
        first_keys: dict[str, str] = {}
        for key, name in self.model.keys(self.path).items():
            if name in self.model.slots:
                first_keys.setdefault(name, key)
        return {key: name for name, key in first_keys.items()}

    def trainable(self) -> set[str]:
        return set(self.session.trainable())

    def shards(self) -> dict[str, Shard]:
        """The parameters' shards by name, to read. Inside a summon they show its edits."""
        summoned = self.session.step_state.summoned
        return self.session.at_rest if summoned is None else summoned.shards()

    def state_shards(self) -> dict[str, Shard]:
        """Those and the persistent buffers, of which the first rank's count."""
        require_same_structure(self.model, unwrap)
        rank, size, session = self.peers.rank, self.peers.size, self.session
        parts = {n + end: part for n in session.quantized for end, part in session.parts(n).items()}
        return self.shards() | {
            name: Shard(name, buffer.shape, buffer, replica=rank, replicas=size)
            for name, buffer in (self.model.buffers(persistent_only=True) | parts).items()
        }

    def require_not_summoned(self, call: str) -> None:
        self.session.require_not_summoned(call)

    def writing(self, call: str, names: Collection[str]) -> AbstractContextManager[None]:
        """Enclose writes to these shards, made on every rank."""
        return self.session.writing(call, names)

    def without_engine(self) -> AbstractContextManager[object]:
        """Take the engine's wrappers and hooks out, for a library that walks the modules."""
        self.shards()  # They cannot be found meanwhile.
        if self.session.step_state.summoned is not None:
            return nullcontext()
        return self.session.hooks.summon(engine=self.session.engine)
