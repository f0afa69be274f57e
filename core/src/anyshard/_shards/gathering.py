"""Joins shard views into whole tensors, one collective round per bucket of bytes."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs
import torch
import torch.distributed as dist

from anyshard._distributed.peers import BUCKET_BYTES, Peers, batched_by_bytes
from anyshard._errors import StateError
from anyshard._shards.regions import Index, Region
from anyshard._shards.shard import Shard

_ALIGNMENT = 16


@attrs.define
class Layout:
    """One tensor across the ranks."""

    name: str
    shape: Index
    dtype: torch.dtype
    parts: dict[int, Region] = attrs.field(factory=dict)
    travels: bool = True

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def in_rank_order(self) -> bool:
        """Whether the parts, laid end to end, are the flattened tensor."""
        regions = self.parts.values()
        starts = itertools.accumulate((region.numel for region in regions), initial=0)
        return all(
            region.flat_start == start for region, start in zip(regions, starts, strict=False)
        )


class Gathering:
    """Collective to make and to iterate. Yields fresh whole tensors on the receiving ranks."""

    def __init__(
        self,
        shards: Iterable[Shard],
        peers: Peers,
        call: str,
        *,
        via: torch.device,
        device: torch.device | None = None,
        dtype: Callable[[str], torch.dtype | None] = lambda name: None,
        everywhere: bool = True,
        bucket_bytes: int = BUCKET_BYTES,
    ) -> None:
        self._shards = {shard.name: shard for shard in shards}
        self._peers, self._call, self._everywhere = peers, call, everywhere
        self._via, self._device = peers.carrier(via), device or via
        self._bucket_bytes = bucket_bytes
        self._receives = everywhere or peers.rank == 0
        self._staging = torch.empty(0, dtype=torch.uint8, device=self._via)
        self.layouts = self._survey(dtype)

    def _survey(self, dtype_of: Callable[[str], torch.dtype | None]) -> dict[str, Layout]:
        mine = [
            (name, shard.region, shard.data.dtype, shard.owner, shard.whole is not None)
            for name, shard in self._shards.items()
        ]
        layouts: dict[str, Layout] = {}
        at_hand: Counter[str] = Counter()
        for rank, described in enumerate(self._peers.exchange(mine, self._call)):
            for name, region, dtype, owner, whole in described:
                if name not in layouts:
                    cast = dtype_of(name) if dtype.is_floating_point else None
                    layouts[name] = Layout(name, region.shape, cast or dtype)
                if owner and region.numel:
                    layouts[name].parts[rank] = region
                at_hand[name] += whole and (self._everywhere or rank == 0)
        for name, layout in layouts.items():
            layout.travels = at_hand[name] < (self._peers.size if self._everywhere else 1)
            require_tiling(name, layout.shape, layout.parts.values())
        return layouts

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        def travelling_bytes(layout: Layout) -> int:
            return layout.nbytes if layout.travels else 0

        for bucket in batched_by_bytes(self.layouts.values(), travelling_bytes, self._bucket_bytes):
            yield from self._gather_bucket(bucket)

    def _gather_bucket(self, bucket: list[Layout]) -> Iterator[tuple[str, torch.Tensor]]:
        moving = [layout for layout in bucket if layout.travels and layout.parts]
        # A lone tensor is received in place, so that the largest one costs no second copy.
        in_place = len(moving) == 1 and moving[0].in_rank_order
        staging, pieces = self._transfer(moving, in_place)
        for layout in bucket if self._receives else ():
            if in_place and layout is moving[0]:
                yield layout.name, staging.view(layout.dtype).view(layout.shape).to(self._device)
            else:
                yield layout.name, self._assemble(layout, pieces)

    @torch.no_grad()
    def _assemble(
        self, layout: Layout, pieces: dict[tuple[str, int], torch.Tensor]
    ) -> torch.Tensor:
        whole = torch.empty(layout.shape, dtype=layout.dtype, device=self._device)
        if not layout.travels:
            return whole.copy_(self._shards[layout.name].whole)  # type: ignore[arg-type]
        for rank, region in layout.parts.items():
            region.cut(whole).copy_(pieces[layout.name, rank])
        return whole

    @torch.no_grad()
    def _transfer(
        self, moving: list[Layout], in_place: bool
    ) -> tuple[torch.Tensor, dict[tuple[str, int], torch.Tensor]]:
        """Fill a buffer that has one segment per sending rank; give it and the pieces in it."""
        me = self._peers.rank
        sizes = [0] * self._peers.size
        places: list[tuple[Layout, int, int, int]] = []
        for layout in moving:
            for rank, region in layout.parts.items():
                if self._receives or rank == me:
                    length = region.numel * layout.dtype.itemsize
                    places.append((layout, rank, sizes[rank], length))
                    sizes[rank] += length if in_place else -(-length // _ALIGNMENT) * _ALIGNMENT
        if in_place:
            self._staging = self._staging.new_empty(0)
            staging = torch.empty(sum(sizes), dtype=torch.uint8, device=self._via)
        else:
            if len(self._staging) < sum(sizes):
                self._staging = self._staging.new_empty(sum(sizes))
            staging = self._staging[: sum(sizes)]
        segments = staging.split(sizes)
        pieces: dict[tuple[str, int], torch.Tensor] = {}
        for layout, rank, start, length in places:
            piece = segments[rank][start : start + length].view(layout.dtype)
            pieces[layout.name, rank] = piece = piece.view(layout.parts[rank].sizes)
            if rank == me:
                piece.copy_(self._shards[layout.name].data)
        if moving and self._peers.size > 1:
            with self._peers.talking(self._call):
                self._send(staging, list(segments))
        return staging, pieces

    def _send(self, staging: torch.Tensor, segments: list[torch.Tensor]) -> None:
        group, me = self._peers.group, self._peers.rank
        nothing = [0] * len(segments)
        if not self._everywhere and me == 0:
            sizes = [0, *map(len, segments[1:])]
            dist.all_to_all_single(staging[len(segments[0]) :], staging[:0], sizes, nothing, group)
        elif not self._everywhere:
            dist.all_to_all_single(
                staging[:0], staging, nothing, [len(staging), *nothing[1:]], group
            )
        elif self._via.type != "cpu" and all(map(len, segments)):
            dist.all_gather(segments, segments[me], group)
        else:
            # gloo's all-gather wants equal sizes and copies twice.
            sent = [(rank, segment) for rank, segment in enumerate(segments) if len(segment)]
            works = [dist.broadcast(s, group=group, group_src=r, async_op=True) for r, s in sent]
            for work in works:
                work.wait()


def whole_copies(
    shards: Sequence[Shard],
    peers: Peers,
    call: str,
    device: torch.device,
    dtype: Callable[[str], torch.dtype | None],
) -> dict[str, torch.Tensor]:
    """Collective, unless all are at hand."""
    wholes = {shard.name: shard.whole.detach() for shard in shards if shard.whole is not None}
    if len(wholes) < len(shards):
        return dict(Gathering(shards, peers, call, via=device, dtype=dtype))
    return {
        name: whole.to(dtype(name) if whole.is_floating_point() else None, copy=True)
        for name, whole in wholes.items()
    }


def require_tiling(name: str, shape: Index, regions: Iterable[Region]) -> None:
    held = sum(region.numel for region in regions)
    if held != math.prod(shape):
        raise StateError(
            f"The ranks' pieces of {name!r} have {held} elements, but its shape is {tuple(shape)}. "
            "Pipeline stages must keep the whole model's names, so that no two use the same one; "
            "otherwise the backend's `shards` hook is wrong."
        )
