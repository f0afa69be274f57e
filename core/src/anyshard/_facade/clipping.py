"""The global gradient norm, and clipping by it, on shard views."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import TypeAlias

import torch
import torch.distributed as dist

from anyshard._distributed.peers import Peers
from anyshard._errors import is_number, require
from anyshard._facade.session import Session

Members: TypeAlias = Sequence[tuple[Session, Collection[str]]]
"""Sessions on the same ranks, each with the names of the parameters that count."""


def clip_grad_norm(members: Members, max_norm: float | None, norm_type: float) -> torch.Tensor:
    valid = max_norm is None or (is_number(max_norm) and max_norm >= 0)
    require(valid, "max_norm", "a number of at least 0, or None to only measure", max_norm)
    norm_type = math.inf if norm_type == "inf" else norm_type  # type: ignore[comparison-overlap]
    require(is_number(norm_type) and norm_type > 0, "norm_type", "above 0, or inf", norm_type)
    # Each backend's hook encloses the next, so that any of them can refuse or take over.
    run = partial(_clip, members, max_norm, float(norm_type))
    for session, _ in members:
        arguments = {"engine": session.engine, "max_norm": max_norm, "norm_type": norm_type}
        run = partial(session.hooks.clip, default=run, **arguments)
    norm = run()
    if max_norm is not None:
        kept = norm.clone()
        for session, names in members:
            session.step_state.clipped_at.update(dict.fromkeys(names, kept))
    device = members[0][0].device
    return norm.to(device, non_blocking=device.type != "cpu")


@torch.no_grad()
def _clip(members: Members, max_norm: float | None, norm_type: float) -> torch.Tensor:
    peers: Peers = max((session.all_stages for session, _ in members), key=lambda span: span.size)
    # Where every rank has every gradient, each finds the same norm without talking.
    alone = all(
        session.all_stages.size == 1
        or all(session.at_rest[name].replicas == session.all_stages.size for name in names)
        for session, names in members
    )
    gradients: list[torch.Tensor] = []
    counted: list[torch.Tensor] = []
    for session, names in members:
        present, shards = session.gradients(), session.at_rest
        # A module with no group of its own counts once, from the first rank.
        speaks = session.all_stages.size > 1 or peers.rank == 0
        for name in names:
            if (gradient := present.get(name)) is not None and gradient.numel():
                gradients.append(gradient)
                if alone or (speaks and shards[name].owner):
                    counted.append(gradient)

    # Offloaded gradients are measured where they lie, so that the host need not wait for the
    # device. Another pipeline stage may not offload, and all ranks must pick the same side.
    on_host = any(s.offloaded and s.peers.size == peers.size for s, _ in members)
    device = torch.device("cpu") if on_host else members[0][0].device
    norms = _norms(counted, norm_type, device)
    if norm_type == math.inf:
        # A NaN could be lost in the all-reduce's comparisons.
        total, op = norms.nan_to_num(math.inf, math.inf).max(), dist.ReduceOp.MAX
    else:
        total, op = norms.pow(norm_type).sum(), dist.ReduceOp.SUM
    total = total if alone else peers.all_reduce(total, op)
    norm = (total if norm_type == math.inf else total.pow(1 / norm_type)).float()

    if max_norm is not None:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for (place, _), alike in _by_kind(gradients).items():
            # Reading the factor is free on the CPU, and would stall a GPU.
            if device.type != "cpu" or factor != 1:
                torch._foreach_mul_(alike, factor.to(place, non_blocking=place.type != "cpu"))
    return norm


def _norms(gradients: list[torch.Tensor], norm_type: float, device: torch.device) -> torch.Tensor:
    norms = [torch.zeros(1, dtype=torch.float64, device=device)]
    for (_, dtype), alike in _by_kind(gradients).items():
        dense = [g.coalesce().values() for g in alike if g.is_sparse]
        dense += [g for g in alike if not g.is_sparse]
        wide = torch.promote_types(dtype, torch.float32)
        each = torch._foreach_norm(dense, norm_type, dtype=None if wide == dtype else wide)
        norms.append(torch.stack(each).to(device, torch.float64))
    return torch.cat(norms)


def _by_kind(
    tensors: Iterable[torch.Tensor],
) -> dict[tuple[torch.device, torch.dtype], list[torch.Tensor]]:
    kinds = defaultdict(list)
    for tensor in tensors:
        kinds[tensor.device, tensor.dtype].append(tensor)
    return kinds
