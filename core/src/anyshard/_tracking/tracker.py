"""`Tracker`: sends metrics from the main rank to files and services."""

from __future__ import annotations

import dataclasses
import importlib.util
import math
import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Self, cast, final

import torch
import torch.distributed as dist

from anyshard._distributed import launchers
from anyshard._errors import ConfigError, StateError, require, require_choice
from anyshard._numbers import as_count
from anyshard._plugins.declarations import TrackerSink
from anyshard._plugins.discovery import catalog
from anyshard._storage.addresses import local_path
from anyshard._tracking import media, sinks


@final
class Tracker:
    """Only the main rank writes. Nothing is communicated, so the others may call it or not."""

    def __init__(
        self,
        kinds: str | Iterable[str] = "jsonl",
        *,
        name: str = "run",
        config: Any = None,
        directory: str | os.PathLike[str] = "runs",
    ) -> None:
        require(isinstance(name, str) and bool(name.strip()), "name", "some text", name)
        chosen = [kinds] if isinstance(kinds, str) else list(dict.fromkeys(kinds))
        factories = [_factory(kind) for kind in chosen]
        settings = _plain(config or {})
        require(isinstance(settings, dict), "config", "a dict, a dataclass or a namespace", config)
        self._sinks: list[TrackerSink] = []
        self._closing, self._closed = ExitStack(), False
        rank = dist.get_rank() if dist.is_initialized() else launchers.rank()
        folder = local_path(directory, "directory") / _folder_name(name)
        with ExitStack() as stack:
            for factory in factories if rank == 0 else ():
                folder.mkdir(parents=True, exist_ok=True)
                self._sinks.append(factory(name=name, config=settings, directory=folder))
                stack.callback(self._sinks[-1].close)
            self._closing = stack.pop_all()

    def log(self, metrics: Mapping[str, Any], step: int) -> None:
        """Record this rank's values as they are; average them first with `world.mean`."""
        if self._closed:
            raise StateError("This tracker is closed. Make a new one; it appends to the same run.")
        require(isinstance(metrics, Mapping), "metrics", "a dict by name", type(metrics))
        step = as_count("step", step, least=0)
        for key, value in metrics.items():
            single = not isinstance(value, torch.Tensor) or value.numel() == 1
            expected = "one number, an anyshard.Image or an anyshard.Video"
            require(single, f"The metric {key!r}", expected, getattr(value, "shape", None))
        metrics = _with_media("", metrics)
        if self._sinks:
            values = _logged(metrics)
            for sink in self._sinks:
                sink.log(values, step)

    def close(self) -> None:
        self._closed = True
        self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _folder_name(name: str) -> str:
    safe = re.sub(r"[^\w.=+-]|^\.", "_", name)
    if len(safe.encode()) <= 200:
        return safe
    # The runs of a sweep often differ only at the end.
    return f"{safe.encode()[:180].decode(errors='ignore')}-{zlib.crc32(safe.encode()):08x}"


def _factory(kind: str) -> Callable[..., TrackerSink]:
    """Checked on every rank, so that the main one does not fail alone."""
    # pluggy gives a list, with each plugin's answer.
    answers = cast(list[Mapping[str, Any]], catalog().hooks.trackers())
    offered: dict[str, Callable[..., TrackerSink]] = {k: v for a in answers for k, v in a.items()}
    known = offered | sinks.BUILT_IN
    require_choice("A tracker's kind", kind, sorted(known))
    if kind in ("tensorboard", "wandb") and importlib.util.find_spec(kind) is None:
        raise ConfigError(f"The tracker {kind!r} needs its library: pip install {kind}.")
    return known[kind]


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    elif type(value).__name__.endswith("Namespace"):
        value = vars(value)
    elif hasattr(value, "tolist"):
        value = value.item() if math.prod(value.shape) == 1 else value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, int | float | str) else str(value)


def _with_media(key: object, value: Any) -> Any:
    """On every rank, so that the main one does not fail alone. A list becomes one batch."""
    if isinstance(value, Mapping):
        return {inner: _with_media(inner, item) for inner, item in value.items()}
    return media.batch_of(value, f"The metric {key!r}") if media.is_in(value) else value


def _logged(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _logged(item) for key, item in value.items()}
    return value if isinstance(value, media.Media) else _plain(value)
