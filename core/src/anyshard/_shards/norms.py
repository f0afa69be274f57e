"""The norm of gradients that lie in pieces on several ranks, and scaling by it."""

from __future__ import annotations

import math

import torch
import torch.distributed as dist

from anyshard._distributed.peers import Peers, by_kind


def global_norm(
    pieces: list[torch.Tensor], norm_type: float, peers: Peers, device: torch.device
) -> torch.Tensor:
    """Collective. Each element must be in the `pieces` of exactly one rank."""
    norms = [torch.zeros(1, dtype=torch.float64, device=device)]
    for (_, dtype), alike in by_kind(pieces).items():
        dense = [piece.coalesce().values() if piece.is_sparse else piece for piece in alike]
        wide = torch.promote_types(dtype, torch.float32)
        each = torch._foreach_norm(dense, norm_type, dtype=None if wide == dtype else wide)
        norms.append(torch.stack(each).to(device, torch.float64))
    if norm_type == math.inf:
        # A NaN could be lost in the all-reduce's comparisons.
        largest = torch.cat(norms).nan_to_num(math.inf, math.inf).max()
        return peers.all_reduce(largest, dist.ReduceOp.MAX).float()
    total = peers.all_reduce(torch.cat(norms).pow(norm_type).sum())
    return total.pow(1 / norm_type).float()


def scale_down(pieces: list[torch.Tensor], norm: torch.Tensor, max_norm: float) -> None:
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    # Reading the factor is free on the CPU, and would stall a GPU.
    if factor.is_cpu and factor == 1:
        return
    for (device, _), alike in by_kind(pieces).items():
        torch._foreach_mul_(alike, factor.to(device, non_blocking=device.type != "cpu"))
