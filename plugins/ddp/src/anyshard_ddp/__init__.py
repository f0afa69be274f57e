"""The entry point of the backend `ddp`. It imports no engine."""

from __future__ import annotations

from torch import nn

from anyshard.backend import Backend, Found, hookimpl


@hookimpl
def backends() -> list[Backend]:
    return [
        Backend(
            "ddp",
            api_version=1,
            hooks="anyshard_ddp.hooks",
            lacks={"tensor_plan": "use fsdp2"},
            ignores=("units", "reshard_after_forward", "cpu_offload"),
        )
    ]


@hookimpl
def detect(module: nn.Module) -> Found | None:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return Found("ddp", module, module.process_group)
    return None


@hookimpl
def unwrap(module: nn.Module) -> nn.Module | None:
    return module.module if isinstance(module, nn.parallel.DistributedDataParallel) else None
