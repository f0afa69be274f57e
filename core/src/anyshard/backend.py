"""The API for backend authors: all that a plugin may import, beside the names in `anyshard`.

docs/writing-a-backend.md describes it; `anyshard.hookspecs` has the hooks.
"""

from anyshard._kernel.brackets import eager
from anyshard._kernel.declarations import Backend, Binding, Found, TrackerSink
from anyshard._kernel.names import ModelMap, Slot
from anyshard._kernel.patching import REMOVED, find_enclosing, hooks_suspended, replaced, shadowed
from anyshard._kernel.peers import Peers
from anyshard._kernel.plan import Plan
from anyshard._kernel.shards import Shard
from anyshard._kernel.units import Unit
from anyshard._kernel.watcher import BackwardWatcher, differentiable_tensors, in_backward, weakly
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
