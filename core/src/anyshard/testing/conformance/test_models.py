"""Models as people have them, and the settings of `wrap`."""

import gc
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import anyshard
from anyshard._facade.registry import view_of
from anyshard._plugins.discovery import find_backend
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

    for loss in (through_inner, with_penalty):
        Twin(backend, loss=loss).train()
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
        parts += [twin.model, *view_of(twin.model).session.engine.modules()]
        references = [weakref.ref(part) for part in parts]
        del twin, parts
        gc.collect()
        gc.collect()
        alive = [type(reference()).__name__ for reference in references if reference() is not None]
        assert not alive, f"Still alive: {alive}"
        with pytest.raises(anyshard.ModuleFreedError):
            facade.state_dict()


@on_ranks(hooks="close", applies=lambda backend: backend.sharded)
def test_backward_into_a_closed_model_says_so(backend):
    twin = Twin(backend)
    loss = squared_error(twin.model, batch(0))
    twin.facade.close()
    with pytest.raises(anyshard.ModuleFreedError, match="closed or dropped"):
        loss.backward()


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
