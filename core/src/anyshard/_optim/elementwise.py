"""Finds out whether an optimizer gives the same result on pieces of a tensor as on the whole."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from anyshard._errors import UnsupportedError


def seed_state(optimizer: Optimizer, present: Container[torch.Tensor] = frozenset()) -> None:
    """Adagrad expects state that its constructor made. Make it for tensors not in `present`."""
    if isinstance(optimizer, torch.optim.Adagrad):
        groups = [
            {"params": [p for p in group["params"] if p not in present], "fused": group["fused"]}
            for group in optimizer.param_groups
        ]
        start = optimizer.defaults["initial_accumulator_value"]
        optimizer.state.update(torch.optim.Adagrad(groups, initial_accumulator_value=start).state)


def require_elementwise(optimizer: Optimizer, device: torch.device) -> None:
    """Try it out: on two flat pieces of a matrix it must do what it does on the matrix."""
    if type(optimizer) in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        return
    generator = torch.Generator().manual_seed(0)
    rows = torch.linspace(0.1, 3, 130, device="cpu")[:, None]
    noise = torch.randn(3, 130, 130, generator=generator, device="cpu")
    start, *gradients = (noise * rows).to(device)

    def trained(group: dict[str, Any], cut: Callable[[torch.Tensor], Any]) -> torch.Tensor:
        pieces = [nn.Parameter(piece.clone()) for piece in cut(start)]
        trial = object.__new__(type(optimizer))
        shared = {k: v for k, v in vars(optimizer).items() if k not in ("step", "zero_grad")}
        vars(trial).update(shared, state=defaultdict(dict))
        vars(trial).update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
        options = copy.deepcopy(
            {k: v for k, v in group.items() if k not in ("params", "param_names")}
        )
        trial.param_groups = [options | {"params": pieces, "lr": 0.01}]
        seed_state(trial)
        for gradient in gradients:
            for piece, part in zip(pieces, cut(gradient), strict=True):
                piece.grad = part.clone()
            trial.step()
        return torch.cat([piece.detach().flatten() for piece in pieces]).sub_(start.flatten())

    refusal = UnsupportedError(
        f"{type(optimizer).__name__} needs whole tensors, and this backend steps pieces of them. "
        "Use an element-wise optimizer, an unsharded backend, or put its parameters in `ignore`."
    )
    for group in optimizer.param_groups:
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                whole = trained(group, lambda tensor: [tensor])
                split = trained(group, lambda tensor: tensor.flatten().tensor_split([5001]))
        except Exception as error:
            raise refusal from error
        if not torch.allclose(whole, split, rtol=1e-4, atol=1e-6):
            raise refusal
