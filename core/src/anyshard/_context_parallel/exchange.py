"""Differentiable moves of a sequence between ranks. Parts may differ in length."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist


def part_lengths(total: int, ranks: int) -> list[int]:
    return [total // ranks + (rank < total % ranks) for rank in range(ranks)]


def regroup(
    tensor: torch.Tensor,
    group: dist.ProcessGroup,
    cut: tuple[int, list[int]],
    join: tuple[int, list[int]],
) -> torch.Tensor:
    """Send each rank its part along one dimension, and join what arrives along another."""
    result: torch.Tensor = _Regroup.apply(tensor, group, cut, join)  # type: ignore[no-untyped-call]
    return result


def gather(
    tensor: torch.Tensor, group: dist.ProcessGroup, dim: int, lengths: list[int]
) -> torch.Tensor:
    """Join every rank's part. Backward sums the ranks' gradients, and the engine averages them."""
    copies = tensor.unsqueeze(0).expand(group.size(), *tensor.shape)
    return regroup(
        copies, group, (0, [1] * group.size()), (dim % tensor.ndim + 1, lengths)
    ).squeeze(0)


class _Regroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Any, cut: Any, join: Any) -> torch.Tensor:
        ctx.inverse = (group, join, cut)
        sent = tensor.split(cut[1], cut[0])
        shape = list(sent[group.rank()].shape)
        shapes = [[*shape[: join[0]], length, *shape[join[0] + 1 :]] for length in join[1]]
        counts = [math.prod(each) for each in shapes]
        received = tensor.new_empty(sum(counts))
        flat = torch.cat([part.reshape(-1) for part in sent])
        dist.all_to_all_single(received, flat, counts, [part.numel() for part in sent], group)
        return torch.cat(
            [part.view(s) for part, s in zip(received.split(counts), shapes, strict=True)], join[0]
        )

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _Regroup.apply(gradient, *ctx.inverse), None, None, None  # type: ignore[no-untyped-call]
