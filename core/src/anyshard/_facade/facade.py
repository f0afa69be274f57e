"""The typed front of the hooks. What gathers whole tensors is imported on first use."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Literal, final

import torch
import torch.distributed as dist
from torch import nn

from anyshard._distributed.peers import Peers
from anyshard._errors import ModuleFreedError, UnsupportedError, require, require_flags
from anyshard._facade import clipping
from anyshard._facade.handle import SessionHandle
from anyshard._facade.session import Session, StepState, unwrap
from anyshard._facade.view import ModelView
from anyshard._plugins.declarations import API_VERSION, Backend
from anyshard._plugins.discovery import hook_relay
from anyshard._shards.names import Include, layers, select

if TYPE_CHECKING:
    from anyshard._shards.pieces import LoadResult

StateScope = Literal["full", "rank0", "sharded"]


@final
class Facade:
    """What a trainer needs from an engine, with the same meaning on each. See `get_facade`."""

    __slots__ = ("__weakref__", "_handle", "_part")

    def __init__(
        self,
        module: nn.Module,
        hooks: object,
        *,
        backend: str = "custom",
        sharded: bool = False,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        """Make a facade from your own hook implementations, for `set_facade`."""
        require(isinstance(module, nn.Module), "module", "an nn.Module", type(module))
        declared = Backend(backend, api_version=API_VERSION, sharded=sharded)
        relay = hook_relay(hooks, f"given to Facade for {backend!r}")

        def connect(root: nn.Module, step_state: StepState) -> Session:
            return Session(declared, relay, root, Peers(group), step_state)

        self._handle = SessionHandle(module, declared, connect)
        self._part: weakref.ref[nn.Module] | None = None

    @classmethod
    def _of(cls, handle: SessionHandle, part: nn.Module | None = None) -> Facade:
        facade = cls.__new__(cls)
        facade._handle, facade._part = handle, None if part is None else weakref.ref(part)
        return facade

    def _view(self) -> ModelView:
        session = self._handle.session()
        if self._part is None:
            return ModelView(session)
        for layer in layers(self.module, unwrap):
            if (path := session.model.path_of(layer)) is not None:
                return ModelView(session, path)
        raise ModuleFreedError("This submodule is no longer a part of its wrapped model.")

    @property
    def backend(self) -> str:
        return self._handle.present_backend().name

    @property
    def sharded(self) -> bool:
        """Whether parameters are sharded at rest."""
        return self._handle.present_backend().sharded

    @property
    def summoned(self) -> bool:
        """Whether this rank is inside `summon_full_parameters`."""
        return self._handle.session().step_state.summoned is not None

    @property
    def module(self) -> nn.Module:
        """The module to call."""
        root = self._handle.module()
        part = None if self._part is None else self._part()
        return root if part is None else part

    @property
    def unwrapped(self) -> nn.Module:
        """The user's own module."""
        module: nn.Module = self._view().root
        return module

    @property
    def shapes(self) -> dict[str, torch.Size]:
        """The true shape of each parameter, named as by `named_parameters()` of the plain model."""
        view = self._view()
        shards = view.session.at_rest
        return {key: torch.Size(shards[name].shape) for key, name in view.parameter_keys().items()}

    def backward(self, loss: torch.Tensor) -> None:
        """Add to the gradients, averaged over the data-parallel ranks."""
        scalar = isinstance(loss, torch.Tensor) and loss.numel() == 1
        require(scalar, "loss", "a tensor with one element", getattr(loss, "shape", loss))
        session = self._handle.session()
        session.require_not_summoned("Backward")
        session.backward(loss)

    @contextmanager
    def no_sync(self, enabled: bool = True) -> Iterator[None]:
        """Defer the reduction of the enclosed forward and backward. Results do not change.

        Each rank then holds whole gradients, so on a sharded backend this costs memory.
        """
        require_flags(enabled=enabled)
        session = self._handle.session()
        step_state = session.step_state
        with ExitStack() as stack:
            if enabled and not step_state.no_sync_depth:
                stack.enter_context(session.no_sync())
            step_state.no_sync_depth += bool(enabled)
            try:
                yield
            finally:
                step_state.no_sync_depth -= bool(enabled)

    def clip_grad_norm(self, max_norm: float | None, norm_type: float = 2.0) -> torch.Tensor:
        """Clip now, and return the global norm from before. With None, only measure."""
        view = self._view()
        names = view.parameter_keys().values()
        return clipping.clip_grad_norm([(view.session, names)], max_norm, norm_type)

    def grad_norms(
        self, norm_type: float = 2.0, include: Include = None
    ) -> dict[str, torch.Tensor]:
        """Collective. The norm of each parameter's gradient, for those that have one."""
        view = self._view()
        return clipping.grad_norms(view.session, select(view.parameter_keys(), include), norm_type)

    def summon_full_parameters(
        self,
        params: Iterable[str | torch.Tensor] | None = None,
        *,
        recurse: bool = True,
        writeback: bool = True,
        dtype: Literal["master", "compute"] = "master",
        with_grads: bool = False,
        rank0_only: bool = False,
        device: torch.device | str | None = None,
    ) -> AbstractContextManager[Any]:
        """Collective. Yield the user's module with whole parameters, and gradients if asked."""
        from anyshard._facade import summoning

        flags = {"writeback": writeback, "with_grads": with_grads, "rank0_only": rank0_only}
        return summoning.summon(self._view(), params, dtype, device, recurse=recurse, **flags)

    def state_dict(self, scope: StateScope = "full", *, include: Include = None) -> dict[str, Any]:
        """CPU copies under the plain model's keys. Collective, unless `scope` is "sharded"."""
        from anyshard._facade import state_dicts

        return state_dicts.state_dict(self._view(), scope, include)

    def load_state_dict(
        self, state: Mapping[str, Any] | None, *, strict: bool = True, from_rank0: bool = False
    ) -> LoadResult:
        """Collective. Load a state of any scope, after checking it on every rank."""
        from anyshard._facade import state_dicts

        return state_dicts.load_state_dict(self._view(), state, strict, from_rank0)

    def full_tensors(
        self,
        include: Include = None,
        *,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | None = None,
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Collective. Yield whole copies of the state's tensors one at a time; consume them all."""
        from anyshard._facade import state_dicts

        return state_dicts.full_tensors(self._view(), include, dtype, device)

    def close(self) -> None:
        """Free the engine now. A sharded module is unusable afterwards."""
        if self._part is not None:
            raise UnsupportedError("A submodule cannot be closed alone. Close its model's facade.")
        if not self._handle.closed and self._handle.root() is not None:
            session = self._handle.session()
            session.require_not_summoned("close")
            session.close()
            self._handle.closed = True

    def __repr__(self) -> str:
        return f"Facade(backend={self.backend!r})"
