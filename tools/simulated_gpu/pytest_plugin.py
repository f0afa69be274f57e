"""Fails each test during which any of its processes had a race."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from simulated_gpu import races


def pytest_configure():
    from anyshard.testing import _ranks

    # Unlike real devices, these survive a fork, so the engines need be imported only once.
    _ranks._PRELOAD.append("anyshard.testing.conformance.preload")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with tempfile.TemporaryDirectory(prefix="races-") as folder:
        log = Path(folder, "races")
        with mock.patch.dict(os.environ, {races.LOG_VARIABLE: str(log)}):
            result = yield
        if found := races.summary(log):
            pytest.fail(found, pytrace=False)
    return result
