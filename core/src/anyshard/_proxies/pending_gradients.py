"""A whole parameter's `.grad` may be unaveraged, scaled, or only an engine's zeros.

While it is, the parameter has a `grad` property that puts this right before anyone sees it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from anyshard._patching import eager
from anyshard._proxies.classes import extend, restore

_GRAD: Any = torch._C.TensorBase.grad
_guarded: dict[int, tuple[PendingGradients, str]] = {}


class PendingGradients:
    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        before_read: Callable[[str], None],
        after_write: Callable[[str], None],
    ) -> None:
        self.parameters, self.before_read, self.after_write = parameters, before_read, after_write
        self._names: set[str] = set()

    def guard(self, names: Iterable[str]) -> None:
        for name in set(names) - self._names:
            self._names.add(name)
            _guarded[id(self.parameters[name])] = self, name
            extend(self.parameters[name], _Pending)

    def lift(self, names: Iterable[str] | None = None) -> None:
        for name in list(self._names) if names is None else self._names.intersection(names):
            self._names.remove(name)
            del _guarded[id(self.parameters[name])]
            restore(self.parameters[name])


class _Pending(torch.Tensor):
    @property
    @eager
    def grad(self) -> torch.Tensor | None:
        pending, name = _guarded[id(self)]
        pending.before_read(name)
        return _GRAD.__get__(self)  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        pending, name = _guarded[id(self)]
        if value is not None:
            pending.before_read(name)
        _GRAD.__set__(self, value)
        pending.after_write(name)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        pending, name = _guarded[id(self)]
        pending.lift([name])
        try:
            return copy.deepcopy(self, memo)
        finally:
            pending.guard([name])
