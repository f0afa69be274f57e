"""How optimizers bind to models: one to one, one to several, and several to one."""

import pytest
import torch
from torch import nn

import anyshard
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


@on_ranks(hooks="bind_optimizer, gradients")
def test_an_optimizer_that_was_not_prepared_is_right_or_raises(backend):
    twin = Twin(backend)
    twin.backward()
    with pytest.raises(anyshard.StateError, match="prepare_optimizer"):
        twin.original.step()

    inner = built(Net)
    unprepared = sgd(inner)
    twin.model = anyshard.wrap(inner, backend)
    twin.facade, twin.optimizer = anyshard.get_facade(twin.model), unprepared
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
    # The ranks now have different pasts, which a model on all of them must not notice.
    Twin(backend).train()
