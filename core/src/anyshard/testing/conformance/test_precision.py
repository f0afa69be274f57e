"""Mixed precision: what is cast, and what must stay exact."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyshard
from anyshard.testing.conformance.harness import communicating, on_ranks
from anyshard.testing.conformance.twin import (
    Net,
    Twin,
    assert_close,
    batch,
    built,
    sgd,
    squared_error,
)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.to(torch.bfloat16).requires_grad_(False)
        self.a = nn.Linear(base.in_features, 2, bias=False)
        self.b = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x.bfloat16()).float() + self.b(self.a(x.float()))


def with_adapters():
    model = Net()
    for block in model.blocks:
        block.up, block.down = Adapted(block.up), Adapted(block.down)
    return model


@on_ranks(hooks="wrap, shards, publish")
def test_fp32_adapters_on_a_frozen_bf16_base(backend):
    for precision, tolerance in ((None, 1e-5), ("bf16", 0.02)):
        twin = Twin(backend, with_adapters, precision=precision)
        twin.train(1, tolerance)
        expected = {k: v for k, v in twin.plain.state_dict().items() if ".base." in k}
        assert_close(twin.facade.state_dict(include=r"\.base\."), expected, "The base", tolerance=0)


class Timed(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.tensor([1.001, 2.003]))
        self.head.requires_grad_(False)
        self.seen = {}
        self.stem.register_forward_hook(lambda m, a, out: self.seen.update(stem=out.dtype))

    def forward(self, x, timesteps=None):
        self.seen.update(timesteps=timesteps, table=self.table)
        return super().forward(x)


@on_ranks(hooks="wrap, shards, publish")
def test_bf16_keeps_masters_inputs_buffers_and_frozen_weights_exact(backend):
    twin = Twin(backend, Timed, precision="bf16")
    twin.check(tolerance=0)
    timesteps = torch.tensor([997.0, 998.0, 999.0])
    twin.model(batch(0), timesteps=timesteps)
    assert twin.inner.seen["timesteps"].tolist() == [997, 998, 999]
    assert twin.inner.seen["stem"] == torch.bfloat16
    assert_close(twin.inner.seen["table"], twin.plain.table, "The buffer", tolerance=0)
    twin.train(4, tolerance=0.02)
    assert_close(
        twin.facade.state_dict()["head.weight"], twin.plain.head.weight, "Frozen", tolerance=0
    )


@on_ranks(hooks="wrap, shards, publish")
def test_master_buffer_and_kept_dtypes(backend):
    def dtypes(build, precision):
        inner = built(build)
        original = sgd(inner)
        model = anyshard.wrap(inner, backend, precision=precision)
        optimizer, facade = anyshard.prepare_optimizer(original, model), anyshard.get_facade(model)
        before, x = facade.state_dict(), batch(0)
        facade.backward(squared_error(model, x if precision else x.bfloat16()))
        optimizer.step()
        after = facade.state_dict()
        assert not torch.equal(before["blocks.0.up.bias"], after["blocks.0.up.bias"])
        return {key: value.dtype for key, value in after.items()}, inner

    assert set(dtypes(lambda: Net().bfloat16(), "bf16")[0].values()) == {torch.float32}
    assert set(dtypes(lambda: Net().bfloat16(), "fp32")[0].values()) == {torch.float32}
    assert set(dtypes(lambda: Net().bfloat16(), None)[0].values()) == {torch.bfloat16}
    lean = anyshard.Precision("bf16", master="bf16", buffer="bf16", keep_fp32=[nn.LayerNorm])
    found, _ = dtypes(Timed, lean)
    assert found["stem.weight"] == found["table"] == torch.bfloat16
    assert found["blocks.0.norm.weight"] == found["head.weight"] == torch.float32

    # With everything kept in fp32, nothing may be rounded on the way.
    Twin(backend, precision=anyshard.Precision("bf16", keep_fp32=Net)).train()
    _, inner = dtypes(Timed, anyshard.Precision("bf16", keep_fp32=nn.Linear))
    assert inner.seen["stem"] == torch.float32


@on_ranks(hooks="wrap", needs="reduce_dtype", applies=communicating)
def test_a_16_bit_reduction_rounds_the_gradients(backend):
    twin = Twin(backend, precision=anyshard.Precision(reduce="bf16"))
    twin.backward()
    norm = twin.facade.clip_grad_norm(None, 1.0)
    assert (
        1e-6
        < abs(norm / nn.utils.get_total_norm([p.grad for p in twin.plain.parameters()], 1.0) - 1)
        < 0.01
    )


@on_ranks(hooks="wrap, backward, gradients")
def test_fp16_scales_the_loss_and_skips_overflows(backend):
    twin = Twin(backend, precision="fp16")
    with pytest.raises(anyshard.StateError, match="unscaled"):
        squared_error(twin.model, batch(0)).backward()
    twin.optimizer.zero_grad()
    twin.facade.backward(
        squared_error(twin.model, batch(0)) * (1e6 if twin.world.is_main else 1e-3)
    )
    twin.optimizer.step()
    assert twin.optimizer.step_skipped
    twin.optimizer.zero_grad()
    twin.check(tolerance=0)
    state = twin.optimizer.state_dict()
    assert state["loss_scale"]["value"] == 2.0**15

    # Unscaled, gradients this small would be zero in fp16.
    twin.backward(weight=1e-7)
    expected = nn.utils.get_total_norm([p.grad for p in twin.plain.parameters()])
    assert abs(twin.facade.clip_grad_norm(None) / expected - 1) < 0.02
    twin.optimizer.load_state_dict(state | {"loss_scale": {"value": 256.0, "clean_steps": 1999}})
    twin.train(3, tolerance=0.005)
    assert twin.optimizer.state_dict()["loss_scale"] == {"value": 512.0, "clean_steps": 2}


@on_ranks(hooks="wrap, backward, gradients")
@pytest.mark.parametrize("reentrant", [False, True])
def test_plain_modules_in_an_fp16_loss_get_true_gradients(backend, reentrant):
    train_between_plain_layers(backend, Net, reentrant)


def train_between_plain_layers(backend, build, reentrant):
    def loss(model, x, rank):
        first, hidden, shared = theirs[rank] if model is twin.plain else ours

        def after(y):
            return shared(checkpoint(hidden, y.tanh(), use_reentrant=reentrant))

        y = checkpoint(after, shared(model(first(x)).float()), use_reentrant=reentrant)
        return (y - 0.5).square().mean()

    def plain_layers():
        return nn.ModuleList([nn.Linear(5, 5), nn.Linear(3, 3), nn.Linear(3, 3)])

    twin = Twin(backend, build, loss=loss, precision="fp16")
    data = twin.world.data
    ours, theirs = built(plain_layers), [built(plain_layers) for _ in range(data.size)]
    state = twin.optimizer.state_dict()
    twin.optimizer.load_state_dict(state | {"loss_scale": {"value": 256.0, "clean_steps": 0}})
    twin.train(2, tolerance=0.005)
    expected = {name: p.grad * data.size for name, p in theirs[data.rank].named_parameters()}
    assert_close({name: p.grad for name, p in ours.named_parameters()}, expected, "Plain", 0.005)


def with_batch_norm():
    return nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3))


@on_ranks(hooks="wrap, state_dict")
def test_batch_norm_saves_the_first_ranks_statistics(backend):
    world = anyshard.init()
    for precision, stored in (
        (None, torch.float32),
        ("bf16", torch.float32),
        ("bf16", torch.bfloat16),
    ):
        twin = Twin(
            backend, lambda stored=stored: with_batch_norm().to(stored), precision=precision
        )
        twin.facade.backward(squared_error(twin.model, batch(0, size=64) + 10 * world.rank))
        twin.optimizer.step()
        state = twin.facade.state_dict()
        assert state["0.num_batches_tracked"].dtype == torch.long
        assert state["0.num_batches_tracked"] == 1
        assert state["0.running_mean"].dtype == stored
        assert 0 < state["0.running_mean"].abs().max() < 0.1
        with torch.no_grad():
            output = twin.model.eval()(batch(1))
        reloaded = built(with_batch_norm).eval()
        reloaded.load_state_dict(state)
        if world.is_main:
            assert_close(
                output.float(), reloaded(batch(1)), "Evaluation", 0.02 if precision else 1e-5
            )
