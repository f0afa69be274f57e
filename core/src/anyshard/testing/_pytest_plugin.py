"""Gives pytest the conformance suite's `--backend`."""

from __future__ import annotations

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(parser: pytest.Parser, args: list[str]) -> None:
    # Other projects have a --backend of their own, so it exists only when the suite is named.
    if any("anyshard.testing.conformance" in str(argument) for argument in args):
        parser.addoption(
            "--backend",
            action="append",
            dest="anyshard_backends",
            metavar="NAME",
            help="a backend to run the conformance suite on; may be repeated (default: all)",
        )
