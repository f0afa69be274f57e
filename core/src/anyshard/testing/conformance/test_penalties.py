"""Gradients that are differentiated again, and several backward passes through one forward."""

import pytest
import torch
from torch import nn

import anyshard
from anyshard.testing.conformance.harness import on_ranks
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


def slope_of(output, x):
    (slope,) = torch.autograd.grad(output.float().sum(), x, create_graph=True)
    return slope


def penalty_alone(model, x, rank):
    return slope_of(model(x.requires_grad_()), x).square().mean()


def r1(model, x, rank):
    score = model(x.requires_grad_())
    return score.float().square().mean() + slope_of(score, x).square().mean()


def wgan_gp(model, x, rank):
    fake = x.flip(0) / 2
    between = (0.3 * x + 0.7 * fake).requires_grad_()
    critic = model(fake).float().mean() - model(x).float().mean()
    return critic + (slope_of(model(between), between).norm(dim=1) - 1).square().mean()


def forwards_after_the_penalty(model, x, rank):
    penalty = penalty_alone(model, x, rank)
    with torch.no_grad():
        model(x)
    return penalty + r1(model, x.detach() * 2, rank) + squared_error(model, x.detach().flip(1))


def second_derivative(model, x, rank):
    return slope_of(slope_of(model(x.requires_grad_()), x).square(), x).square().mean()


def through_backward(model, x, rank):
    model(x.requires_grad_()).float().sum().backward(inputs=[x], create_graph=True)
    slope, x.grad = x.grad, None
    return slope.square().mean()


def jacobian(model, x, rank):
    whole = torch.autograd.functional.jacobian(model, x, create_graph=True, vectorize=True)
    return whole.float().square().sum() / 20


def on_the_host(model, x, rank):
    with torch.autograd.graph.save_on_cpu():
        return r1(model, x, rank)


WITH_THE_OUTPUT = [r1, wgan_gp, forwards_after_the_penalty, on_the_host, squared_error]
# Under torch's own DDP, a loss must use every output that needs a gradient.
WITHOUT = [penalty_alone, second_derivative, through_backward]


@on_ranks(hooks="wrap, gradients")
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"checkpoint_activations": True},
        {"reshard_after_forward": False},
        {"dynamic": True},
        {"units": [Block, nn.Linear]},
    ],
    ids=lambda settings: "-".join(settings) or "default",
)
def test_gradient_penalties(backend, settings):
    twin = Twin(backend, **settings)
    losses = WITHOUT + WITH_THE_OUTPUT if twin.facade.sharded else WITH_THE_OUTPUT
    for twin.loss in losses:
        twin.train(1)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@on_ranks(hooks="wrap, gradients")
@pytest.mark.parametrize("units", [[Block], [Block, nn.Linear]], ids=["blocks", "layers"])
def test_what_a_penalty_does_not_reach_has_no_gradient(backend, units):
    def loss(model, x, rank):
        return slope_of(Doubled.apply(model(x.requires_grad_())), x).square().mean()

    twin = Twin(backend, optimizer=adamw, loss=loss, units=units)
    twin.backward()
    assert twin.plain.head.bias.grad is twin.plain.blocks[1].down.bias.grad is None
    twin.share_gradients()
    twin.step()
    twin.check()
    twin.check_optimizer()


@on_ranks(hooks="wrap, gradients")
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.02), ("fp16", 0.003)])
def test_gradient_penalties_in_16_bits(backend, precision, tolerance):
    twin = Twin(backend, precision=precision)
    state = twin.optimizer.state_dict()
    twin.optimizer.load_state_dict(state | {"loss_scale": {"value": 256.0, "clean_steps": 0}})
    for twin.loss in (r1, wgan_gp, forwards_after_the_penalty, squared_error):
        twin.backward(sync=False)
        twin.backward()
        twin.share_gradients(5 * tolerance)
        twin.step()
    twin.check(tolerance)


def partly_frozen():
    model = Net()
    model.blocks[0].requires_grad_(False)
    model.blocks[1].up.requires_grad_(False)
    return model


@on_ranks(hooks="wrap, gradients")
def test_a_penalty_through_frozen_weights(backend):
    twin = Twin(backend, partly_frozen)
    for twin.loss in (r1, wgan_gp):
        twin.train(1)


@on_ranks(hooks="wrap, gradients")
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_several_backward_passes_with_no_forward_between(backend, precision):
    def real_then_penalty_then_fake(model, x):
        fake, score = squared_error(model, x.flip(1)), model(x.requires_grad_())
        score.float().square().mean().backward(retain_graph=True)
        slope_of(score, x).square().mean().backward()
        fake.backward()

    twin = Twin(backend, precision=precision)
    data = twin.world.data
    for step in range(2):
        real_then_penalty_then_fake(twin.model, batch(step, data.rank))
        for rank in range(data.size):
            real_then_penalty_then_fake(twin.plain, batch(step, rank))
        for parameter in twin.plain.parameters():
            parameter.grad /= data.size
        twin.share_gradients(0.1 if precision else 1e-5)
        twin.step()
    twin.check()


class Forces(Net):
    def __init__(self):
        super().__init__()
        self.blocks[0].requires_grad_(False)

    def forward(self, x):
        energy = super().forward(x.requires_grad_())
        (forces,) = torch.autograd.grad(energy.sum(), x, create_graph=self.training)
        return torch.cat([energy, self.blocks[1](self.stem(forces))[:, :3]])


@on_ranks(hooks="wrap, gradients")
def test_a_gradient_taken_inside_forward(backend):
    twin = Twin(backend, Forces, units=[Block])
    twin.train()
    for _ in range(2):
        assert_close(*(model.eval()(batch(9)) for model in twin), "The forces")
    for model in twin:
        model.train()
    twin.train(1)


@on_ranks(hooks="wrap, gradients")
def test_a_penalty_on_the_whole_jacobian(backend):
    Twin(backend, loss=jacobian).train(1)


@on_ranks(hooks="wrap, gradients", applies=lambda backend: backend.sharded)
def test_a_graph_in_grad_is_refused_and_nothing_is_lost(backend):
    twin = Twin(backend)
    with pytest.raises(anyshard.UnsupportedError, match=r"torch\.autograd\.grad"):
        squared_error(twin.model, batch(0)).backward(create_graph=True)
    twin.loss = r1
    twin.train()


@on_ranks(hooks="wrap")
def test_a_tensor_changed_between_the_passes_is_noticed(backend):
    twin, x, weight = Twin(backend), batch(0).requires_grad_(), batch(1)[:, :3].clone()
    (slope,) = torch.autograd.grad(twin.model(x), x, weight, create_graph=True)
    weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        slope.square().sum().backward()


def generator():
    return nn.Sequential(nn.Linear(5, 7), Block(), Block(), nn.Linear(7, 5))


def critic():
    first = nn.utils.parametrizations.weight_norm(nn.Linear(5, 7))
    return nn.Sequential(first, nn.LeakyReLU(0.2), Block(), Block(), nn.Linear(7, 1))


class Gan:
    """WGAN-GP. With no backend it is plain torch, on the batches of all ranks."""

    def __init__(self, backend, folder=None):
        self.models = {"generator": built(generator), "critic": built(critic, seed=1)}
        self.optimizers = {
            name: torch.optim.SGD(model.parameters(), 0.01, 0.5)
            for name, model in self.models.items()
        }
        data = anyshard.init().data
        self.ranks = [data.rank] if backend else range(data.size)
        for name in self.models if backend else ():
            model = self.models[name] = anyshard.wrap(self.models[name], backend, units=[Block])
            self.optimizers[name] = anyshard.prepare_optimizer(self.optimizers[name], model)
        if folder is not None:
            self.checkpointer = anyshard.Checkpointer(folder, self.models, self.optimizers)

    def step(self, index):
        generate, judge = self.models.values()
        real = torch.cat([batch(2 * index, rank) for rank in self.ranks])
        fake = generate(torch.cat([batch(2 * index + 1, rank) for rank in self.ranks]))
        between = (0.3 * real + 0.7 * fake.detach()).requires_grad_()
        penalty = (slope_of(judge(between), between).norm(dim=1) - 1).square().mean()
        self.update("critic", judge(fake.detach()).mean() - judge(real).mean() + penalty)
        self.update("generator", -judge(fake).mean())

    def update(self, name, loss):
        self.optimizers[name].zero_grad()
        loss.backward()
        self.optimizers[name].step()


@on_ranks(hooks="wrap, gradients, shards, publish")
def test_a_gan_resumes(backend, tmp_path):
    relay_a_gan([backend, backend], tmp_path)


def relay_a_gan(backends, folder):
    plain = Gan(None)
    for name in backends:
        gan = Gan(name, folder)
        done = gan.checkpointer.load() or 0
        for index in (done + 1, done + 2):
            gan.step(index)
            plain.step(index)
        gan.checkpointer.save(done + 2)
        for key, model in gan.models.items():
            assert_close(model.state_dict(), plain.models[key].state_dict(), f"The {key}")
    assert done == 2 * (len(backends) - 1)


@on_ranks(
    hooks="wrap, publish", applies=lambda backend: backend.sharded or backend.places_parameters
)
def test_a_step_between_forward_and_backward(backend):
    def both():
        return nn.ModuleDict({"generator": generator(), "critic": critic()})

    class Unlisted(torch.optim.SGD):
        pass

    twin = Twin(backend, both, lambda model: Unlisted(model.parameters(), 0.05))
    for model, optimizer in ((twin.plain, twin.plain_optimizer), (twin.model, twin.optimizer)):
        fake = model.generator(batch(0))
        model.critic(fake.detach()).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        # The generator's graph is older than the step, but has none of the critic's weights.
        model.critic(fake).mean().backward()
    twin.share_gradients()

    twin = Twin(backend)
    loss = squared_error(twin.model, batch(0))
    loss.backward(retain_graph=True)
    twin.optimizer.step()
    with pytest.raises(RuntimeError, match=r"modified by an inplace|modified inplace"):
        loss.backward()


@on_ranks(hooks="wrap, gradients")
def test_a_penalty_that_stops_inside_the_model_beside_frozen_whole_parameters(backend):
    def path_length(model, x, rank):
        seen = []
        with model.blocks[0].register_forward_hook(lambda *call: seen.append(call[-1])):
            score = model(x)
        return score.square().mean() + slope_of(score, seen[0]).square().mean()

    twin = Twin(backend, loss=path_length, ignore="gain")
    for model in twin:
        model.gain.requires_grad_(False)
    twin.train()
