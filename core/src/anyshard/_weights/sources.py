"""Opens weights in the forms that people have them. No file is ever unpickled unsafely."""

from __future__ import annotations

import json
import pickle
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from anyshard._checkpoint import folders, manifest
from anyshard._checkpoint.metadata import read_metadata
from anyshard._checkpoint.reader import Reader, box_views
from anyshard._errors import CheckpointError, listing
from anyshard._shards.regions import Index, Region
from anyshard._weights import adapters

_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_NESTS = ("model", "state_dict", "model_state_dict", "module")


class Source:
    """Tensors by key. Each value has a `shape` here and can be sliced lazily."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shapes: dict[str, Index] = {}
        self.is_adapter = path.name.startswith("adapter_model.")
        config = path.parent / adapters.CONFIG
        self.adapter_config: str | bytes | None = (
            config.read_bytes() if self.is_adapter and config.exists() else None
        )
        self.hint = ""
        """Why keys may be missing."""
        self._tensors: dict[str, Any] = {}

    def verify(self, wanted: list[tuple[str, Region]]) -> None:
        """Only our own checkpoints have checksums."""

    def read(self, key: str, region: Region, out: torch.Tensor) -> None:
        for box, target in zip(region.boxes(), box_views(region, out), strict=True):
            target.copy_(self._tensors[key][box.slices or ...])

    def add_file(self, path: Path, stack: ExitStack) -> None:
        with open(path, "rb") as file:
            start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise CheckpointError(
                f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`."
            )
        if start[8:9] == b"{" or path.suffix == ".safetensors":
            try:
                opened = stack.enter_context(safe_open(path, "pt"))
            except SafetensorError as error:
                raise CheckpointError(
                    f"{path} is truncated or not safetensors: {error}."
                ) from error
            tensors = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
            self.shapes |= {key: tuple(tensor.get_shape()) for key, tensor in tensors.items()}
        else:
            tensors = _unpickled(path, start)
            self.shapes |= {key: tuple(tensor.shape) for key, tensor in tensors.items()}
        self._tensors |= tensors


class _Checkpoint(Source):
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        super().__init__(folder)
        self._reader = stack.enter_context(Reader(folder))
        models = read_metadata(self._reader)["models"]
        title = only_model(models, folder, "Load it with Checkpointer(models={NAME: model}).")
        self._keys = {
            key: ("models", title, key) for (key,) in self._reader.manifest.under("models", title)
        }
        aliases = models[title]["aliases"].items()
        self._keys |= {key: self._keys[kept] for key, kept in aliases if kept in self._keys}
        self.shapes = {
            key: self._reader.manifest.tensors[full].spec.shape for key, full in self._keys.items()
        }
        self.adapter_config = models[title]["export"]["files"].get(adapters.CONFIG)
        if models[title]["omitted"]:
            self.hint = " The checkpoint is trainable-only, so it lacks the frozen tensors."

    def verify(self, wanted: list[tuple[str, Region]]) -> None:
        self._reader.verify(self._reader.plan(self._keys[key], region) for key, region in wanted)

    def read(self, key: str, region: Region, out: torch.Tensor) -> None:
        self._reader.read(self._reader.plan(self._keys[key], region), out)


def only_model(models: Mapping[str, Any], folder: Path, remedy: str) -> str:
    if len(models) != 1:
        raise CheckpointError(
            f"{folder} has the models {listing(models) or '(none)'}, not one. {remedy}"
        )
    return next(iter(models))


def find_checkpoint(path: Path) -> Path | None:
    """`path` if it is one of our checkpoints, or else the newest one in it."""
    if path.is_file() and (path.name == manifest.NAME or manifest.RANK_FILE.fullmatch(path.name)):
        path = path.parent
    if not path.is_dir():
        return None
    return path if folders.is_checkpoint(path) else folders.newest_in(path)


def open_weights(path: Path, stack: ExitStack) -> Source:
    if not path.exists():
        raise CheckpointError(
            f"{path} does not exist. For a model on the Hugging Face Hub, pass the folder that "
            "huggingface_hub.snapshot_download returns."
        )
    entries = [path / name for name in _ENTRIES if (path / name).exists()]
    entry = entries[0] if entries and not folders.is_checkpoint(path) else None
    if entry is None and (checkpoint := find_checkpoint(path)) is not None:
        return _Checkpoint(checkpoint, stack)
    if entry is not None:
        _warn_of_rivals(entry, entries)
    refuse_other_formats(path)
    entry = path if path.is_file() else entry or _only_file(path)
    source = Source(entry)
    for file in _indexed_files(entry) if entry.suffix == ".json" else [entry]:
        source.add_file(file, stack)
    return source


def _warn_of_rivals(entry: Path, entries: list[Path]) -> None:
    rivals = [e for e in entries if e.name.startswith("adapter_") and e.stem != entry.stem]
    rivals += sorted(filter(folders.is_checkpoint, entry.parent.glob("*-[0-9]*")))
    if rivals:
        warnings.warn(
            f"Loading {entry}, and not {listing((r.name for r in rivals), 4)} beside it. "
            "Pass the path of the one that you mean.",
            stacklevel=2,
        )


def refuse_other_formats(path: Path) -> None:
    folder = path if path.is_dir() else path.parent
    if path.suffix == ".distcp" or (path.is_dir() and any(path.glob("*.distcp"))):
        raise CheckpointError(
            f"{folder} is a torch.distributed.checkpoint. Convert it first: python -m "
            f"torch.distributed.checkpoint.format_utils dcp_to_torch {folder} weights.pt"
        )
    patterns = ("*_model_states.pt", "*_optim_states.pt")
    deepspeed = any(
        path.match(p) or any(path.glob(p)) or any(path.glob(f"*/{p}")) for p in patterns
    )
    if deepspeed and not any((path / name).exists() for name in _ENTRIES):
        raise CheckpointError(
            f"{folder} is a DeepSpeed checkpoint. Convert it first with the zero_to_fp32.py that "
            "DeepSpeed put beside it."
        )


def _only_file(folder: Path) -> Path:
    found = sorted(folder.glob("*.index.json")) or sorted(
        p for p in folder.iterdir() if p.suffix in _SUFFIXES
    )
    if len(found) != 1:
        raise CheckpointError(
            f"{folder} has no {_ENTRIES[0]}, index or checkpoint, and its weights files are "
            f"{listing(path.name for path in found) or 'none'}. Pass the path of one file."
        )
    return found[0]


def _indexed_files(index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        paths = [Path(name) for name in names]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} is not JSON with a 'weight_map': {error!r}.") from error
    for path in paths:
        if path.is_absolute() or ".." in path.parts:
            raise CheckpointError(f"{index} names {str(path)!r}, which is outside its folder.")
        if not (index.parent / path).is_file():
            raise CheckpointError(f"{index} names {str(path)!r}, which is missing. Fetch it again.")
    return [index.parent / path for path in paths]


def _unpickled(path: Path, start: bytes) -> dict[str, torch.Tensor]:
    zipped = start.startswith(b"PK")
    if not zipped and not start.startswith(pickle.PROTO):
        raise CheckpointError(f"{path} is truncated or not a weights file. Fetch it again.")
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError as error:
        cause = "holds more than tensors" if zipped else "is not in torch's zip format"
        raise CheckpointError(
            f"{path} {cause}, and this torch would have to run code from it. "
            "If you trust it, load it yourself and save only its state_dict() again."
        ) from error
    except Exception as error:
        raise CheckpointError(f"{path} is truncated or not a weights file: {error!r}.") from error
    while isinstance(state, Mapping) and (
        nest := next((n for n in _NESTS if isinstance(state.get(n), Mapping)), None)
    ):
        state = state[nest]
    items = state.items() if isinstance(state, Mapping) else ()
    tensors = {str(key): value for key, value in items if isinstance(value, torch.Tensor)}
    if not tensors:
        found = listing(state) if isinstance(state, Mapping) else type(state).__name__
        raise CheckpointError(
            f"{path} has no tensors by name, at the top or under {listing(_NESTS)}; it has {found}."
        )
    if odd := [
        key for key, value in tensors.items() if value.is_meta or hasattr(value, "_local_tensor")
    ]:
        raise CheckpointError(
            f"{path} has only one rank's shards, or no data, for {listing(odd)}. Save a full state."
        )
    return tensors
