"""What a plugin hands to the core: its backends, a module it recognised, a bound optimizer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from anyshard._errors import ConfigError, listing

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist
    from torch import nn

    from anyshard._shards.names import Slot

API_VERSION = 1

FEATURES = ("dynamic", "joint_optimizer", "pipeline", "reduce_dtype", "tensor_plan")
TUNINGS = ("bucket_mb", "cpu_offload", "options", "reshard_after_forward", "units")


@attrs.frozen
class Backend:
    """A backend, described without importing its engine."""

    name: str
    api_version: int = attrs.field(kw_only=True)
    """The plugin API that it was written for, as a literal number."""
    hooks: object = attrs.field(default=None, kw_only=True)
    """Its hooks: an object, or the name of a module to import. Default: the entry-point module."""
    sharded: bool = attrs.field(default=False, kw_only=True)
    """Whether parameters are sharded at rest."""
    places_parameters: bool = attrs.field(default=False, kw_only=True)
    """Whether its `wrap` calls `Plan.place` itself, as a sharded backend's always does."""
    communicates: bool = attrs.field(default=True, kw_only=True)
    lacks: Mapping[str, str] = attrs.field(factory=dict, kw_only=True)
    """Features that the core must refuse, each with the reason."""
    ignores: Collection[str] = attrs.field(default=(), kw_only=True)
    """Tuning settings that mean nothing here. The core warns of them."""

    def __attrs_post_init__(self) -> None:
        for given, known in ((self.lacks, FEATURES), (self.ignores, TUNINGS)):
            if unknown := [name for name in given if name not in known]:
                raise ConfigError(
                    f"Backend {self.name!r} declares {listing(unknown)}; valid: {listing(known)}."
                )


@attrs.frozen(eq=False)
class Found:
    """A module that other code gave to an engine."""

    backend: str
    engine: nn.Module
    """The outermost module that the engine manages."""
    group: dist.ProcessGroup | None
    slots: Sequence[Sequence[Slot]] | None = None
    """The places of each parameter, if the engine has taken parameters out of their modules."""
    compute_dtype: torch.dtype | None = None
    hooks: Hashable = attrs.field(default=None, kw_only=True)
    """Hooks for such a module, if not the backend's own: a module's name, or a lasting object."""


@attrs.frozen(eq=False)
class Binding:
    """An optimizer that the engine runs. Each piece's state lives on one rank."""

    step: Callable[[], object]
    local: torch.optim.Optimizer
    """Has this rank's groups, and its state under each shard's `holder`."""
    groups: Sequence[Sequence[str]] | None = None
    """The parameter names in each group of `local`, if the engine has replaced the user's."""


class TrackerSink(Protocol):
    """Where a `Tracker` writes."""

    def log(self, metrics: Mapping[str, Any], step: int) -> None: ...

    def close(self) -> None: ...
