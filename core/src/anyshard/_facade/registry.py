"""Finds the facade of any module. Weak and by identity: it adds nothing to a module."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping
from functools import partial

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from anyshard._distributed.peers import Peers
from anyshard._errors import BackendNotFoundError, ModuleFreedError, UnsupportedError, require
from anyshard._facade.facade import Facade
from anyshard._facade.handle import SessionHandle
from anyshard._facade.session import Session, StepState, unwrap
from anyshard._facade.view import ModelView
from anyshard._plugins.defaults import SINGLE
from anyshard._plugins.discovery import catalog, find_backend, load_backend
from anyshard._plugins.known_plugins import plugin_that_marked
from anyshard._shards.names import inside_plain_wrapper, layers

# By `id`: a lookup in a WeakIdKeyDictionary takes twenty times as long as all of `get_facade`.
_wrapped: dict[int, Facade] = {}
# Only keeps a plain module's step state. Whether it is still plain is asked again on each use.
_plain: MutableMapping[nn.Module, Facade] = WeakIdKeyDictionary()


def get_facade(module: nn.Module) -> Facade:
    """The facade of a module, whoever wrapped it. A plain module gets the backend `single`."""
    facade = _wrapped.get(id(module))
    if facade is not None and facade._handle.current:
        return facade
    require(isinstance(module, nn.Module), "module", "an nn.Module", type(module))
    if (inner := inside_plain_wrapper(module)) is not None:
        facade = get_facade(inner)
        if id(inner) in _wrapped:
            _remember(module, facade)
        return facade
    _require_no_part_owned(module)
    if (found := catalog().hooks.detect(module=module)) is not None:
        connect = partial(_connect_found, found.backend)
        register(found.engine, SessionHandle(found.engine, find_backend(found.backend), connect))
        return _wrapped[id(module)]
    _require_plain(module)
    _wrapped.pop(id(module), None)
    if module not in _plain or _plain[module]._handle.closed:
        _plain[module] = Facade._of(SessionHandle(module, SINGLE, _connect_plain))
    return _plain[module]


def set_facade(module: nn.Module, facade: Facade) -> None:
    """Make `get_facade(module)` return `facade`."""
    require(isinstance(module, nn.Module), "module", "an nn.Module", type(module))
    require(isinstance(facade, Facade), "facade", "an anyshard.Facade", facade)
    _remember(module, facade)


def view_of(module: nn.Module) -> ModelView:
    return get_facade(module)._view()


def handle_of(module: nn.Module) -> SessionHandle:
    return get_facade(module)._handle


def registered_handle(module: nn.Module) -> SessionHandle | None:
    """Without asking any plugin."""
    facade = _wrapped.get(id(module))
    return None if facade is None else facade._handle


def register(root: nn.Module, handle: SessionHandle, whole: tuple[nn.Module, ...] = ()) -> None:
    """Give `root`, `whole` and what they wrap one facade, and each submodule its own."""
    facade = Facade._of(handle)
    for module in root.modules():
        _remember(module, Facade._of(handle, module))
    for start in (root, *whole):
        for module in layers(start, unwrap):
            _remember(module, facade)


def _remember(module: nn.Module, facade: Facade) -> None:
    if id(module) not in _wrapped:
        weakref.finalize(module, _wrapped.pop, id(module), None).atexit = False
    _wrapped[id(module)] = facade


def _require_no_part_owned(module: nn.Module) -> None:
    for path, inner in module.named_modules():
        handle = registered_handle(inner)
        if handle is not None and handle.owned and handle.current:
            raise _holds_wrapped(path)


def _require_plain(module: nn.Module) -> None:
    """No plugin has claimed the module, but a part may be wrapped, or its plugin be missing."""
    for path, inner in module.named_modules():
        handle = registered_handle(inner)
        if handle is not None and handle.current and handle.backend.communicates:
            raise _holds_wrapped(path)
        if (plugin := plugin_that_marked(inner)) is not None:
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
    if facade is not _plain.get(root):
        return facade._handle.session()
    return Session(*load_backend(SINGLE.name), root, Peers(), step_state)


def _connect_found(backend: str, root: nn.Module, step_state: StepState) -> Session:
    if (found := catalog().detect_again(root, backend)) is None:
        raise ModuleFreedError("The engine of this module is gone. Build and wrap a new one.")
    declared, hooks = load_backend(found.backend, found.hooks)
    return Session(declared, hooks, found.engine, Peers(found.group), step_state, found)
