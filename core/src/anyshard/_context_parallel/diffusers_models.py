"""What diffusers' models declare and how they attend, without importing the library."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from anyshard._context_parallel import layout as layouts
from anyshard._context_parallel.layout import Layout
from anyshard._context_parallel.points import Point, matching
from anyshard._errors import UnsupportedError

# diffusers' attention backends that call `scaled_dot_product_attention`.
_NATIVE = ("native", "_native_cudnn", "_native_efficient", "_native_flash", "_native_math")


def declared_points(model: nn.Module) -> list[Point]:
    """Those of the model's `_cp_plan`. It may name more blocks than a smaller model has."""
    plan = getattr(model, "_cp_plan", None) if hasattr(type(model), "_cp_plan") else None
    if not isinstance(plan, Mapping):
        return []
    modules = dict(model.named_modules())
    return [
        Point(f"{path}:{target}", modules[path], target, dim, splits, ndim)
        for pattern, entry in plan.items()
        for path in matching(pattern, modules)
        for target, dim, splits, ndim in _targets(entry)
    ]


def _targets(entry: Any) -> Iterator[tuple[str, int, bool, int | None]]:
    if not isinstance(entry, Mapping):
        for target, output in _each("output", entry):
            if hasattr(output, "gather_dim"):
                yield target, output.gather_dim, False, None
        return
    for key, inputs in entry.items():
        for target, given in _each(str(key), inputs):
            if hasattr(given, "split_dim"):
                prefix = "output." if given.split_output else ""
                yield prefix + target, given.split_dim, True, given.expected_dims


def _each(target: str, described: Any) -> list[tuple[str, Any]]:
    if isinstance(described, list | tuple):
        return [(f"{target}.{index}", item) for index, item in enumerate(described)]
    return [(target, described)]


def require_plain_attention(modules: Mapping[str, nn.Module]) -> None:
    """A processor can be changed at any time, and one alone would go unnoticed."""
    for path, module in modules.items():
        processor = vars(module).get("processor", module._modules.get("processor"))
        if getattr(processor, "_parallel_config", None) is not None:
            raise UnsupportedError(
                f"diffusers' enable_parallelism() splits {path!r} already. Leave that call out."
            )
        if vars(module).get("is_amplify_history"):
            raise UnsupportedError(
                f"{path!r} finds its history by the length of the sequence, so it needs all of it."
            )
        backend = getattr(processor, "_attention_backend", None)
        name = getattr(backend, "value", backend)
        if name is not None and name not in _NATIVE:
            raise UnsupportedError(
                f"{path!r} has the attention backend {name!r}, which would see only a part of the "
                "sequence. Call set_attention_backend('native'), or '_native_flash'."
            )


def mask_as_meant(mask: torch.Tensor, batch: int, rows: Layout, columns: Layout) -> torch.Tensor:
    """diffusers fits a whole mask to this rank's keys, in ways that one process would not.

    Attention over the whole sequence could take neither of these shapes.
    """
    keys = layouts.total_length(columns)
    if layouts.is_split(columns) and mask.shape[-1] == keys + layouts.local_length(columns):
        # It pads a mask that is not as long as the keys by their length.
        mask = mask[..., :keys]
    if mask.ndim == 2 and len(mask) == batch != layouts.total_length(rows):
        # It reshapes a mask of (batch, keys) only if it is as long as the keys.
        mask = mask[:, None, None]
    return mask
