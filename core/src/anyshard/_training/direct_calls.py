"""Makes a call of the inner module, or of a part of it, run as a call of the wrapper does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

# Where `Module.__call__` looks first. Unlike a hook it can replace the call, and no copy has it.
_CALL = "_compiled_call_impl"

Route = Callable[..., Any]
"""Takes the module's own call, then the arguments."""


class DirectCalls:
    """Attributes that the modules have only while the model is at rest."""

    def __init__(self) -> None:
        self._routes: list[tuple[dict[str, Any], str, Callable[..., Any]]] = []
        self._compiled: dict[int, Any] = {}
        """What `Module.compile` had put in the place of a route."""
        self._suspensions = 0

    def add(self, module: nn.Module, route: Route) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            return route(self._compiled.get(id(call)) or module._call_impl, *args, **kwargs)

        self._routes.append((vars(module), _CALL, call))

    def add_copier(self, module: nn.Module, copier: Callable[[dict[int, Any]], Any]) -> None:
        self._routes.append((vars(module), "__deepcopy__", copier))

    def intercept(self) -> None:
        for attributes, name, route in self._routes:
            if attributes.get(name) is not None:
                self._compiled[id(route)] = attributes[name]
            attributes[name] = route

    def _release(self) -> None:
        for attributes, name, route in self._routes:
            compiled = self._compiled.pop(id(route), None)
            if attributes.get(name) is route:
                del attributes[name]
                if compiled is not None:
                    attributes[name] = compiled

    @contextmanager
    def suspended(self) -> Iterator[None]:
        if not self._suspensions:
            self._release()
        self._suspensions += 1
        try:
            yield
        finally:
            self._suspensions -= 1
            if not self._suspensions:
                self.intercept()

    def close(self) -> None:
        self._release()
        self._routes.clear()
