"""`EMA`, and what a checkpoint needs of one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, final

import torch
from torch import nn

from anyshard._ema.teacher import Teacher
from anyshard._errors import ConfigError, StateError, is_number, listing, require
from anyshard._facade.registry import view_of
from anyshard._facade.view import ModelView
from anyshard._numbers import as_number
from anyshard._shards.names import Include, select
from anyshard._shards.pieces import as_piece, fitted
from anyshard._shards.shard import Shard


@final
class EMA:
    """Averages the trainable parameters, or those that `include` picks, in at least fp32.

    With `into`, the averages are that model's weights, and making the EMA is collective.
    """

    def __init__(
        self,
        model: nn.Module,
        decay: float,
        include: Include = None,
        *,
        into: nn.Module | None = None,
    ) -> None:
        self.decay = _checked(decay)
        self._model, self._swapped = model, False
        require(isinstance(into, nn.Module | None), "into", "an nn.Module", type(into))
        self._teacher = None if into is None else Teacher(model, into, include)
        if self._teacher is not None:
            self._names = {key: pair.student for key, pair in self._teacher.pairs.items()}
            return
        view = view_of(model)
        self._names = select(view.parameter_keys(), include)
        if include is None:
            trainable = view.trainable()
            self._names = {key: name for key, name in self._names.items() if name in trainable}
        if not self._names:
            raise ConfigError(
                "The model has nothing trainable to average. Pick parameters with include."
            )
        self._averages = {
            key: shard.like(
                shard.data.detach().to(
                    torch.promote_types(shard.data.dtype, torch.float32), copy=True
                )
            )
            for key, shard in self._live().items()
        }

    @torch.no_grad()
    def update(self, decay: float | None = None) -> None:
        """Move the average towards the model. Only a teacher with other pieces communicates."""
        weight = 1 - (self.decay if decay is None else _checked(decay))
        if self._teacher is not None:
            self._require_not_swapped()
            self._teacher.follow(weight)
            return
        averages = [shard.data for shard in self._at_rest().values()]
        current = [
            shard.data.to(a) for shard, a in zip(self._live().values(), averages, strict=True)
        ]
        torch._foreach_lerp_(averages, current, weight)

    @contextmanager
    def swapped(self) -> Iterator[None]:
        """Collective. Give the model the averages for the block, then its own values, exactly."""
        call, view = "EMA.swapped", view_of(self._model)
        names = set(self._names.values())
        self._require_not_swapped()
        view.peers.check_collective(call)
        with view.writing(call, names):
            live = self._live()
            own = {key: shard.data.clone() for key, shard in live.items()}
            for key, average in self._cut_like(live, call):
                live[key].data.copy_(average)
        self._swapped = True
        try:
            yield
        finally:
            self._swapped = False
            with view.writing(call, names):
                for key, shard in self._live().items():
                    shard.data.copy_(own[key])

    def state_dict(self) -> dict[str, Any]:
        """This rank's pieces. A `Checkpointer` saves the average for any backend instead."""
        pieces = {key: as_piece(shard) for key, shard in self._pieces().items()}
        return {"decay": self.decay, "averages": pieces}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved, averages = state["averages"], self._at_rest()
        if differing := saved.keys() ^ averages.keys():
            raise StateError(f"The saved EMA and this one differ in {listing(sorted(differing))}.")
        pieces = {key: fitted(key, saved[key], shard.region) for key, shard in averages.items()}
        with writing_averages(self, "EMA.load_state_dict"):
            for key, piece in pieces.items():
                averages[key].data.copy_(piece)
        self.decay = state["decay"]

    def _live(self) -> dict[str, Shard]:
        shards = view_of(self._model).shards()
        return {key: shards[name] for key, name in self._names.items()}

    def _cut_like(self, live: dict[str, Shard], call: str) -> Iterator[tuple[str, torch.Tensor]]:
        if self._teacher is not None:
            return self._teacher.cut_like(live, call)
        return ((key, shard.data) for key, shard in self._averages.items())

    def _pieces(self) -> dict[str, Shard]:
        return self._averages if self._teacher is None else self._teacher.averages()

    def _at_rest(self) -> dict[str, Shard]:
        self._require_not_swapped()
        return self._pieces()

    def _require_not_swapped(self) -> None:
        if self._swapped:
            raise StateError("The EMA is swapped in. Update, save or load it after that block.")


def averages_of(ema: EMA) -> dict[str, Shard]:
    """This rank's live pieces of the averages, by key."""
    return ema._at_rest()


def writing_averages(ema: EMA, call: str) -> AbstractContextManager[None]:
    """Enclose writes to those pieces, made on every rank."""
    return nullcontext() if ema._teacher is None else ema._teacher.writing(call)


def own_tensors(ema: EMA) -> list[torch.Tensor]:
    """Those of the pieces that are no model's."""
    if ema._teacher is not None:
        return list(ema._teacher.exact.values())
    return [shard.data for shard in ema._averages.values()]


def teacher_of(ema: EMA) -> ModelView | None:
    return None if ema._teacher is None else view_of(ema._teacher.module)


def student_of(ema: EMA) -> ModelView:
    return view_of(ema._model)


def _checked(decay: float) -> float:
    decay = as_number(decay)
    require(is_number(decay) and 0 <= decay <= 1, "decay", "between 0 and 1", decay)
    return float(decay)
