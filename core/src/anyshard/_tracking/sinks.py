"""The built-in kinds of tracker."""

from __future__ import annotations

import hashlib
import io
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from anyshard._errors import is_number
from anyshard._plugins.declarations import TrackerSink
from anyshard._tracking.media import Image, Media


class _JsonLines:
    def __init__(self, name: str, config: dict[str, Any], directory: Path) -> None:
        self._directory = directory
        run = {"name": name, "config": _finite(config)}
        (directory / "run.json").write_text(json.dumps(run, indent=2) + "\n")
        self._file = open(directory / "metrics.jsonl", "ab+", buffering=0)  # noqa: SIM115
        # A killed run may have left half of a line.
        if self._file.tell() and os.pread(self._file.fileno(), 1, self._file.tell() - 1) != b"\n":
            self._file.write(b"\n")

    def log(self, metrics: Mapping[str, Any], step: int) -> None:
        values = _finite(_replace_media(metrics, partial(self._write_files, step)))
        self._file.write(json.dumps({"step": step, **values} | {"step": step}).encode() + b"\n")

    def _write_files(self, step: int, key: str, media: Media) -> dict[str, Any]:
        """Named by their bytes too, so that no other metric and no resumed run replaces them."""
        (self._directory / "media").mkdir(exist_ok=True)
        paths = []
        for content in media.encoded:
            digest = hashlib.sha256(content).hexdigest()[:16]
            paths.append(f"media/{step:08d}-{_label(key)}-{digest}.{media.format}")
            (self._directory / paths[-1]).write_bytes(content)
        entry = {"images" if isinstance(media, Image) else "videos": paths}
        return entry | ({"captions": media.captions} if any(media.captions) else {})

    def close(self) -> None:
        self._file.close()


class _TensorBoard:
    def __init__(self, name: str, config: dict[str, Any], directory: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(directory))
        self._writer.add_text("config", _verbatim(json.dumps({"name": name, **config}, indent=2)))

    def log(self, metrics: Mapping[str, Any], step: int) -> None:
        for key, value in metrics.items():
            if isinstance(value, int | float):
                self._writer.add_scalar(key, value, step)
            elif isinstance(value, Media):
                self._add_media(key, value, step)
            elif isinstance(value, Mapping):
                self.log({f"{key}/{inner}": item for inner, item in value.items()}, step)
            else:
                self._writer.add_text(key, _verbatim(str(value)), step)

    def _add_media(self, key: str, media: Media, step: int) -> None:
        """As encoded images: `add_video` needs moviepy, and without it writes nothing."""
        from PIL.Image import open as open_image
        from tensorboard.compat.proto.summary_pb2 import Summary

        files: Any = self._writer.file_writer
        for index, (content, caption) in enumerate(zip(media.encoded, media.captions, strict=True)):
            tag = f"{key}/{index}" if len(media.encoded) > 1 else key
            width, height = open_image(io.BytesIO(content)).size
            image = Summary.Image(height=height, width=width, encoded_image_string=content)
            files.add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)
            if caption:
                self._writer.add_text(f"{tag}/caption", _verbatim(caption), step)

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, name: str, config: dict[str, Any], directory: Path) -> None:
        import wandb

        self._run = wandb.init(name=name, config=config, dir=str(directory), reinit="create_new")

    def log(self, metrics: Mapping[str, Any], step: int) -> None:
        self._run.log(_replace_media(metrics, self._converted), step=step)

    @staticmethod
    def _converted(key: str, media: Media) -> Any:
        import wandb
        from PIL.Image import open as open_image

        items = [
            wandb.Image(open_image(file), caption=caption or None)
            if isinstance(media, Image)
            else wandb.Video(file, caption=caption or None, format=media.format)
            for file, caption in zip(map(io.BytesIO, media.encoded), media.captions, strict=True)
        ]
        for item in items:
            # W&B would put the metric's name into the file's, however long it is.
            item.bind_to_run = partial(_bind_by_label, item.bind_to_run)
        return items if len(items) > 1 else items[0]

    def close(self) -> None:
        self._run.finish()


BUILT_IN: dict[str, Callable[..., TrackerSink]] = {
    "jsonl": _JsonLines,
    "tensorboard": _TensorBoard,
    "wandb": _WeightsAndBiases,
}


def _label(key: str) -> str:
    """What a file's name shows of a metric's. A hash of the file keeps names apart."""
    return re.sub(r"[^\w=+-]", "_", key)[:40]


def _bind_by_label(
    bind: Callable[..., None], run: Any, key: str, *args: Any, **kwargs: Any
) -> None:
    bind(run, _label(key), *args, **kwargs)


def _replace_media(
    metrics: Mapping[str, Any], convert: Callable[[str, Media], Any]
) -> dict[str, Any]:
    replaced = dict(metrics)
    for key, value in metrics.items():
        if isinstance(value, Media):
            replaced[key] = convert(key, value)
        elif isinstance(value, Mapping):
            replaced[key] = _replace_media(value, convert)
    return replaced


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return str(value) if is_number(value) and not math.isfinite(value) else value


def _verbatim(text: str) -> str:
    """TensorBoard would render it as Markdown."""
    return "".join(f"    {line}\n" for line in text.splitlines())
