"""Hands gradients to DeepSpeed in an order that is the same on every rank.

Its own hooks reduce in the order that gradients arrive, so ranks whose graphs differ mix them up.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import nn

from anyshard import UnsupportedError
from anyshard.backend import Peers, Plan, Unit, weakly
from anyshard_zero import settings
from anyshard_zero.internals import Partitions


class Reduction:
    """Stage 1 reduces after backward, stage 2 as gradients are ready, stage 3 unit by unit."""

    def __init__(
        self,
        partitions: Partitions,
        parameters: Mapping[str, nn.Parameter],
        units: list[Unit],
        plan: Plan,
        across: Peers,
    ) -> None:
        self._partitions, self._across, self._watcher = partitions, across, plan.watcher
        self._trained = {name: p for name, p in parameters.items() if p.requires_grad}
        self._shapes = {name: getattr(p, "ds_shape", p.shape) for name, p in self._trained.items()}
        self._units = [[name for name in unit.names if name in self._trained] for unit in units]
        self._stage, self._dynamic, self._device = (
            settings.stage_of(plan),
            plan.config.dynamic,
            plan.device,
        )
        self._waiting: dict[str, torch.Tensor] = {}
        """Whole gradients that DeepSpeed has not been given. A sum of several is in fp32."""
        self._given: set[str] = set()
        self._queue = list(self._trained)
        self._owed = False

    def follow(self) -> None:
        self._watcher.on_gradient.append(weakly(self._take))
        self._watcher.on_end.append(weakly(self._end_pass))

    def unit_begins(self, names: Iterable[str]) -> None:
        """A unit that runs twice must not add to a gradient that is still in a bucket."""
        if not self._given.isdisjoint(names):
            self._flush()

    def unit_ends(self, names: Iterable[str]) -> None:
        # With `dynamic`, a rank cannot tell whether the others have gradients for the unit yet.
        names = [name for name in names if name in self._trained]
        fresh = any(name in self._waiting and name in self._watcher.reached for name in names)
        if fresh and self._watcher.syncing and not self._dynamic:
            self._give(names)

    def finish(self) -> None:
        if not self._owed:
            return
        if self._stage < 3:
            self._give(name for name in reversed(self._trained) if name not in self._given)
        for names in self._units if self._stage == 3 else ():
            if self._dynamic or any(name in self._waiting for name in names):
                self.unit_begins(names)
                self._give(names)
        self._flush()
        self._owed = False
        if self._across.size > 1:
            self._across.average(piece for _, piece in self._partitions.reduced())

    def drop(self) -> None:
        self._waiting.clear()
        self._owed = False
        self._partitions.drop_gradients()

    def _take(self, name: str) -> None:
        if (parameter := self._trained.get(name)) is None or parameter.grad is None:
            return
        if name in self._given:
            raise UnsupportedError(
                f"{name!r} got a second gradient in one backward, after ZeRO had taken the first. "
                "Checkpoint activations with use_reentrant=False."
            )
        gradient, parameter.grad = parameter.grad, None
        earlier = self._waiting.get(name)
        self._waiting[name] = gradient if earlier is None else earlier.float().add_(gradient)
        self._owed = True
        if self._stage == 2 and self._watcher.syncing:
            while self._queue and self._queue[-1] in self._watcher.reached:
                self._give([self._queue.pop()])

    def _end_pass(self) -> None:
        self._owed |= self._dynamic or bool(self._watcher.reached)
        if self._watcher.syncing and self._trained:
            self.finish()

    def _give(self, names: Iterable[str]) -> None:
        for name in names:
            gradient = self._waiting.pop(name, None)
            if gradient is None:
                gradient = torch.zeros(self._shapes[name], device=self._device, dtype=torch.float32)
            self._partitions.reduce(self._trained[name], gradient.float())
            self._given.add(name)

    def _flush(self) -> None:
        if self._given:
            self._partitions.flush()
        self._given, self._queue = set(), list(self._trained)
