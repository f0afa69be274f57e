"""`export` and `export_adapter`: weights for other programs, streamed through the first rank."""

from __future__ import annotations

import collections
import math
import operator
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import attrs
import torch
from torch import nn

from anyshard._distributed import heartbeats
from anyshard._distributed.pacing import Pace
from anyshard._distributed.peers import BUCKET_BYTES
from anyshard._errors import (
    CheckpointError,
    CollectiveError,
    ConfigError,
    UnsupportedError,
    require,
    require_flags,
)
from anyshard._facade.registry import view_of
from anyshard._facade.view import ModelView
from anyshard._shards.dtypes import as_float_dtype
from anyshard._shards.gathering import Gathering
from anyshard._shards.names import Include, join, select
from anyshard._shards.pieces import CPU
from anyshard._shards.shard import Shard
from anyshard._storage import visibility
from anyshard._storage.addresses import locate
from anyshard._storage.location import Address, Location
from anyshard._weights import (
    adapters,
    holdings,
    hub_layout,
    lora_file,
    model_folder,
    packaging,
    production,
    side_files,
)
from anyshard._weights.adapters import AdapterFile
from anyshard._weights.holdings import Holdings
from anyshard._weights.hub_layout import Folder, Layout

_Reads = list[tuple[str, torch.dtype]]
_Views = Mapping[str, ModelView]
"""By what is put before their keys."""


def export(
    model: nn.Module,
    directory: str | os.PathLike[str],
    include: Include = None,
    dtype: torch.dtype | str | None = None,
    max_shard_size: str | int = "5GB",
    *,
    tokenizer: Any = None,
    merge: bool = False,
) -> Address:
    """Collective. Write the folder that the model's library would, and return the directory.

    `tokenizer`, or a processor, is saved with it. `merge` merges PEFT's active adapters into what
    is written, and leaves the model as it is.
    """
    require_flags(merge=merge)
    view, limit, cast = view_of(model), hub_layout.parse_size(max_shard_size), as_float_dtype(dtype)
    if include is None and not merge and model_folder.has_adapter_names(view.root, view.keys()):
        warnings.warn(
            "This export has PEFT's key names, which load_weights reads but from_pretrained does "
            "not. Pass merge=True, or use export_adapter for the adapter.",
            stacklevel=2,
        )

    def plan(held: Holdings) -> Folder:
        can_save = tokenizer is None or hasattr(tokenizer, "save_pretrained")
        require(can_save, "tokenizer", "a tokenizer or a processor", tokenizer)
        folder = model_folder.plan(view, held, include, cast, merge=bool(merge))
        if tokenizer is None or view.all_stages.rank:
            return folder
        return folder._replace(
            files=side_files.written_by(tokenizer.save_pretrained) | folder.files
        )

    return _export("export", f"{cast}, {limit}, {bool(merge)}", {"": view}, directory, plan, limit)


def export_adapter(
    model: nn.Module | Mapping[str, nn.Module],
    directory: str | os.PathLike[str],
    include: Include = None,
    *,
    dtype: torch.dtype | str | None = None,
) -> Address:
    """Collective. Write a model's adapter for its library, or what `include` picks of any model.

    A dict names the components of a diffusers pipeline, whose adapters go into one file.
    """
    views, file = _adapter_file(model, include)
    cast = as_float_dtype(dtype)

    def plan(held: Holdings) -> Folder:
        every = file.keys
        for view in filter(_is_staged, views.values()):
            # Every rank gets here, since `held` was agreed on before.
            stages = view.all_stages.exchange(None if view.peers.rank else every, "export_adapter")
            every = {name: key for stage in filter(None, stages) for name, key in stage.items()}
        picked, held = select({key: key for key in every.values()}, include), held.cast(cast)
        chosen = {name: key for name, key in every.items() if key in picked}
        tensors = {name: held.tensors[key] for name, key in chosen.items() if key in held.tensors}
        extra = adapters.extra_state_by_saved_key(chosen, held.extra)
        return Folder(file.stem, tensors, extra, file.files, metadata=file.metadata)

    arguments = ", ".join(str(each) for each in (*views, cast) if each)
    return _export("export_adapter", arguments, views, directory, plan, math.inf)


def _adapter_file(
    model: nn.Module | Mapping[str, nn.Module], include: Include
) -> tuple[_Views, AdapterFile]:
    if isinstance(model, Mapping):
        require(bool(model), "model", "a module, or a dict of at least one", model)
        views = {name: view_of(module) for name, module in model.items()}
        for name, view in views.items():
            is_name = isinstance(name, str) and name.isidentifier()
            require(is_name, "A component's name", "the pipeline's, such as 'unet'", name)
            if not packaging.has_adapters(view.root):
                raise ConfigError(f"{name!r} has no adapter. Leave it out, or call add_adapter.")
        return views, lora_file.plan(views)
    view = view_of(model)
    has_added = packaging.has_added_adapters(view.root)
    if include is None and lora_file.is_default_for(view.root):
        views = {lora_file.component_of(view.root): view}
        return views, lora_file.plan(views)
    if packaging.is_peft(view.root) or (has_added and include is None):
        return {"": view}, adapters.plan(view)
    if include is None:
        raise ConfigError(
            "This is not a PEFT model, nor has it had add_adapter. Say what its adapter is: "
            "include=r'lora_'."
        )
    if has_added:
        warnings.warn(
            "With include, the export has the model's own keys and no rank or alpha, so only "
            "load_weights reads it. Leave include out for the loaders of the model's library.",
            stacklevel=3,
        )
    keys = {key: key for key in view.keys()}  # noqa: SIM118
    return {"": view}, AdapterFile(packaging.ADAPTER, keys, {}, {})


def _widest(views: _Views) -> ModelView:
    """The one whose ranks export. A plain model beside it is taken from the first of them."""
    widest = max(views.values(), key=lambda view: view.all_stages.size)
    for name, view in views.items():
        if view.all_stages.size > 1 and view.all_stages.ranks != widest.all_stages.ranks:
            raise UnsupportedError(
                f"{name!r} lies on other ranks than the rest. Export it to a folder of its own."
            )
    return widest


def _is_staged(view: ModelView) -> bool:
    return view.all_stages.size > view.peers.size


def _export(
    call: str,
    arguments: str,
    views: _Views,
    directory: str | os.PathLike[str],
    plan: Callable[[Holdings], Folder],
    limit: float,
) -> Address:
    path, peers = locate(directory, "directory"), _widest(views).all_stages
    peers.check_collective(f"{call}({arguments})")
    staged = {
        n: holdings.of_all_stages(view, call) for n, view in views.items() if _is_staged(view)
    }
    layouts: list[Layout] = []

    def prepare() -> _Reads | None:
        # On every rank, since a module's own code runs here, and may communicate.
        held = {name: staged.get(name) or holdings.of_view(view) for name, view in views.items()}
        folder = plan(held.get("") or holdings.of_several(held))
        if not (folder.tensors or folder.extra):
            raise ConfigError(f"{call} would write no tensor. Check the model, and `include`.")
        if peers.rank:
            return None
        layouts.append(layout := Layout(folder, limit))
        layout.check(path)
        return [(read.name, read.spec.dtype) for read in production.reads(layout.tensors)]

    with heartbeats.naming_the_gone(peers.group):
        reads, pace = peers.agree(call, prepare, CheckpointError)[0] or [], Pace(peers, call)
        tensors = _gathered(views, call, reads, int(min(BUCKET_BYTES, limit / 4)), pace)
        outcome: Future[visibility.Stamps | None] = Future()
        with pace.busy():
            if peers.rank:
                outcome.set_result(None)
                collections.deque(tensors, maxlen=0)
            else:
                _write(layouts[0], tensors, path, outcome, is_alone=peers.size == 1)
        stamps = peers.agree(call, outcome.result, CheckpointError)[0]
    if peers.rank and stamps:
        visibility.expect(path, stamps)
    return path.address


def _write(
    layout: Layout,
    tensors: Iterator[torch.Tensor],
    path: Location,
    outcome: Future[visibility.Stamps | None],
    *,
    is_alone: bool,
) -> None:
    """A failure is kept in `outcome`, to be raised once the other ranks have stopped sending."""
    try:
        names = layout.write(path, lambda _: next(tensors), keep_equal=is_alone)
        outcome.set_result(None if is_alone else visibility.stamps(path, names))
    except CollectiveError:
        raise
    except Exception as error:
        outcome.set_exception(error)


def _gathered(
    views: _Views, call: str, reads: _Reads, bucket_bytes: int, pace: Pace
) -> Iterator[torch.Tensor]:
    """Collective. Whole tensors on the first rank, in the order of `reads`."""
    widest, shards = _widest(views), dict[str, Shard]()
    for path, view in views.items():
        if view.all_stages.size > 1 or widest.all_stages.rank == 0:
            own, names = view.state_shards(), view.keys()
            shards |= {join(path, key): own[name] for key, name in names.items() if name in own}
    dtypes: dict[str, torch.dtype] = {}
    mine = []
    for index, (key, dtype) in enumerate(reads):
        label = f"{key} ({index})" if key in dtypes else key
        dtypes[label] = dtype
        if key in shards:
            mine.append(attrs.evolve(shards[key], name=label))
    gathering = Gathering(
        mine,
        widest.all_stages,
        call,
        via=widest.device,
        device=CPU,
        dtype=dtypes.get,
        everywhere=False,
        bucket_bytes=bucket_bytes,
        turn=pace.turn,
    )
    # They would come one pipeline stage after another.
    gathering.wholes = {label: gathering.wholes[label] for label in dtypes}
    return map(operator.itemgetter(1), gathering)
