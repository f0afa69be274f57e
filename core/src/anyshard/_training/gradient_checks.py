"""Notices what plain torch allows but an engine would ignore, or get wrong, in silence."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from anyshard._errors import StateError, UnsupportedError, listing
from anyshard._facade.session import Session
from anyshard._training.loss_scale import LossScale


def require_still_frozen(session: Session, frozen: Iterable[str]) -> None:
    if thawed := [name for name in frozen if session.parameters[name].requires_grad]:
        raise UnsupportedError(
            f"{listing(thawed)} did not require a gradient at wrap(), and the engine cannot "
            "add it now. Wrap with it trainable, and freeze it afterwards until it is needed."
        )


def refuse_create_graph(session: Session) -> None:
    """Called inside backward, where gradients are on only for `create_graph=True`."""
    if session.backend.sharded and torch.is_grad_enabled():
        raise UnsupportedError(
            f"{session.backend.name} frees parameters during backward, so it cannot do "
            "create_graph=True. Wrap this model with an unsharded backend."
        )


def warn_of_hidden_gradients(session: Session, stepped: Collection[str]) -> None:
    """For a backward pass after a step with no `zero_grad`, as after `p.grad = None`."""
    if stepped and all(session.parameters[name].grad is None for name in stepped):
        warnings.warn(
            f"The last step's gradients are still there. {session.backend.name} keeps them "
            "outside `p.grad`, so clear them with zero_grad() on the optimizer or a module.",
            stacklevel=3,
        )


def explain_freed_weight(session: Session, error: RuntimeError) -> None:
    if session.backend.sharded and "storage of size 0" in str(error):
        error.add_note(
            "A freed weight was needed. Each unit must return every tensor of its own that "
            "the loss uses, such as an auxiliary loss; or else put it in `ignore`."
        )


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


def refuse_bypassed_hooks(session: Session, bypassed: Iterable[str]) -> None:
    """For the parameters whose gradient goes to a gathered tensor instead."""
    for name in bypassed:
        at_rest, original = session.parameters[name], session.originals[name]
        if _has_user_hook(at_rest) or (original is not at_rest and _has_user_hook(original)):
            raise UnsupportedError(
                f"{name!r} has a gradient hook, which this backend never calls. "
                "Remove it, or wrap with the parameter in `ignore`."
            )


def _has_user_hook(tensor: torch.Tensor) -> bool:
    for hooks in filter(None, (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)):
        for hook in hooks.values():
            if not str(getattr(hook, "__module__", "")).startswith(f"{__package__}."):
                return True
    return False


def assigned(session: Session) -> list[str]:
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
