"""Shard views of DTensor parameters."""

from __future__ import annotations

import math

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from anyshard.backend import ModelMap, Shard
from anyshard_fsdp2.internals import local


def describe(model: ModelMap) -> list[Shard]:
    tensors = {n: p for n in model.slots if isinstance(p := model.parameter(n), DTensor)}
    if not tensors:
        return []
    widest = max((tensor.device_mesh for tensor in tensors.values()), key=lambda mesh: mesh.size())
    units = {model.path_of(m) for m in model.outer[""].modules() if isinstance(m, FSDPModule)}
    shards = []
    for name, tensor in tensors.items():
        unit = name
        while unit and unit not in units:
            unit = unit.rpartition(".")[0]
        replica, replicas = _among_copies(tensor, widest)
        shards.append(
            Shard(
                name,
                tensor.shape,
                local(tensor).detach(),
                _corner(tensor),
                replica=replica,
                replicas=replicas,
                unit=unit,
                holder=tensor,
            )
        )
    return shards


def _corner(tensor: DTensor) -> tuple[int, ...]:
    """Each placement chunks what the last one left. A strided one was applied after the others."""
    mesh, offsets, sizes = tensor.device_mesh, [0] * tensor.ndim, list(tensor.shape)
    cuts = [(axis, p) for axis, p in enumerate(tensor.placements) if hasattr(p, "dim")]
    for axis, placement in sorted(cuts, key=lambda cut: hasattr(cut[1], "split_factor")):
        dim = placement.dim
        chunk = math.ceil(sizes[dim] / mesh.size(axis))
        start = min(chunk * mesh.get_local_rank(axis), sizes[dim])
        offsets[dim] += start
        sizes[dim] = min(chunk, sizes[dim] - start)
    return tuple(offsets)


def _among_copies(tensor: DTensor, widest: DeviceMesh) -> tuple[int, int]:
    """Copies of a piece lie along the axes of the widest mesh that do not cut the tensor."""

    def axes(mesh: DeviceMesh) -> tuple[object, ...]:
        return mesh.mesh_dim_names or tuple(range(mesh.ndim))

    placed = zip(axes(tensor.device_mesh), tensor.placements, strict=True)
    cutting = {axis for axis, placement in placed if hasattr(placement, "dim")}
    replica, replicas = 0, 1
    for index, axis in enumerate(axes(widest)):
        if axis not in cutting:
            replica = replica * widest.size(index) + widest.get_local_rank(index)
            replicas *= widest.size(index)
    return replica, replicas
