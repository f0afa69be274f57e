"""What DeepSpeed ZeRO does differently. `engine` is our `ZeroModule`, or other code's engine."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from anyshard.backend import Binding, ModelMap, Plan, Shard, hookimpl, hooks_suspended
from anyshard_zero import foreign, settings
from anyshard_zero.internals import Partitions
from anyshard_zero.module import ZeroModule


@hookimpl
def check(plan: Plan) -> None:
    settings.deepspeed_config(plan)


@hookimpl
def wrap(module: nn.Module, plan: Plan) -> nn.Module:
    return ZeroModule(module, plan)


@hookimpl
def shards(engine: nn.Module, model: ModelMap) -> list[Shard]:
    return engine.shards if isinstance(engine, ZeroModule) else foreign.describe(engine, model)


@hookimpl
def no_sync(engine: nn.Module) -> None:
    """Our module follows the watcher. Other code's engine reduces anyway, with the same result."""
    if not isinstance(engine, ZeroModule):
        foreign.require(engine, "no_sync", accumulation=True)


@hookimpl
def backward(engine: nn.Module, loss: torch.Tensor) -> bool | None:
    return None if isinstance(engine, ZeroModule) else foreign.backward(engine, loss)


@hookimpl
def gradients(
    engine: nn.Module, model: ModelMap, shards: Sequence[Shard]
) -> dict[str, torch.Tensor]:
    return (
        engine.gradients()
        if isinstance(engine, ZeroModule)
        else foreign.gradients(engine, model, shards)
    )


@hookimpl
def clip(engine: nn.Module, max_norm: float | None) -> None:
    if not isinstance(engine, ZeroModule):
        clips = max_norm is not None
        foreign.require(engine, "clip_grad_norm", accumulation=True, clipping=clips, scaling=True)


@hookimpl
def zero_grad(engine: nn.Module) -> None:
    if isinstance(engine, ZeroModule):
        engine.drop_gradients()
    else:
        Partitions.of(engine).drop_gradients()


@hookimpl
def reshard(engine: nn.Module) -> None:
    if isinstance(engine, ZeroModule):
        engine.reshard()


@hookimpl
def publish(engine: nn.Module, names: Collection[str]) -> None:
    if isinstance(engine, ZeroModule):
        engine.publish(names)
    else:
        Partitions.of(engine).publish()


@hookimpl
@contextmanager
def summon(engine: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(hooks_suspended(engine.modules(), "deepspeed", "anyshard_zero"))
        if not isinstance(engine, ZeroModule):
            stack.enter_context(foreign.standing_aside(engine))
        yield


@hookimpl
def bind_optimizer(
    engine: nn.Module, optimizer: torch.optim.Optimizer, shards: Sequence[Shard]
) -> Binding | None:
    return None if isinstance(engine, ZeroModule) else foreign.bind(engine, optimizer, shards)


@hookimpl
def close(engine: nn.Module) -> None:
    engine.destroy()  # type: ignore[operator]
