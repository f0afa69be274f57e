"""The one collective that a step adds: what was used, what ran, the rates, and what moved."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist

from anyshard._distributed.peers import Peers
from anyshard._errors import CollectiveError
from anyshard._facade.session import Session
from anyshard._shards.names import ModelMap, Slot
from anyshard._training.step_options import StepOptions
from anyshard._training.used_parameters import UsedParameters

# torch counts no edit through `.data`, so at first a buffer's values are compared too.
_STEPS_TO_COMPARE = 2


class RunningHash:
    def __init__(self) -> None:
        self._hash = 0

    def add(self, event: int | frozenset[int]) -> None:
        self._hash = hash((self._hash, event))

    def take(self) -> int:
        """Small enough to be negated in an int64. The hash then starts again."""
        value, self._hash = self._hash >> 2, 0
        return value


class MovingBuffers:
    """The persistent buffers that forward changes, such as BatchNorm's statistics."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._slots = [
            Slot(module, attribute)
            for module in dict.fromkeys(modules)
            for attribute in module._buffers
            if attribute not in module._non_persistent_buffers_set
        ]
        self._moving: set[torch.nn.Module] = set()
        """By module, because BatchNorm counts a version only for its number of batches."""
        self._marks = [_mark(buffer) for buffer in self._buffers()]
        self._values = [None if buffer is None else buffer.clone() for buffer in self._buffers()]
        self._steps = 0

    def _buffers(self) -> list[torch.Tensor | None]:
        return [owner._buffers.get(attribute) for owner, attribute in self._slots]

    def flags(self) -> list[int]:
        """For each: whether it moves, and its size, from which `broadcast` sees a difference."""
        flags = []
        for index, buffer in enumerate(self._buffers()):
            first = self._values[index] if self._values else None
            differs = not (first is None or buffer is None or torch.equal(first, buffer))
            if differs or _mark(buffer) != self._marks[index]:
                self._moving.add(self._slots[index].owner)
            size = -1 if buffer is None or 0 in buffer.stride() else buffer.numel()
            flags += [self._slots[index].owner in self._moving, size, -size]
        self._steps += 1
        if self._steps == _STEPS_TO_COMPARE:
            self._values = []
        return flags

    def broadcast(self, session: Session, flags: list[int]) -> None:
        """Collective. One model on all ranks: the first rank's, as under torch's DDP."""
        moves, largest, negated_smallest = flags[0::3], flags[1::3], flags[2::3]
        owners = {slot.owner for slot, moved in zip(self._slots, moves, strict=True) if moved}
        sizes = zip(self._slots, self._buffers(), largest, negated_smallest, strict=True)
        session.peers.broadcast(
            buffer.data
            for slot, buffer, high, low in sizes
            if buffer is not None and slot.owner in owners and high == -low >= 0
        )


def _mark(buffer: torch.Tensor | None) -> tuple[int, int] | None:
    return None if buffer is None or buffer.is_inference() else (id(buffer), buffer._version)


class StepSync:
    def __init__(self, model: ModelMap, peers: Peers) -> None:
        self.units = RunningHash()
        """The units that began a forward, and those that a backward pass reached."""
        self.batches = RunningHash()
        """Forwards that failed, and `zero_grad`: the marks that a skipped batch leaves."""
        self._buffers = MovingBuffers(model.modules.values() if peers.size > 1 else ())

    def run(self, session: Session, used: UsedParameters, options: StepOptions) -> None:
        """Collective. One all-reduce of a small host tensor."""
        units, batches, flags = self.units.take(), self.batches.take(), used.flags()
        rates = options.fingerprint()
        sent = [units, -units, batches, -batches, rates, -rates, *flags, *self._buffers.flags()]
        highest = session.peers.all_reduce(torch.tensor(sent, device="cpu"), dist.ReduceOp.MAX)
        units, negated_units, batches, negated_batches, rates, negated_rates, *rest = (
            highest.tolist()
        )
        if units != -negated_units:
            raise CollectiveError(
                f"The ranks ran different units of the model, so {session.backend.name} has mixed "
                "up their shards; no weight was changed. Wrap with dynamic=True, and name as "
                "units only modules that every rank runs, in the same order."
            )
        if batches != -negated_batches:
            raise CollectiveError(
                "The ranks are out of step: since the last step, a forward failed or zero_grad ran "
                "on only some of them, as when one skips a batch after running out of memory. No "
                "weight was changed. Let the ranks agree to skip a batch, and skip it on all."
            )
        if rates != -negated_rates:
            options.take_first(session.peers)
        used.sync(rest[: len(flags)])
        self._buffers.broadcast(session, rest[len(flags) :])
