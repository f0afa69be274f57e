"""The ranks that hold a wrapped model: the world's, or those of the setting `mesh`."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from anyshard._distributed.world import World, rank_mesh
from anyshard._errors import ConfigError
from anyshard._plan.planning import StaticPlan


def ranks_for(
    given: DeviceMesh | dist.ProcessGroup | None, static: StaticPlan, world: World
) -> tuple[DeviceMesh, dist.ProcessGroup]:
    """The backend's mesh, and one group of all the ranks in it."""
    if given is not None:
        return _given_ranks(given, world)
    ranks = rank_mesh(world)
    return ranks.mesh(static.mesh_axes), ranks.group(("replicate", "shard", "context", "tensor"))


def _given_ranks(given: Any, world: World) -> tuple[DeviceMesh, dist.ProcessGroup]:
    kind = world.device.type
    if isinstance(given, dist.ProcessGroup):
        return DeviceMesh.from_group(given, kind, mesh_dim_names=("shard",)), given
    if given.get_coordinate() is None:
        raise ConfigError(
            f"Rank {world.rank} is not in mesh. Call wrap() only on the mesh's ranks."
        )
    if given.ndim == 1:
        return _given_ranks(given.get_group(), world)
    if given.ndim > 2:
        raise ConfigError(
            f"mesh must be (shard) or (replicate, shard), not {given.ndim}-dimensional."
        )
    ranks = sorted(given.mesh.flatten().tolist())
    group = (
        dist.group.WORLD
        if len(ranks) == world.size
        else dist.new_group(ranks, use_local_synchronization=True)
    )
    names = ("replicate", "shard")
    return DeviceMesh.from_group(
        given.get_all_groups(), kind, given.mesh, mesh_dim_names=names
    ), group  # type: ignore[return-value]
