"""The default of each backend hook. Together they are the backend `single`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from anyshard._distributed.peers import Peers
from anyshard._plugins.declarations import API_VERSION, TUNINGS, Backend
from anyshard._shards.names import ModelMap
from anyshard._shards.shard import Shard
from anyshard.hookspecs import hookimpl

SINGLE = Backend(
    "single",
    api_version=API_VERSION,
    hooks=object(),
    communicates=False,
    lacks=dict.fromkeys(("pipeline", "tensor_plan"), "it never communicates"),
    ignores=TUNINGS,
)


@hookimpl
def wrap(module: nn.Module) -> nn.Module:
    return module


@hookimpl
def shards(model: ModelMap, peers: Peers) -> Sequence[Shard]:
    return [Shard.replicated(name, model.parameter(name), peers) for name in model.slots]


@hookimpl
def no_sync() -> AbstractContextManager[object]:
    return nullcontext()


@hookimpl
def backward(loss: torch.Tensor) -> bool:
    torch.autograd.backward(loss)
    return True


@hookimpl
def gradients(shards: Sequence[Shard], peers: Peers, deferred: bool) -> Mapping[str, torch.Tensor]:
    if deferred:
        peers.average_gradients([shard.data for shard in shards if shard.data.requires_grad])
    return {shard.name: grad for shard in shards if (grad := shard.data.grad) is not None}


@hookimpl
def clip(default: Callable[[], torch.Tensor]) -> torch.Tensor:
    return default()


@hookimpl
def state_dict(default: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    return default()


@hookimpl
def summon() -> AbstractContextManager[object]:
    return nullcontext()
