"""Which backends work here, for `anyshard backends`."""

from __future__ import annotations

from anyshard._errors import BackendNotFoundError
from anyshard._plugins.discovery import catalog, load_backend
from anyshard._plugins.known_plugins import KNOWN_PLUGINS


def survey() -> list[tuple[str, str, str]]:
    """Each backend's name, "ok", "broken" or "missing", and its package or what is wrong."""
    found, rows = catalog(), []
    installed = {*found.claims, *found.failures}
    for name in sorted(installed.union(*(plugin.backends for plugin in KNOWN_PLUGINS))):
        try:
            load_backend(name)
            rows.append((name, "ok", found.claims[name][0].package))
        except BackendNotFoundError as error:
            rows.append((name, "broken" if name in installed else "missing", str(error)))
    return rows
