"""Finds the tensors that leave a unit in another way than by `return`, as an auxiliary loss does.

An engine gathers a unit for backward only when autograd reaches a tensor that it has hooked.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import nn

from anyshard._training.watcher import search

_USUAL = len(vars(nn.Module()))
_ATOMS = (int, float, str, type(None))


def sequence_number() -> int:
    """That of the next node in autograd's graph."""
    return torch.autograd._get_sequence_nr()


def attributes(modules: Iterable[nn.Module]) -> list[Any]:
    """The values of those that were set after `nn.Module.__init__`."""
    return [
        value
        for module in modules
        for name, value in islice(module.__dict__.items(), _USUAL, None)
        if not isinstance(value, _ATOMS) and not name.startswith("__")
    ]


def made_since(start: int, places: Sequence[Any]) -> list[torch.Tensor]:
    """The tensors in `places` whose nodes are not older than `start`."""
    # An in-place change of a view drops its hooks, but not those of its base.
    found = (t if t._base is None else t._base for t in search(places, set(), depth=5))
    return [t for t in found if t.grad_fn is not None and t.grad_fn._sequence_nr() >= start]


def has_foreign_hook(module: nn.Module) -> bool:
    """Such a hook may keep what it sees, for a loss on features."""
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    homes = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
    return not all(home.startswith(("anyshard._", "anyshard_", "torch.")) for home in homes)
