"""The bytes of training state that this rank holds, counted by storage."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from anyshard._kernel.registry import get_facade
from anyshard._kernel.shards import local_tensor


def parameter_bytes(model: nn.Module) -> int:
    """Masters and whatever stands in the modules between steps."""
    session = get_facade(model)._scope().session
    pieces = [shard.data for shard in session.shards().values()]
    return _bytes([*pieces, *session.parameters.values()])


def optimizer_bytes(optimizer: torch.optim.Optimizer) -> int:
    return _bytes(value for state in optimizer.state.values() for value in state.values())


def _bytes(values: Iterable[Any]) -> int:
    storages = (local_tensor(v).untyped_storage() for v in values if isinstance(v, torch.Tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
