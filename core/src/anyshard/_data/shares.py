"""`prepare_dataset`: one rank's share of a dataset."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset, IterableDataset, Subset

from anyshard._distributed.world import current_world
from anyshard._errors import require


class MapShare(Subset[Any]):
    """Every n-th sample."""


class StreamShare(IterableDataset[Any]):
    """Every n-th item. Each rank reads the whole stream, which must be the same on all."""

    def __init__(self, dataset: Any, rank: int, size: int) -> None:
        self.dataset, self._rank, self._size = dataset, rank, size

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.dataset, self._rank, None, self._size)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)


class StatefulStreamShare(StreamShare):
    """The share of a stream that knows its own position, and so resumes without a replay."""

    def __init__(self, dataset: Any, rank: int, size: int) -> None:
        super().__init__(dataset, rank, size)
        self._read, self._resumed = 0, False

    def __iter__(self) -> Iterator[Any]:
        self._read, self._resumed = self._read * self._resumed, False
        return self._mine()

    def _mine(self) -> Iterator[Any]:
        for item in self.dataset:
            self._read += 1
            if (self._read - 1) % self._size == self._rank:
                yield item

    def state_dict(self) -> dict[str, Any]:
        return {"read": self._read, "dataset": self.dataset.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._read, self._resumed = state["read"], True
        self.dataset.load_state_dict(state["dataset"])


def is_stateful(dataset: Any) -> bool:
    return hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")


def prepare_dataset(dataset: Any) -> Dataset[Any]:
    """This data-parallel rank's share.

    Shares may differ in length by one, and no sample is lost.
    """
    if isinstance(dataset, MapShare | StreamShare):
        return dataset
    data = current_world().data
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if indexed and not isinstance(dataset, IterableDataset):
        return MapShare(dataset, range(data.rank, len(dataset), data.size))
    require(
        hasattr(dataset, "__iter__"), "dataset", "a map-style or iterable dataset", type(dataset)
    )
    return (StatefulStreamShare if is_stateful(dataset) else StreamShare)(
        dataset, data.rank, data.size
    )
