"""Steps fp16 weights in fp32. In fp16, Adam's squares and its epsilon would both be zero."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from anyshard._distributed.peers import BUCKET_BYTES, batched_by_bytes
from anyshard._optim import wrappers
from anyshard._optim.binding import OptimizerBinding, OptimizerView
from anyshard._patching import replaced


@contextmanager
def widened(bound: OptimizerBinding, views: Iterable[OptimizerView]) -> Iterator[None]:
    """Give the holders fp32 values and gradients for the block, then round them back."""
    tables = wrappers.states(bound.local).values()
    with ExitStack() as stack:
        for holder in (view.holder for view in views):
            stack.enter_context(_in_fp32(holder))
            # What the optimizer's constructor made has the weights' dtype.
            for state in (table[holder] for table in tables if isinstance(table.get(holder), dict)):
                narrow = (k for k, v in state.items() if getattr(v, "dtype", None) == torch.float16)
                state.update({key: state[key].float() for key in narrow})
        yield


def step_in_batches(bound: OptimizerBinding, step: Callable[[], Any]) -> None:
    """For a class that can step a few weights at a time, so that only those are ever in fp32."""
    narrow = {id(view.holder): view for view in bound.widened.values()}
    groups = [(group, group["params"]) for group in bound.local.param_groups]
    stepped = [holder for _, holders in groups for holder in holders if holder.grad is not None]
    for batch in batched_by_bytes(stepped, lambda holder: holder.nbytes, BUCKET_BYTES):
        chosen = set(map(id, batch))
        with ExitStack() as stack:
            for group, holders in groups:
                some = [holder for holder in holders if id(holder) in chosen]
                stack.enter_context(replaced(group, "params", some))
            stack.enter_context(widened(bound, (narrow[key] for key in chosen & narrow.keys())))
            step()


@contextmanager
def _in_fp32(holder: torch.Tensor) -> Iterator[None]:
    """Assigning another dtype to `.data` would cut off autograd's node, and DDP's hook with it."""
    aside = nn.Parameter(holder.detach().float(), holder.requires_grad)
    aside.grad = None if holder.grad is None else holder.grad.float()
    torch._C._swap_tensor_impl(holder, aside)
    try:
        yield
    finally:
        torch._C._swap_tensor_impl(holder, aside)
        holder.detach().copy_(aside.detach())
        if aside.grad is None or holder.grad is None:
            holder.grad = None if aside.grad is None else aside.grad.half()
        else:
            holder.grad.copy_(aside.grad)
