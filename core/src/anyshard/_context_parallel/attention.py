"""Ulysses attention: trade a part of the sequence with all heads for all of it with some heads."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from anyshard._context_parallel.exchange import regroup
from anyshard._errors import UnsupportedError


class ExactAttention(TorchFunctionMode):
    """Intercepts `scaled_dot_product_attention`, however the model imported it."""

    def __init__(self, group: dist.ProcessGroup, lengths: Callable[[], list[int] | None]) -> None:
        """`lengths` gives each rank's part of the sequence, or None where it is not split."""
        super().__init__()
        self.calls = 0
        self._group, self._lengths = group, lengths

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention and (lengths := self._lengths()) is not None:
            self.calls += 1
            return self._attend(lengths, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _attend(
        self,
        lengths: list[int],
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        group, ranks, total = self._group, len(lengths), sum(lengths)
        if query.ndim != 4 or {query.shape[2], key.shape[2]} != {lengths[group.rank()]}:
            raise UnsupportedError(
                "Context parallelism needs self-attention over (batch, heads, "
                f"{lengths[group.rank()]}, "
                f"features), but got queries {tuple(query.shape)} and keys {tuple(key.shape)}. "
                "Split every input along the sequence, and use no key-value cache."
            )
        heads = query.shape[1]
        if heads % ranks:
            raise UnsupportedError(
                f"{heads} heads cannot be shared by context={ranks}. Choose a divisor."
            )
        if key.shape[1] % ranks:
            # Repeat grouped heads just enough for each rank to get those that its queries use.
            copies = ranks // math.gcd(key.shape[1], ranks)
            key, value = (tensor.repeat_interleave(copies, dim=1) for tensor in (key, value))
            kwargs["enable_gqa"] = True
        if attn_mask is not None:
            if attn_mask.shape[-1] not in (1, total) or attn_mask.shape[-2] not in (1, total):
                raise UnsupportedError(
                    f"The attention mask is {tuple(attn_mask.shape)}, but must cover the whole "
                    f"sequence of {total}. Split after the mask is built, and leave it out "
                    "of the plan."
                )
            if attn_mask.ndim > 2 and attn_mask.shape[-3] > 1:
                attn_mask = attn_mask.chunk(ranks, dim=-3)[group.rank()]
        whole = (
            regroup(t, group, (1, [t.shape[1] // ranks] * ranks), (2, lengths))
            for t in (query, key, value)
        )
        output = scaled_dot_product_attention(*whole, attn_mask, *args, **kwargs)  # type: ignore[arg-type,call-arg]
        return regroup(output, group, (2, lengths), (1, [heads // ranks] * ranks))
