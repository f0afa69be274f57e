"""What goes wrong only on a GPU: its streams, its random numbers, cuDNN, and host memory.

The cases run on the CPU too. On a simulated GPU, any race in them is a failure.
"""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import anyshard
from anyshard.testing.conformance.harness import offload_may_be_refused, on_ranks
from anyshard.testing.conformance.test_files import checkpointer_of
from anyshard.testing.conformance.test_models import Odd
from anyshard.testing.conformance.twin import (
    Block,
    Net,
    Twin,
    adamw,
    assert_close,
    batch,
    built,
    squared_error,
)


def offloads(backend):
    return "cpu_offload" not in backend.ignores


def step_without_waiting(twin):
    """No `.item()` and no clip, either of which makes the host wait for the device."""
    twin.batches += 1
    data = twin.world.data
    for rank in range(data.size):
        (squared_error(twin.plain, batch(twin.batches, rank)) / data.size).backward()
    twin.facade.backward(squared_error(twin.model, batch(twin.batches, data.rank)))
    twin.step()


def assert_same_output(twin, what, tolerance=1e-5):
    with torch.no_grad():
        assert_close(twin.model(batch(0)).float(), twin.plain(batch(0)), what, tolerance)


@on_ranks(hooks="publish, reshard, gradients")
def test_steps_follow_each_other_without_waiting_for_the_device(backend):
    for precision, tolerance in ((None, 1e-5), ("bf16", 0.02)):
        twin = Twin(backend, precision=precision)
        for _ in range(5):
            step_without_waiting(twin)
        twin.check(tolerance)


@on_ranks(hooks="publish, reshard", applies=lambda backend: backend.sharded)
def test_backward_gathers_the_weights_that_were_put_back_since_forward(backend):
    def build():
        # The root has no parameters, so that every unit is gathered again for backward.
        return nn.Sequential(nn.Linear(5, 7), Block(), Block())

    twin = Twin(backend, build, units=[nn.Linear, Block])
    ema = anyshard.EMA(twin.model, 0.5)
    for _ in range(3):
        step_without_waiting(twin)
    loss = squared_error(twin.model, batch(0))
    with ema.swapped():
        pass
    loss.backward()
    squared_error(twin.plain, batch(0)).backward()
    twin.step()
    twin.check()


@dataclasses.dataclass
class Hidden:
    value: torch.Tensor


class Dropping(Block):
    def forward(self, x):
        x = x.value if isinstance(x, Hidden) else x
        return super().forward(nn.functional.dropout(x, 0.5))


class EveryWayToCall(Net):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Dropping() for _ in range(3))

    def features(self, x):
        by_position, by_keyword, in_an_object = self.blocks
        return in_an_object(Hidden(by_keyword(x=by_position(self.stem(x)))))


@on_ranks(hooks="wrap")
def test_recomputing_draws_the_same_dropout(backend):
    def seeded(model, x, rank):
        torch.manual_seed(rank)
        return squared_error(model, x)

    Twin(backend, EveryWayToCall, loss=seeded, checkpoint_activations=Dropping).train()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(5, 7), nn.GRU(7, 3)

    def forward(self, x):
        x = pack_padded_sequence(x.view(-1, 2, 5), [2, 1])
        for rnn in (self.lstm, self.gru):
            # As torch's warning about cuDNN asks. torch also calls it when a weight is replaced.
            rnn.flatten_parameters()
            x = rnn(x)[0]
        return x.data


@on_ranks(hooks="wrap, shards, publish")
def test_recurrent_layers_learn(backend):
    for units in (None, nn.RNNBase):
        twin = Twin(backend, Reader, units=units)
        twin.train()
        with twin.facade.summon_full_parameters() as plain, torch.no_grad():
            assert_close(plain(batch(0)), twin.plain(batch(0)), "The output inside summon")
        twin.train(1)
        assert_same_output(twin, "The output")


@pytest.mark.parametrize("ranks", [1, 2])
@on_ranks(hooks="shards, reshard, publish", applies=offloads)
def test_offloaded_shards_take_every_kind_of_write(backend, ranks, tmp_path):
    def load_state_dict():
        twin.facade.load_state_dict(other.state_dict())

    def load_weights():
        anyshard.load_weights(twin.model, anyshard.export(other, tmp_path / str(seed)))

    def load_checkpoint():
        folder = tmp_path / f"{seed}-{twin.world.rank}"
        anyshard.Checkpointer(folder, {"model": other}).save(1)
        twin.world.barrier()
        anyshard.Checkpointer(tmp_path / f"{seed}-0", {"model": twin.model}).load()

    def edit_in_summon():
        with twin.facade.summon_full_parameters() as plain:
            plain.load_state_dict(other.state_dict())

    writes = (load_state_dict, load_weights, load_checkpoint, edit_in_summon, load_state_dict)
    with offload_may_be_refused():
        twin = Twin(backend, cpu_offload=True)
        for seed, write in enumerate(writes, start=1):
            other = built(Net, seed)
            write()
            twin.plain.load_state_dict(other.state_dict())
            assert_same_output(twin, f"The output after {write.__name__}")
            step_without_waiting(twin)
            # Its copies are still under way when the next write comes.
            twin.model(batch(0))
        twin.check()


@on_ranks(hooks="shards, reshard, publish", applies=offloads)
def test_a_moving_average_swaps_under_offload(backend):
    with offload_may_be_refused():
        twin, expected = Twin(backend, cpu_offload=True), built(Net)
        ema = anyshard.EMA(twin.model, 0.5)
        for _ in range(2):
            step_without_waiting(twin)
            ema.update()
            for average, live in zip(expected.parameters(), twin.plain.parameters(), strict=True):
                average.data.lerp_(live.data, 0.5)
            with ema.swapped(), torch.no_grad():
                averaged = twin.model(batch(0))
            assert_close(averaged, expected(batch(0)), "The averaged model")
            assert_same_output(twin, "The output after the swap")


@on_ranks(3, hooks="gradients, zero_grad, clip", applies=offloads)
def test_offloaded_gradients_are_summed_clipped_and_kept_as_in_torch(backend, tmp_path):
    with offload_may_be_refused():
        twin = Twin(backend, Odd, units=Block, cpu_offload=True)
        twin.train()
        for _ in range(2):
            twin.backward()
            twin.backward()
            twin.clip(0.1)
        twin.step()
        twin.backward()
        twin.zero_grad(set_to_none=False)
        twin.train(1)
        saver = checkpointer_of(twin, tmp_path)
        saver.save(1, blocking=False)
        saver.wait()
        saver.load()
        twin.train(1)
        twin.check_optimizer()


@on_ranks(hooks="wrap, gradients, publish", applies=offloads)
def test_offload_rounds_no_more_than_bf16_does(backend):
    def half_frozen():
        model = Net()
        model.blocks[0].requires_grad_(False)
        return model

    precision = anyshard.Precision("bf16", keep_fp32=nn.LayerNorm)
    with offload_may_be_refused():
        norms = []
        for cpu_offload in (True, False):
            twin = Twin(backend, half_frozen, adamw, precision=precision, cpu_offload=cpu_offload)
            twin.check(tolerance=0)
            for _ in range(3):
                twin.backward()
            norms.append(twin.facade.clip_grad_norm(None))
            twin.zero_grad()
            twin.train(tolerance=0.05)
        assert_close(*norms, "The norm under offload")
