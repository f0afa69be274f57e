"""BatchNorm with the statistics of all ranks' batches, on any device and for any batch sizes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from anyshard._distributed.peers import Peers
from anyshard._patching import around_forward, eager, open_stack
from anyshard._training.forward_hooks import SessionReference
from anyshard._training.session import TrainingSession
from anyshard._training.watcher import in_backward

_ARGUMENTS = inspect.signature(nn.functional.batch_norm)


def synchronize(session: TrainingSession, peers: Peers) -> ExitStack:
    """The layers keep their classes, so that subclasses, names and files stay as they are."""
    hooks = ExitStack()
    session.batch_ranks = peers
    for module in dict.fromkeys(session.model.modules.values()):
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and peers.size > 1:
            hooks.enter_context(around_forward(module, partial(_enter, SessionReference(session))))
    return hooks


@eager
def _enter(reference: SessionReference, module: nn.Module, args: Any, kwargs: Any) -> None:
    stack, session = open_stack(module), reference()
    if session is not None and module.training and session.step_state.summoned is None:
        stack.enter_context(_Joined(session))


class _Joined(TorchFunctionMode):
    def __init__(self, session: TrainingSession) -> None:
        self._session = session

    @eager
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not nn.functional.batch_norm:
            return function(*args, **kwargs or {})
        given = _ARGUMENTS.bind(*args, **kwargs or {})
        given.apply_defaults()
        if not given.arguments["training"]:
            return function(*args, **kwargs or {})
        x = given.args[0]
        if not in_backward():
            with_gradient = "with" if x.requires_grad and torch.is_grad_enabled() else "without"
            self._session.lockstep.announce_in_forward(
                f"a BatchNorm of {x.shape[1]} channels {with_gradient} a gradient for its input"
            )
        return _batch_norm(self._session.batch_ranks, *given.args)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, peers: Peers) -> torch.Tensor:
        ctx.peers = peers
        return peers.all_reduce(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Summed.apply(gradient, ctx.peers), None  # type: ignore[no-untyped-call]


def _batch_norm(
    peers: Peers,
    x: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    others, count = [0, *range(2, x.ndim)], x.numel() // x.shape[1]
    if count:
        variance, mean = (t.double() for t in torch.var_mean(wide, others, correction=0))
    else:
        variance = mean = wide.sum(others).double()
    # In fp64, the difference of the two moments keeps the digits that fp32 has.
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * count
    total, first, second = _Summed.apply(moments, peers)  # type: ignore[no-untyped-call]
    mean = first / total
    variance = (second / total - mean.square()).clamp(min=0)
    with torch.no_grad():
        unbiased = variance * total / (total - 1).clamp(min=1)
        for running, value in ((running_mean, mean), (running_var, unbiased)):
            if running is not None:
                running.data.lerp_(value.to(running.dtype), momentum)

    def per_channel(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(wide.dtype).view(-1, *[1] * (x.ndim - 2))

    scale = (variance + eps).rsqrt()
    output = (wide - per_channel(mean)) * per_channel(scale if weight is None else scale * weight)
    return (output if bias is None else output + per_channel(bias)).to(x.dtype)
