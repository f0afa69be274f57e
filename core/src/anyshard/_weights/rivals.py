"""The weights that a folder has already, which a loader might prefer to an export or add to it."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Collection
from contextlib import suppress

from anyshard._errors import CheckpointError, listing
from anyshard._storage.location import Location
from anyshard._storage.safetensors_header import read_header
from anyshard._weights.packaging import ADAPTER, DIFFUSION, LORA, MODEL, PEFT_PREFIX
from anyshard._weights.side_files import CONFIG

ADAPTER_CONFIG = "adapter_config.json"
_ENDING = r"(-\d+-of-\d+)?\.(safetensors|bin)(\.index(\.\w+)?\.json)?"
_WHOLE_MODEL = re.compile(rf"({MODEL}|pytorch_model|{DIFFUSION})(\.\w+)?{_ENDING}")


def is_replaced(stem: str, name: str) -> bool:
    """Whether a file is of an earlier export, which one with this stem takes the place of."""
    # Earlier releases gave a diffusers model the other stem, which load_weights looks for first.
    stems = f"{MODEL}|{DIFFUSION}" if stem == DIFFUSION else stem
    return bool(re.fullmatch(rf"({stems})(-\d+-of-\d+)?\.safetensors(\.index\.json)?", name))


def check(
    directory: Location, stem: str, keys: Collection[str], files: Collection[str], *, merged: bool
) -> None:
    """`from_pretrained` adds an adapter in a folder to the weights there, merged or not."""
    names = directory.names()
    models = [name for name in names if _WHOLE_MODEL.fullmatch(name)]
    if stem in (ADAPTER, LORA):
        _warn_of_other_adapters(directory, names, stem)
    if stem == LORA:
        _warn_of_lost_components(directory / f"{LORA}.safetensors", keys)
        return
    if stem == ADAPTER:
        if ADAPTER_CONFIG in files and models and not _keeps_adapter_apart(directory):
            raise CheckpointError(
                f"{directory} has a whole model, in {listing(models, 2)}. If that is merged, a "
                "loader would apply the adapter twice. Export the adapter to a folder of its own."
            )
        return
    is_loadable = merged or CONFIG in files
    if ADAPTER_CONFIG in names and is_loadable and not _has_peft_names(keys):
        raise CheckpointError(
            f"{directory} has an adapter, which a loader would apply on top of this model: twice, "
            "if it is merged. Export to another folder, or remove the adapter's files."
        )
    if others := [name for name in models if not is_replaced(stem, name)]:
        warnings.warn(
            f"{directory} also has the weights {listing(others, 4)}, which the export leaves as "
            "they are. A loader that asks for their variant or format gets those.",
            stacklevel=2,
        )


def _warn_of_other_adapters(directory: Location, names: list[str], stem: str) -> None:
    """`load_lora_adapter` takes a `.bin` file first, and `load_weights` diffusers' file."""
    rivals = {f"{LORA}.safetensors", f"{LORA}.bin", f"{ADAPTER}.safetensors"}
    if others := sorted(rivals.intersection(names) - {f"{stem}.safetensors"}):
        warnings.warn(
            f"{directory} also has the adapter {listing(others)}, which a loader may take instead "
            "of this export. Remove it, or export to another folder.",
            stacklevel=2,
        )


def _warn_of_lost_components(file: Location, keys: Collection[str]) -> None:
    earlier: Collection[str] = ()
    with suppress(OSError):
        earlier = read_header(file).tensors if file.is_file() else ()
    before, now = ({key.partition(".")[0] for key in each} for each in (earlier, keys))
    if lost := sorted(before - now):
        warnings.warn(
            f"The export replaces {file}, which has adapters for {listing(lost)}. To have several "
            "in one file, export them together: export_adapter({'unet': unet, ...}, directory).",
            stacklevel=2,
        )


def _has_peft_names(keys: Collection[str]) -> bool:
    return any(key.startswith(PEFT_PREFIX) for key in keys)


def _keeps_adapter_apart(directory: Location) -> bool:
    """Whether the model there is an export of a PEFT model as it is, unmerged."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        for name in directory.names():
            if name in (f"{MODEL}.safetensors", f"{DIFFUSION}.safetensors"):
                return _has_peft_names(read_header(directory / name).tensors)
            if is_replaced(DIFFUSION, name) and name.endswith(".json"):
                return _has_peft_names(json.loads((directory / name).read_bytes())["weight_map"])
    return False
