"""One training loop, any data-parallel engine, the numbers of a single process.

Each name is imported on first use, so `import anyshard` loads neither an engine nor a tool.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from anyshard._data.loader import prepare_dataloader as prepare_dataloader
    from anyshard._data.shares import prepare_dataset as prepare_dataset
    from anyshard._ema import EMA as EMA
    from anyshard._files.checkpointer import Checkpointer as Checkpointer
    from anyshard._files.exporting import export as export
    from anyshard._files.exporting import export_adapter as export_adapter
    from anyshard._files.weights import load_weights as load_weights
    from anyshard._kernel.config import ContextPlan as ContextPlan
    from anyshard._kernel.config import Precision as Precision
    from anyshard._kernel.config import SizePolicy as SizePolicy
    from anyshard._kernel.config import WrapConfig as WrapConfig
    from anyshard._kernel.errors import AnyshardError as AnyshardError
    from anyshard._kernel.errors import BackendNotFoundError as BackendNotFoundError
    from anyshard._kernel.errors import CheckpointError as CheckpointError
    from anyshard._kernel.errors import CollectiveError as CollectiveError
    from anyshard._kernel.errors import ConfigError as ConfigError
    from anyshard._kernel.errors import ModuleFreedError as ModuleFreedError
    from anyshard._kernel.errors import StateError as StateError
    from anyshard._kernel.errors import UnsupportedError as UnsupportedError
    from anyshard._kernel.facade import Facade as Facade
    from anyshard._kernel.optimizer import prepare_optimizer as prepare_optimizer
    from anyshard._kernel.registry import get_facade as get_facade
    from anyshard._kernel.registry import set_facade as set_facade
    from anyshard._kernel.units import mark_unit as mark_unit
    from anyshard._kernel.world import World as World
    from anyshard._kernel.world import init as init
    from anyshard._tracking import Tracker as Tracker
    from anyshard._wrap import wrap as wrap
    from anyshard.hookspecs import hookimpl as hookimpl

_EXPORTS = {
    "_data.loader": "prepare_dataloader",
    "_data.shares": "prepare_dataset",
    "_ema": "EMA",
    "_files.checkpointer": "Checkpointer",
    "_files.exporting": "export export_adapter",
    "_files.weights": "load_weights",
    "_kernel.config": "ContextPlan Precision SizePolicy WrapConfig",
    "_kernel.errors": "AnyshardError BackendNotFoundError CheckpointError CollectiveError "
    "ConfigError ModuleFreedError StateError UnsupportedError",
    "_kernel.facade": "Facade",
    "_kernel.optimizer": "prepare_optimizer",
    "_kernel.registry": "get_facade set_facade",
    "_kernel.units": "mark_unit",
    "_kernel.world": "World init",
    "_tracking": "Tracker",
    "_wrap": "wrap",
    "hookspecs": "hookimpl",
}
_HOMES = {name: home for home, names in _EXPORTS.items() for name in names.split()}

__version__ = "0.1.0"

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name in ("backend", "hookspecs", "testing"):
            return import_module(f"anyshard.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'anyshard' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"anyshard.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return __all__
