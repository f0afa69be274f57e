"""The one collective that a step adds: which parameters were used, and which units ran."""

from __future__ import annotations

from collections.abc import Collection

import torch
import torch.distributed as dist

from anyshard._errors import CollectiveError
from anyshard._facade.session import Session


def used_on_any_rank(session: Session, used: Collection[str], trail: int) -> set[str]:
    """Collective. `trail` is a hash of the units that ran, which must be the same on every rank."""
    names, trail = session.trainable(), trail >> 2
    ballot = torch.tensor([trail, -trail, *(name in used for name in names)], device="cpu")
    highest, negated_lowest, *flags = session.peers.all_reduce(ballot, dist.ReduceOp.MAX).tolist()
    if highest != -negated_lowest:
        raise CollectiveError(
            f"The ranks ran different units of the model, so {session.backend.name} has mixed "
            "up their shards; no weight was changed. Wrap with dynamic=True, and name as "
            "units only modules that every rank runs, in the same order."
        )
    return {name for name, flag in zip(names, flags, strict=True) if flag}
