"""What a summon puts into the modules: whole tensors here, on a chosen device, or elsewhere."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import attrs
import torch
from torch import nn

from anyshard._distributed.peers import BUCKET_BYTES, Peers
from anyshard._errors import ConfigError, StateError
from anyshard._patching import REMOVED, replaced, shadowed
from anyshard._shards.gathering import Gathering
from anyshard._shards.layouts import has_own_storage
from anyshard._shards.names import Slot
from anyshard._shards.shard import Shard

CALL = "summon_full_parameters"


@attrs.frozen
class Place:
    """Where whole tensors go."""

    peers: Peers
    via: torch.device
    """The model's own device."""
    device: torch.device | None
    """The one that was asked for."""
    rank0_only: bool = False

    @classmethod
    def asked(cls, peers: Peers, via: torch.device, device: Any, rank0_only: bool) -> Place:
        try:
            # A tensor knows which GPU "cuda" is.
            chosen = None if device is None else torch.empty(0, device=device).device
        except (RuntimeError, TypeError, AssertionError) as error:
            raise ConfigError(
                f"device must be one such as 'cpu', not {device!r}: {error}"
            ) from None
        return cls(peers, via, chosen, rank0_only)

    @property
    def is_elsewhere(self) -> bool:
        return self.rank0_only and self.peers.rank > 0

    def copies(
        self, shards: Sequence[Shard], dtype: Callable[[str], torch.dtype | None] = lambda _: None
    ) -> dict[str, torch.Tensor]:
        """Collective, unless all are at hand. A rank that gets none has them without memory."""

        def kind(shard: Shard) -> torch.dtype:
            return (shard.data.is_floating_point() and dtype(shard.name)) or shard.data.dtype

        wholes = {}
        if any(shard.whole is None for shard in shards):
            wholes = dict(self._gathering(shards, dtype))
        if self.is_elsewhere:
            return {s.name: torch.empty(s.shape, dtype=kind(s), device="meta") for s in shards}
        at_hand = ((s, s.whole) for s in shards if s.whole is not None and s.name not in wholes)
        return wholes | {s.name: w.detach().to(self.device, kind(s), copy=True) for s, w in at_hand}

    def _gathering(self, shards: Sequence[Shard], dtype: Any) -> Gathering:
        # What a rank only passes on should take less room than any forward does.
        largest = max(math.prod(shard.shape) * shard.data.itemsize for shard in shards)
        bucket = min(BUCKET_BYTES, largest) if self.rank0_only else BUCKET_BYTES
        where: Any = {"via": self.via, "device": self.device, "everywhere": not self.rank0_only}
        return Gathering(shards, self.peers, CALL, dtype=dtype, bucket_bytes=bucket, **where)

    @contextmanager
    def buffers(self, modules: Iterable[nn.Module], writeback: bool) -> Iterator[None]:
        """Beside the weights. Without `writeback`, what the block does to them is discarded."""
        device = torch.device("meta") if self.is_elsewhere else self.device
        with ExitStack() as stack:
            for module in dict.fromkeys(modules):
                for name, buffer in list(module._buffers.items()):
                    if buffer is None or (writeback and device in (None, buffer.device)):
                        continue
                    stack.enter_context(
                        replaced(module._buffers, name, buffer.to(device, copy=True))
                    )
                    if writeback:
                        stack.callback(_copy_back, module, name, buffer)
            yield


def _copy_back(module: nn.Module, name: str, buffer: torch.Tensor) -> None:
    buffer.data = module.get_buffer(name).detach().to(buffer.device)


def can_hold(parameter: torch.Tensor, whole: torch.Tensor) -> bool:
    is_usual = isinstance(parameter, nn.Parameter) and not has_own_storage(parameter)
    return is_usual and (parameter.dtype, parameter.device) == (whole.dtype, whole.device)


@contextmanager
def in_slots(slots: Iterable[Slot], parameter: Any, *, is_kept: bool) -> Iterator[None]:
    """A parameter that `is_kept` trains again afterwards. Any other never does."""
    with ExitStack() as stack:
        if parameter.requires_grad:
            handle = parameter.register_hook(_refuse_backward)
            if is_kept:
                stack.callback(handle.remove)
        for owner, attribute in slots:
            stack.enter_context(shadowed(owner, attribute, REMOVED))
            stack.enter_context(replaced(owner._parameters, attribute, parameter))
        yield


def _refuse_backward(gradient: torch.Tensor) -> None:
    raise StateError(f"Backward cannot run on what {CALL} shows. Train outside of it.")


def refuse_absent(*_: object) -> NoReturn:
    raise StateError(
        f"This module's weights are not here: {CALL}(rank0_only=True) gives only the first rank "
        "any, and only those in `params`. Run it under `if world.is_main:`, with all of them."
    )
