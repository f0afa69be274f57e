"""Notices what plain torch allows but an engine would ignore, or get wrong, in silence."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from anyshard._errors import UnsupportedError, listing
from anyshard._facade.session import Session


def refuse_bypassed_hooks(name: str, stand_ins: Iterable[torch.Tensor]) -> None:
    """For a parameter whose gradient goes to a gathered tensor instead."""
    for tensor in stand_ins:
        for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
            if hooks and any(
                not str(getattr(hook, "__module__", "")).startswith("anyshard._training")
                for hook in hooks.values()
            ):
                raise UnsupportedError(
                    f"{name!r} has a gradient hook, which this backend never calls. "
                    "Remove it, or wrap with the parameter in `ignore`."
                )


def assigned_gradients(session: Session) -> list[str]:
    """The parameters with a `grad` that no backward gave them. Only whole ones can take it."""
    names = [name for name in session.trainable() if session.parameters[name].grad is not None]
    if split := [n for n in names if session.at_rest[n].data is not session.parameters[n]]:
        raise UnsupportedError(
            f"{listing(split, 4)} got a `grad` without a backward pass, and "
            f"{session.backend.name} would not see it. Use ddp for gradients that you assign."
        )
    return names


def report_no_gradients(session: Session) -> None:
    """After a forward that no backward seems to have followed."""
    text = (
        f"This step has no gradients. On {session.backend.name}, backward(inputs=...) and "
        "autograd.grad do not reach the parameters: run a whole backward"
    )
    if session.all_stages.size > session.peers.size:
        raise UnsupportedError(f"{text}, or use ddp for a zero-bubble schedule.")
    warnings.warn(f"{text}.", stacklevel=4)


def require_copies_alike(session: Session, gradients: Mapping[str, torch.Tensor]) -> None:
    """Collective. Tensor parallelism takes it on trust that copies get the same gradient."""
    samples = {
        (name, session.at_rest[name].region): gradient.flatten()[:: 1 + gradient.numel() // 64]
        for name, gradient in gradients.items()
        if session.at_rest[name].replicas > 1
    }
    copies: dict[Any, list[torch.Tensor]] = defaultdict(list)
    for each in session.peers.exchange({k: s.double().cpu() for k, s in samples.items()}, "step"):
        for key, sample in each.items():
            copies[key].append(sample)
    # Some kernels are not deterministic, and some gradients are nothing but their noise.
    noise = 1e-4 * max((float(first.norm()) for first, *_ in copies.values()), default=0)
    apart = {
        name: None
        for (name, _), (first, *others) in copies.items()
        if any((first - other).norm() > 0.01 * first.norm() + noise for other in others)
    }
    if apart:
        raise UnsupportedError(
            f"The tensor ranks have different gradients for {listing(apart, 4)}; no weight was "
            "changed. Give them the same batch and random numbers, with init(seed=...). A layer "
            "that runs on split heads, such as a query norm, needs a place in tensor_plan: "
            "SequenceParallel(sequence_dim=HEAD_DIMENSION, use_local_output=True)."
        )
