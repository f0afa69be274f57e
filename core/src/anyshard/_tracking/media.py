"""`Image` and `Video`: pictures for a tracker, checked when they are made and encoded on use."""

from __future__ import annotations

import copy
import importlib.util
import io
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, final

from anyshard._errors import ConfigError, is_number, require
from anyshard._numbers import as_number
from anyshard._tracking import pixels

# Browsers slow a GIF down if a frame is shorter than two of its ticks, of 10 ms.
_TICK_MS, _MOST_FPS = 10, 50


class Media:
    """One item or a batch."""

    format: ClassVar[str]
    """The files' suffix."""

    def __init__(self, items: Sequence[Any], caption: str | Sequence[str] | None) -> None:
        if importlib.util.find_spec("PIL") is None:
            raise ConfigError("Images and video need Pillow: pip install pillow.")
        captions = caption if isinstance(caption, list | tuple) else [caption or ""] * len(items)
        fits = len(captions) == len(items) and all(isinstance(text, str) for text in captions)
        require(fits, "caption", f"some text, or a list of {len(items)}", caption)
        self._items = list(items)
        self.captions: list[str] = list(map(str, captions))
        """One for each item, which may be empty."""

    @cached_property
    def encoded(self) -> list[bytes]:
        """Each item's file."""
        return [self._encode(item) for item in self._items]

    def _encode(self, item: Any) -> bytes:
        raise NotImplementedError


@final
class Image(Media):
    """An image or a batch of them, for `Tracker.log`.

    `layout`, such as "CHW", names each array's dimensions, where its shape leaves them in doubt.
    `value_range` has the values of black and white: by default 0 and 1, or for uint8 0 and 255.
    """

    format = "png"

    def __init__(
        self,
        data: Any,
        *,
        caption: str | Sequence[str] | None = None,
        layout: str | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        layouts = _checked_layout(layout, "NCHW") or pixels.IMAGE_LAYOUTS
        frames = pixels.frames_of(data, layouts, (1, 3, 4), _checked_range(value_range))
        super().__init__(pixels.flattened(frames), caption)

    def _encode(self, item: Any) -> bytes:
        _as_pil(item).save(file := io.BytesIO(), "PNG")
        return file.getvalue()


@final
class Video(Media):
    """The frames of a video or of a batch of them, for `Tracker.log`. See `Image` for the rest."""

    format = "gif"

    def __init__(
        self,
        data: Any,
        *,
        fps: float = 8,
        caption: str | Sequence[str] | None = None,
        layout: str | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        fps = as_number(fps)
        require(is_number(fps) and 0.01 <= fps < math.inf, "fps", "at least 0.01", fps)
        layouts = _checked_layout(layout, "NTCHW") or pixels.VIDEO_LAYOUTS
        frames = pixels.frames_of(data, layouts, (1, 3), _checked_range(value_range))
        is_batch = isinstance(frames, list) and isinstance(frames[0], list)
        videos: Any = frames if is_batch else [frames]
        for video in videos:
            if not isinstance(video, list) or any(isinstance(frame, list) for frame in video):
                raise ConfigError(
                    "A Video takes a sequence of frames, or a batch of those. For grey frames with "
                    "no dimension for channels, pass layout='THW'."
                )
            sizes = sorted({frame.shape[:2] for frame in video})
            require(len(sizes) == 1, "A video's frames", "of one size", sizes)
        super().__init__([(video, min(fps, _MOST_FPS)) for video in videos], caption)

    def _encode(self, item: Any) -> bytes:
        frames, fps = item
        # Rounding the times, and not their differences, keeps the rate.
        ticks = (round(index * 1000 / _TICK_MS / fps) for index in range(len(frames) + 1))
        durations = [(end - start) * _TICK_MS for start, end in itertools.pairwise(ticks)]
        first, *rest = (_as_pil(frame).convert("RGB") for frame in frames)
        options = {"append_images": rest, "duration": durations if rest else durations[0]}
        first.save(file := io.BytesIO(), "GIF", save_all=True, loop=0, **options)
        return file.getvalue()


def _as_pil(frame: Any) -> Any:
    from PIL.Image import fromarray

    return fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame)


def _checked_layout(layout: str | None, letters: str) -> list[str]:
    if layout is None:
        return []
    is_sound = isinstance(layout, str) and set("HW") <= set(layout) <= set(letters)
    expected = f"H, W and any others of {letters}, each once, in the order of the dimensions"
    require(is_sound and len(set(layout)) == len(layout), "layout", expected, layout)
    return [layout]


def _checked_range(span: Any) -> pixels.Range:
    if span is None:
        return None
    ends = list(map(as_number, span)) if isinstance(span, list | tuple) else []
    is_pair = len(ends) == 2 and all(is_number(end) and math.isfinite(end) for end in ends)
    require(is_pair and ends[0] < ends[1], "value_range", "a pair such as (-1, 1)", span)
    return float(ends[0]), float(ends[1])


def is_in(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(is_in, value))
    return isinstance(value, Media) or pixels.is_pil(value)


def batch_of(value: Any, what: str) -> Media:
    """PIL images, or media of one kind, as one batch."""
    given = value if isinstance(value, list | tuple) else [value]
    parts = [Image(item) if pixels.is_pil(item) else item for item in given]
    if {type(part) for part in parts} not in ({Image}, {Video}):
        raise ConfigError(
            f"{what} must be a flat list of only images or only videos. For lists of frames, use "
            "anyshard.Video(frames)."
        )
    batch: Media = copy.copy(parts[0])
    vars(batch).pop("encoded", None)
    batch._items = [item for part in parts for item in part._items]
    batch.captions = [caption for part in parts for caption in part.captions]
    return batch
