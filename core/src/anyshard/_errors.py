"""The errors that anyshard raises, each also the builtin that fits, and checks of arguments."""

import numbers
from collections.abc import Iterable


class AnyshardError(Exception):
    """The base of every error below."""


class ConfigError(AnyshardError, ValueError):
    """An argument or setting is wrong."""


class BackendNotFoundError(AnyshardError, LookupError):
    """A backend is unknown, not installed, or failed to load."""


class UnsupportedError(AnyshardError, NotImplementedError):
    """The backend cannot do this and keep the numbers of a single process."""


class ModuleFreedError(AnyshardError, ReferenceError):
    """The module was closed or garbage-collected."""


class StateError(AnyshardError, RuntimeError, ValueError):
    """A state dict does not fit, or the call is not valid at this moment."""


class CheckpointError(AnyshardError, RuntimeError, OSError):
    """A checkpoint, export or weights file cannot be written or read."""


class CollectiveError(AnyshardError, RuntimeError):
    """The ranks did not make the same call."""


class HookError(AnyshardError, TypeError):
    """A plugin's hook returned something wrong."""


def listing(items: Iterable[object], limit: int = 8) -> str:
    """Quote the first few items for a message."""
    quoted = [repr(item) for item in items]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more


def require(holds: bool, setting: str, expected: str, value: object) -> None:
    """Raise the standard error for a bad argument."""
    if not holds:
        raise ConfigError(f"{setting} must be {expected}, not {value!r}.")


def require_count(setting: str, value: object, least: int = 1) -> None:
    holds = isinstance(value, int) and not isinstance(value, bool) and value >= least
    require(holds, setting, f"an integer of at least {least}", value)


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
