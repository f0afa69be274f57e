"""`anyshard export`: a checkpoint's model as an export, with no model code and no process group."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from anyshard._checkpoint.metadata import chosen_model, read_metadata
from anyshard._checkpoint.reader import Reader
from anyshard._errors import AnyshardError, CheckpointError, listing
from anyshard._shards.names import select
from anyshard._storage.location import Location
from anyshard._storage.ranges import DamagedError
from anyshard._weights import adapters, model_folder, packaging, production, side_files
from anyshard._weights.hub_layout import Folder, Layout
from anyshard._weights.production import Planned
from anyshard._weights.recipes import Recipe

# Names in a checkpoint must not choose where files go.
_ADAPTERS = (packaging.ADAPTER, packaging.LORA)
_STEMS = (packaging.MODEL, packaging.DIFFUSION, *_ADAPTERS)
_FILES = (side_files.CONFIG, side_files.GENERATION_CONFIG, adapters.CONFIG)


def export(
    reader: Reader,
    directory: Location,
    progress: Callable[[int, int], None],
    *,
    model: str | None,
    include: str | None,
    dtype: torch.dtype | None,
    max_bytes: int,
) -> int:
    """Give the number of tensors written. `progress` is told the bytes just read, and the total."""
    metadata = read_metadata(reader)["models"]
    title = chosen_model(metadata, model, reader.folder)
    try:
        folder = folder_of(reader, title, metadata[title], include, dtype)
    except AnyshardError:
        raise
    except Exception as error:
        raise DamagedError(
            f"What {reader.folder} says of exporting {title!r} is malformed: {error!r}."
        ) from error
    if not folder.tensors:
        raise CheckpointError(f"The model {title!r} in {reader.folder} has no tensors.")
    layout = Layout(folder, math.inf if folder.stem in _ADAPTERS else max_bytes)
    reads = production.reads(layout.tensors)
    total = sum(read.spec.nbytes for read in reads)

    def load(read: Planned) -> torch.Tensor:
        progress(read.spec.nbytes, total)
        return reader.load(("models", title, read.name), read.spec.dtype)

    layout.check(directory)
    layout.write(directory, load)
    return len(layout.tensors)


def folder_of(
    reader: Reader,
    title: str,
    entry: Mapping[str, Any],
    include: str | None,
    dtype: torch.dtype | None,
) -> Folder:
    described = entry["export"]
    if entry["omitted"] and include is None:
        described = described.get("adapter", described)
    renamed = {key: name for name, key in described.get("extra", {}).items()}
    extra_keys = {renamed.get(key, key): key for key in entry["extra"]}
    chosen = select(described["keys"] | extra_keys, include)

    tensors, absent = {}, set()
    omitted, quantized = set(entry["omitted"]), set(described.get("quantized", ()))
    for name, key in described["keys"].items():
        stored = entry["aliases"].get(key, key)
        if stored in omitted:
            absent.add(name)
        else:
            planned = Planned(reader.manifest.tensors["models", title, stored].spec, stored)
            tensors[name] = planned if key in quantized else planned.cast(dtype)
    recipes = _recipes(described, reader)
    needed = set(chosen).union(
        *(c.inputs for recipe in recipes for c in recipe.conversions if c.inputs.keys() & chosen)
    )
    if lacking := sorted(absent & needed):
        raise CheckpointError(
            f"{reader.folder} is trainable-only, and lacks {listing(lacking, 4)}. "
            "Pick what it has with --include."
        )
    tensors = _converted(recipes, tensors, chosen)

    files = {name: text.encode() for name, text in described["files"].items() if name in _FILES}
    named = dtype if described.get("library") else model_folder.commonest_float(tensors)
    picked = {name: key for name, key in extra_keys.items() if name in chosen}
    extra = adapters.extra_state_by_saved_key(picked, entry["extra"])
    files = side_files.with_dtype(files, named)
    metadata = {str(key): str(text) for key, text in described.get("metadata", {}).items()}
    parameters = described.get("parameters")
    return Folder(_stem(described), tensors, extra, files, parameters, metadata=metadata)


def _stem(described: Mapping[str, Any]) -> str:
    # Earlier releases did not tell a diffusers model from any other, but its config does.
    config = json.loads(described["files"].get(side_files.CONFIG, "{}"))
    if "library" not in described and {"_diffusers_version", "_use_default_values"} & config.keys():
        return packaging.DIFFUSION
    return described["stem"] if described["stem"] in _STEMS else packaging.MODEL


def _recipes(described: Mapping[str, Any], reader: Reader) -> list[Recipe]:
    """One for each pipeline stage; none if the tensors are written as they are."""
    if "recipes" not in described:
        return []
    recipes = [Recipe.from_text(text) for text in described["recipes"].values()]
    if {key for recipe in recipes for key in recipe.keys} == described["keys"].keys():
        return recipes
    warnings.warn(
        f"{reader.folder} does not say how transformers saves this model, so its tensors are "
        "written as they were in memory. For the library's own folder, call anyshard.export.",
        stacklevel=2,
    )
    return []


def _converted(
    recipes: list[Recipe], tensors: dict[str, Planned], chosen: Collection[str]
) -> dict[str, Planned]:
    if not recipes:
        return {name: planned for name, planned in tensors.items() if name in chosen}
    return {
        n: planned for recipe in recipes for n, planned in recipe.apply(tensors, chosen).items()
    }
