"""What every context rank holds whole must be alike: inputs, their gradients, random numbers."""

from __future__ import annotations

import hashlib
import math
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from anyshard._distributed.peers import Peers


def compare(tensor: torch.Tensor, dim: int, group: dist.ProcessGroup) -> tuple[list[int], bool]:
    """Each rank's length along `dim`, and whether their values differ. Waits for the device."""
    report = (tensor.shape[dim], *_fingerprint(tensor))
    reports = Peers(group).exchange(report, "A comparison of attention's inputs")
    lengths = [length for length, _, _ in reports]
    differs = any(abs(other[1] - reports[0][1]) > 0 for other in reports)
    return lengths, differs or len(set(lengths)) > 1


def difference(inputs: Any, group: dist.ProcessGroup) -> str | None:
    """Says if the ranks' inputs differ by more than the rounding of an encoder that each ran."""
    tensors = [leaf for leaf in tree_leaves(inputs) if type(leaf) is torch.Tensor]
    report = [(tuple(tensor.shape), *_fingerprint(tensor)) for tensor in tensors]
    first, *others = Peers(group).exchange(report, "A comparison of the model's inputs")
    for other in others:
        for (shape, value, norm), (its_shape, its_value, _) in zip(first, other, strict=False):
            if shape != its_shape or abs(value - its_value) > 0.05 * norm:
                return (
                    f"An input of shape {shape} differs between the context ranks, which each run "
                    "a part of the same batch. Share the data out over world.data, and draw noise "
                    "after init(seed=...) or world.seed()."
                )
    return None


def _fingerprint(tensor: torch.Tensor) -> tuple[float, float]:
    """A weighted sum, which depends on the order too, and the norm."""
    values = (tensor.detach().real if tensor.is_complex() else tensor.detach()).flatten().float()
    weights = torch.arange(len(values), device=values.device).float().mul_(math.e).cos_()
    return float(weights.mul_(values).sum()), float(values.norm())


def with_whole_gradient(value: Any, group: dist.ProcessGroup) -> Any:
    """An input whose gradient is one process's on every rank, and not this rank's share of it."""
    if type(value) in (tuple, list) and any(map(_needs_gradient, value)):
        return type(value)(with_whole_gradient(item, group) for item in value)
    if not _needs_gradient(value):
        return value
    return _Averaged.apply(value, group, False)  # type: ignore[no-untyped-call]


def _needs_gradient(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.requires_grad


class _Averaged(torch.autograd.Function):
    """Averages the gradient over the ranks, and with `now` the tensor too."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Any, now: bool) -> torch.Tensor:
        ctx.group = group
        if not now:
            return tensor.clone()
        return Peers(group).all_reduce(tensor.contiguous() / group.size())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _Averaged.apply(gradient, ctx.group, True), None, None  # type: ignore[no-untyped-call]


def generator_of(device: torch.device) -> torch.Generator:
    generators = getattr(torch.get_device_module(device), "default_generators", None)
    generator: torch.Generator = (
        generators[device.index or 0] if generators else torch.default_generator
    )
    return generator


def bring_in_step(generator: torch.Generator, before: torch.Tensor) -> None:
    """Dropout draws more numbers for a longer part, and the ranks' next noise would then differ.

    So if any were drawn since the state `before`, go on from a seed that is made of that state.
    """
    if not generator.get_state().equal(before):
        digest = hashlib.sha256(bytes(before.tolist())).digest()
        generator.manual_seed(int.from_bytes(digest[:7]))
