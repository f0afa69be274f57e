"""Notices what plain torch allows but an engine would ignore, or get wrong, in silence."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from anyshard._errors import StateError, UnsupportedError, listing
from anyshard._facade.session import Session
from anyshard._training import double_backward
from anyshard._training.loss_scale import LossScale


def refuse_create_graph(session: Session, has_tensor_plan: bool) -> None:
    """Called inside backward, where gradients are on only for `create_graph=True`."""
    if not (session.backend.sharded and torch.is_grad_enabled()):
        return
    if has_tensor_plan:
        raise second_derivative_refused()
    if not double_backward.is_prepared():
        raise UnsupportedError(
            f"{session.backend.name} cannot keep a graph in `.grad`, or under torch.func. For a "
            "gradient penalty, call torch.autograd.grad(output, input, create_graph=True). "
            "For anything else, use an unsharded backend."
        )


def second_derivative_refused() -> UnsupportedError:
    return UnsupportedError(
        "torch's tensor parallelism cannot be differentiated twice, so create_graph=True would "
        "give wrong gradients. Wrap this model without a tensor_plan."
    )


def explain_freed_weight(session: Session, error: RuntimeError) -> None:
    if session.backend.sharded and "storage of size 0" in str(error):
        raise UnsupportedError(
            "Backward needed a weight that the engine had freed: a tensor left its unit where "
            "anyshard cannot see it, as in a global list. Return it, or keep it on an attribute "
            "of its module; or else put that module in `ignore`."
        ) from error


def refuse_use_during_backward(session: Session) -> None:
    if session.peers.size > 1:
        raise StateError(
            "The ranks have not averaged the gradients while backward is running. "
            "Clip and step after it, not from a gradient hook."
        )


def require_scaled(scale: LossScale | None) -> None:
    if scale is not None and scale.applied is None:
        raise StateError(
            "This fp16 model got gradients from an unscaled loss, and they may have "
            "underflowed. Call backward(loss) on its facade instead."
        )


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


def refuse_use_during_forward(session: Session, calls_open: int) -> None:
    if calls_open and session.backend.sharded:
        raise StateError(
            f"{session.backend.name} cannot give `.grad` while forward is running. "
            "Read it before or after the call."
        )
