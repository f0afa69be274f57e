"""What DeepSpeed ZeRO does differently, for a model that `wrap` made. See also foreign.py."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import AbstractContextManager

import torch
from torch import nn

from anyshard.backend import Plan, Shard, hookimpl
from anyshard_zero import settings
from anyshard_zero.module import ZeroModule


@hookimpl
def check(plan: Plan) -> None:
    settings.deepspeed_config(plan)


@hookimpl
def wrap(module: nn.Module, plan: Plan) -> nn.Module:
    return ZeroModule(module, plan)


@hookimpl
def shards(engine: ZeroModule) -> list[Shard]:
    return engine.shards


@hookimpl
def gradients(engine: ZeroModule) -> dict[str, torch.Tensor]:
    return engine.gradients()


@hookimpl
def zero_grad(engine: ZeroModule) -> None:
    engine.drop_gradients()


@hookimpl
def reshard(engine: ZeroModule) -> None:
    engine.reshard()


@hookimpl
def publish(engine: ZeroModule, names: Collection[str]) -> None:
    engine.publish(names)


@hookimpl
def summon(engine: ZeroModule) -> AbstractContextManager[None]:
    return engine.suspended()


@hookimpl
def close(engine: ZeroModule) -> None:
    engine.destroy()
