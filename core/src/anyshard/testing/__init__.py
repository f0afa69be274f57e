"""Tools for testing on real ranks: a launcher, a model check and the conformance suite."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from anyshard.testing._check import CheckResult as CheckResult
    from anyshard.testing._check import check as check
    from anyshard.testing._ranks import RankError as RankError
    from anyshard.testing._ranks import run_ranks as run_ranks
else:
    # Lazy, because every pytest run imports this package for its command-line option.
    _HOMES = {
        "CheckResult": "_check",
        "check": "_check",
        "RankError": "_ranks",
        "run_ranks": "_ranks",
    }
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'anyshard.testing' has no attribute {name!r}")
        return getattr(import_module(f"anyshard.testing.{_HOMES[name]}"), name)
