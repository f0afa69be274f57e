"""Finds plugins by entry point. A broken plugin fails only those who ask for it."""

from __future__ import annotations

import functools
import importlib
from collections import defaultdict
from importlib import metadata
from typing import Any

import attrs
import pluggy

from anyshard._errors import BackendNotFoundError, ConfigError, listing
from anyshard._plugins import defaults
from anyshard._plugins.declarations import API_VERSION, Backend
from anyshard._plugins.known_plugins import KNOWN_PLUGINS
from anyshard.hookspecs import BackendHooks, PluginHooks


@attrs.define
class Catalog:
    manager: pluggy.PluginManager
    claims: dict[str, list[tuple[str, Backend]]]
    """For each backend name, the plugins that declare it."""
    failures: dict[str, Exception]
    """By backend name if the plugin got as far as declaring it, else by entry-point name."""


@functools.cache
def catalog() -> Catalog:
    found = Catalog(_new_manager(), defaultdict(list), {})
    found.claims[defaults.SINGLE.name].append(("anyshard", defaults.SINGLE))
    for entry in sorted(metadata.entry_points(group="anyshard"), key=lambda e: (e.name, e.value)):
        _add_plugin(found, entry)
    return found


def _add_plugin(found: Catalog, entry: metadata.EntryPoint) -> None:
    source = entry.dist.name if entry.dist else entry.value
    declared: list[Backend] = []
    try:
        plugin = entry.load()
        trial = _new_manager()
        trial.register(plugin, source)
        declared = [backend for backends in trial.hook.backends() for backend in backends]
        for backend in declared:
            if backend.api_version != API_VERSION:
                raise ConfigError(
                    f"it speaks plugin API version {backend.api_version}, "
                    f"and this anyshard speaks version {API_VERSION}"
                )
        trial.check_pending()
        found.manager.register(plugin, f"{source}:{entry.name}")
    except Exception as error:
        known = [p.backends for p in KNOWN_PLUGINS if p.package == source]
        names = [backend.name for backend in declared] or (known[0] if known else [entry.name])
        found.failures.update(dict.fromkeys(names, _broken(source, error)))
        return
    for backend in declared:
        hooks = plugin if backend.hooks is None else backend.hooks
        found.claims[backend.name].append((source, attrs.evolve(backend, hooks=hooks)))


def find_backend(name: str) -> Backend:
    found = catalog()
    claims = found.claims.get(name, []) if isinstance(name, str) else []
    if len(claims) == 1:
        return claims[0][1]
    if claims:
        raise BackendNotFoundError(
            f"The backend {name!r} is claimed by {listing(source for source, _ in claims)}. "
            "Uninstall all but one of them."
        )
    if isinstance(name, str) and name in found.failures:
        failure = found.failures[name]
        raise BackendNotFoundError(f"The backend {name!r} is broken. {failure}") from failure
    for plugin in KNOWN_PLUGINS:
        if name in plugin.backends:
            raise BackendNotFoundError(f"The backend {name!r} is not installed. {plugin.remedy}")
    raise BackendNotFoundError(
        f"Unknown backend {name!r}. Installed backends: {', '.join(sorted(found.claims))}."
        + "".join(f" {failure}" for failure in dict.fromkeys(found.failures.values()))
    )


@functools.cache
def load_backend(name: str) -> tuple[Backend, Any]:
    """The declaration and the hooks to call. This imports the engine."""
    backend = find_backend(name)
    try:
        hooks = backend.hooks
        return backend, hook_relay(
            importlib.import_module(hooks) if isinstance(hooks, str) else hooks
        )
    except Exception as error:
        failure = _broken(catalog().claims[name][0][0], error)
        raise BackendNotFoundError(f"The backend {name!r} is broken. {failure}") from error


def hook_relay(implementations: object) -> Any:
    """One backend's hooks in front of the defaults."""
    manager = _new_manager()
    manager.register(defaults)
    manager.register(implementations)
    manager.check_pending()
    return manager.hook


def _new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("anyshard")
    manager.add_hookspecs(PluginHooks)
    manager.add_hookspecs(BackendHooks)
    return manager


def _broken(source: str, error: Exception) -> Exception:
    failure = BackendNotFoundError(
        f"The plugin {source} failed to load ({type(error).__name__}: {error}). "
        "Update, repair or uninstall it."
    )
    failure.__cause__ = error
    return failure


def survey() -> list[tuple[str, str, str]]:
    """Each backend's name, "ok", "broken" or "missing", and its package or what is wrong."""
    found, rows = catalog(), []
    installed = {*found.claims, *found.failures}
    for name in sorted(installed.union(*(plugin.backends for plugin in KNOWN_PLUGINS))):
        try:
            load_backend(name)
            rows.append((name, "ok", found.claims[name][0][0]))
        except BackendNotFoundError as error:
            rows.append((name, "broken" if name in installed else "missing", str(error)))
    return rows
