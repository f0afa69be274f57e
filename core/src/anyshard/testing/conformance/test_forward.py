"""What a forward may do beside computing its output, and what may be called in its place."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyshard
from anyshard.testing.conformance.harness import on_ranks, two_and_three
from anyshard.testing.conformance.twin import (
    Block,
    Net,
    Twin,
    assert_close,
    batch,
    built,
    squared_error,
)


class Projected(torch.autograd.Function):
    """Like a fused loss kernel, it takes the weight and has its own backward."""

    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return hidden @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ hidden


def chunked(model, x, rank):
    chunks = model.blocks(model.stem(x)).chunk(2 + rank % 2)
    head = model.head
    parts = [
        checkpoint(lambda h: (h @ head.weight.T).square().sum(), c, use_reentrant=False)
        for c in chunks
    ]
    return sum(parts) / 12


def fused(model, x, rank):
    return Projected.apply(model.features(x), model.head.weight).square().mean()


def compiled(model, x, rank):
    loss = torch.compile(lambda h, weight: (h @ weight.T).square().mean(), backend="aot_eager")
    return loss(model.features(x), model.head.weight)


def layer_by_layer(model, x, rank):
    x = model.stem(x)
    for block in model.blocks:
        x = block(x)
    return model.head(x + model.blocks[0].norm(x)).square().mean()


def penalty_alone(model, x, rank):
    return sum(p.square().sum() for p in model.parameters()) * x.square().mean() / 10


@two_and_three
@on_ranks(hooks="wrap, gradients")
def test_parts_may_be_called_and_weights_read_outside_forward(backend, ranks):
    twin = Twin(backend)
    for twin.loss in (chunked, fused, compiled, layer_by_layer, penalty_alone):
        with torch.no_grad():
            twin.model(batch(0))
            assert_close(*(twin.loss(model, batch(0), 0) for model in twin), "The loss")
        twin.train(1)


class Reaching(Net):
    def forward(self, x):
        hidden = self.blocks[1].norm(self.stem(x))
        hidden = self.blocks(hidden)
        return self.head(self.blocks[0].norm(hidden) + self.blocks[1].up.weight.mean(0))


@two_and_three
@on_ranks(hooks="wrap, gradients")
def test_a_module_may_use_the_weights_of_another_unit(backend, ranks):
    Twin(backend, Reaching).train()
    Twin(backend, Reaching, checkpoint_activations=lambda m: isinstance(m, Reaching)).train()


class Routed(Block):
    def forward(self, x, losses=None):
        output = super().forward(x)
        late = self.down(self.up(x)).square().mean()
        if losses is None:
            self.aux_loss = late
        else:
            losses["all"].append(late)
            losses["sum"] = losses["sum"] + late
        return output


class Mixture(Net):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Routed(), Routed())

    def forward(self, x, losses=None):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, losses)
        return self.head(x)


def on_attributes(model, x, rank):
    return squared_error(model, x) + sum(block.aux_loss for block in model.blocks)


def attribute_alone(model, x, rank):
    model(x)
    return model.blocks[0].aux_loss


def in_a_container(model, x, rank):
    output = model(x, losses := {"all": [], "sum": 0})
    assert len(losses["all"]) == 2
    return output.square().mean() + losses["all"][0] + losses["sum"]


def seen_by_a_hook(model, x, rank):
    seen = []
    with model.blocks[1].up.register_forward_hook(lambda _, __, output: seen.append(output)):
        model(x)
    return seen[0].square().mean()


@two_and_three
@on_ranks(hooks="wrap, gradients")
def test_a_tensor_may_leave_its_unit_in_any_way(backend, ranks):
    for recompute in (False, True):
        twin = Twin(backend, Mixture, checkpoint_activations=recompute)
        # An unsharded backend may be torch's DDP as it is, which needs the main output in the loss.
        alone = (attribute_alone, seen_by_a_hook) if twin.facade.sharded else ()
        for twin.loss in (on_attributes, in_a_container, *alone):
            twin.train(1)


class Quantizer(Block):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randn(4, 7), requires_grad=False)
        self.usage = nn.Parameter(torch.ones(7), requires_grad=False)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.codes.data.mul_(0.999).add_(0.001)
        with torch.no_grad():
            self.usage.mul_(1.001)
        return super().forward(x * self.usage + self.codes.mean(0)) / self.calls.sqrt()


class Momentum(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = Net(), Net().requires_grad_(False)
        self.query.blocks[0], self.key.blocks[0] = Quantizer(), Quantizer().requires_grad_(False)

    def forward(self, x):
        for query, key in zip(self.query.parameters(), self.key.parameters(), strict=True):
            key.data = key.data * 0.999 + query.data * 0.001
        with torch.no_grad():
            target = self.key(x)
        return self.query(x) - target


@two_and_three
@on_ranks(hooks="wrap, publish")
def test_forward_may_update_frozen_weights_and_buffers(backend, ranks):
    for recompute in (False, True):
        twin = Twin(backend, Momentum, units=Block, checkpoint_activations=recompute)
        for step in range(3):
            for model in twin:
                squared_error(model, batch(step)).backward()
            twin.step()
        twin.check()
    # Each update is below what bf16 can hold.
    twin = Twin(backend, Momentum, units=Block, precision="bf16")
    for model in (*twin, *twin):
        model(batch(0))
    twin.check(1e-6)


class Counting(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


@on_ranks(hooks="wrap")
def test_evaluation_mode_recomputes_too(backend):
    def build():
        return nn.Sequential(nn.Linear(5, 7), Counting(), Counting()).eval()

    twin = Twin(backend, build, checkpoint_activations=True)
    twin.backward()
    assert twin.inner[1].calls == 2
    twin.train(1)


@on_ranks(hooks="wrap")
def test_rms_norm_runs_in_fp32(backend):
    model, seen = nn.Sequential(nn.Linear(5, 7), nn.RMSNorm(7)), []
    wrapped = anyshard.wrap(model, backend, precision="bf16")

    class Seeing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is nn.functional.rms_norm:
                seen.append(kwargs["weight"].dtype)
            return function(*args, **kwargs or {})

    with Seeing():
        wrapped(batch(0))
    assert seen == [torch.float32]


class Swapping(Net):
    def forward(self, x):
        self.blocks = nn.Sequential(*self.blocks)
        return super().forward(x)


@on_ranks(hooks="state_dict")
def test_forward_may_swap_a_module_that_has_no_tensor_of_its_own(backend):
    Twin(backend, Swapping).train()


class Waiting(Net):
    def forward(self, x, inside=None, resume=None):
        if inside is not None:
            inside.set(), resume.wait(60)
        return super().forward(x)


@on_ranks(applies=lambda backend: backend.sharded)
def test_a_second_thread_in_forward_is_refused(backend):
    twin, inside, resume = Twin(backend, Waiting), threading.Event(), threading.Event()
    refusals = []

    def second():
        inside.wait(60)
        try:
            twin.model(None)
        except anyshard.StateError as error:
            refusals.append(str(error))
        finally:
            resume.set()

    (thread := threading.Thread(target=second)).start()
    assert_close(twin.model(batch(0), inside, resume), twin.plain(batch(0)), "The output")
    thread.join()
    assert "Another thread" in refusals[0]
    twin.train(1)


def normed():
    model = Net()
    model.blocks[0].norm, model.blocks[1].norm = nn.BatchNorm1d(7), nn.BatchNorm1d(7, momentum=None)
    return model


@two_and_three
@on_ranks(hooks="wrap")
def test_sync_batchnorm_has_the_statistics_of_the_joined_batch(backend, ranks):
    for recompute in (False, True):
        twin = Twin(backend, normed, sync_batchnorm=True, checkpoint_activations=recompute)
        world = twin.world
        for step, sizes in enumerate([(4, 4, 4), (5, 1, 2), (3, 0, 6)]):
            parts = [batch(step, rank, sizes[rank]) for rank in range(world.size)]
            joined = torch.cat(parts)
            twin.plain(joined).square().sum().div(len(joined)).backward()
            twin.model(parts[world.rank]).square().sum().mul(world.size / len(joined)).backward()
            twin.step()
        twin.check()
        assert_close(*(model.eval()(batch(0)) for model in twin), "The output")


@two_and_three
@on_ranks(hooks="wrap")
def test_batchnorm_leaves_one_model_on_all_ranks(backend, ranks, tmp_path):
    def run(model, optimizer, steps):
        for step in steps:
            squared_error(model.train(), batch(step, anyshard.init().rank)).backward()
            optimizer.step(), optimizer.zero_grad()
        return model.eval()(batch(9)).detach()

    first, second = Twin(backend, normed), Twin(backend, normed, seed=4)
    output = run(first.model, first.optimizer, range(2))
    from_first_rank = output.clone()
    torch.distributed.broadcast(from_first_rank, 0)
    assert torch.equal(output, from_first_rank)
    anyshard.Checkpointer(tmp_path, {"m": first.model}, {"o": first.optimizer}).save(2)
    anyshard.Checkpointer(tmp_path, {"m": second.model}, {"o": second.optimizer}).load()
    assert torch.equal(*(run(twin.model, twin.optimizer, [2]) for twin in (first, second)))


class Nothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, unused):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@on_ranks(hooks="gradients")
def test_fp16_halves_its_scale_once_for_two_optimizers(backend):
    model = anyshard.wrap(built(Net), backend, precision="fp16")
    optimizers = [
        anyshard.prepare_optimizer(torch.optim.SGD(part.parameters(), 0.1), model)
        for part in (model.stem, model.head)
    ]
    leaf = torch.ones(1, requires_grad=True)
    anyshard.get_facade(model).backward(Nothing.apply(model(batch(0)), leaf).float().sum() * 1e9)
    before = copy.deepcopy(optimizers[0].state_dict()["loss_scale"])
    for optimizer in optimizers:
        optimizer.step()
        assert optimizer.step_skipped
    assert optimizers[0].state_dict()["loss_scale"]["value"] == pytest.approx(before["value"] / 2)
