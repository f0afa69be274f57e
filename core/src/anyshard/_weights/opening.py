"""Opens weights in the forms that people have them. No file is ever unpickled unsafely."""

from __future__ import annotations

import base64
import json
import pickle
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import torch

from anyshard._checkpoint import folders, objects
from anyshard._checkpoint.metadata import only_model, read_metadata
from anyshard._checkpoint.reader import Reader
from anyshard._errors import CheckpointError, listing
from anyshard._foreign.archives import open_archive
from anyshard._foreign.values import tensors_and_extras
from anyshard._foreign.weights import weights_at
from anyshard._shards.own_loading import is_from_torch
from anyshard._shards.regions import Region
from anyshard._storage import visibility
from anyshard._storage.location import Location
from anyshard._storage.ranges import Ranges, Stored
from anyshard._storage.safetensors_header import read_header
from anyshard._weights import adapters, lora_file, packaging
from anyshard._weights.hub_layout import EXTRA_STATE
from anyshard._weights.sources import Read, Source

_ENTRIES = [
    f"{name}{index}"
    for name in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
        "pytorch_lora_weights.safetensors",
        "adapter_model.safetensors",
        "pytorch_lora_weights.bin",
        "adapter_model.bin",
    )
    for index in ("", ".index.json")
]
_ADAPTERS = (f"{packaging.ADAPTER}.", f"{packaging.LORA}.")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_NESTS = ("model", "state_dict", "model_state_dict", "module")


class _File(NamedTuple):
    tensors: Mapping[str, Any]
    extras: Mapping[str, Any]
    is_torchs: bool = False
    lora_configs: str | None = None


class CheckpointSource(Source):
    """One model of one of our checkpoints."""

    def __init__(self, reader: Reader, title: str, entry: Mapping[str, Any]) -> None:
        super().__init__(reader.folder, reader.ranges, {}, entry["extra"])
        self._reader = reader
        self._keys = {k: ("models", title, k) for (k,) in reader.manifest.under("models", title)}
        aliases = entry["aliases"].items()
        self._keys |= {key: self._keys[kept] for key, kept in aliases if kept in self._keys}
        for key, full in self._keys.items():
            self.shapes[key], self.dtypes[key] = reader.manifest.tensors[full].spec
        self.adapter_config = entry["export"]["files"].get(adapters.CONFIG)
        if added := entry["export"].get("adapter"):
            self.adapter_config, self.adapter_name = added["config"], added["name"]
        if entry["omitted"]:
            self.hint = " The checkpoint is trainable-only, so it lacks the frozen tensors."

    def verify(self, wanted: list[tuple[str, Region]]) -> None:
        self._reader.verify(self._reader.plan(self._keys[key], region) for key, region in wanted)

    def read(self, reads: Iterable[Read]) -> None:
        self.ranges.read((self._reader.plan(self._keys[k], part), out) for k, part, out in reads)


def find_checkpoint(path: Location) -> Location | None:
    """Our checkpoint that `path` stands for, unless weights of its own lie there."""
    if not folders.is_checkpoint(path) and not set(path.names()).isdisjoint(_ENTRIES):
        return None
    return folders.find_checkpoint(path)


def open_weights(path: Location, stack: ExitStack) -> Source:
    visibility.refresh(path)
    visibility.await_expected(path)
    if (checkpoint := find_checkpoint(path)) is not None:
        reader = stack.enter_context(Reader(checkpoint))
        models = read_metadata(reader)["models"]
        title = only_model(models, checkpoint, "Load it with Checkpointer(models={NAME: model}).")
        return CheckpointSource(reader, title, models[title])
    ranges, names = stack.enter_context(Ranges()), path.names()
    if entries := [name for name in _ENTRIES if name in names]:
        _warn_of_rivals(path, entries, names)
        entry = path / entries[0]
    elif (foreign := weights_at(path)) is not None:
        return Source(path, ranges, *foreign)
    else:
        entry = path if path.is_file() else _only_file(path, names)
    found = [_open_file(f) for f in (_indexed_files(entry) if entry.suffix == ".json" else [entry])]
    tensors = {key: value for each in found for key, value in each.tensors.items()}
    source = Source(
        entry, ranges, tensors, {k: v for each in found for k, v in each.extras.items()}
    )
    source.is_torchs = any(each.is_torchs for each in found)
    source.is_adapter = entry.name.startswith(_ADAPTERS)
    source.lora_configs = next((each.lora_configs for each in found), None)
    config = entry.parent / adapters.CONFIG
    if entry.name.startswith(f"{packaging.ADAPTER}.") and config.is_file():
        source.adapter_config = config.read_bytes()
    return source


def _open_file(file: Location) -> _File:
    start = bytes(file.read(0, 64))
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if start[8:9] != b"{" and file.suffix != ".safetensors":
        return _unpickled(file, start)
    tensors, metadata = read_header(file)
    found = _File(tensors, {}, lora_configs=metadata.get(lora_file.CONFIGS))
    if EXTRA_STATE not in metadata:
        return found
    try:
        return found._replace(extras=dict(objects.decode(base64.b64decode(metadata[EXTRA_STATE]))))
    except Exception as error:
        raise CheckpointError(f"The extra state in {file} is malformed: {error!r}.") from error


def _warn_of_rivals(folder: Location, entries: list[str], names: list[str]) -> None:
    first = entries[0].partition(".")[0]
    rivals = [e for e in entries if e.startswith(_ADAPTERS) and not e.startswith(first)]
    rivals += [n for n in names if re.search(r"-\d+$", n) and folders.is_checkpoint(folder / n)]
    if rivals:
        warnings.warn(
            f"Loading {folder / entries[0]}, and not {listing(rivals, 4)} beside it. "
            "Pass the path of the one that you mean.",
            stacklevel=2,
        )


def _only_file(folder: Location, names: list[str]) -> Location:
    if not names:
        raise CheckpointError(
            f"{folder} does not exist, or is empty: its weights files are none. For a model on "
            "the Hugging Face Hub, pass the folder that huggingface_hub.snapshot_download returns."
        )
    found = [n for n in names if n.endswith(".index.json")]
    found = found or [n for n in names if n.endswith(_SUFFIXES)]
    if len(found) != 1:
        raise CheckpointError(
            f"{folder} has no {_ENTRIES[0]}, index or checkpoint, and its weights files are "
            f"{listing(found) or 'none'}. Pass the path of one file."
        )
    return folder / found[0]


def _indexed_files(index: Location) -> list[Location]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        paths = [PurePosixPath(name) for name in names]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} is not JSON with a 'weight_map': {error!r}.") from error
    for path in paths:
        if path.is_absolute() or ".." in path.parts:
            raise CheckpointError(f"{index} names {str(path)!r}, which is outside its folder.")
        if not (index.parent / str(path)).is_file():
            raise CheckpointError(f"{index} names {str(path)!r}, which is missing. Fetch it again.")
    return [index.parent / str(path) for path in paths]


def _unpickled(path: Location, start: bytes) -> _File:
    zipped = start.startswith(b"PK")
    if not zipped and not start.startswith(pickle.PROTO):
        raise CheckpointError(f"{path} is truncated or not a weights file. Fetch it again.")
    # Torch's reader knows more kinds of tensor, but would download all of the file.
    by_ranges = zipped and path.is_remote
    state = open_archive(path) if by_ranges else _read_by_torch(path, zipped)
    while isinstance(state, Mapping) and (
        nest := next((n for n in _NESTS if isinstance(state.get(n), Mapping)), None)
    ):
        state = state[nest]
    items = state.items() if isinstance(state, Mapping) else ()
    tensors = {str(key): value for key, value in items if isinstance(value, torch.Tensor | Stored)}
    if not tensors:
        found = listing(state) if isinstance(state, Mapping) else type(state).__name__
        raise CheckpointError(
            f"{path} has no tensors by name, at the top or under {listing(_NESTS)}; it has {found}."
        )
    if by_ranges:
        return _File(*tensors_and_extras(state, path), is_from_torch(state))
    if odd := [k for k, v in items if getattr(v, "is_meta", False) or hasattr(v, "_local_tensor")]:
        raise CheckpointError(
            f"{path} has only one rank's shards, or no data, for {listing(odd)}. Save a full state."
        )
    extras = {str(key): value for key, value in items if str(key) not in tensors}
    return _File(tensors, extras, is_from_torch(state))


def _read_by_torch(path: Location, zipped: bool) -> Any:
    try:
        file = path.open() if path.is_remote else path.address
        return torch.load(file, "cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError as error:
        cause = "holds more than tensors" if zipped else "is not in torch's zip format"
        raise CheckpointError(
            f"{path} {cause}, and this torch would have to run code from it. If you trust it, load "
            "it yourself and save only its state_dict() again. Or use Checkpointer.load_from."
        ) from error
    except Exception as error:
        raise CheckpointError(f"{path} is truncated or not a weights file: {error!r}.") from error
