"""Lets a recomputed forward see what the first run saw, and change nothing a second time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from anyshard._patching import replaced
from anyshard._shards.layouts import has_own_storage
from anyshard._shards.names import Slot
from anyshard._shards.quantized import is_quantized
from anyshard._training import libraries

Place = tuple[dict[str, Any], str, Any]
"""A table of a module's, a key in it, and the value from before the first run."""


class Replay:
    """For one module."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self.layer_index = module, libraries.layer_index(module)
        self.context: Callable[[], AbstractContextManager[object]] = nullcontext
        """Encloses each replay."""
        self._weights = [Slot(m, name) for m in module.modules() for name in m._parameters]
        self._not_state = {slot.attribute for slot in self._weights}
        self._edited: dict[bool, list[Slot]] = {}
        """The frozen weights that forward updates, in training mode and out of it."""

    def of(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Callable[..., Any]:
        """A function of the positional arguments, whose calls after the first are replays."""
        before: list[Place] | None = None
        trainable = {slot: slot.get().requires_grad for slot in self._weights if _is_plain(slot)}
        containers = {
            id(v): _copied(v) for v in (*args, *kwargs.values()) if type(v) in (list, dict)
        }

        def run(*given: Any) -> Any:
            nonlocal before
            if before is None:
                with self._noting_changes() as before:
                    return forward(*given, **kwargs)

            def as_before(value: Any) -> Any:
                return _copied(containers[id(value)]) if id(value) in containers else value

            given, named = libraries.without_caches(given, kwargs)
            with ExitStack() as stack:
                stack.enter_context(self.context())
                for slot, trained in trainable.items():
                    # It was frozen or thawed since, and autograd would save other tensors.
                    if (weight := slot.get()).requires_grad != trained:
                        as_it_was = weight.detach().requires_grad_(trained)
                        stack.enter_context(
                            replaced(slot.owner._parameters, slot.attribute, as_it_was)
                        )
                for table, key, value in before:
                    stack.enter_context(replaced(table, key, _cloned(value)))
                return forward(
                    *map(as_before, given), **{k: as_before(v) for k, v in named.items()}
                )

        return run

    @contextmanager
    def _noting_changes(self) -> Iterator[list[Place]]:
        modules, mode = list(self._module.modules()), self._module.training
        # torch counts no edit through `.data`, and none of BatchNorm's, so every buffer is kept.
        places: list[Place] = [
            (m._buffers, name, _cloned(buffer))
            for m in modules
            for name, buffer in m._buffers.items()
        ]
        places += [
            (vars(m), name, value)
            for m in modules
            for name, value in vars(m).items()
            if isinstance(value, bool | torch.Tensor | None) and self._is_state(name)
        ]
        # Frozen weights are too large for that. The first call shows which of them change.
        watched = self._edited.get(mode, self._weights)
        weights = {
            slot: _values(slot).clone()
            for slot in watched
            if _is_plain(slot) and not slot.get().requires_grad
        }
        yield places
        if mode not in self._edited:
            self._edited[mode] = [s for s, old in weights.items() if not _values(s).equal(old)]
        for slot in weights.keys() & self._edited[mode]:
            places += [
                (t, slot.attribute, weights[slot])
                for t in (slot.owner._parameters, vars(slot.owner))
            ]

    def _is_state(self, attribute: str) -> bool:
        return attribute not in self._not_state and not attribute.startswith("_compiled")


def _is_plain(slot: Slot) -> bool:
    weight = slot.get()
    if weight is None or has_own_storage(weight) or is_quantized(weight):
        return False
    return not torch.overrides.has_torch_function_unary(weight)


def _values(slot: Slot) -> torch.Tensor:
    values: torch.Tensor = slot.get().detach()
    return values


def _copied(container: Any) -> Any:
    """With the lists and dicts in it, and with the tensors that a block may add to in place."""
    if type(container) is dict:
        return {key: _copied(value) for key, value in container.items()}
    if type(container) is list:
        return [_copied(value) for value in container]
    return _cloned(container) if getattr(container, "ndim", None) == 0 else container


def _cloned(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or torch.overrides.has_torch_function_unary(value):
        return value
    return value.clone()
