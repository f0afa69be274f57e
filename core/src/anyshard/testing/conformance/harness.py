"""Turns a function that runs on each rank into a pytest test."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import pytest
import torch

from anyshard._distributed.world import active_world
from anyshard._errors import HookError, UnsupportedError
from anyshard._plugins.declarations import Backend
from anyshard._plugins.discovery import find_backend
from anyshard.testing._ranks import RankError
from anyshard.testing.conformance.kept_ranks import KeptRanks

DEVICE = os.environ.get("ANYSHARD_TEST_DEVICE", "cpu")
MOST_RANKS = float(os.environ.get("ANYSHARD_TEST_MAX_RANKS", "inf"))
Case = Callable[..., None]


def on_ranks(
    size: int = 2,
    *,
    hooks: str = "",
    needs: str | None = None,
    applies: Callable[[Backend], bool] = lambda backend: True,
) -> Callable[[Case], Case]:
    """Run the case on `size` ranks, or on one if the backend never communicates.

    `hooks` are named on failure. A backend that lacks the feature in `needs` must refuse the case.
    A parameter called `ranks` overrides `size`.
    """

    def decorate(case: Case) -> Case:
        @functools.wraps(case)
        def test(**arguments: Any) -> None:
            name = arguments.get("backend")
            backend = find_backend(name) if name else None
            count = arguments.get("ranks", size) if backend is None or backend.communicates else 1
            if count > MOST_RANKS:
                pytest.skip(f"needs {count} ranks")
            lacks = backend is not None and needs in backend.lacks
            call = (case.__module__, case.__name__, arguments, needs if lacks else None)
            try:
                _kept_ranks().run(name, count, _run_case, *call)
            except RankError as error:
                hint = f"Look at these hooks of the backend {name!r}: {hooks}.\n"
                if not hooks or HookError.__name__ in str(error):
                    hint = ""
                raise pytest.fail.Exception(f"{hint}{error}", pytrace=False) from None

        vars(test)["applies"] = applies
        return test

    return decorate


two_and_three = pytest.mark.parametrize("ranks", [2, 3])


def communicating(backend: Backend) -> bool:
    return backend.communicates


def slow_imports() -> list[str]:
    # An engine may touch CUDA as it is imported, which a forked rank could not use.
    engines = [f"{__package__}.preload"] if DEVICE == "cpu" else []
    files = [
        "anyshard._checkpoint.checkpointer",
        "anyshard._weights.exporting",
        "anyshard._weights.loading",
    ]
    return [__name__, f"{__package__}.twin", *files, *engines]


@functools.cache
def _kept_ranks() -> KeptRanks:
    return KeptRanks(slow_imports(), DEVICE)


def _run_case(module: str, name: str, arguments: dict[str, Any], lacking: str | None) -> None:
    case = getattr(importlib.import_module(module), name).__wrapped__
    outcome = nullcontext() if lacking is None else pytest.raises(UnsupportedError, match=lacking)
    with warnings.catch_warnings(), outcome:
        warnings.filterwarnings("ignore", ".*no effect on the backend|.*on the whole model")
        case(**arguments)
    if (world := active_world()) is not None:
        world.close()
    # Past its limit of recompilations, torch would run later cases uncompiled.
    torch.compiler.reset()


@contextmanager
def right_or_refused(kind: type[Exception] = UnsupportedError) -> Iterator[None]:
    """The block checks the numbers; a `kind` raised on the way is allowed too."""
    try:
        yield
    except kind as error:
        assert len(str(error).split()) > 8, f"The refusal gives no remedy: {error}"


def offload_may_be_refused() -> AbstractContextManager[None]:
    """On the CPU there is nothing to offload from."""
    return right_or_refused() if DEVICE == "cpu" else nullcontext()
