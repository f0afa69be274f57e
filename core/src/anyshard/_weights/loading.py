"""`load_weights`: each rank reads its own pieces from a file."""

from __future__ import annotations

import os
import warnings
from contextlib import ExitStack

import torch
from torch import nn

from anyshard._errors import CheckpointError, listing, require, require_flags
from anyshard._facade.registry import view_of
from anyshard._facade.view import ModelView
from anyshard._shards.pieces import LoadResult
from anyshard._storage.addresses import locate
from anyshard._storage.location import Location
from anyshard._weights import matching
from anyshard._weights.opening import open_weights
from anyshard._weights.sources import Source

_CALL = "load_weights"


def load_weights(
    model: nn.Module,
    path: str | os.PathLike[str],
    strict: bool = True,
    *,
    component: str | None = None,
) -> LoadResult:
    """Collective. Load a weights file, a folder of them, or a checkpoint.

    `component` picks from a diffusers pipeline's adapters, where several would fit the model.
    """
    require_flags(strict=strict)
    require(isinstance(component, str | None), "component", "a name such as 'unet'", component)
    return load_into(view_of(model), locate(path, "path"), strict, component=component)


def load_into(
    view: ModelView,
    path: Location,
    strict: bool,
    *,
    grows: bool = False,
    component: str | None = None,
) -> LoadResult:
    view.require_not_summoned(_CALL)
    view.all_stages.check_collective(_CALL)
    view.shards()
    with ExitStack() as stack:
        planned: list[Loading] = []

        def plan() -> None:
            source = open_weights(path, stack)
            source.component = component
            planned.append(Loading(view, source, strict, grows=grows))

        view.all_stages.agree(_CALL, plan, CheckpointError)
        return planned[0].apply(_CALL)


class Loading:
    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self, view: ModelView, source: Source, strict: bool = True, *, grows: bool = False
    ) -> None:
        """Plan and verify this rank's part. Nothing is communicated."""
        self._view, shards = view, view.state_shards()
        if blank := [name for name, shard in shards.items() if shard.data.is_meta]:
            raise CheckpointError(f"{blank[0]!r} is on the meta device. Use wrap(weights=PATH).")
        # PEFT and transformers walk the modules, and must not meet the engine's wrappers.
        with view.without_engine():
            match = matching.match(source, view.model, view.path, view.keys(), shards, grows=grows)
        if view.all_stages.size > view.peers.size:
            match = match._replace(unexpected=[])
        matching.require_fit(match, strict=strict)
        self.match, source = match, match.source
        source.verify([(key, shards[n].region) for n, keys in match.found.items() for key in keys])
        for name, (first, *others) in match.found.items():
            for key in others:
                pair = [source.load(each, shards[name].region) for each in (first, key)]
                pair = [piece.to(shards[name].data.dtype) for piece in pair]
                if not torch.allclose(pair[0], pair[1], rtol=0, atol=0, equal_nan=True):
                    raise CheckpointError(
                        f"{first!r} and {key!r} are tied in the model but differ in "
                        f"{source.path}. Build the model untied."
                    )

    @torch.inference_mode(False)
    def apply(self, call: str) -> LoadResult:
        """Collective."""
        view, match = self._view, self.match
        shards, modules = view.state_shards(), view.model.extra_states()

        def fill() -> None:
            match.source.read(
                (keys[0], shards[name].region, shards[name].data)
                for name, keys in match.found.items()
            )
            match.outcome.replace_buffers(view.model, view.device)

        def set_extra_states() -> None:
            for name, value in match.extras.items():
                modules[name].set_extra_state(value)

        with view.writing(call, match.found):
            view.all_stages.agree(call, fill, CheckpointError)
        view.all_stages.agree(call, set_extra_states, CheckpointError)
        lacking = [k for k, n in view.keys().items() if n in modules and n not in match.extras]
        if lacking and not match.source.is_adapter:
            warnings.warn(
                f"{match.source.path} lacks the extra state {listing(lacking, 4)}, which keeps its "
                "present value.",
                stacklevel=2,
            )
        return LoadResult(match.missing, match.unexpected)
