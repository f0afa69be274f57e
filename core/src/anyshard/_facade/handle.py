"""Weak handles from a facade to its session."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from anyshard._errors import ModuleFreedError
from anyshard._facade.session import Session, StepState
from anyshard._plugins.declarations import Backend
from anyshard._plugins.defaults import SINGLE


class SessionHandle:
    """Shared by the facades of a module and its submodules. It keeps none of them alive."""

    def __init__(
        self,
        root: nn.Module,
        backend: Backend,
        connect: Callable[[Any, StepState], Session],
        *,
        owned: bool = False,
    ) -> None:
        self.root = weakref.ref(root)
        self.backend = backend
        self.owned = owned
        """Whether `wrap` made the root."""
        self.closed = False
        self._connect, self._step_state = connect, StepState()

    @property
    def current(self) -> bool:
        """False once an unsharded module is plain again. A sharded one never is."""
        return self.backend.sharded or not (self.closed or self.root() is None)

    def present_backend(self) -> Backend:
        """A module that was plain may have been wrapped since."""
        provisional = self.backend is SINGLE and self.current
        return self.session().backend if provisional else self.backend

    def module(self) -> nn.Module:
        root = self.root()
        if root is None or self.closed:
            raise ModuleFreedError(
                f"This {self.backend.name} module was "
                + ("closed." if self.closed else "freed: keep a reference to its wrapper.")
                + " Build and wrap a new one."
            )
        return root

    def session(self) -> Session:
        root = self.module()
        # While the engine stands aside it cannot be recognised again.
        if self._step_state.summoned is not None:
            return self._step_state.summoned.session
        return self._connect(root, self._step_state)
