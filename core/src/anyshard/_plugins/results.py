"""Checks what hooks return, so that a plugin's mistake is named where it is made."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import pluggy
import torch
from torch import nn

from anyshard._errors import HookError
from anyshard._plugins.declarations import Binding, Found
from anyshard._shards.names import ModelMap
from anyshard._shards.shard import Shard
from anyshard.hookspecs import hookimpl

_EXPECTED: dict[str, tuple[type, str]] = {
    "backends": (Iterable, "a list of Backend"),
    "detect": (Found, "a Found"),
    "unwrap": (nn.Module, "the module inside"),
    "trackers": (Mapping, "a dict of factories by kind"),
    "wrap": (nn.Module, "the module to call"),
    "shards": (Iterable, "a list of Shard"),
    "no_sync": (AbstractContextManager, "a context manager"),
    "gradients": (Mapping, "a dict of gradients by parameter name"),
    "clip": (torch.Tensor, "the norm as a tensor"),
    "state_dict": (Mapping, "a dict"),
    "summon": (AbstractContextManager, "a context manager"),
    "bind_optimizer": (Binding, "a Binding"),
}
# For these None is an answer. For the others it asks for the default, which a wrapper has had.
_OPTIONAL = ("detect", "unwrap", "bind_optimizer")
_COLLECTED = ("backends", "trackers")


def refuse(plugin: str, hook: str, expected: str, got: str) -> NoReturn:
    raise HookError(f"The hook {hook!r} of the plugin {plugin} must return {expected}, not {got}.")


def check_types(manager: pluggy.PluginManager, plugin: object) -> None:
    """Make each hook of a registered plugin check the type of its result."""
    for caller in manager.get_hookcallers(plugin) or ():
        for each in caller.get_hookimpls():
            # A wrapper of these gets, and returns, the list of all plugins' results.
            unchecked = each.hookwrapper or (each.wrapper and caller.name in _COLLECTED)
            if each.plugin is plugin and caller.name in _EXPECTED and not unchecked:
                each.function = _checking(each, caller.name)  # type: ignore[misc]


def _checking(implementation: pluggy.HookImpl, hook: str) -> Callable[..., Any]:
    function: Any = implementation.function
    kind, expected = _EXPECTED[hook]
    may_be_none = hook in _OPTIONAL or not implementation.wrapper

    def checked(result: Any) -> Any:
        if not (isinstance(result, kind) or (result is None and may_be_none)):
            refuse(implementation.plugin_name, hook, expected, reprlib.repr(result))
        return result

    def wrapper(*arguments: Any) -> Generator[None, Any, Any]:
        return checked((yield from function(*arguments)))

    return wrapper if implementation.wrapper else lambda *arguments: checked(function(*arguments))


class ShardChecks:
    """Wrappers around one backend's hooks, which check that its pieces fit the model."""

    def __init__(self, plugin: str) -> None:
        self._plugin = plugin

    @hookimpl(wrapper=True)
    def shards(self, model: ModelMap) -> Generator[None, Iterable[Shard], list[Shard]]:
        returned = yield
        shards, undescribed = list(returned), set(model.slots)
        for shard in shards:
            if not isinstance(shard, Shard):
                refuse(self._plugin, "shards", "a list of Shard", reprlib.repr(returned))
            if shard.name not in undescribed:
                refuse(self._plugin, "shards", "names in model.slots, once each", repr(shard.name))
            if not shard.region.lies_inside:
                got = f"{tuple(shard.data.shape)} at {shard.at} in {shard.name!r} of {shard.shape}"
                refuse(self._plugin, "shards", "pieces without padding", got)
            undescribed.remove(shard.name)
        return shards

    @hookimpl(wrapper=True)
    def gradients(self, model: ModelMap, shards: Sequence[Shard]) -> Generator[None, Any, Any]:
        pieces = {shard.name: shard.data for shard in shards}
        unmanaged = model.slots.keys() - pieces.keys()
        gradients = {n: g for n, g in (yield).items() if g is not None and n not in unmanaged}
        for name, gradient in gradients.items():
            if name not in pieces:
                refuse(self._plugin, "gradients", "the names of its shards", repr(name))
            shape, wanted = getattr(gradient, "shape", None), pieces[name].shape
            if shape != wanted and (shape is None or shape.numel() or wanted.numel()):
                expected = f"a tensor shaped like the piece of {name!r}, {tuple(wanted)}"
                got = f"a {type(gradient).__name__}" if shape is None else str(tuple(shape))
                refuse(self._plugin, "gradients", expected, got)
        return gradients
