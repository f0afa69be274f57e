"""The entry point of the backend `fsdp1`. It imports no engine."""

from __future__ import annotations

import sys

from torch import nn

from anyshard.backend import Backend, Found, hookimpl


@hookimpl
def backends() -> list[Backend]:
    return [
        Backend(
            "fsdp1",
            api_version=1,
            hooks="anyshard_fsdp1.hooks",
            sharded=True,
            lacks={
                "pipeline": "a schedule runs several forwards before their backwards; use fsdp2",
                "tensor_plan": "use fsdp2",
            },
            ignores=("bucket_mb",),
        )
    ]


@hookimpl
def detect(module: nn.Module) -> Found | None:
    if "torch.distributed.fsdp" not in sys.modules:
        return None
    from anyshard_fsdp1.internals import recognise

    return recognise(module)


@hookimpl
def unwrap(module: nn.Module) -> nn.Module | None:
    return module._modules.get("_fsdp_wrapped_module")
