"""Reads any region of a saved tensor, touching only the bytes that it needs."""

from __future__ import annotations

import math
import os
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import xxhash

from anyshard._checkpoint import manifest, objects
from anyshard._checkpoint.manifest import DamagedError, Key
from anyshard._shards.regions import Box, Index, Region
from anyshard._storage.tensor_file import raw_bytes

_SCRATCH_BYTES = 4 << 20
_OPEN_FILES = 64


class Run(NamedTuple):
    """The overlap of one saved box with one box of the wanted region."""

    file: int
    position: int
    strides: Index
    """Of the saved box, in elements."""
    target: int
    """The index of the region's box."""
    box: Box
    """The overlap, within that box."""


class Wanted(NamedTuple):
    key: Key
    region: Region
    runs: list[Run]


class Reader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = manifest.read(folder)
        self._open: OrderedDict[int, int] = OrderedDict()
        self._verified: dict[int, set[int]] = defaultdict(set)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def plan(self, key: Key, region: Region | None = None) -> Wanted:
        saved = self.manifest.tensors[key]
        # numpy is faster over many short rows when they are stored by column.
        shape, rows = saved.spec.shape, np.asfortranarray(saved.pieces)
        region = region or Region(shape, 0, shape)
        offsets, sizes = rows[:, 2 : 2 + len(shape)], rows[:, 2 + len(shape) :]
        runs = []
        for target, box in enumerate(region.boxes()):
            corner = np.array(box.offsets, dtype=np.int64)
            starts = np.maximum(offsets, corner)
            lengths = (
                np.minimum(offsets + sizes, corner + np.array(box.sizes, dtype=np.int64)) - starts
            )
            hit = np.flatnonzero((lengths > 0).all(axis=1))
            columns = (
                rows[hit, :2],
                sizes[hit],
                starts[hit] - offsets[hit],
                starts[hit] - corner,
                lengths[hit],
            )
            for (file, position), extent, skip, start, length in zip(
                *(c.tolist() for c in columns), strict=True
            ):
                strides = tuple(math.prod(extent[dim + 1 :]) for dim in range(len(extent)))
                position += saved.spec.dtype.itemsize * sum(map(int.__mul__, skip, strides))
                runs.append(Run(file, position, strides, target, Box(tuple(start), tuple(length))))
        return Wanted(key, region, runs)

    def check_sizes(self, files: Iterable[int]) -> None:
        for index in files:
            path, expected = self._path(index), self.manifest.files[index].size
            if not path.is_file():
                raise DamagedError(f"{path} is missing.")
            if (size := path.stat().st_size) != expected:
                how = "truncated" if size < expected else "too long"
                raise DamagedError(f"{path} is {how}: it has {size} bytes, not {expected}.")

    def verify(self, wanted: Iterable[Wanted]) -> None:
        """Check the checksum of each block that reading these will touch."""
        block = self.manifest.block_bytes
        blocks: dict[int, set[int]] = defaultdict(set)
        for key, _, runs in wanted:
            itemsize = self.manifest.tensors[key].spec.dtype.itemsize
            for run in runs:
                end = run.position + itemsize * _span(run.box.sizes, run.strides)
                blocks[run.file].update(range(run.position // block, -(-end // block)))
        for file, numbers in blocks.items():
            self.verify_blocks(file, sorted(numbers))

    def verify_blocks(
        self,
        index: int,
        numbers: Iterable[int],
        progress: Callable[[int], None] = lambda done: None,
    ) -> None:
        self.check_sizes([index])
        file, block = self.manifest.files[index], self.manifest.block_bytes
        scratch = memoryview(bytearray(min(block, file.size)))
        for number in numbers:
            if number not in self._verified[index]:
                data = scratch[: min(block, file.size - number * block)]
                self._fill(index, number * block, data)
                if xxhash.xxh3_64_hexdigest(data) != file.checksums[16 * number : 16 * number + 16]:
                    raise DamagedError(
                        f"{self._path(index)} is corrupt: the checksum of the block at byte "
                        f"{number * block} does not match."
                    )
                self._verified[index].add(number)
                progress(len(data))

    @torch.no_grad()
    def read(self, wanted: Wanted, out: torch.Tensor) -> None:
        """Fill `out`, which has the region's sizes, with what `verify` has checked."""
        dtype = self.manifest.tensors[wanted.key].spec.dtype
        targets = list(box_views(wanted.region, out))
        for run in wanted.runs:
            self._copy(
                run.file, run.position, run.strides, dtype, targets[run.target][run.box.slices]
            )

    def load(self, key: Key, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A whole tensor, verified."""
        wanted, spec = self.plan(key), self.manifest.tensors[key].spec
        self.verify([wanted])
        whole = torch.empty(spec.shape, dtype=dtype or spec.dtype, device="cpu")
        self.read(wanted, whole)
        return whole

    def load_object(self, *key: str) -> Any:
        if key not in self.manifest.tensors:
            raise DamagedError(f"{self.folder / manifest.NAME} lacks {manifest.label(key)!r}.")
        blob = bytes(raw_bytes(self.load(key)))
        try:
            return objects.decode(blob)
        except Exception as error:
            raise DamagedError(
                f"{manifest.label(key)!r} in {self.folder} is malformed: {error!r}."
            ) from error

    def _copy(
        self, file: int, position: int, strides: Index, dtype: torch.dtype, out: torch.Tensor
    ) -> None:
        span = _span(tuple(out.shape), strides)
        if span == out.numel() and out.dtype == dtype and out.is_cpu and out.is_contiguous():
            self._fill(file, position, raw_bytes(out))
        elif span * dtype.itemsize <= _SCRATCH_BYTES:
            scratch = torch.empty(span, dtype=dtype, device="cpu")
            self._fill(file, position, raw_bytes(scratch))
            out.copy_(scratch.as_strided(out.shape, strides))
        else:
            dim = next(dim for dim, size in enumerate(out.shape) if size > 1)
            first, second = out.tensor_split(2, dim)
            self._copy(file, position, strides, dtype, first)
            position += first.shape[dim] * strides[dim] * dtype.itemsize
            self._copy(file, position, strides, dtype, second)

    def _fill(self, index: int, position: int, buffer: memoryview) -> None:
        try:
            if index not in self._open:
                if len(self._open) >= _OPEN_FILES:
                    os.close(self._open.popitem(last=False)[1])
                self._open[index] = os.open(self._path(index), os.O_RDONLY)
            while len(buffer):
                count = os.preadv(self._open[index], [buffer], position)
                if not count:
                    raise OSError(0, "it ends early")
                buffer, position = buffer[count:], position + count
        except OSError as error:
            raise DamagedError(f"{self._path(index)} cannot be read: {error.strerror}.") from error

    def _path(self, index: int) -> Path:
        return self.folder / self.manifest.files[index].name


def box_views(region: Region, piece: torch.Tensor) -> Iterator[torch.Tensor]:
    """The parts of a piece that hold each of its region's boxes."""
    start = 0
    for box in region.boxes():
        count = math.prod(box.sizes)
        yield (
            piece
            if box.sizes == piece.shape
            else piece.view(-1)[start : start + count].view(box.sizes)
        )
        start += count


def _span(sizes: Index, strides: Index) -> int:
    """The elements from a box's first to its last, with the gaps."""
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
