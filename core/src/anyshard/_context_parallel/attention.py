"""Ulysses attention: trade a part of the positions with all heads for all with some heads."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import pad, scaled_dot_product_attention

from anyshard._context_parallel import diffusers_models, exchange, replicas
from anyshard._context_parallel import layout as layouts
from anyshard._context_parallel.layout import Layout
from anyshard._context_parallel.marks import CUT, POOLED, Marks, Positions, along
from anyshard._context_parallel.tracking import pooling_refused
from anyshard._distributed.peers import Peers
from anyshard._errors import UnsupportedError

_HEADS, _POSITIONS = -3, -2


class ExactAttention:
    """`scaled_dot_product_attention`, for queries and keys that may each be split."""

    def __init__(self, marks: Marks, group: dist.ProcessGroup, *, is_declared: bool) -> None:
        """A model that declares its plan is written to make masks of this rank's keys."""
        self._marks, self._group, self._is_declared = marks, group, is_declared
        self.exchanges = 0
        """Calls that had split keys."""
        self._met: set[frozenset[int]] = set()
        self._agreed: set[frozenset[int]] = set()
        """The lengths of split sequences for which an earlier forward compared the ranks."""

    def begin_forward(self) -> None:
        self._agreed |= self._met
        self.exchanges, self._met = 0, set()

    def __call__(
        self,
        sequences: frozenset[int],
        /,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> torch.Tensor:
        """`sequences` are the lengths of those that are split at this place in the model."""
        rows, columns = self._layouts(sequences, query, key, value)
        options |= {"dropout_p": dropout_p, "is_causal": is_causal}
        if not layouts.is_split(rows + columns):
            return scaled_dot_product_attention(query, key, value, attn_mask, **options)
        self.exchanges += layouts.is_split(columns)
        if attn_mask is not None:
            attn_mask = _compact(attn_mask)
            if self._marks.find(attn_mask) is None:
                attn_mask = diffusers_models.mask_as_meant(attn_mask, len(query), rows, columns)
        if layouts.is_split(columns) or is_causal:
            if attn_mask is not None:
                attn_mask = self._whole_mask(attn_mask, rows, columns)
            output = self._by_heads(rows, columns, query, key, value, attn_mask, options)
        else:
            # Each query needs only the keys, and this rank has them all.
            if attn_mask is not None:
                attn_mask = self._own_rows(attn_mask, rows)
            output = scaled_dot_product_attention(query, key, value, attn_mask, **options)
        if layouts.is_split(rows):
            self._marks.put(output, Positions(output.ndim + _POSITIONS, rows))
        return output

    def _layouts(
        self, sequences: frozenset[int], query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[Layout, Layout]:
        found = [self._marks.find(tensor) for tensor in (query, key, value)]
        rows, keys, values = map(along, (query, key, value), found, [_POSITIONS] * 3)
        if POOLED in found:
            raise pooling_refused()
        self._require_no_cut(sequences, CUT in found, [rows, keys, values])
        if keys and values and keys != values:
            raise UnsupportedError(
                f"Attention has keys of {layouts.describe(keys)} positions and values of "
                f"{layouts.describe(values)}. Split both at the same point of context_plan."
            )
        columns = keys or values
        if rows and not columns and self._is_plainly_whole(sequences, key):
            columns = layouts.whole(key.shape[_POSITIONS])
        return (
            rows or self._layout_from_ranks(sequences, query, "queries"),
            columns or self._layout_from_ranks(sequences, key, "keys"),
        )

    def _require_no_cut(
        self, sequences: frozenset[int], is_cut: bool, found: list[Layout | None]
    ) -> None:
        """One slice may cut a rank's part and just fit another's, and both must then raise."""
        if sequences and sequences not in self._agreed and not self._marks.recomputing:
            self._met.add(sequences)
            report = (is_cut, [layouts.describe(layout or ()) for layout in found])
            reports = Peers(self._group).exchange(report, "A comparison of attention's inputs")
            is_cut |= any(other != report for other in reports)
        if is_cut:
            self._met.clear()
            raise UnsupportedError(
                "The model slices or reshapes a split sequence before attention, and would take "
                "other positions on each rank. In context_plan, move the split point after that "
                "step, or add a gather point before it and a split point after it."
            )

    def _is_plainly_whole(self, sequences: frozenset[int], key: torch.Tensor) -> bool:
        """For the keys of split queries: spares cross-attention the wait for the other ranks."""
        if len(sequences) != 1 or self._marks.find(key) is not None:
            return False
        return key.shape[_POSITIONS] not in exchange.part_lengths(
            min(sequences), self._group.size()
        )

    def _layout_from_ranks(
        self, sequences: frozenset[int], tensor: torch.Tensor, role: str
    ) -> Layout:
        """A tensor with no mark is whole, unless code that we cannot see made it. So compare."""
        length, ranks = tensor.shape[_POSITIONS], self._group.size()
        if not sequences and self._marks.find(tensor) is None:
            return layouts.whole(length)
        lengths, differs = replicas.compare(tensor, _POSITIONS, self._group)
        parts = [exchange.part_lengths(total, ranks) for total in sequences]
        if differs and parts == [lengths]:
            return layouts.split(sum(lengths), self._group)
        # Dropout may make whole tensors differ, but it cannot make uneven parts even.
        all_uneven = bool(sequences) and all(total % ranks for total in sequences)
        if len(set(lengths)) == 1 and (all_uneven or not differs):
            return layouts.whole(length)
        raise UnsupportedError(
            f"The {role} of an attention differ between the context ranks, with {lengths} "
            "positions, and it cannot be told which of those are split. They were pooled or "
            "cached, or made by code that cannot be followed, such as a "
            "fused kernel. In context_plan, add a gather point before that step and a split point "
            "after it, and use no key-value cache."
        )

    def _whole_mask(self, mask: torch.Tensor, rows: Layout, columns: Layout) -> torch.Tensor:
        for dim, layout in ((-2, rows), (-1, columns)):
            if mask.shape[dim] not in (1, layouts.total_length(layout)):
                self._require_split_mask(mask, dim, layout)
                mask = layouts.make_whole(mask, dim, layout, self._group)
        return mask

    def _own_rows(self, mask: torch.Tensor, rows: Layout) -> torch.Tensor:
        if mask.shape[-2] == layouts.total_length(rows):
            return layouts.take_part(mask, -2, rows, self._group)
        if mask.shape[-2] != 1:
            self._require_split_mask(mask, -2, rows)
        return mask

    def _require_split_mask(self, mask: torch.Tensor, dim: int, layout: Layout) -> None:
        """Parts can be joined if they come from a split mask, and not from this rank's length."""
        is_part = along(mask, self._marks.find(mask), dim) or (self._is_declared and dim == -1)
        if not is_part or mask.shape[dim] != layouts.local_length(layout):
            raise UnsupportedError(
                f"The attention mask is {tuple(mask.shape)}, but must cover the whole "
                f"sequence of {layouts.total_length(layout)}. Split after the mask is built, and "
                "leave it out of the plan. Only a mask of the keys alone may be split with them."
            )

    def _by_heads(
        self,
        rows: Layout,
        columns: Layout,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        options: dict[str, Any],
    ) -> torch.Tensor:
        if min(query.ndim, key.ndim) < 4:
            raise UnsupportedError(
                "Context parallelism needs attention over (batch, heads, positions, features), "
                f"but got queries {tuple(query.shape)} and keys {tuple(key.shape)}."
            )
        ranks, heads, groups = self._group.size(), query.shape[_HEADS], key.shape[_HEADS]
        # Repeat grouped heads just enough for each rank to get those that its queries use.
        copies = heads // groups if heads % ranks else ranks // math.gcd(groups, ranks)
        if copies > 1:
            key, value = (tensor.repeat_interleave(copies, _HEADS) for tensor in (key, value))
            options["enable_gqa"] = True
        if mask is not None and mask.ndim > 2 and mask.shape[_HEADS] > 1:
            mask = _padded(mask, ranks, 1).chunk(ranks, _HEADS)[self._group.rank()]
        output = scaled_dot_product_attention(
            self._to_heads(query, rows),
            self._to_heads(key, columns),
            self._to_heads(value, columns),
            mask,
            **options,
        )
        return self._to_positions(output, rows).narrow(_HEADS, 0, heads)

    def _to_heads(self, tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
        group, ranks = self._group, self._group.size()
        tensor = _padded(tensor, ranks, 0)
        heads = (tensor.ndim + _HEADS, [tensor.shape[_HEADS] // ranks] * ranks)
        pieces = list(tensor.split([segment.local for segment in layout], _POSITIONS))
        for index, (piece, segment) in enumerate(zip(pieces, layout, strict=True)):
            if segment.is_split:
                parts = (tensor.ndim + _POSITIONS, exchange.part_lengths(segment.total, ranks))
                pieces[index] = exchange.regroup(piece, group, heads, parts)
            else:
                pieces[index] = piece.chunk(ranks, _HEADS)[group.rank()]
        return layouts.concatenated(pieces, _POSITIONS)

    def _to_positions(self, tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
        group, ranks = self._group, self._group.size()
        heads = (tensor.ndim + _HEADS, [tensor.shape[_HEADS]] * ranks)
        pieces = list(tensor.split([segment.total for segment in layout], _POSITIONS))
        for index, (piece, segment) in enumerate(zip(pieces, layout, strict=True)):
            if segment.is_split:
                parts = (tensor.ndim + _POSITIONS, exchange.part_lengths(segment.total, ranks))
                pieces[index] = exchange.regroup(piece, group, parts, heads)
            else:
                pieces[index] = exchange.gather(piece, group, *heads)
        return layouts.concatenated(pieces, _POSITIONS)


def _padded(tensor: torch.Tensor, ranks: int, value: int) -> torch.Tensor:
    """With idle heads, so that each rank gets the same number."""
    missing = -tensor.shape[_HEADS] % ranks
    return pad(tensor, (0, 0, 0, 0, 0, missing), value=value) if missing else tensor


def _compact(mask: torch.Tensor) -> torch.Tensor:
    """A mask that was expanded over the queries is one of the keys alone."""
    mask = torch.atleast_2d(mask)
    return mask if mask.stride(-2) else mask.narrow(-2, 0, 1)
