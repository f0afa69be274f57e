"""Turns pictures in any layout, dtype and range into arrays of bytes, channels last."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from anyshard._errors import ConfigError, listing

Frames: TypeAlias = "np.ndarray[Any, Any] | list[Frames]"
"""One picture, or lists of them as deep as the data was."""
Range: TypeAlias = "tuple[float, float] | None"

_STILL = ("HW", "HWC", "CHW")
IMAGE_LAYOUTS = (*_STILL, "NHWC", "NCHW")
VIDEO_LAYOUTS = (*_STILL, "THWC", "TCHW", "CTHW", "NTHWC", "NTCHW", "NCTHW")
# Interpolation and 16-bit rounding overshoot a little.
_MARGIN = 0.02


def is_pil(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def frames_of(data: Any, layouts: Sequence[str], channels: Sequence[int], span: Range) -> Frames:
    if isinstance(data, list | tuple) and data:
        return [frames_of(item, layouts, channels, span) for item in data]
    if is_pil(data):
        array = np.array(_in_a_plain_mode(data, has_alpha=4 in channels))
        return frames_of(array, ["HW" if array.ndim == 2 else "HWC"], channels, span)
    if isinstance(data, torch.Tensor):
        # NumPy has no bf16.
        data = (data.detach().float() if data.is_floating_point() else data).cpu().numpy()
    if not isinstance(data, np.ndarray) or not data.size:
        kind = "an empty list" if isinstance(data, list | tuple) else type(data).__name__
        raise ConfigError(
            "Pictures must be PIL images, arrays or tensors, or lists of them, not "
            f"{getattr(data, 'shape', kind)}."
        )
    layout = _only_layout(data.shape, layouts, channels)
    array = _as_bytes(data, span).transpose([layout.index(n) for n in "NTHWC" if n in layout])
    return _split(array if "C" in layout else array[..., None])


def _in_a_plain_mode(image: Any, *, has_alpha: bool) -> Any:
    # Pillow would clip the values of its wide modes.
    if image.mode in ("L", "F") or image.mode.startswith("I"):
        return image
    is_transparent = image.mode.upper().endswith("A") or "transparency" in image.info
    return image.convert("RGBA" if has_alpha and is_transparent else "RGB")


def _only_layout(shape: tuple[int, ...], layouts: Sequence[str], channels: Sequence[int]) -> str:
    fitting = [
        layout
        for layout in layouts
        if len(layout) == len(shape) and ("C" not in layout or shape[layout.index("C")] in channels)
    ]
    if len(fitting) == 1:
        return fitting[0]
    doubt = f"fits each of {listing(fitting)}" if fitting else f"fits none of {listing(layouts)}"
    raise ConfigError(
        f"The shape {shape} {doubt}, where C is one of {list(channels)}. Name its dimensions with "
        "layout=, in the letters N (batch), T (time), C, H and W."
    )


def _as_bytes(array: np.ndarray[Any, Any], span: Range) -> np.ndarray[Any, Any]:
    """Always a copy, since the caller may go on to change its own."""
    if span is None and array.dtype == np.uint8:
        return array.copy()
    if array.dtype.kind not in ("bf" if span is None else "bfiu"):
        raise ConfigError(
            f"Pictures of {array.dtype} have no usual range. Give real numbers, and those of black "
            "and white, as in value_range=(0, 255)."
        )
    values = array.astype(np.float32)
    if np.isnan(values).any():
        warnings.warn("A picture has NaN, which is shown as black.", stacklevel=2)
    if span is None and ((values < -_MARGIN) | (values > 1 + _MARGIN)).any():
        # No error: a model's output may leave the range late in a run.
        warnings.warn(
            "A picture has values outside 0 to 1, which are clipped. Give those of black and "
            "white, as in value_range=(-1, 1).",
            stacklevel=2,
        )
    low, high = span or (0, 1)
    scaled = np.nan_to_num((values.clip(low, high) - low) * (255 / (high - low)))
    result: np.ndarray[Any, Any] = scaled.round().astype(np.uint8)
    return result


def _split(array: np.ndarray[Any, Any]) -> Frames:
    return array if array.ndim == 3 else [_split(item) for item in array]


def flattened(frames: Frames) -> list[np.ndarray[Any, Any]]:
    if isinstance(frames, list):
        return [frame for item in frames for frame in flattened(item)]
    return [frames]
