"""Optimizers that hold other optimizers, as SAM, Lookahead and trainers' own wrappers do."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

# Their wrappers only decide whether to step, and change nothing in what a step computes.
_TRAINERS = ("accelerate.", "deepspeed.runtime.", "lightning", "pytorch_lightning.")


def without_trainer(optimizer: Optimizer) -> Optimizer:
    while any(kind.__module__.startswith(_TRAINERS) for kind in type(optimizer).__mro__):
        inner = vars(optimizer).get("optimizer", vars(optimizer).get("_optimizer"))
        if not isinstance(inner, Optimizer):
            break
        optimizer = inner
    return optimizer


def nest(optimizer: Optimizer) -> dict[str, Optimizer]:
    """The optimizer under "", and each one inside it under its attribute's path and a dot."""
    found = {"": optimizer}
    pending = [("", optimizer)]
    while pending:
        prefix, outer = pending.pop(0)
        for attribute, value in vars(outer).items():
            for suffix, inner in _items(value):
                if isinstance(inner, Optimizer) and inner not in found.values():
                    path = f"{prefix}{attribute}{suffix}."
                    found[path] = inner
                    pending.append((path, inner))
    return found


def states(optimizer: Optimizer) -> dict[str, dict[Any, Any]]:
    """Each table of state in the nest once, since a wrapper often shares that of its base."""
    tables: dict[str, dict[Any, Any]] = {}
    for prefix, member in nest(optimizer).items():
        state = getattr(member, "state", None)
        if isinstance(state, dict) and not any(state is table for table in tables.values()):
            tables[prefix] = state
    return tables


def _items(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple) and value and isinstance(value[0], Optimizer):
        return [(f".{index}", item) for index, item in enumerate(value)]
    if isinstance(value, dict) and isinstance(next(iter(value.values()), None), Optimizer):
        return [(f".{key}", item) for key, item in value.items()]
    return [("", value)]
