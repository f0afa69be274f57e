"""Puts the proxies in the modules whenever the engine does not need its own tensors there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from anyshard._shards.names import ModelMap


class SlotGroup:
    """The places of the parameters that become whole together."""

    def __init__(self, model: ModelMap, proxies: Mapping[str, torch.Tensor], names: Iterable[str]):
        self.names = [name for name in names if name in proxies]
        self._slots: list[tuple[Any, Any, str, Any]] = [
            (owner._parameters, vars(owner), attribute, proxies[name])
            for name in self.names
            for owner, attribute in model.slots[name]
        ]
        self._parked: list[Any] = [None] * len(self._slots)
        """What the engine had in each place: as a parameter, and as a plain attribute."""
        self._covered = False

    def cover(self) -> None:
        if self._covered:
            return
        self._covered, parked = True, self._parked
        for index, (parameters, attributes, key, proxy) in enumerate(self._slots):
            if parked[index] is None:
                parked[index] = parameters.get(key), attributes.pop(key, None)
                parameters[key] = proxy

    def uncover(self, *, engine_wrote: bool = False) -> None:
        """A tensor that the user has put in a place, as `functional_call` does, stays there."""
        if not self._covered:
            return
        self._covered, parked = False, self._parked
        for index, (parameters, attributes, key, proxy) in enumerate(self._slots):
            if parameters.get(key) is proxy:
                (parameters[key], attribute), parked[index] = parked[index], None
                if attribute is not None:
                    attributes[key] = attribute
            elif engine_wrote:
                parked[index] = None

    def cover_again(self) -> None:
        """An engine that prefetches the unit may have put its tensors over the proxies."""
        for parameters, _, key, proxy in self._slots[:1] if self._covered else ():
            if parameters.get(key) is not proxy:
                self.uncover(engine_wrote=True)
                self.cover()

    def forget(self) -> None:
        self._parked = [(None, None)] * len(self._slots)

    def is_intact(self) -> bool:
        return not self._covered or all(p.get(key) is proxy for p, _, key, proxy in self._slots)


class Slots:
    """A group for each unit, the root's last."""

    def __init__(self, groups: Sequence[SlotGroup]) -> None:
        self.groups = groups
        self._holds = 0
        self._running: set[int] = set()
        self._covered_in_backward: set[int] = set()
        self._cover_idle()

    def enter(self, index: int) -> None:
        self._running.add(index)
        self.groups[index].uncover()

    def leave(self, index: int) -> None:
        self._running.discard(index)
        if not self._holds or index in self._covered_in_backward:
            self.groups[index].cover()

    @property
    def in_forward(self) -> bool:
        return bool(self._running)

    @contextmanager
    def covered(self, indices: set[int]) -> Iterator[None]:
        """For a recomputed forward, which must find the proxies that the first run found."""
        before, self._covered_in_backward = self._covered_in_backward, indices
        for index in indices:
            self.groups[index].cover()
        try:
            yield
        finally:
            self._covered_in_backward = before
            for index in indices - before if self._holds else ():
                self.groups[index].uncover(engine_wrote=True)

    def leave_all(self) -> None:
        self._running.clear()
        self._cover_idle()

    @contextmanager
    def uncovered(self, *, engine_wrote: bool = False) -> Iterator[None]:
        """For a backward pass or a hook, where the engine may touch any of its tensors."""
        self._holds += 1
        for group in self.groups:
            group.uncover(engine_wrote=engine_wrote)
        try:
            yield
        finally:
            self._holds -= 1
            self._cover_idle()

    def _cover_idle(self) -> None:
        for index, group in enumerate(self.groups):
            if not self._holds and index not in self._running:
                group.cover()
