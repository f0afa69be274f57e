"""A backend's hooks, called with the engine's own tensors in the modules in place of proxies."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from anyshard._proxies.slots import Slots
from anyshard.hookspecs import BackendHooks


class UncoveringHooks:
    def __init__(self, hooks: BackendHooks, slots: Slots) -> None:
        self._hooks, self._slots = hooks, slots
        # Backward uncovers as it reaches the model, and the nodes before that may need proxies.
        self.backward, self.no_sync = hooks.backward, hooks.no_sync

    def __getattr__(self, name: str) -> Any:
        def call(**arguments: Any) -> Any:
            with self._slots.uncovered():
                return getattr(self._hooks, name)(**arguments)

        return call

    @contextmanager
    def summon(self, engine: Any) -> Iterator[None]:
        stack = ExitStack()
        with self._slots.uncovered():
            stack.enter_context(self._hooks.summon(engine=engine))
        try:
            yield
        finally:
            with self._slots.uncovered():
                stack.close()
