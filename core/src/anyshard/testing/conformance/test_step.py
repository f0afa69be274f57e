"""Backward, accumulation, clipping and the optimizer's step."""

import dataclasses
import math

import pytest
import torch
from torch import nn

import anyshard
from anyshard.testing._collectives import counted
from anyshard.testing.conformance.harness import communicating, on_ranks, right_or_refused
from anyshard.testing.conformance.twin import (
    Net,
    Twin,
    adagrad,
    adamw,
    assert_close,
    batch,
    built,
    sgd,
    squared_error,
)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@on_ranks(hooks="wrap, gradients, clip, publish")
def test_training_equals_one_process(backend, ranks):
    for optimizer in (sgd, adamw):
        twin = Twin(backend, optimizer=optimizer)
        schedulers = [
            torch.optim.lr_scheduler.CosineAnnealingLR(steered, 10)
            for steered in (twin.plain_optimizer, twin.optimizer if ranks > 1 else twin.original)
        ]
        for _ in range(10 if optimizer is sgd else 4):
            twin.train(1)
            for scheduler in schedulers:
                scheduler.step()
            assert [g["lr"] for g in twin.optimizer.param_groups] == schedulers[0].get_last_lr()
        twin.check_optimizer()


@on_ranks(3, hooks="clip, shards, gradients")
def test_norms_are_global_and_cost_one_all_reduce(backend):
    twin = Twin(backend)
    for norm_type in (1.0, 2.0, math.inf):
        twin.backward()
        with counted() as collectives:
            norm = twin.clip(0.1, norm_type)
        assert collectives.count <= 1, collectives
        assert norm.shape == ()
        assert len(set(twin.world._peers.exchange(norm.item(), "test"))) == 1
        if twin.world.is_main:
            with counted() as collectives:
                assert float(norm) > 0.1
            assert collectives.count == 0
        twin.step()
    twin.check()


@on_ranks(hooks="wrap, gradients")
def test_nothing_clips_or_steps_unasked(backend):
    twin = Twin(backend)
    twin.backward(weight=20)
    assert twin.facade.clip_grad_norm(None) > 30
    twin.check(tolerance=0)
    twin.step()
    twin.check()

    before = twin.facade.state_dict()
    twin.backward()
    for group in twin.optimizer.param_groups:
        group["lr"] = 0.0
    twin.optimizer.step()
    assert_close(twin.facade.state_dict(), before, "A step with lr 0", tolerance=0)


@on_ranks(hooks="no_sync, gradients")
def test_any_split_into_micro_batches_gives_one_update(backend):
    twin = Twin(backend)
    data = twin.world.data
    for parts, defer in ((1, False), (2, False), (2, True), (8, False), (8, True)):
        squared_error(
            twin.plain, torch.cat([batch(parts, r, 8) for r in range(data.size)])
        ).backward()
        for index, part in enumerate(batch(parts, data.rank, 8).chunk(parts), start=1):
            with twin.facade.no_sync(enabled=defer and index < parts):
                twin.facade.backward(squared_error(twin.model, part) / parts)
        twin.clip()
        twin.step()
    twin.check()


@on_ranks(hooks="no_sync, gradients, zero_grad")
def test_deferred_gradients_are_finished_or_discarded(backend):
    twin = Twin(backend)
    twin.backward(sync=False, weight=100)
    twin.zero_grad()
    twin.train(1)
    for pattern in ((False, False), (True, False), (False, True, False, True)):
        for clip in (True, False):
            with twin.facade.no_sync(enabled=not any(pattern)):
                for sync in pattern:
                    twin.backward(sync=sync)
            if clip:
                twin.clip()
            twin.step()
    twin.check()


@on_ranks(hooks="zero_grad, gradients")
def test_step_and_zero_grad_mean_what_they_mean_in_torch(backend):
    twin = Twin(backend)
    twin.step()
    twin.backward(direct=True)
    twin.clip()
    for optimizer in (twin.optimizer, twin.plain_optimizer):
        optimizer.step()
    twin.backward(direct=True)
    twin.clip()
    twin.step()
    twin.backward()
    twin.zero_grad(set_to_none=False)
    twin.step()
    for clear in (twin.model.zero_grad, twin.original.zero_grad):
        twin.backward()
        clear()
        twin.plain.zero_grad()
        twin.train(1)
    assert twin.optimizer.step(lambda: 3.0) == 3.0


@on_ranks(hooks="reshard")
def test_a_forward_without_backward_changes_nothing(backend):
    twin = Twin(backend)
    # By now an engine that prefetches has learnt the order of the units.
    twin.train()
    for grad_enabled in (False, True):
        twin.backward()
        with torch.set_grad_enabled(grad_enabled):
            twin.model(batch(0))
        twin.step()
        twin.model(batch(0))
        if twin.world.is_main:
            twin.facade.state_dict("sharded")
        assert_close(twin.model(batch(0)), twin.plain(batch(0)), "The output after the step")
        twin.train(1)


@dataclasses.dataclass
class Output:
    prediction: torch.Tensor


class Boxed(Net):
    def forward(self, x):
        return Output(super().forward(x))


@on_ranks(hooks="wrap, backward")
def test_two_forwards_in_one_loss_with_dataclass_outputs(backend):
    def loss(model, x, rank):
        return (model(x).prediction - model(x=x.flip(1)).prediction).square().mean()

    twin = Twin(backend, Boxed, loss=loss)
    twin.train()
    twin.backward(direct=True)
    twin.step()
    twin.check()


@on_ranks(hooks="wrap, backward")
def test_two_backwards_after_their_forwards_are_right_or_refused(backend):
    twin = Twin(backend)
    ranks = range(twin.world.size)
    sum(
        squared_error(twin.plain, batch(i, r)) / len(ranks) for i in (0, 1, 1) for r in ranks
    ).backward()
    with right_or_refused():
        first, second = (squared_error(twin.model, batch(i, twin.world.rank)) for i in (0, 1))
        first.backward()
        second.backward(retain_graph=True)
        second.backward()
        twin.clip()
        twin.step()
        twin.check()


@on_ranks(hooks="clip, gradients")
def test_a_non_finite_step_is_skipped_by_every_rank(backend):
    twin = Twin(backend, optimizer=adamw)
    twin.train(1)
    for poison, norm_type in ((math.inf, 2.0), (math.nan, math.inf)):
        loss = squared_error(twin.model, batch(0, twin.world.rank))
        twin.facade.backward(loss * (poison if twin.world.rank == twin.world.size - 1 else 1))
        assert not twin.facade.clip_grad_norm(1.0, norm_type).isfinite()
        twin.optimizer.step()
        assert twin.optimizer.step_skipped
        twin.optimizer.zero_grad()
        twin.check_optimizer()
        twin.train(1)
        assert not twin.optimizer.step_skipped


def by_ndim(model):
    matrices = [p for p in model.parameters() if p.ndim > 1]
    others = [p for p in model.parameters() if p.ndim < 2]
    groups = [{"params": []}, {"params": matrices, "weight_decay": 0.3}, {"params": others}]
    return torch.optim.SGD(groups, lr=0.05)


def evaluate(model):
    with torch.no_grad():
        model(batch(0))


@on_ranks(hooks="bind_optimizer, shards")
def test_optimizers_may_be_built_before_or_after_wrap(backend):
    for optimizer, after_wrap in (
        (adagrad, None),
        (adagrad, id),
        (adamw, evaluate),
        (by_ndim, None),
    ):
        twin = Twin(backend, optimizer=optimizer, after_wrap=after_wrap)
        twin.train()
        twin.check_optimizer()
    assert [group["weight_decay"] for group in twin.optimizer.param_groups] == [0, 0.3, 0]
    assert isinstance(twin.optimizer, torch.optim.Optimizer)


@on_ranks(hooks="bind_optimizer")
def test_other_optimizers_are_right_or_refused(backend):
    def matrices(model):
        return [p for p in model.parameters() if p.ndim == 2]

    Twin(backend, optimizer=lambda model: torch.optim.NAdam(model.parameters(), lr=0.01)).train()
    for optimizer in (
        lambda model: torch.optim.Adafactor(model.parameters(), lr=0.01),
        lambda model: torch.optim.Muon(matrices(model), lr=1e-4),
    ):
        with right_or_refused():
            twin = Twin(backend, optimizer=optimizer)
            twin.backward()
            twin.step()
            twin.check()


@on_ranks(hooks="bind_optimizer, gradients")
def test_an_optimizer_that_was_not_prepared_is_right_or_raises(backend):
    twin = Twin(backend)
    twin.backward()
    with pytest.raises(anyshard.StateError, match="prepare_optimizer"):
        twin.original.step()

    inner = built(Net)
    stray = sgd(inner)
    twin.model = anyshard.wrap(inner, backend)
    twin.facade, twin.optimizer = anyshard.get_facade(twin.model), stray
    twin.plain.zero_grad()
    with right_or_refused(anyshard.StateError):
        twin.backward(sync=False)
        twin.step()
        twin.check()


@on_ranks(hooks="zero_grad, gradients")
def test_two_optimizers_share_one_module(backend):
    def part(wanted):
        def make(model):
            chosen = [p for name, p in model.named_parameters() if ("head" in name) == wanted]
            return torch.optim.SGD(chosen, lr=0.05, momentum=0.5)

        return make

    twin = Twin(backend, optimizer=part(True))
    rest = [
        anyshard.prepare_optimizer(part(False)(twin.model), twin.model),
        part(False)(twin.plain),
    ]
    for step in range(4):
        twin.backward()
        twin.step()
        for optimizer in rest if step % 2 else ():
            optimizer.step()
            optimizer.zero_grad()
    twin.check()


@on_ranks(hooks="wrap, gradients")
def test_gradients_flow_from_one_model_through_another(backend):
    critic = Twin(backend, lambda: nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 1)))

    def loss(model, x, rank):
        judge = critic.plain if model is maker.plain else critic.model
        return judge(model(x)).square().mean()

    maker = Twin(backend, loss=loss)
    for frozen in (False, True, False):
        for judge in (critic.plain, critic.model):
            judge.requires_grad_(not frozen)
        maker.train(1)
        critic.step()
        critic.check()


@on_ranks(hooks="clip, bind_optimizer", needs="joint_optimizer")
def test_one_optimizer_spans_a_dict_of_modules(backend):
    def build():
        return nn.ModuleDict({"a": Net(), "b": nn.Linear(3, 2)})

    plain, inner, world = built(build), built(build), anyshard.init()
    reference, original = adamw(plain), adamw(inner)
    models = {key: anyshard.wrap(module, backend) for key, module in inner.items()}
    optimizer = anyshard.prepare_optimizer(original, models)
    for step in range(2):
        joined = torch.cat([batch(step, rank) for rank in range(world.size)])
        plain["b"](plain["a"](joined)).square().mean().backward()
        models["b"](models["a"](batch(step, world.rank))).square().mean().backward()
        assert_close(
            optimizer.clip_grad_norm(0.1), nn.utils.clip_grad_norm_(plain.parameters(), 0.1), "norm"
        )
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
    expected = {name: reference.state[p] for name, p in plain.named_parameters()}
    assert_close(optimizer.state_dict("full")["state"], expected, "The joint state")
    for key, model in models.items():
        assert_close(anyshard.get_facade(model).state_dict(), plain[key].state_dict(), key)


@on_ranks(3, hooks="wrap", applies=communicating)
def test_a_model_on_some_of_the_ranks_involves_only_those(backend):
    rank, pair = torch.distributed.get_rank(), torch.distributed.new_group([1, 2])
    if rank:
        plain, inner = built(Net, seed=1), built(Net, seed=rank)
        reference, original = sgd(plain), sgd(inner)
        model = anyshard.wrap(inner, backend, mesh=pair)
        optimizer, facade = anyshard.prepare_optimizer(original, model), anyshard.get_facade(model)
        for step in range(3):
            squared_error(plain, torch.cat([batch(step, 1), batch(step, 2)])).backward()
            facade.backward(squared_error(model, batch(step, rank)))
            assert_close(
                facade.clip_grad_norm(0.1),
                nn.utils.clip_grad_norm_(plain.parameters(), 0.1),
                "norm",
            )
            for each in (optimizer, reference):
                each.step()
                each.zero_grad()
        assert_close(facade.state_dict(), plain.state_dict(), "The state")
    anyshard.init().barrier()
