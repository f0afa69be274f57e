"""Data for error messages only: which package to install when a plugin is missing."""

from __future__ import annotations

from typing import NamedTuple


class KnownPlugin(NamedTuple):
    package: str
    backends: tuple[str, ...]
    marks: frozenset[str]
    """Class names of modules or parameters, or attributes of parameters, that the engine leaves."""

    @property
    def remedy(self) -> str:
        folder = self.package.removeprefix("anyshard-")
        return f"Install {self.package}: `pip install ./plugins/{folder}` in anyshard's repository."


KNOWN_PLUGINS = (
    KnownPlugin("anyshard-ddp", ("ddp",), frozenset({"DistributedDataParallel"})),
    KnownPlugin(
        "anyshard-fsdp1", ("fsdp1",), frozenset({"FullyShardedDataParallel", "_fsdp_flattened"})
    ),
    KnownPlugin("anyshard-fsdp2", ("fsdp2",), frozenset({"FSDPModule", "DTensor"})),
    KnownPlugin(
        "anyshard-zero",
        ("zero1", "zero2", "zero3"),
        frozenset({"DeepSpeedEngine", "ds_tensor", "_hp_mapping"}),
    ),
)
