"""Writes tensors as Hugging Face lays them out, replacing an earlier export as a whole."""

from __future__ import annotations

import filecmp
import json
import os
import re
import shutil
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from anyshard._distributed.peers import batched_by_bytes
from anyshard._errors import is_number, require
from anyshard._storage import tensor_file
from anyshard._storage.disk import locked, sync_folder, write_durably
from anyshard._storage.tensor_file import Spec
from anyshard._weights.packaging import with_dtype

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_size(size: str | int) -> int:
    text = str(int(size)) if is_number(size) else str(size)
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]i?)?b?\s*", text.lower())
    count = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    require(
        count > 0, "max_shard_size", "a number of bytes or a size such as '5GB' or '512MiB'", size
    )
    return count


def write(
    directory: Path,
    stem: str,
    specs: Mapping[str, Spec],
    tensors: Iterator[torch.Tensor],
    files: dict[str, str],
    max_bytes: float,
    *,
    keep_equal: bool = False,
) -> None:
    """`tensors` come in the order of `specs`. Other files in `directory` are left alone.

    With `keep_equal`, so is an export of the same bytes, which another rank may be reading.
    """
    fresh = not directory.exists()
    # Inside a directory that exists, which may be a mount point; beside one that does not.
    home = directory.absolute().parent if fresh else directory
    home.mkdir(parents=True, exist_ok=True)
    staging = home / f".export.{os.urandom(8).hex()}.partial"
    staging.mkdir()
    try:
        entry = _write_files(staging, stem, specs, tensors, files, max_bytes)
        sync_folder(staging)
        # With a plain model, every rank may be exporting to the same place.
        with locked(directory.absolute().parent):
            if fresh and not directory.exists():
                staging.rename(directory)
            elif not (keep_equal and _is_equal(staging, directory, stem)):
                _swap_in(staging, directory, stem, entry)
        sync_folder(home)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write_files(
    folder: Path,
    stem: str,
    specs: Mapping[str, Spec],
    tensors: Iterator[torch.Tensor],
    files: dict[str, str],
    max_bytes: float,
) -> str:
    """Give the name of the file that a loader looks for first."""
    groups = list(batched_by_bytes(specs, lambda key: specs[key].nbytes, max_bytes))
    names = [f"{stem}-{n:05d}-of-{len(groups):05d}.safetensors" for n in range(1, len(groups) + 1)]
    names = names if len(groups) > 1 else [f"{stem}.safetensors"]
    for name, keys in zip(names, groups, strict=True):
        tensor_file.write(folder / name, {k: specs[k] for k in keys}, map(_checked, keys, tensors))
    weight: Counter[torch.dtype] = Counter()
    for spec in specs.values():
        weight[spec.dtype] += spec.nbytes * spec.dtype.is_floating_point
    texts = with_dtype(files, weight.most_common(1)[0][0] if weight.total() else None)
    entry = names[0]
    if len(groups) > 1:
        entry = f"{stem}.safetensors.index.json"
        index = {
            "metadata": {"total_size": sum(spec.nbytes for spec in specs.values())},
            "weight_map": {
                key: name for name, keys in zip(names, groups, strict=True) for key in keys
            },
        }
        texts = texts | {entry: json.dumps(index, indent=2) + "\n"}
    for name, text in texts.items():
        write_durably(folder / name, text.encode())
    return entry


def _checked(key: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.float16 and tensor.numel() and any(map(torch.isinf, tensor.aminmax())):
        warnings.warn(f"{key!r} has infinite values in fp16. Export in bf16 or fp32.", stacklevel=2)
    return tensor


def _replaced(directory: Path, stem: str, new: list[str]) -> list[str]:
    weights = re.compile(rf"{stem}(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
    return [name for name in os.listdir(directory) if weights.fullmatch(name) or name in new]


def _is_equal(staging: Path, directory: Path, stem: str) -> bool:
    new = os.listdir(staging)
    return set(_replaced(directory, stem, new)) == set(new) and all(
        # A link is replaced, since what it points to may change or go.
        not (directory / name).is_symlink()
        and filecmp.cmp(staging / name, directory / name, shallow=False)
        for name in new
    )


def _swap_in(staging: Path, directory: Path, stem: str, entry: str) -> None:
    """The old entry file goes first and the new one comes last, so no loader ever sees a mix."""
    new = sorted(os.listdir(staging), key=lambda name: name == entry)
    old = _replaced(directory, stem, new)
    old.sort(key=lambda name: name not in (f"{stem}.safetensors", f"{stem}.safetensors.index.json"))
    # If the process is killed now, the earlier export is in this folder.
    previous = directory / f".previous-export.{os.urandom(4).hex()}"
    previous.mkdir()
    moves = [(directory / name, previous / name) for name in old]
    moves += [(staging / name, directory / name) for name in new]
    done = 0
    try:
        for source, target in moves:
            source.rename(target)
            done += 1
    except BaseException:
        for source, target in reversed(moves[:done]):
            target.rename(source)
        previous.rmdir()
        raise
    sync_folder(directory)
    shutil.rmtree(previous)
