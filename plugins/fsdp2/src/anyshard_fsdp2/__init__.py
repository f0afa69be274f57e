"""The entry point of the backend `fsdp2`. It imports no engine."""

from __future__ import annotations

import sys

from torch import nn

from anyshard.backend import Backend, Found, hookimpl


@hookimpl
def backends() -> list[Backend]:
    return [
        Backend(
            "fsdp2",
            api_version=1,
            hooks="anyshard_fsdp2.hooks",
            sharded=True,
            ignores=("bucket_mb",),
        )
    ]


@hookimpl
def detect(module: nn.Module) -> Found | None:
    if "torch.distributed.fsdp" not in sys.modules:
        return None
    from anyshard_fsdp2.internals import recognise

    return recognise(module)
