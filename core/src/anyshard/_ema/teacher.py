"""A second model whose weights are the averages of the first's."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from anyshard._distributed.collective_check import digest
from anyshard._distributed.peers import BUCKET_BYTES, batched_by_bytes
from anyshard._ema import alignment, pairing
from anyshard._ema.pairing import Pair
from anyshard._ema.stale_graphs import StaleGraphs
from anyshard._errors import StateError, listing
from anyshard._facade.registry import view_of
from anyshard._facade.view import ModelView
from anyshard._shards.names import Include
from anyshard._shards.regions import Region
from anyshard._shards.shard import Shard, fill_from

_UPDATE = "EMA.update"


class Teacher:
    """Its weights count, whoever wrote them. Of 16-bit ones, `exact` keeps the bits they lack."""

    @torch.no_grad()
    def __init__(self, student: nn.Module, teacher: nn.Module, include: Include) -> None:
        """Collective. The teacher starts with the student's values."""
        self._student, self.module = student, teacher
        source, target = view_of(student), view_of(teacher)
        for view in (source, target):
            view.require_not_summoned("EMA(into=...)")
        self.pairs, frozen, buffers = pairing.paired(source, target, include)
        every = self.pairs | frozen
        call = f"EMA(into=..., {digest(every)})"
        for view in (source, target):
            view.peers.check_collective(call)
        sources, targets = _sources(source, every), _targets(target, every)
        self._remote = alignment.elsewhere(source, sources, _regions(targets), call)
        self._layout = _layout(_sources(source, self.pairs), _targets(target, self.pairs))
        self._frozen = {pair.student for pair in frozen.values()}
        self._statistics = {key: pair for key, pair in buffers.items() if _is_norm(target, pair)}
        self.exact = {
            key: torch.empty_like(targets[key].data, dtype=torch.float32)
            for key in self.pairs
            if targets[key].data.itemsize < torch.float32.itemsize
        }
        with _writing(target, every, call):
            parts = alignment.aligned(source, sources, _regions(targets), self._remote, call)
            for key, values in parts:
                targets[key].data.copy_(values)
                if key in self.exact:
                    self.exact[key].copy_(values)
            _copy_buffers(source, target, buffers)
        self._graphs = StaleGraphs()
        self._graphs.watch(target, self)

    @torch.no_grad()
    def follow(self, weight: float) -> None:
        source, target = view_of(self._student), view_of(self.module)
        for view in (source, target):
            view.require_not_summoned(_UPDATE)
        sources = _sources(source, self.pairs)
        if _layout(sources, _targets(target, self.pairs)) != self._layout:
            raise StateError("A model was wrapped after its EMA was made. Make the EMA after that.")
        self._warn_of_unfrozen(source)
        with self.writing(_UPDATE):
            averages = self.averages()
            parts = alignment.aligned(source, sources, _regions(averages), self._remote, _UPDATE)
            # A part keeps alive the whole tensor that it was cut from.
            sizes = {key: math.prod(s.shape) * s.data.itemsize for key, s in averages.items()}
            for batch in batched_by_bytes(parts, lambda item: sizes[item[0]], BUCKET_BYTES):
                old = [averages[key].data for key, _ in batch]
                torch._foreach_lerp_(old, [new.to(averages[k].data) for k, new in batch], weight)
                batch.clear()
            # In training mode a norm keeps statistics of its own, and else it would have none.
            resting = {
                key: pair
                for key, pair in self._statistics.items()
                if not _owner(target, pair).training
            }
            _copy_buffers(source, target, resting)

    @torch.no_grad()
    def averages(self) -> dict[str, Shard]:
        """This rank's live pieces, in at least fp32. Write to them only inside `writing`."""
        view = view_of(self.module)
        view.require_not_summoned("Reading the EMA of this teacher")
        shards = _targets(view, self.pairs)
        for key, exact in self.exact.items():
            rounded = shards[key].data
            # Where they differ, something else has written to the teacher, such as a load.
            torch.where(exact.to(rounded.dtype) == rounded, exact, rounded, out=exact)
            shards[key] = shards[key].like(exact)
        return shards

    @contextmanager
    def writing(self, call: str) -> Iterator[None]:
        """Collective. Afterwards the teacher runs on what was written to the averages."""
        view = view_of(self.module)
        with _writing(view, self.pairs, call):
            self._graphs.updates += 1
            yield
            for key, shard in _targets(view, self.pairs).items():
                if key in self.exact:
                    shard.data.copy_(self.exact[key])

    def cut_like(
        self, shards: Mapping[str, Shard], call: str
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Collective. The averages for these pieces of the student."""
        view, averages, regions = view_of(self.module), self.averages(), _regions(shards)
        remote = alignment.elsewhere(view, averages, regions, call)
        return alignment.aligned(view, averages, regions, remote, call)

    def _warn_of_unfrozen(self, student: ModelView) -> None:
        if self._frozen and (names := self._frozen & student.trainable()):
            self._frozen -= names
            warnings.warn(
                f"The student now trains {listing(sorted(names), 4)}, which the teacher does not "
                "follow: it was frozen when the EMA was made. Pass include='.' to average all.",
                stacklevel=5,
            )


def _sources(student: ModelView, pairs: Mapping[str, Pair]) -> dict[str, Shard]:
    shards = student.shards()
    return {key: shards[pair.student] for key, pair in pairs.items()}


def _targets(teacher: ModelView, pairs: Mapping[str, Pair]) -> dict[str, Shard]:
    """Where every rank has the whole tensor, each writes all of it, so that none must be sent."""
    shards, targets = teacher.shards(), {}
    for key, pair in pairs.items():
        shard = shards[pair.teacher]
        is_piece = shard.whole is None or shard.whole is shard.data
        targets[key] = shard if is_piece else Shard.replicated(key, shard.whole, teacher.peers)  # type: ignore[arg-type]
    return targets


@contextmanager
def _writing(teacher: ModelView, pairs: Mapping[str, Pair], call: str) -> Iterator[None]:
    """Enclose writes to the `_targets`."""
    every = teacher.shards()
    shards = [every[pair.teacher] for pair in pairs.values()]
    with teacher.writing(call, {shard.name for shard in shards if shard.whole is None}):
        yield
        for shard in shards:
            if shard.whole is not None:
                fill_from(shard, shard.whole)


def _regions(shards: Mapping[str, Shard]) -> dict[str, Region]:
    return {key: shard.region for key, shard in shards.items()}


def _layout(*models: Mapping[str, Shard]) -> list[object]:
    return [(s.region, s.replicas, s.data.dtype) for shards in models for s in shards.values()]


def _owner(teacher: ModelView, pair: Pair) -> nn.Module:
    return teacher.model.modules[pair.teacher.rpartition(".")[0]]


def _is_norm(teacher: ModelView, pair: Pair) -> bool:
    return bool(getattr(_owner(teacher, pair), "track_running_stats", False))


def _copy_buffers(student: ModelView, teacher: ModelView, pairs: Mapping[str, Pair]) -> None:
    if pairs:
        sources, targets = student.model.buffers(), teacher.model.buffers()
        for pair in pairs.values():
            targets[pair.teacher].copy_(sources[pair.student])
