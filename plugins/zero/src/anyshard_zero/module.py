"""The module that runs a user's model on a DeepSpeed engine.

DeepSpeed partitions, gathers and reduces. It sees only holders of the parameters, so it changes
nothing in the user's modules; and the core steps the user's optimizer on its master partitions,
so that groups, unused parameters and `zero_grad` mean what they mean in torch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import nn

from anyshard.backend import Peers, Plan, Shard, Unit, eager, hooks_suspended
from anyshard_zero import internals, settings, startup
from anyshard_zero.reduction import Reduction
from anyshard_zero.units import Stage3Runner


class ZeroModule(nn.Module):
    def __init__(self, module: nn.Module, plan: Plan) -> None:
        super().__init__()
        self.module = module
        self.shards: list[Shard] = []
        self._runners: list[Stage3Runner] = []
        self._frozen_masters: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._reduction: Reduction | None = None
        self._partitions: internals.Partitions | None = None
        self._prefetches = self._has_run = False
        units = self._choose_units(plan)
        self._parameters_by_name = {
            n: plan.model.parameter(n) for unit in units for n in unit.names
        }
        self._own_attributes = {name: set(vars(p)) for name, p in self._parameters_by_name.items()}
        if self._parameters_by_name:
            with internals.numbered_from_zero():
                self._start(plan, units)

    @staticmethod
    def _choose_units(plan: Plan) -> list[Unit]:
        if settings.stage_of(plan) == 3:
            return plan.units()
        model = plan.model
        names = [
            n for n in model.slots if model.parameter(n).requires_grad and n not in plan.ignored
        ]
        return [Unit("", model.root, tuple(n for n in names if model.parameter(n).numel()), False)]

    def _start(self, plan: Plan, units: list[Unit]) -> None:
        stage, parameters = settings.stage_of(plan), self._parameters_by_name
        config, group = settings.deepspeed_config(plan), plan.mesh.get_group("shard")
        kinds = {name: (plan.compute_dtype(name), plan.master_dtype(name)) for name in parameters}
        holders = nn.ModuleList()
        exact: dict[str, torch.Tensor] = {}
        """Master values from before the cast. They wait on the host."""
        for unit in units:
            for name in unit.names:
                parameter, (compute, master) = parameters[name], kinds[name]
                is_blank = parameter.is_meta and parameter.requires_grad
                # One at a time, so that the device never holds the model in master precision.
                plan.place([name])
                if compute != master and not is_blank:
                    exact[name] = _kept_on_host(parameter.data, stage, group)
                parameter.data = parameter.data.to(compute)
            holders.append(nn.ParameterList([parameters[name] for name in unit.names]))
            if stage == 3 and unit.names:
                startup.partition(holders[-1], config, group)

        groups: dict[tuple[torch.dtype, torch.dtype], list[nn.Parameter]] = defaultdict(list)
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                groups[kinds[name]].append(parameter)
        self.deepspeed = startup.initialize(holders, list(groups.values()), config, group)
        partitions = self._partitions = internals.Partitions.of(self.deepspeed)
        master_of = {id(parameters[name]): master for name, (_, master) in kinds.items()}
        pinned = config["zero_optimization"].get("offload_param", {}).get("pin_memory")
        if isinstance(partitions, internals.Stage3) and pinned and plan.device.type != "cpu":
            partitions.pin_partitions()
        partitions.take_over(lambda parameter: master_of[id(parameter)])

        across = Peers(plan.mesh.get_group("replicate") if plan.mesh.ndim > 1 else None)
        for unit in units:
            for name in unit.names:
                shard = partitions.shard(name, parameters[name])
                if name in exact:
                    piece = _own_piece(exact.pop(name), shard, stage, Peers(group), plan.device)
                    shard = self._with_exact_values(shard, piece)
                place = {"replica": across.rank, "replicas": across.size, "unit": unit.path}
                self.shards.append(attrs.evolve(shard, **place))  # type: ignore[arg-type]
        self._shard_of = {parameters[shard.name]: shard for shard in self.shards}
        self._reduction = Reduction(partitions, parameters, plan, across)
        if isinstance(partitions, internals.Stage3):
            # DeepSpeed checks its prefetch trace with collectives over the whole world.
            self._prefetches = plan.peers.size == dist.get_world_size()
            partitions.gather_after_writes()
            self._runners = [
                Stage3Runner(unit, plan, holder, partitions, self._reduction)
                for unit, holder in zip(units, holders, strict=True)
                if unit.names
            ]
        self._reduction.follow()

    def _with_exact_values(self, shard: Shard, piece: torch.Tensor) -> Shard:
        """DeepSpeed made its masters from the rounded parameters, and none for frozen ones."""
        parameter = self._parameters_by_name[shard.name]
        if parameter.requires_grad:
            shard.data.copy_(piece)
            return shard
        piece = piece.to(shard.data.device)
        self._frozen_masters[shard.name] = (shard.data, piece)
        return attrs.evolve(shard, data=piece)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        self._begin_forward()
        return self.module(*args, **kwargs)

    @eager
    def _begin_forward(self) -> None:
        self._has_run = True
        if self._prefetches and isinstance(self._partitions, internals.Stage3):
            self._partitions.begin_forward()

    def gradients(self) -> dict[str, torch.Tensor]:
        if self._reduction is None or self._partitions is None:
            return {}
        for runner in self._runners:
            runner.finish()
        self._reduction.finish()
        return self._partitions.gradients(self._shard_of)

    def drop_gradients(self) -> None:
        if self._reduction is not None:
            self._reduction.drop()

    def reshard(self) -> None:
        for runner in self._runners:
            runner.reshard()
        if self._has_run and isinstance(self._partitions, internals.Stage3):
            self._has_run = False
            self._partitions.drop_prefetched()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(hooks_suspended(self.modules(), "deepspeed"))
            for runner in self._runners:
                stack.enter_context(runner.suspended())
            yield

    def publish(self, names: Collection[str]) -> None:
        for name, (rounded, master) in self._frozen_masters.items():
            if name in names:
                rounded.copy_(master)
        # Stages 1 and 2 would gather every partition, though none was written.
        if self._partitions is not None and not self._parameters_by_name.keys().isdisjoint(names):
            self._partitions.publish()

    def destroy(self) -> None:
        for runner in self._runners:
            runner.close()
        if self._partitions is not None:
            self._partitions.engine.destroy()
        # Without DeepSpeed's marks, a module with whole parameters is plain again.
        for name, parameter in self._parameters_by_name.items():
            for attribute in vars(parameter).keys() - self._own_attributes[name]:
                delattr(parameter, attribute)
        self._modules.pop("deepspeed", None)
        self._reduction = self._partitions = None
        self._runners, self.shards, self._shard_of = [], [], {}


def _kept_on_host(whole: torch.Tensor, stage: int, group: dist.ProcessGroup) -> torch.Tensor:
    """Stage 3's pieces are known beforehand. On the others, the first rank keeps all for all."""
    if stage == 3:
        return internals.stage3_piece(whole.flatten(), group).to("cpu", copy=True)
    return whole.cpu() if group.rank() == 0 else whole.new_empty(0, device="cpu")


def _own_piece(
    kept: torch.Tensor, shard: Shard, stage: int, peers: Peers, device: torch.device
) -> torch.Tensor:
    """Collective. This rank's piece of what `_kept_on_host` kept."""
    if stage == 3:
        return kept.view(shard.data.shape)
    whole = kept.to(device) if peers.rank == 0 else kept.new_empty(shard.shape, device=device)
    peers.broadcast([whole])
    return shard.region.cut(whole)
