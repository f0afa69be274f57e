"""The hooks that a plugin implements. docs/writing-a-backend.md builds one step by step.

An implementation is marked with `hookimpl` and names only the arguments that it needs. Every hook
but `backends` has a default. Where a hook has a result, returning None falls back to the default.

The five at the centre are `wrap`, `shards`, `gradients`, `reshard` and `publish`: on those alone
the core builds the norm, the optimizer's step, state dicts, checkpoints and export.

`engine` is the module that `wrap` returned or `detect` found.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    import torch
    from torch import nn

    from anyshard._distributed.peers import Peers
    from anyshard._plugins.declarations import Backend, Binding, Found, TrackerSink
    from anyshard._shards.names import ModelMap
    from anyshard._shards.shard import Shard
    from anyshard._training.plan import Plan

hookimpl = pluggy.HookimplMarker("anyshard")
_hookspec = pluggy.HookspecMarker("anyshard")
_first = _hookspec(firstresult=True)


class PluginHooks:
    """Asked of every entry-point module, so these must not import an engine to answer "no"."""

    @_hookspec
    def backends(self) -> Sequence[Backend]:
        """Declare the plugin's backends."""

    @_first
    def detect(self, module: nn.Module) -> Found | None:
        """Recognise a module that other code gave to the engine, or a part of one."""

    @_first
    def unwrap(self, module: nn.Module) -> nn.Module | None:
        """If `module` is the engine's wrapper, the module inside it. This keeps names canonical."""

    @_hookspec
    def trackers(self) -> Mapping[str, Callable[..., TrackerSink]]:
        """Offer kinds of `Tracker`. Each factory is called with `name`, `config`, `directory`."""


class BackendHooks:
    """Asked only of the backend that owns the module."""

    @_hookspec
    def check(self, plan: Plan) -> None:
        """Raise if the plan cannot be carried out. Nothing has been changed yet."""

    @_first
    def wrap(self, module: nn.Module, plan: Plan) -> nn.Module:
        """Give `module` to the engine and return the module to call. Default: `module`."""

    @_first
    def shards(self, engine: nn.Module, model: ModelMap, peers: Peers) -> Sequence[Shard]:
        """This rank's piece of each parameter whose gradient the engine reduces.

        The core keeps the others whole and averages their gradients itself.
        Default: every parameter, whole on every rank.
        """

    @_first
    def no_sync(self, engine: nn.Module) -> AbstractContextManager[object]:
        """A context in which backward does not communicate. Never nested. Default: no effect."""

    @_first
    def backward(self, engine: nn.Module, loss: torch.Tensor) -> bool:
        """Run backward and return True. Default: `loss.backward()`."""

    @_first
    def gradients(
        self,
        engine: nn.Module,
        model: ModelMap,
        shards: Sequence[Shard],
        peers: Peers,
        deferred: bool,
    ) -> Mapping[str, torch.Tensor]:
        """Finish any reduction, then give live averaged gradients, each shaped like its piece.

        `deferred` says that the last backward ran under `no_sync`.
        Default: each piece's `.grad`, averaged over `peers` if `deferred`.
        """

    @_hookspec
    def zero_grad(self, engine: nn.Module) -> None:
        """Drop the gradients that the engine keeps outside `.grad`, deferred ones too."""

    @_first
    def clip(
        self,
        engine: nn.Module,
        max_norm: float | None,
        norm_type: float,
        default: Callable[[], torch.Tensor],
    ) -> torch.Tensor:
        """Clip, and return the global norm from before. Default: `default()`, on the shards."""

    @_first
    def state_dict(
        self,
        engine: nn.Module,
        scope: str,
        keys: Sequence[str],
        default: Callable[[], dict[str, Any]],
    ) -> dict[str, Any]:
        """The state of `keys` in `scope`. Default: `default()`, which gathers the shards."""

    @_first
    def summon(self, engine: nn.Module) -> AbstractContextManager[object]:
        """A context in which the user's module runs as plain torch, with no collective.

        Meanwhile the core puts whole parameters in it. Never nested. Default: no effect.
        """

    @_hookspec
    def reshard(self, engine: nn.Module) -> None:
        """Drop gathered copies of parameters, before the core finds or writes the shards."""

    @_hookspec
    def publish(self, engine: nn.Module, names: Collection[str]) -> None:
        """These shards were written, on every rank: refresh whatever forward reads."""

    @_first
    def bind_optimizer(
        self,
        engine: nn.Module,
        optimizer: torch.optim.Optimizer,
        shards: Sequence[Shard],
        peers: Peers,
    ) -> Binding | None:
        """Let the engine run the optimizer. Default: the core steps it on the shards."""

    @_hookspec
    def close(self, engine: nn.Module) -> None:
        """Free the engine, without a collective: the garbage collector calls this too."""
