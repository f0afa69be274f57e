"""The backend `mini`: each rank keeps one slice of every parameter, with plain collectives."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import nn

from anyshard.backend import Backend, Plan, Shard, Unit, UnitRunner, WholeGradients, hookimpl


@hookimpl
def backends() -> list[Backend]:
    lacks = {"pipeline": "it keeps no gradient in `.grad`", "tensor_plan": "use fsdp2"}
    ignores = ("bucket_mb", "cpu_offload", "options")
    return [Backend("mini", api_version=1, sharded=True, lacks=lacks, ignores=ignores)]


class Slices(UnitRunner):
    """One unit. Each parameter is flattened, padded and cut into a slice per rank."""

    def __init__(self, unit: Unit, plan: Plan, gradients: WholeGradients) -> None:
        super().__init__(unit, plan, gradients)
        self.peers, self.wire = plan.peers, plan.config.precision.reduce
        self.parameters = {name: plan.model.parameter(name) for name in unit.names}
        self.slices: dict[str, torch.Tensor] = {}
        self.buffers: dict[str, torch.Tensor] = {}
        self.shards: dict[str, Shard] = {}
        self.sums: dict[str, torch.Tensor] = {}
        plan.place(unit.names)
        for name, parameter in self.parameters.items():
            rows = self.cut(parameter.data)
            self.slices[name] = own = rows[self.peers.rank].clone()
            self.buffers[name] = torch.empty_like(rows, dtype=plan.compute_dtype(name))
            start = min(self.peers.rank * len(own), parameter.numel())
            unpadded = own[: parameter.numel() - start]
            self.shards[name] = Shard(name, parameter.shape, unpadded, start, unit=unit.path)
        self.release(backward=False)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        padding = -whole.numel() % self.peers.size
        return nn.functional.pad(whole.flatten(), (0, padding)).view(self.peers.size, -1)

    def gather(self, backward: bool) -> None:
        for name, parameter in self.parameters.items():
            # The same storage each time, because autograd has saved views of it.
            buffer, shape = self.buffers[name], self.shards[name].shape
            buffer.untyped_storage().resize_(buffer.nbytes)
            dist.all_gather(list(buffer), self.slices[name].to(buffer.dtype), self.peers.group)
            parameter.data = buffer.view(-1)[: torch.Size(shape).numel()].view(shape)

    def release(self, backward: bool) -> None:
        for name, parameter in self.parameters.items():
            parameter.data = self.buffers[name].new_empty(0)
            self.buffers[name].untyped_storage().resize_(0)

    def reduce(self, gradients: Iterator[tuple[str, torch.Tensor]]) -> None:
        for name, gradient in gradients:
            rows = self.cut(gradient / self.peers.size).to(self.wire or gradient.dtype)
            own = torch.empty_like(rows[0])
            dist.reduce_scatter(own, list(rows), group=self.peers.group)
            piece = own[: len(self.shards[name].data)].to(gradient.dtype)
            self.sums[name] = self.sums[name].add_(piece) if name in self.sums else piece


class Engine(nn.Module):
    def __init__(self, module: nn.Module, plan: Plan) -> None:
        super().__init__()
        self.module = module
        units = plan.units()
        self.gradients = WholeGradients(plan, [name for unit in units for name in unit.names])
        self.units = [Slices(unit, plan, self.gradients) for unit in units]

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.module(*args, **kwargs)


@hookimpl
def wrap(module: nn.Module, plan: Plan) -> nn.Module:
    return Engine(module, plan)


@hookimpl
def shards(engine: Engine) -> list[Shard]:
    return [shard for unit in engine.units for shard in unit.shards.values()]


@hookimpl
def gradients(engine: Engine) -> dict[str, torch.Tensor]:
    for unit in engine.units:
        unit.finish()
    return {name: piece for unit in engine.units for name, piece in unit.sums.items()}


@hookimpl
def zero_grad(engine: Engine) -> None:
    engine.gradients.clear()
    for unit in engine.units:
        unit.sums.clear()


@hookimpl
def reshard(engine: Engine) -> None:
    for unit in engine.units:
        unit.reshard()


@hookimpl
@contextmanager
def summon(engine: Engine) -> Iterator[None]:
    with ExitStack() as stack:
        for unit in engine.units:
            stack.enter_context(unit.suspended())
        yield


@hookimpl
def close(engine: Engine) -> None:
    for unit in engine.units:
        unit.close()
