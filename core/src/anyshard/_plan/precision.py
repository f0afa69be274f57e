"""The dtype that each parameter and buffer is kept in, and the one that forward gets."""

from __future__ import annotations

import torch

from anyshard._plan.config import Precision
from anyshard._shards.names import ModelMap


def fp32_names(model: ModelMap, precision: Precision) -> set[str]:
    """The parameters inside the classes that are kept in fp32."""
    kept = tuple(
        f"{path}." if path else ""
        for path, module in model.modules.items()
        if isinstance(module, precision.keep_fp32)
    )
    return {name for key, name in model.aliases.items() if key.startswith(kept)}


def master_dtype(parameter: torch.Tensor, precision: Precision, keep_fp32: bool) -> torch.dtype:
    if not parameter.is_floating_point():
        return parameter.dtype
    if parameter.requires_grad:
        return torch.float32 if keep_fp32 else precision.master or parameter.dtype
    return torch.float32 if precision.compute == torch.float32 else parameter.dtype


def buffer_dtype(buffer: torch.Tensor, precision: Precision) -> torch.dtype:
    if not buffer.is_floating_point():
        return buffer.dtype
    return precision.buffer or (
        torch.float32 if precision.compute == torch.float32 else buffer.dtype
    )
