"""Writes tensors as Hugging Face lays them out, replacing an earlier export as a whole."""

from __future__ import annotations

import base64
import json
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from anyshard._checkpoint import objects
from anyshard._errors import CheckpointError, is_number, require
from anyshard._storage import placing, tensor_file
from anyshard._storage.location import Location
from anyshard._weights import production, rivals
from anyshard._weights.production import Planned

EXTRA_STATE = "anyshard.extra_state"
"""The key, in the first weights file's metadata, of the extra state that is not tensors."""

# Readers of safetensors refuse a header above 100 MB, and the tensors' entries need room too.
_MOST_EXTRA_BYTES = 90_000_000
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


class Folder(NamedTuple):
    """What an export holds."""

    stem: str
    tensors: dict[str, Planned]
    """By their names in the files, in the order in which files are filled."""
    extra: Mapping[str, Any]
    files: dict[str, bytes]
    parameters: int | None = None
    merged: bool = False
    metadata: Mapping[str, str] = {}


class Layout:
    """Making it finds all that can be wrong with the folder before anything is written."""

    def __init__(self, folder: Folder, max_bytes: float) -> None:
        self._folder = folder
        tensors, self._metadata = _with_extra_state(folder)
        for key, planned in tensors.items():
            tensor_file.dtype_name(planned.spec.dtype, key)
        groups, self._total_bytes = _split(tensors, max_bytes)
        self._shards: dict[str, dict[str, Planned]] = {}
        for number, keys in enumerate(groups, start=1):
            suffix = f"-{number:05d}-of-{len(groups):05d}" if len(groups) > 1 else ""
            order = tensor_file.library_order({key: tensors[key].spec for key in keys})
            self._shards[f"{folder.stem}{suffix}.safetensors"] = {k: tensors[k] for k in order}
        self.tensors = [item for shard in self._shards.values() for item in shard.values()]
        """In the order of writing."""

    def check(self, directory: Location) -> None:
        folder = self._folder
        rivals.check(directory, folder.stem, folder.tensors, folder.files, merged=folder.merged)

    def write(
        self,
        directory: Location,
        read: Callable[[Planned], torch.Tensor],
        *,
        keep_equal: bool = False,
    ) -> list[str]:
        """Give the names of the files. Others in `directory` are left alone.

        With `keep_equal`, so is an export of the same bytes, which another rank may be reading.
        """
        tensors, first = production.produce(self.tensors, read), next(iter(self._shards))
        writers: dict[str, Callable[[Location], object]] = {
            name: partial(
                tensor_file.write,
                specs={key: planned.spec for key, planned in shard.items()},
                tensors=map(_checked, shard, tensors),
                metadata=self._metadata if name == first else None,
            )
            for name, shard in self._shards.items()
        }
        files, entry = self._folder.files, first
        if len(self._shards) > 1:
            entry = f"{self._folder.stem}.safetensors.index.json"
            files = files | {entry: self._index()}
        writers |= {name: operator.methodcaller("write_bytes", c) for name, c in files.items()}
        writers[entry] = writers.pop(entry)
        is_earlier = partial(rivals.is_replaced, self._folder.stem)
        placing.place(directory, writers, is_earlier, keep_equal=keep_equal)
        return list(writers)

    def _index(self) -> bytes:
        metadata = {"total_size": self._total_bytes}
        if self._folder.parameters is not None:
            metadata["total_parameters"] = self._folder.parameters
        places = {key: name for name, shard in self._shards.items() for key in shard}
        index = {"metadata": metadata, "weight_map": places}
        return json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"


def is_plain_tensor(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _with_extra_state(folder: Folder) -> tuple[dict[str, Planned], dict[str, str]]:
    tensors, others = dict(folder.tensors), {}
    for key, value in folder.extra.items():
        if is_plain_tensor(value):
            tensors[key] = production.constant(key, value)
        else:
            others[key] = value
    if not others:
        return tensors, dict(folder.metadata)
    text = base64.b64encode(objects.encode(others, "The extra state")).decode()
    if len(text) > _MOST_EXTRA_BYTES:
        raise CheckpointError(
            f"The modules' extra state takes {len(text)} bytes, too many for a safetensors header. "
            "Keep its large tensors in buffers, or have get_extra_state return one tensor."
        )
    return tensors, {**folder.metadata, EXTRA_STATE: text}


def _split(tensors: Mapping[str, Planned], max_bytes: float) -> tuple[list[list[str]], int]:
    """The keys of each file, and the bytes of all, as the Hub's libraries arrive at them.

    Views of one tensor stay together. What is too large for any file goes ahead of the open one.
    """
    blocks: dict[object, list[str]] = {}
    for key, planned in tensors.items():
        blocks.setdefault((planned.job, planned.block) if planned.block else key, []).append(key)
    closed: list[list[str]] = []
    filling: list[str] = []
    filled = total = 0
    for keys in blocks.values():
        planned = tensors[keys[0]]
        size = planned.block[1] if planned.block else planned.spec.nbytes
        total += size
        if size > max_bytes:
            closed.append(keys)
        elif filled + size > max_bytes:
            closed.append(filling)
            filling, filled = keys, size
        else:
            filling += keys
            filled += size
    return [*closed, filling] if filling or not closed else closed, total


def _checked(key: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.float16 and tensor.numel() and any(map(torch.isinf, tensor.aminmax())):
        warnings.warn(f"{key!r} has infinite values in fp16. Export in bf16 or fp32.", stacklevel=2)
    return tensor
