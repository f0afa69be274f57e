"""Models as people have them, and the settings of `wrap`."""

import gc
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import anyshard
from anyshard._kernel.discovery import find_backend
from anyshard.testing.conformance.harness import communicating, on_ranks, right_or_refused
from anyshard.testing.conformance.twin import (
    Block,
    Net,
    Tied,
    Twin,
    adamw,
    assert_close,
    batch,
    built,
    sgd,
    squared_error,
)


@on_ranks(hooks="wrap, shards")
def test_tied_parameters_stay_one(backend):
    twin = Twin(backend, Tied, units=[nn.Embedding, nn.Linear])
    twin.train()
    assert twin.facade.shapes == {name: p.shape for name, p in twin.plain.named_parameters()}
    with twin.facade.summon_full_parameters() as plain:
        assert plain.head.weight is plain.embed.weight


class Odd(Net):
    """A scalar, a frozen layer, a parameter and a block that nothing uses, a block used twice."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.spare = nn.Parameter(torch.ones(3, 2))
        self.idle = Block()
        self.blocks.append(self.blocks[0])
        self.stem.requires_grad_(False)

    def forward(self, x):
        return super().forward(x) * self.temperature


@on_ranks(3, hooks="wrap, shards, gradients")
def test_scalar_frozen_unused_and_shared_parameters(backend):
    for optimizer in (sgd, adamw):
        twin = Twin(backend, Odd, optimizer, units=Block)
        twin.train(3)
        twin.check_optimizer()
    assert twin.facade.state_dict()["temperature"].shape == ()
    twin = Twin(backend, Odd, units=Block, precision="bf16")
    twin.backward(sync=False)
    twin.zero_grad()
    twin.train(tolerance=0.02)


class Sometimes(Net):
    def forward(self, x, deep=True):
        return self.head(self.features(x) if deep else self.stem(x))


@on_ranks(hooks="gradients, no_sync")
def test_parameters_that_only_some_micro_batches_use(backend):
    twin = Twin(backend, Sometimes, adamw)
    for depths in ((True, False), (False, False), (False, True), (True, False)):
        for defer in (False, True):
            for index, deep in enumerate(depths):
                twin.loss = lambda model, x, rank, deep=deep: model(x, deep).square().mean()
                twin.backward(sync=bool(index) or not defer)
            twin.clip()
            twin.step()
    twin.check()
    twin.check_optimizer()


class InPlace(Net):
    def forward(self, x):
        # On three dimensions, a linear layer returns a view.
        x = self.stem(x[None]).relu_()
        x = self.blocks[0].up(x)
        x += 1
        return self.head(self.blocks[0].down(x))


@on_ranks(hooks="wrap")
def test_outputs_may_be_changed_in_place(backend):
    def loss(model, x, rank):
        return model(x).sub_(0.5).square().mean()

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*view")
        Twin(backend, InPlace, loss=loss, units=nn.Linear).train()


class Heads(Net):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Sequential(nn.Linear(7, 3)) for _ in range(3))

    def forward(self, x, head):
        return self.heads[head](self.features(x))


def own_head(model, x, rank):
    return model(x, rank).square().mean()


@on_ranks(hooks="wrap, gradients", needs="dynamic")
def test_dynamic_ranks_use_different_heads(backend):
    for units in (None, Block):
        twin = Twin(backend, Heads, adamw, loss=own_head, dynamic=True, units=units)
        twin.train(3)


@on_ranks(hooks="wrap, gradients", applies=communicating)
def test_different_heads_without_dynamic_are_right_or_refused(backend):
    twin = Twin(backend, Heads, loss=own_head)
    twin.backward()
    with right_or_refused(anyshard.AnyshardError):
        twin.optimizer.step()
        twin.plain_optimizer.step()
    twin.check()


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


def compiled(module):
    return torch.compile(module, backend="aot_eager")


@pytest.mark.parametrize("order", ["compile inside", "compile outside", "whole model"])
@on_ranks(hooks="wrap, unwrap")
def test_compile_and_activation_checkpointing_keep_names(backend, order):
    twin = Twin(backend, optimizer=adamw)
    inner = built(Net)
    original = adamw(inner)
    for index, block in enumerate(inner.blocks):
        if order == "compile inside":
            inner.blocks[index] = checkpoint_wrapper(compiled(block))
        elif order == "compile outside":
            inner.blocks[index] = compiled(checkpoint_wrapper(block))
    if order == "whole model":
        twin.model = compiled(anyshard.wrap(compiled(inner), backend, checkpoint_activations=True))
    else:
        twin.model = anyshard.wrap(inner, backend, units=Block)
    twin.facade = anyshard.get_facade(twin.model)
    twin.optimizer = anyshard.prepare_optimizer(original, twin.model)
    twin.train()
    twin.check_optimizer()


class Counting(Block):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return super().forward(x)


def marked():
    model = Net()
    model.blocks[0] = anyshard.mark_unit(Counting(), reshard_after_forward=False)
    return model


@on_ranks(hooks="wrap")
def test_tuning_settings_do_not_change_results(backend):
    for settings in (
        {"units": anyshard.SizePolicy(50, leaves=[Block], exclude=[nn.Sequential])},
        {"units": lambda module: isinstance(module, nn.Linear | Block), "bucket_mb": 1e-4},
        {"units": [], "reshard_after_forward": True},
        {"reshard_after_forward": False},
        {"derived": lambda model: {"ignore": [model.blocks[1].up, model.gain, model.blocks[0]]}},
    ):
        Twin(backend, marked, **settings).train()
    with right_or_refused():
        Twin(backend, optimizer=adamw, cpu_offload=True).train()

    twin = Twin(backend, marked, checkpoint_activations=Counting)
    Counting.calls = 0
    twin.backward()
    assert Counting.calls == twin.world.size + 2, "The block was not recomputed"
    twin.train()


@on_ranks(hooks="wrap")
def test_methods_run_like_forward_and_attributes_are_forwarded(backend):
    def loss(model, x, rank):
        return model.features(x).square().mean()

    twin = Twin(backend, loss=loss, methods=["features"])
    twin.train()
    assert twin.model.head is twin.inner.head
    assert twin.facade.unwrapped is twin.inner
    assert twin.facade.module is twin.model
    assert twin.facade.backend == backend
    assert [name for name, _ in twin.model.named_parameters()] == list(twin.facade.shapes)


@on_ranks(hooks="wrap, gradients")
def test_ways_around_the_wrapper_are_right_or_raise(backend):
    def through_inner(model, x, rank):
        return squared_error(anyshard.get_facade(model).unwrapped, x)

    def with_penalty(model, x, rank):
        return squared_error(model, x) + sum(p.square().sum() for p in model.parameters())

    def with_gradient_penalty(model, x, rank):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean() + squared_error(model, x)

    for loss in (through_inner, with_gradient_penalty):
        with right_or_refused(anyshard.AnyshardError):
            Twin(backend, loss=loss).train()
    with right_or_refused(RuntimeError):
        twin = Twin(backend, loss=with_penalty)
        twin.backward()
        twin.step()
        twin.check()
    twin = Twin(backend, Odd)
    for model in (twin.plain, twin.model):
        model.requires_grad_(True)
    with right_or_refused():
        twin.train()


@on_ranks(hooks="wrap, close")
def test_a_policy_a_reference_and_a_plain_model_live_together(backend):
    policy, linear = Twin(backend), nn.functional.linear
    references = [anyshard.wrap(built(Net).requires_grad_(flag), backend) for flag in (True, False)]
    third, start = built(Net), built(Net)
    for _ in range(2):
        for reference in references:
            with torch.no_grad():
                assert_close(reference(batch(0)), start(batch(0)), "The reference")
        policy.train(1)
    assert anyshard.get_facade(third).backend == "single"
    assert_close(third.state_dict(), start.state_dict(), "The plain model", tolerance=0)
    assert nn.functional.linear is linear


@on_ranks(hooks="wrap, close")
def test_dropped_models_are_freed(backend):
    for _ in range(5):
        twin = Twin(backend)
        twin.train(1)
        twin.model(batch(0))
        facade = twin.facade
        parts = [*twin.model.modules(), *twin.model.parameters(), twin.optimizer, twin.original]
        references = [weakref.ref(part) for part in parts]
        del twin, parts
        gc.collect()
        gc.collect()
        alive = [type(reference()).__name__ for reference in references if reference() is not None]
        assert not alive, f"Still alive: {alive}"
        with pytest.raises(anyshard.ModuleFreedError):
            facade.state_dict()


@on_ranks(hooks="shards, wrap", applies=communicating)
def test_a_sharded_backend_holds_half_of_the_parameters(backend):
    def build():
        return nn.Sequential(
            nn.Linear(5, 512), *(nn.Sequential(nn.Linear(512, 512)) for _ in range(4))
        )

    twin = Twin(backend, build)
    twin.train(1)
    assert twin.facade.sharded == find_backend(backend).sharded
    whole = sum(p.nbytes for p in twin.plain.parameters())
    storages = (getattr(p, "_local_tensor", p).untyped_storage() for p in twin.inner.parameters())
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    assert held <= 0.55 * whole if twin.facade.sharded else held >= whole
