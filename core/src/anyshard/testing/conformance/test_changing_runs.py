"""Runs that unfreeze parameters and add groups as they go; and gradients by name, or whole."""

import math

import pytest
import torch
from torch import nn

import anyshard
from anyshard.testing._collectives import counted
from anyshard.testing.conformance.harness import (
    communicating,
    offload_may_be_refused,
    on_ranks,
    two_and_three,
)
from anyshard.testing.conformance.test_step_on import train
from anyshard.testing.conformance.twin import (
    Net,
    Tied,
    Twin,
    adamw,
    assert_close,
    sgd,
    squared_error,
)

STAGES = ("blocks.1.up", "blocks.0", "blocks.1", "stem")


def only_the_head():
    model = Net().requires_grad_(False)
    model.head.requires_grad_()
    return model


def on_the_trainable(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)


def thaw(model, optimizer, path):
    thawed = [p for p in model.get_submodule(path).parameters() if not p.requires_grad]
    for parameter in thawed:
        parameter.requires_grad = True
    optimizer.add_param_group({"params": thawed, "lr": 0.005})


def thaw_both(twin, path):
    thaw(twin.model, twin.optimizer, path)
    thaw(twin.plain, twin.plain_optimizer, path)


@two_and_three
@on_ranks(hooks="wrap, gradients, bind_optimizer")
def test_gradual_unfreezing_with_new_groups(backend, ranks):
    for step_on, settings in (
        ("auto", {}),
        ("parameters", {"checkpoint_activations": True}),
        ("model", {"reshard_after_forward": False}),
    ):
        twin = Twin(backend, only_the_head, on_the_trainable, step_on=step_on, **settings)
        for path in STAGES:
            twin.train(1)
            thaw_both(twin, path)
        twin.train()
        twin.check_optimizer()


@on_ranks(hooks="wrap, gradients")
def test_unfreezing_at_any_time(backend):
    for build in (Net, Tied):
        twin = Twin(backend, lambda build=build: build().requires_grad_(False), sgd)
        for model in twin:
            model.blocks[0].requires_grad_()
        twin.backward(sync=False)
        for model in twin:
            model.requires_grad_()
        twin.backward(sync=False)
        twin.share_gradients()
        twin.step()
        twin.train(1)
        for model in twin:
            model.blocks[0].requires_grad_(False)
        twin.train(1)
        twin.backward()
        twin.zero_grad(set_to_none=False)
        twin.train(1)


@on_ranks(hooks="wrap, gradients")
def test_unfreezing_in_16_bits_and_with_offload(backend):
    def unfreeze(tolerance, **settings):
        twin = Twin(backend, only_the_head, on_the_trainable, **settings)
        for path in STAGES:
            thaw_both(twin, path)
            train(twin, 1, tolerance)

    for precision in ("bf16", "fp16"):
        unfreeze(0.05, precision=precision)
    with offload_may_be_refused():
        unfreeze(1e-5, cpu_offload=True)


@on_ranks(hooks="wrap, gradients")
def test_a_base_that_was_loaded_in_bf16_thaws_with_a_warning(backend):
    def build():
        model = Net().bfloat16().requires_grad_(False)
        model.blocks[1].down.float().requires_grad_()
        return model

    def loss(model, x, rank):
        with torch.autocast(x.device.type, torch.bfloat16):
            return squared_error(model, x)

    twin = Twin(backend, build, sgd, loss=loss, precision="bf16")
    before = twin.facade.state_dict()
    for model in twin:
        model.blocks.requires_grad_()
    with pytest.warns(UserWarning, match="no fp32 master"):
        twin.backward()
    twin.share_gradients(0.05)
    twin.step()
    twin.check(0.01)
    assert not torch.equal(twin.facade.state_dict()["blocks.1.up.bias"], before["blocks.1.up.bias"])


@on_ranks(hooks="wrap, gradients", needs="dynamic")
def test_a_thawed_parameter_may_be_used_on_one_rank(backend):
    class Branching(Net):
        def forward(self, x, rank=0):
            return self.head(self.blocks[rank % 2](self.stem(x)))

    def build():
        model = Branching()
        model.blocks.requires_grad_(False)
        return model

    twin = Twin(backend, build, adamw, loss=lambda m, x, r: m(x, r).square().mean(), dynamic=True)
    for model in twin:
        model.blocks[1].requires_grad_()
    twin.train()


@on_ranks(hooks="wrap", applies=communicating)
def test_unfreezing_on_one_rank_is_an_error_on_all(backend):
    twin = Twin(backend, only_the_head, sgd)
    twin.model.gain.requires_grad_(twin.world.rank == 0)
    with pytest.raises(anyshard.CollectiveError, match="unfrozen"):
        twin.backward()


@on_ranks(hooks="shards")
def test_a_run_that_has_changed_resumes(backend, tmp_path):
    def files(twin):
        return anyshard.Checkpointer(
            tmp_path, {"model": twin.model}, {"o": twin.optimizer}, trainable_only=True
        )

    first = Twin(backend, only_the_head, on_the_trainable)
    for path in STAGES[:2]:
        thaw_both(first, path)
        first.train(1)
    for model in first:
        model.blocks[0].requires_grad_(False)
    files(first).save(1)

    second = Twin(backend, only_the_head, on_the_trainable, step_on="parameters")
    checkpointer = files(second)
    with pytest.raises(anyshard.CheckpointError, match="add them again"):
        checkpointer.load()
    for path in STAGES[:2]:
        thaw(second.model, second.optimizer, path)
    second.model.blocks[0].requires_grad_(False)
    second.plain, second.plain_optimizer = first.plain, first.plain_optimizer
    with pytest.warns(UserWarning, match="trainable-only"):
        checkpointer.load()
    second.train(1)
    # What was trained and frozen again is in the next checkpoint too.
    checkpointer.save(2)
    third = Twin(backend, only_the_head, on_the_trainable)
    with pytest.warns(UserWarning, match="trainable-only"):
        anyshard.Checkpointer(tmp_path, {"model": third.model}).load()
    assert_close(third.facade.state_dict(), first.plain.state_dict(), "The weights")


@on_ranks(hooks="bind_optimizer")
def test_a_group_that_does_not_fit_changes_nothing(backend):
    twin = Twin(backend, optimizer=adamw)
    twin.train(1)
    with pytest.raises(anyshard.ConfigError, match="not this model's"):
        twin.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
    with pytest.raises(ValueError, match="more than one"):
        twin.optimizer.add_param_group({"params": [twin.model.gain]})
    twin.train(1)


class Spare(Net):
    def __init__(self):
        super().__init__()
        self.spare, self.scale = nn.Linear(2, 2), nn.Parameter(torch.tensor(0.5))
        self.stem.bias.requires_grad_(False)

    def forward(self, x):
        return super().forward(x) * self.scale


@two_and_three
@on_ranks(hooks="gradients, shards")
def test_grad_norms_take_one_all_reduce(backend, ranks):
    twin = Twin(backend, Spare)
    assert twin.facade.grad_norms() == {}
    twin.backward(sync=False)
    found = {name: p.grad for name, p in twin.plain.named_parameters() if p.grad is not None}
    for kind in (2.0, 1.0, math.inf):
        expected = {name: torch.linalg.vector_norm(grad, kind) for name, grad in found.items()}
        assert_close(twin.facade.grad_norms(kind), expected, "The norms")
    with counted() as collectives:
        assert list(twin.facade.grad_norms(include="^head")) == ["head.weight", "head.bias"]
    assert collectives.count == (twin.world.size > 1)
    part = anyshard.get_facade(twin.model.head).grad_norms()
    assert_close(part["bias"], found["head.bias"].norm(), "A submodule's norm")


@two_and_three
@on_ranks(hooks="gradients, summon")
def test_edits_of_summoned_gradients_are_kept(backend, ranks):
    def edit(model):
        model.head.weight.grad[1] = 0
        model.blocks[0].up.weight.grad = model.blocks[0].up.weight.grad.flip(0)
        model.blocks[1].up.bias.grad = None
        model.scale.grad.neg_()
        assert model.spare.weight.grad is None and model.stem.bias.grad is None
        model.spare.bias.grad = torch.ones_like(model.spare.bias)

    twin = Twin(backend, Spare)
    for sync in (True, False):
        twin.backward(sync=sync)
        with twin.facade.summon_full_parameters(with_grads=True, writeback=False) as whole:
            whole.stem.weight.grad.zero_()
            whole.head.bias.grad = None
        with (
            twin.facade.summon_full_parameters(with_grads=True) as whole,
            twin.facade.summon_full_parameters(["head.weight"], with_grads=True),
        ):
            edit(whole)
        edit(twin.plain)
        twin.backward()
        twin.clip()
        twin.step()
    twin.check()
    with (
        twin.facade.summon_full_parameters(),
        pytest.raises(anyshard.StateError, match="outermost"),
    ):
        twin.facade.summon_full_parameters(with_grads=True).__enter__()
