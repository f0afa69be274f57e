"""Refuses a backward pass through a sharded teacher that has been updated since its forward."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from anyshard._errors import StateError
from anyshard._facade.view import ModelView
from anyshard._patching import eager
from anyshard._shards.names import join


class StaleGraphs:
    """Autograd checks the versions of whole weights, but an engine would gather the new ones."""

    def __init__(self) -> None:
        self.updates = 0

    def watch(self, view: ModelView, owner: object) -> None:
        """For as long as `owner` lives."""
        if view.session.backend.sharded:
            units = {shard.unit for shard in view.shards().values()}
            inner = {path for path in units if path.startswith(join(view.path, ""))}
            for path in {view.path, *inner}:
                hook = view.model.modules[path].register_forward_hook(self._after_forward)
                weakref.finalize(owner, hook.remove).atexit = False

    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.is_grad_enabled():
            for leaf in _pytree.tree_leaves(output):
                if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
                    self._mark(leaf)

    @eager
    def _mark(self, tensor: torch.Tensor) -> None:
        if not tensor.is_leaf:
            tensor.register_hook(partial(self._require_current, self.updates))

    def _require_current(self, updates: int, gradient: torch.Tensor) -> None:
        if updates != self.updates:
            raise StateError(
                "Backward reached a teacher that the EMA has updated since its forward. Update "
                "after backward, or run the teacher under torch.no_grad()."
            )
