"""Runs each case once per chosen backend."""

from __future__ import annotations

from typing import Any

import pytest

from anyshard._errors import BackendNotFoundError
from anyshard._plugins.discovery import catalog, find_backend


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "backend" not in metafunc.fixturenames:
        return
    names = metafunc.config.getoption("anyshard_backends", None) or sorted(catalog().claims)
    try:
        declared = [find_backend(name) for name in names]
    except BackendNotFoundError as error:
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
    applies = getattr(metafunc.function, "applies", lambda backend: True)
    cases = [backend.name for backend in declared if applies(backend)]
    metafunc.parametrize("backend", cases)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Puts each backend's cases together, so that they can share ranks, with the plain step first.

    A case that applies to none of the chosen backends is dropped: it is not a skipped one.
    """

    def backend_of(item: Any) -> Any:
        ours = hasattr(getattr(item, "function", None), "applies") and hasattr(item, "callspec")
        return item.callspec.params.get("backend", "") if ours else ""

    def place(item: pytest.Item) -> tuple[str, bool]:
        backend = backend_of(item)
        return backend, bool(backend) and item.path.name != "test_step.py"

    items[:] = sorted((item for item in items if isinstance(backend_of(item), str)), key=place)
