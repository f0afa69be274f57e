"""Hands gradients to DeepSpeed in an order that is the same on every rank.

Its own hooks reduce in the order that gradients arrive, so ranks whose graphs differ mix them up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import torch

from anyshard.backend import Peers, Plan, WholeGradients, weakly
from anyshard_zero import settings
from anyshard_zero.internals import Partitions


class Reduction:
    """Stage 1 reduces after backward, stage 2 as gradients are ready, stage 3 unit by unit."""

    def __init__(
        self, partitions: Partitions, names: Iterable[str], plan: Plan, across: Peers
    ) -> None:
        self.gradients = WholeGradients(plan, names)
        self._partitions, self._across, self._watcher = partitions, across, plan.watcher
        self._stage = settings.stage_of(plan)
        self._given: set[str] = set()
        """The gradients that may still be in a bucket."""
        self._queue = list(self.gradients.trained)
        self._owed = self._replicas_differ = False

    def follow(self) -> None:
        """Call this last, so that the units have given their gradients when a pass ends."""
        if self._stage == 2:
            self._watcher.on_gradient.append(weakly(self._give_ready))
            flush = weakly(self._flush)
            for name, parameter in self.gradients.trained.items():
                parameter.register_hook(partial(_make_room, self._given, flush, name))
        self._watcher.on_end.append(weakly(self._end_pass))

    def give(self, name: str, gradient: torch.Tensor) -> None:
        self._partitions.reduce(self.gradients.trained[name], gradient)
        self._given.add(name)
        self._replicas_differ = True

    def flush_if_given(self, names: Iterable[str]) -> None:
        """A unit that runs twice must not add to a gradient that is still in a bucket."""
        if not self._given.isdisjoint(names):
            self._flush()

    def finish(self) -> None:
        trained = self.gradients.trained
        if self._stage < 3 and (self._owed or self.gradients.pending(trained)):
            for name in reversed(trained):
                if name not in self._given:
                    self.give(name, self.gradients.pop(name))
        if self._given:
            self._flush()
        if (self._owed or self._replicas_differ) and self._across.size > 1:
            self._across.average(piece for _, piece in self._partitions.reduced())
        self._owed = self._replicas_differ = False

    def drop(self) -> None:
        self._owed = False
        self.gradients.clear()
        self._partitions.drop_gradients()

    def _give_ready(self, name: str) -> None:
        while self._watcher.syncing and self._queue and self._queue[-1] in self._watcher.reached:
            ready = self._queue.pop()
            self.give(ready, self.gradients.pop(ready))

    def _end_pass(self) -> None:
        # Even if the pass reached only ignored parameters here: another rank's may not have.
        self._owed |= bool(self._watcher.reached)
        if self._watcher.syncing:
            self.finish()

    def _flush(self) -> None:
        # DeepSpeed would show zeros for what a parameter had got before it was frozen.
        frozen = [
            p.requires_grad_() for p in self.gradients.trained.values() if not p.requires_grad
        ]
        self._partitions.flush()
        for parameter in frozen:
            parameter.requires_grad_(False)
        self._given.clear()
        self._queue = list(self.gradients.trained)


def _make_room(given: set[str], flush: Callable[[], None], name: str, gradient: object) -> None:
    """Under reentrant checkpointing a second gradient may come, which `.grad` must not take."""
    if name in given:
        flush()
