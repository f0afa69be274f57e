"""A summon for the first rank alone, and one onto another device."""

import copy
import time

import pytest
import torch

import anyshard
from anyshard._distributed import collective_check
from anyshard._patching import shadowed
from anyshard.testing.conformance.harness import communicating, on_ranks
from anyshard.testing.conformance.twin import Net, Tied, Twin, assert_close, batch

ALONE = {"writeback": False, "rank0_only": True, "device": "cpu"}


class Shifted(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.arange(3.0))

    def forward(self, x):
        return super().forward(x) + self.shift


@on_ranks(3, hooks="summon, shards")
@pytest.mark.parametrize("build", [Shifted, Tied])
def test_the_first_rank_samples_alone(backend, build):
    twin = Twin(backend, build)
    twin.train(1)
    twin.backward()
    kept, x = list(twin.model.parameters()), batch(7)
    with twin.facade.summon_full_parameters(**ALONE, with_grads=True) as plain, torch.no_grad():
        if twin.world.is_main:
            assert {tensor.device.type for tensor in plain.state_dict().values()} == {"cpu"}
            assert_close(plain.state_dict(), twin.plain.state_dict(), "The state")
            assert_close(plain.head.weight.grad, twin.plain.head.weight.grad, "The gradient")
            for model in (plain, twin.model):
                assert_close(model(x.cpu()), twin.plain(x), "The sample")
        else:
            assert all(tensor.is_meta for tensor in plain.state_dict().values())
            with pytest.raises(anyshard.StateError, match="is_main"):
                plain(x)
        for tensor in plain.state_dict().values():
            tensor.zero_()
        with pytest.raises(anyshard.StateError, match="Save outside"):
            twin.facade.state_dict()
    assert all(old is new for old, new in zip(kept, twin.model.parameters(), strict=True))
    twin.step()
    twin.train(1)


@on_ranks(hooks="summon, shards")
def test_compute_copies_run_in_the_models_precision(backend):
    twin = Twin(backend, Shifted, precision="bf16")
    with torch.no_grad():
        expected = twin.model(batch(0))
        with twin.facade.summon_full_parameters(**ALONE, dtype="compute") as plain:
            assert plain.stem.weight.dtype == torch.bfloat16
            if twin.world.is_main:
                assert_close(plain(batch(0).cpu()), expected, "The sample", 0.02)


@on_ranks(hooks="summon, shards, publish")
def test_edits_on_the_host_are_written_back(backend):
    twin = Twin(backend, Shifted)
    with twin.facade.summon_full_parameters(device="cpu") as plain, torch.no_grad():
        assert_close(plain(batch(0).cpu()), twin.plain(batch(0)), "The output")
        assert all(tensor.is_cpu for tensor in copy.deepcopy(plain).state_dict().values())
        with twin.facade.summon_full_parameters():
            for model in (plain, twin.plain):
                model.blocks[0].up.weight.mul_(0.5)
                model.shift.add_(1)
    twin.check()
    twin.train(1)


@on_ranks(hooks="summon")
def test_what_one_rank_cannot_do_alone_is_refused(backend):
    twin = Twin(backend)
    summon = twin.facade.summon_full_parameters
    with pytest.raises(anyshard.ConfigError, match="writeback=False"), summon(rank0_only=True):
        pass
    with pytest.raises(anyshard.ConfigError, match="device must"), summon(device="host"):
        pass
    with summon(**ALONE), pytest.raises(anyshard.StateError, match="cannot nest"), summon():
        pass
    with summon(["head.weight"], **ALONE) as plain:
        if twin.facade.sharded or not twin.world.is_main:
            with pytest.raises(anyshard.StateError, match="only those in `params`"):
                plain(batch(0).cpu())
    with pytest.raises(KeyError), summon(**ALONE):
        raise KeyError
    twin.train(1)


@on_ranks(hooks="summon", applies=communicating)
def test_the_others_wait_beyond_the_timeout(backend):
    twin = Twin(backend)
    with shadowed(collective_check, "timeout", 2.0):
        with twin.facade.summon_full_parameters(**ALONE):
            time.sleep(3 * twin.world.is_main)
        twin.check()
