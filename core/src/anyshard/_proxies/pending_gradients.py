"""A whole parameter's `.grad` may be unaveraged, scaled, or only an engine's zeros.

While any is, `nn.Parameter` has a `grad` property that puts this right before anyone sees it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import nn

from anyshard._patching import eager

RAW_GRAD: Any = torch._C.TensorBase.grad
_guards: dict[PendingGradients, Container[str]] = {}


class PendingGradients:
    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        before_read: Callable[[str], None],
        after_write: Callable[[str], None],
    ) -> None:
        self.names = {id(parameter): name for name, parameter in parameters.items()}
        self.before_read, self.after_write = before_read, after_write

    def guard(self, names: Container[str]) -> None:
        """`names` may shrink meanwhile."""
        if names:
            if not _guards:
                nn.Parameter.grad = property(_read, _write, RAW_GRAD.__delete__)  # type: ignore[assignment]
            _guards[self] = names

    def lift(self) -> None:
        if _guards.pop(self, None) is not None and not _guards:
            del nn.Parameter.grad


def _guard_of(parameter: nn.Parameter) -> tuple[PendingGradients | None, str]:
    for pending, names in list(_guards.items()):
        name = pending.names.get(id(parameter))
        if name is not None and name in names:
            return pending, name
    return None, ""


@eager
def _read(parameter: nn.Parameter) -> Any:
    pending, name = _guard_of(parameter)
    if pending is not None:
        pending.before_read(name)
    return RAW_GRAD.__get__(parameter)


def _write(parameter: nn.Parameter, value: torch.Tensor | None) -> None:
    pending, name = _guard_of(parameter)
    if pending is not None and value is not None:
        pending.before_read(name)
    RAW_GRAD.__set__(parameter, value)
    if pending is not None:
        pending.after_write(name)
