"""The API for backend authors: all that a plugin may import, beside the names in `anyshard`.

docs/writing-a-backend.md describes it; `anyshard.hookspecs` has the hooks.
"""

from anyshard._distributed.peers import Peers
from anyshard._facade.around_forward import eager
from anyshard._facade.patching import REMOVED, find_enclosing, hooks_suspended, replaced, shadowed
from anyshard._plan.units import Unit
from anyshard._plugins.declarations import Backend, Binding, Found, TrackerSink
from anyshard._shards.names import ModelMap, Slot
from anyshard._shards.shard import Shard
from anyshard._training.plan import Plan
from anyshard._training.watcher import BackwardWatcher, differentiable_tensors, in_backward, weakly
from anyshard.hookspecs import hookimpl

__all__ = [
    "REMOVED",
    "Backend",
    "BackwardWatcher",
    "Binding",
    "Found",
    "ModelMap",
    "Peers",
    "Plan",
    "Shard",
    "Slot",
    "TrackerSink",
    "Unit",
    "differentiable_tensors",
    "eager",
    "find_enclosing",
    "hookimpl",
    "hooks_suspended",
    "in_backward",
    "replaced",
    "shadowed",
    "weakly",
]
