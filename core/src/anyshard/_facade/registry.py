"""Finds the facade of any module. Weak and by identity: it adds nothing to a module."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import cast

from torch import nn

from anyshard._distributed.peers import Peers
from anyshard._errors import BackendNotFoundError, ModuleFreedError, UnsupportedError, require
from anyshard._facade.facade import Facade
from anyshard._facade.handle import SessionHandle
from anyshard._facade.session import Session, StepState, layers
from anyshard._plugins.declarations import Found
from anyshard._plugins.defaults import SINGLE
from anyshard._plugins.discovery import catalog, find_backend, load_backend
from anyshard._plugins.known_plugins import KNOWN_PLUGINS
from anyshard._shards.names import inside_plain_wrapper

Detect = Callable[[nn.Module], Found | None]

_wrapped: dict[int, Facade] = {}
# Only keeps a plain module's step_state. Whether it is still plain is asked again on each use.
_plain: dict[int, Facade] = {}
_watchers: dict[int, weakref.ref[nn.Module]] = {}


def get_facade(module: nn.Module) -> Facade:
    """The facade of a module, whoever wrapped it. A plain module gets the backend `single`."""
    facade = _wrapped.get(id(module))
    if facade is not None and facade._handle.current:
        return facade
    require(isinstance(module, nn.Module), "module", "an nn.Module", type(module))
    if (inner := inside_plain_wrapper(module)) is not None:
        facade = get_facade(inner)
        if id(inner) in _wrapped:
            _put(_wrapped, module, facade)
        return facade
    _require_no_part_wrapped(module)
    for plugin in reversed(catalog().manager.hook.detect.get_hookimpls()):
        detect = cast(Detect, plugin.function)
        if (found := detect(module)) is not None:
            connect = partial(_connect_adopted, detect)
            register(
                found.engine, SessionHandle(found.engine, find_backend(found.backend), connect)
            )
            return _wrapped[id(module)]
    _require_plain(module)
    _wrapped.pop(id(module), None)
    facade = _plain.get(id(module))
    if facade is None or facade._handle.closed:
        facade = Facade._of(SessionHandle(module, SINGLE, _connect_plain))
        _put(_plain, module, facade)
    return facade


def set_facade(module: nn.Module, facade: Facade) -> None:
    """Make `get_facade(module)` return `facade`."""
    require(isinstance(module, nn.Module), "module", "an nn.Module", type(module))
    require(isinstance(facade, Facade), "facade", "an anyshard.Facade", facade)
    _put(_wrapped, module, facade)


def register(root: nn.Module, handle: SessionHandle, whole: tuple[nn.Module, ...] = ()) -> None:
    """Give `root`, `whole` and what they wrap one facade, and each submodule its own."""
    facade = Facade._of(handle)
    for module in root.modules():
        _put(_wrapped, module, Facade._of(handle, module))
    for start in (root, *whole):
        for module in layers(start):
            _put(_wrapped, module, facade)


def registered_handle(module: nn.Module) -> SessionHandle | None:
    facade = _wrapped.get(id(module))
    return None if facade is None else facade._handle


def _put(table: dict[int, Facade], module: nn.Module, facade: Facade) -> None:
    key = id(module)
    table[key] = facade
    if key not in _watchers:
        tables = (_wrapped, _plain, _watchers)
        _watchers[key] = weakref.ref(module, lambda _: [known.pop(key, None) for known in tables])


def _require_no_part_wrapped(module: nn.Module) -> None:
    for path, inner in module.named_modules():
        handle = registered_handle(inner)
        if handle is not None and handle.owned and handle.current:
            raise _holds_wrapped(path)


def _require_plain(module: nn.Module) -> None:
    seen: set[type] = set()
    for path, inner in module.named_modules():
        handle = registered_handle(inner)
        if handle is not None and handle.current and handle.backend.communicates:
            raise _holds_wrapped(path)
        marks: set[str] = set()
        for item in (inner, *inner._parameters.values()):
            if item is not inner and item is not None:
                marks.update(vars(item))
            if type(item) not in seen:
                seen.add(type(item))
                marks.update(kind.__name__ for kind in type(item).__mro__)
        for plugin in KNOWN_PLUGINS:
            if not marks.isdisjoint(plugin.marks):
                try:
                    find_backend(plugin.backends[0])
                except BackendNotFoundError as error:
                    raise BackendNotFoundError(f"This module is distributed. {error}") from error
                raise _holds_wrapped(path)


def _holds_wrapped(path: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path or 'This module'!r} is distributed, but no one backend owns the module as a whole. "
        "Use the facade of each wrapped part; prepare_optimizer takes a dict of them."
    )


def _connect_plain(root: nn.Module, step_state: StepState) -> Session:
    facade = get_facade(root)
    if facade is not _plain.get(id(root)):
        return facade._handle.session()
    return Session(*load_backend(SINGLE.name), root, Peers(), step_state)


def _connect_adopted(detect: Detect, root: nn.Module, step_state: StepState) -> Session:
    if (found := detect(root)) is None:
        raise ModuleFreedError("The engine of this module is gone. Build and wrap a new one.")
    backend, hooks = load_backend(found.backend)
    peers = Peers(found.group)
    return Session(
        backend, hooks, found.engine, peers, step_state, found.slots, found.compute_dtype
    )
