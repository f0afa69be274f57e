"""The entry point of the backends `zero1`, `zero2` and `zero3`. It imports no engine."""

from __future__ import annotations

import sys

from torch import nn

from anyshard.backend import Backend, Found, hookimpl

_LACKS = {
    "pipeline": "a schedule scales `.grad`, which ZeRO does not keep; use fsdp2 or ddp",
    "tensor_plan": "use fsdp2",
}


@hookimpl
def backends() -> list[Backend]:
    return [
        Backend(
            f"zero{stage}",
            api_version=1,
            hooks="anyshard_zero.hooks",
            sharded=stage == 3,
            places_parameters=True,
            lacks=_LACKS,
            ignores=() if stage == 3 else ("units", "reshard_after_forward"),
        )
        for stage in (1, 2, 3)
    ]


@hookimpl
def detect(module: nn.Module) -> Found | None:
    if "deepspeed" not in sys.modules:
        return None
    from anyshard_zero.foreign import recognise

    return recognise(module)


@hookimpl
def unwrap(module: nn.Module) -> nn.Module | None:
    engine_class = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ())
    return module._modules["module"] if isinstance(module, engine_class) else None
