"""Keeps an optimizer's options, above all its learning rates, alike on the ranks."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from anyshard._distributed.peers import Peers
from anyshard._errors import CollectiveError, listing

LOCAL_OPTIONS = frozenset({"params", "param_names", "foreach", "fused", "capturable"})
"""How an optimizer runs here, as opposed to what it computes."""


class StepOptions:
    def __init__(self, groups: Sequence[dict[str, Any]], names: Iterable[str]) -> None:
        self._groups = groups
        self.label = zlib.crc32(" ".join(names).encode())
        """Tells this optimizer from the model's others."""

    def fingerprint(self) -> int:
        return zlib.crc32(repr(self._values()).encode())

    def agree(self, peers: Peers) -> None:
        """Collective."""
        if peers.size > 1:
            own = self.fingerprint()
            highest = peers.all_reduce(torch.tensor([own, -own], device="cpu"), dist.ReduceOp.MAX)
            if highest.sum():
                self.take_first(peers)

    def take_first(self, peers: Peers) -> None:
        """Collective, for when the fingerprints differ."""
        first, *others = peers.exchange(self._values(), "optimizer.step")
        if any(len(other) != len(first) for other in others):
            raise CollectiveError(
                "The ranks' optimizers have different numbers of groups; no weight was changed. "
                "Call add_param_group on every rank."
            )
        differing: dict[str, None] = {}
        for index, (group, values) in enumerate(zip(self._groups, first, strict=True)):
            for key, value in values.items():
                if any(other[index].get(key) != value for other in others):
                    differing[key] = None
                    if isinstance(group.get(key), torch.Tensor):
                        group[key].fill_(value)
                    else:
                        group[key] = value
        warnings.warn(
            f"The ranks' optimizers differ in {listing(differing)}, so all take the first rank's. "
            "Give a scheduler such as ReduceLROnPlateau the same metric on every rank.",
            stacklevel=2,
        )

    def _values(self) -> list[dict[str, Any]]:
        """A group's count of steps is the optimizer's own affair."""
        return [
            {
                key: value.item() if isinstance(value, torch.Tensor) else value
                for key, value in group.items()
                if key not in LOCAL_OPTIONS and key != "step" and _is_numeric(value)
            }
            for group in self._groups
        ]


def _is_numeric(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(isinstance(item, int | float) for item in value)
    if isinstance(value, torch.Tensor):
        # To read one on a device would stall every step.
        return value.is_cpu and value.numel() == 1
    return isinstance(value, int | float)
