import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard.testing import run_ranks


def describe():
    with anyshard.init(replicate=2, tensor=2, seed=3) as world:
        axes = {
            name: (axis.size, axis.rank, axis.enabled)
            for name in ("replicate", "shard", "tensor", "data")
            if (axis := getattr(world, name))
        }
        meshes = (
            world.mesh().shape,
            world.mesh("tensor").mesh.tolist(),
            world.mesh("data").mesh.tolist(),
        )
        assert world.mesh()["tensor"].get_local_rank() == world.tensor.rank
        reduced = (world.sum(world.rank), world.mean(torch.tensor([world.rank])).item())
        draws = (torch.rand(()).item(), random.random(), np.random.rand())
    assert not dist.is_initialized()
    return axes, meshes, reduced, draws


def test_axes_meshes_reductions_and_seeds():
    results = run_ranks(describe, 4, init=False)
    axes, meshes, reduced, _ = results[3]
    assert axes == {
        "replicate": (2, 1, True),
        "shard": (1, 0, False),
        "tensor": (2, 1, True),
        "data": (2, 1, True),
    }
    assert meshes == ((1, 2, 1, 1, 2), [2, 3], [1, 3])
    assert reduced == (4, 2.0)
    draws = [result[3] for result in results]
    assert draws[0] == draws[1] and draws[2] == draws[3]
    assert all(a != b for a, b in zip(draws[0], draws[2], strict=True))
    assert draws[0][0] == torch.rand((), generator=torch.Generator().manual_seed(3)).item()


def main_first(path):
    with pytest.raises(
        anyshard.ConfigError, match="context=2 x tensor=1 = 2, which does not divide the world's 3"
    ):
        anyshard.init(context=2)
    world = anyshard.init()
    for local in (False, True):
        with world.main_first(local=local):
            assert (path / str(local)).exists() != world.is_main
            (path / str(local)).touch()
    kind = KeyError if world.is_main else anyshard.CollectiveError
    with pytest.raises(kind, match="no download"), world.main_first():
        raise KeyError("no download")
    world.barrier()
    world.close()
    assert dist.is_initialized(), "An adopted group is its maker's to destroy"


def test_main_first_orders_the_ranks_and_strands_none(tmp_path):
    run_ranks(main_first, 3, tmp_path)


def test_one_plain_process(world):
    assert (world.rank, world.size, world.is_main, world.sum(2), world.mean(0.5)) == (
        0,
        1,
        True,
        2,
        0.5,
    )
    assert anyshard.init() is world
    world.seed(1, deterministic=True)
    assert torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    world.close()
    with pytest.raises(anyshard.StateError, match="closed"):
        world.barrier()


def mesh_on_one_rank():
    for _ in range(2):
        with anyshard.init() as world:
            if world.is_main:
                assert world.mesh("tensor").size() == 1
            total = torch.ones(1)
            dist.all_reduce(total, group=dist.new_group([0, 1]))
    return total.item()


def test_a_mesh_that_one_rank_asks_for_leaves_the_others_in_step():
    assert run_ranks(mesh_on_one_rank, 2, timeout=30) == [2, 2]
