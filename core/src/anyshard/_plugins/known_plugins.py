"""For error messages only: which package to install when a plugin is missing."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn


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


def plugin_that_marked(module: nn.Module) -> KnownPlugin | None:
    """The plugin whose engine has left its marks on `module` or on its own parameters."""
    parameters = [parameter for parameter in module._parameters.values() if parameter is not None]
    kinds = {type(module), *map(type, parameters)}
    marks = {base.__name__ for kind in kinds for base in kind.__mro__}.union(*map(vars, parameters))
    return next((plugin for plugin in KNOWN_PLUGINS if plugin.marks & marks), None)
