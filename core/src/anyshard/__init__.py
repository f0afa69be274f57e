"""One training loop, any data-parallel engine, the numbers of a single process.

Each name is imported on first use, so `import anyshard` loads neither an engine nor a tool.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from anyshard._checkpoint.checkpointer import Checkpointer as Checkpointer
    from anyshard._data.loader import prepare_dataloader as prepare_dataloader
    from anyshard._data.shares import prepare_dataset as prepare_dataset
    from anyshard._distributed.world import World as World
    from anyshard._distributed.world import init as init
    from anyshard._ema.average import EMA as EMA
    from anyshard._errors import AnyshardError as AnyshardError
    from anyshard._errors import BackendNotFoundError as BackendNotFoundError
    from anyshard._errors import CheckpointError as CheckpointError
    from anyshard._errors import CollectiveError as CollectiveError
    from anyshard._errors import ConfigError as ConfigError
    from anyshard._errors import ModuleFreedError as ModuleFreedError
    from anyshard._errors import StateError as StateError
    from anyshard._errors import UnsupportedError as UnsupportedError
    from anyshard._facade.facade import Facade as Facade
    from anyshard._facade.registry import get_facade as get_facade
    from anyshard._facade.registry import set_facade as set_facade
    from anyshard._memory.estimating import estimate_memory as estimate_memory
    from anyshard._memory.jobs import MemoryEstimate as MemoryEstimate
    from anyshard._optim.optimizer import prepare_optimizer as prepare_optimizer
    from anyshard._plan.config import ContextPlan as ContextPlan
    from anyshard._plan.config import Precision as Precision
    from anyshard._plan.config import SizePolicy as SizePolicy
    from anyshard._plan.config import WrapConfig as WrapConfig
    from anyshard._plan.units import mark_unit as mark_unit
    from anyshard._tracking.media import Image as Image
    from anyshard._tracking.media import Video as Video
    from anyshard._tracking.tracker import Tracker as Tracker
    from anyshard._weights.exporting import export as export
    from anyshard._weights.exporting import export_adapter as export_adapter
    from anyshard._weights.loading import load_weights as load_weights
    from anyshard._wrap.wrap import wrap as wrap
    from anyshard.hookspecs import hookimpl as hookimpl

_EXPORTS = {
    "_data.loader": "prepare_dataloader",
    "_data.shares": "prepare_dataset",
    "_ema.average": "EMA",
    "_checkpoint.checkpointer": "Checkpointer",
    "_weights.exporting": "export export_adapter",
    "_weights.loading": "load_weights",
    "_plan.config": "ContextPlan Precision SizePolicy WrapConfig",
    "_errors": "AnyshardError BackendNotFoundError CheckpointError CollectiveError "
    "ConfigError ModuleFreedError StateError UnsupportedError",
    "_facade.facade": "Facade",
    "_memory.estimating": "estimate_memory",
    "_memory.jobs": "MemoryEstimate",
    "_optim.optimizer": "prepare_optimizer",
    "_facade.registry": "get_facade set_facade",
    "_plan.units": "mark_unit",
    "_distributed.world": "World init",
    "_tracking.media": "Image Video",
    "_tracking.tracker": "Tracker",
    "_wrap.wrap": "wrap",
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
