"""The memory that this rank holds."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from anyshard._facade.registry import view_of
from anyshard._shards.shard import local_tensor


def parameter_bytes(model: nn.Module) -> int:
    """Masters and whatever stands in the modules between steps."""
    pieces = [shard.data for shard in view_of(model).shards().values()]
    return _bytes([*pieces, *model.parameters()])


def optimizer_bytes(optimizer: torch.optim.Optimizer) -> int:
    return _bytes(value for state in optimizer.state.values() for value in state.values())


@contextmanager
def peak_growth() -> Iterator[SimpleNamespace]:
    """Afterwards, `.nbytes` is how far resident memory rose above its start. Needs glibc."""

    def resident(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]
        )

    libc = ctypes.CDLL(None)
    # A fixed threshold makes glibc give large blocks back at once, so that reuse hides nothing.
    libc.mallopt(-3, 1 << 16)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, grown = resident("VmRSS"), SimpleNamespace(nbytes=0)
    yield grown
    grown.nbytes = resident("VmHWM") - before


def _bytes(values: Iterable[Any]) -> int:
    storages = (local_tensor(v).untyped_storage() for v in values if isinstance(v, torch.Tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
