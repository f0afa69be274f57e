"""Runs each case once per chosen backend."""

from __future__ import annotations

import pytest

from anyshard._kernel.discovery import catalog, find_backend
from anyshard._kernel.errors import BackendNotFoundError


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
    """A case that applies to none of the chosen backends is not a skipped one."""

    def is_empty(item: pytest.Item) -> bool:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        ours = hasattr(getattr(item, "function", None), "applies")
        return ours and not isinstance(parameters.get("backend", ""), str)

    items[:] = [item for item in items if not is_empty(item)]
