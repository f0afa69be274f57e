"""Any optimizer, unmodified: on shards, on whole parameters, and on the whole model."""

import os
import random
import signal

import pytest
import torch
from torch import nn

import anyshard
from anyshard.testing.conformance.harness import (
    communicating,
    offload_may_be_refused,
    on_ranks,
    two_and_three,
)
from anyshard.testing.conformance.twin import (
    Net,
    Tied,
    Twin,
    adagrad,
    adamw,
    assert_close,
    batch,
    built,
    groups,
    named_state,
    sgd,
    squared_error,
)


def muon(model):
    return torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.02)


def adafactor(model):
    return torch.optim.Adafactor(groups(model), lr=0.05)


class Factored(torch.optim.Optimizer):
    """Needs whole parameters, and keeps lists of tensors, scalars and a value in its groups."""

    def __init__(self, model):
        super().__init__(groups(model), {"lr": 0.05, "steps": 0})

    def pairs(self):
        return [(g, p) for g in self.param_groups for p in g["params"] if p.grad is not None]

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["steps"] += 1
        for group, p in self.pairs():
            state = self.state[p]
            sums = [
                p.grad.movedim(d, 0).reshape(n, -1).square().sum(1) for d, n in enumerate(p.shape)
            ]
            earlier = state.get("factors", [0] * p.ndim)
            state["factors"] = [a + b for a, b in zip(sums, earlier, strict=True)]
            state["more"] = {
                "count": state.get("more", {"count": 0})["count"] + 1,
                "last": p.grad + 0,
            }
            size = sum(factor.max() for factor in state["factors"]).sqrt() + 0.1
            p.sub_(p.grad / size * self.rate() * group["lr"] / group["steps"])

    def rate(self):
        return 1.0

    @torch.no_grad()
    def rewind(self, share):
        for group in self.param_groups:
            for p in group["params"]:
                p.data = p.data + share * self.state[p]["more"]["last"]


class Coupled(Factored):
    """Each update depends on all gradients, and on state that belongs to no parameter."""

    calls = 0

    def step(self, closure=None):
        total = sum(p.grad.abs().sum() for _, p in self.pairs())
        self.state["total"] = self.state.get("total", 0) + total
        self.calls += 1
        super().step()

    def rate(self):
        return 10 * self.calls / self.state["total"]


class Sharpness(torch.optim.Optimizer):
    """SAM, around a base optimizer."""

    def __init__(self, model):
        super().__init__(groups(model), {"rho": 0.1})
        self.base = torch.optim.AdamW(self.param_groups, lr=0.01)
        self.tensors = [p for group in self.param_groups for p in group["params"]]

    @torch.no_grad()
    def first_step(self):
        norm = nn.utils.get_total_norm([p.grad for p in self.tensors])
        for p in self.tensors:
            self.state[p]["before"] = p.clone()
            p.add_(p.grad * 0.1 / norm)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for p in self.tensors:
            p.copy_(self.state.pop(p)["before"])
        self.base.step()

    def step(self, closure):
        self.first_step()
        closure()
        self.second_step()


class Noisy(torch.optim.SGD):
    def __init__(self, model):
        super().__init__(model.parameters(), lr=0.05)

    @torch.no_grad()
    def step(self):
        super().step()
        for p in self.param_groups[0]["params"]:
            p.add_(torch.rand_like(p) * random.random(), alpha=0.01)


def train(twin, steps=2, tolerance=1e-5):
    for _ in range(steps):
        twin.backward(sync=False)
        twin.backward()
        twin.share_gradients(tolerance)
        twin.step()
    twin.check()


def closures(twin):
    """For the wrapped model, then for the plain one."""
    twin.batches += 1
    data = twin.world.data
    joined = torch.cat([batch(twin.batches, rank) for rank in range(data.size)])

    def wrapped():
        twin.model.zero_grad()
        twin.facade.backward(loss := squared_error(twin.model, batch(twin.batches, data.rank)))
        return loss

    def plain():
        twin.plain.zero_grad()
        (loss := squared_error(twin.plain, joined)).backward()
        return loss

    return wrapped, plain


def assert_one_model(twin):
    with torch.no_grad():
        output = twin.model(batch(0))
    for own in (output, *(twin.model.get_parameter(name).sum() for name in twin.facade.shapes)):
        first = own.detach().clone()
        torch.distributed.broadcast(first, 0)
        assert torch.equal(first, own)


@two_and_three
@on_ranks(hooks="shards, gradients, publish")
def test_each_mode_equals_one_process(backend, ranks):
    for optimizer, step_on, build in (
        (muon, "auto", Net),
        (muon, "parameters", Tied),
        (adafactor, "auto", Net),
        (adagrad, "parameters", Net),
        (adagrad, "model", Net),
        (Factored, "parameters", Net),
        (Factored, "auto", Tied),
    ):
        twin = Twin(backend, build, optimizer, step_on=step_on)
        train(twin)
        twin.check_optimizer()
    train(Twin(backend, optimizer=Coupled, after_wrap=id))


@on_ranks(hooks="shards, gradients, publish")
def test_muon_works_beside_adamw(backend):
    def others(model):
        return torch.optim.AdamW([p for p in model.parameters() if p.ndim < 2], lr=0.01)

    twin = Twin(backend, optimizer=muon, step_on="parameters")
    rest = anyshard.prepare_optimizer(others(twin.model), twin.model), others(twin.plain)
    assert (twin.optimizer.step_on, rest[0].step_on) == (("parameters",), ("shards",))
    for _ in range(5):
        twin.backward()
        twin.share_gradients()
        twin.step()
        for optimizer in rest:
            optimizer.step()
            optimizer.zero_grad()
    twin.check()
    held = sum(state["momentum_buffer"].numel() for state in twin.optimizer.state.values())
    total = sum(p.numel() for p in twin.plain.parameters() if p.ndim == 2)
    assert held <= total * (0.6 if twin.world.size > 1 else 1)


@pytest.mark.parametrize("step_on", ["parameters", "model"])
@on_ranks(hooks="shards, gradients, publish")
def test_whole_steps_run_in_16_bits_and_with_offload(backend, step_on):
    def run(tolerance, **settings):
        twin = Twin(backend, optimizer=Factored, step_on=step_on, **settings)
        for _ in range(3):
            twin.backward()
            twin.share_gradients(tolerance)
            twin.step()
            assert not twin.optimizer.step_skipped
        twin.check()

    for precision in ("bf16", "fp16"):
        run(0.05, precision=precision)
    with offload_may_be_refused():
        run(1e-5, cpu_offload=True)


@on_ranks(4, hooks="shards", applies=communicating)
def test_whole_steps_and_random_ones_run_under_hybrid_sharding(backend):
    anyshard.init(replicate=2)
    for optimizer, step_on in ((muon, "parameters"), (Coupled, "auto")):
        train(Twin(backend, optimizer=optimizer, step_on=step_on))
    twin = Twin(backend, optimizer=Noisy, step_on="shards")
    twin.backward()
    twin.step()
    assert_one_model(twin)


@two_and_three
@on_ranks(hooks="publish, zero_grad")
def test_closures_are_passed_on(backend, ranks):
    def lbfgs(model):
        return torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    twin = Twin(backend, optimizer=lbfgs)
    for _ in range(2):
        wrapped, plain = closures(twin)
        assert_close(twin.optimizer.step(wrapped), twin.plain_optimizer.step(plain), "The loss")
    twin.check()

    twin = Twin(backend, optimizer=Sharpness)
    for by_closure in (True, False, True):
        optimizers = twin.optimizer, twin.plain_optimizer
        for optimizer, closure in zip(optimizers, closures(twin), strict=True):
            closure()
            if by_closure:
                optimizer.step(closure)
            else:
                optimizer.first_step()
                closure()
                optimizer.second_step()
    twin.check()


@on_ranks(hooks="publish, zero_grad")
def test_a_closure_that_overflows_leaves_no_trace(backend):
    twin = Twin(backend, optimizer=Sharpness)
    wrapped, _ = closures(twin)

    def overflowing():
        twin.facade.backward(squared_error(twin.model, batch(0)) * float("inf"))
        twin.facade.clip_grad_norm(1.0)

    wrapped()
    twin.optimizer.step(overflowing)
    assert twin.optimizer.step_skipped
    twin.check(0)

    twin = Twin(backend, optimizer=Sharpness, precision="fp16")
    factors = [1, 1, 100]

    def steep():
        twin.optimizer.zero_grad()
        twin.facade.backward(squared_error(twin.model, batch(0)) * factors.pop())

    closures(twin)[0]()
    twin.optimizer.step(steep)
    assert len(factors) == 1 and not twin.optimizer.step_skipped
    with pytest.raises(anyshard.UnsupportedError, match=r"step\(closure\)"):
        twin.optimizer.first_step()


@on_ranks(hooks="publish")
def test_an_optimizers_own_methods_and_hooks_edit_the_model(backend):
    def halve(optimizer, args, kwargs):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        nn.utils.clip_grad_norm_(parameters, 0.1)

    for step_on in ("parameters", "model"):
        twin = Twin(backend, optimizer=Factored, step_on=step_on)
        for optimizer in (twin.optimizer, twin.plain_optimizer):
            optimizer.register_step_pre_hook(halve)
        train(twin)
        for optimizer in (twin.optimizer, twin.plain_optimizer):
            optimizer.rewind(0.5)
        train(twin, 1)


@on_ranks(hooks="publish", applies=communicating)
def test_random_steps_leave_one_model(backend):
    world = anyshard.init(seed=0)
    for step_on in ("auto", "parameters", "shards"):
        twin = Twin(backend, optimizer=Noisy, step_on=step_on)
        torch.manual_seed(world.rank)
        for _ in range(2):
            twin.backward()
            twin.step()
        assert_one_model(twin)


@on_ranks(hooks="bind_optimizer", applies=communicating)
def test_all_ranks_take_the_first_ranks_rate(backend):
    twin = Twin(backend, optimizer=adamw)
    optimizers = twin.optimizer, twin.plain_optimizer
    ours, plain = (torch.optim.lr_scheduler.ReduceLROnPlateau(o, patience=0) for o in optimizers)
    with pytest.warns(UserWarning, match="first rank's"):
        for metrics in ((3, 3), (2, 4), (4, 1), (1, 0)):
            twin.train(1)
            ours.step(metrics[twin.world.rank])
            plain.step(metrics[0])
    assert twin.optimizer.param_groups[0]["lr"] == pytest.approx(0.001)


class Interrupted(torch.optim.SGD):
    def __init__(self, model):
        super().__init__(groups(model), lr=0.05)
        self.midway = lambda: None

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p.sub_(p.grad, alpha=group["lr"])
            self.midway()
            self.midway = lambda: None


@on_ranks(hooks="publish")
def test_half_a_step_is_never_saved(backend, tmp_path):
    def fail():
        if twin.world.rank == twin.world.size - 1:
            raise MemoryError("no room")

    for step, step_on in enumerate(("shards", "parameters", "model")):
        twin = Twin(backend, optimizer=Interrupted, step_on=step_on)
        checkpointer = anyshard.Checkpointer(tmp_path / step_on, {"model": twin.model})
        twin.backward()
        twin.original.midway = lambda: os.kill(os.getpid(), signal.SIGINT)
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            twin.step()
        signal.signal(signal.SIGINT, before)
        twin.check()
        checkpointer.save(step)

        twin.original.midway = fail
        try:
            twin.optimizer.step()
        except (MemoryError, anyshard.StateError) as error:
            assert "no room" in str(error)
        with pytest.raises(anyshard.AnyshardError, match="step raised"):
            checkpointer.save(step + 1)
        checkpointer.load()
        checkpointer.save(step + 1)
        twin.check()


@two_and_three
@on_ranks(hooks="shards")
def test_state_of_any_shape_resumes_in_any_mode(backend, ranks, tmp_path):
    def resumed(earlier, optimizer, step_on):
        twin = Twin(backend, optimizer=optimizer, step_on=step_on, seed=5)
        twin.plain, twin.plain_optimizer = earlier.plain, earlier.plain_optimizer
        return twin

    def files(twin):
        return anyshard.Checkpointer(folder, {"model": twin.model}, {"o": twin.optimizer})

    for optimizer, modes in (
        (adamw, ("shards", "parameters", "model", "shards")),
        (adafactor, ("parameters", "model", "parameters")),
        (Factored, ("parameters", "model", "parameters")),
        (Coupled, ("model", "model")),
    ):
        folder = tmp_path / optimizer.__name__
        twin = Twin(backend, optimizer=optimizer, step_on=modes[0])
        for step, step_on in enumerate(modes[1:]):
            train(twin, 1)
            files(twin).save(step)
            twin = resumed(twin, optimizer, step_on)
            files(twin).load()
        for scope in ("full", "rank0", "sharded"):
            train(twin, 1)
            weights, state = twin.facade.state_dict(), twin.optimizer.state_dict(scope)
            twin = resumed(twin, optimizer, modes[-1])
            twin.facade.load_state_dict(weights)
            twin.optimizer.load_state_dict(state)
        train(twin, 1)
        expected = named_state(twin.plain_optimizer, twin.plain)
        assert_close(twin.optimizer.state_dict("full")["state"], expected, "The state")


@on_ranks(hooks="shards", applies=communicating)
def test_one_ranks_state_is_not_taken_for_all(backend):
    twin = Twin(backend, optimizer=muon, step_on="parameters")
    train(twin, 1)
    first = [twin.optimizer.state_dict()]
    torch.distributed.broadcast_object_list(first, 0)
    with pytest.raises(anyshard.StateError, match="scope='full'"):
        twin.optimizer.load_state_dict(first[0])
    with pytest.raises(anyshard.ConfigError, match="'parameters'"):
        anyshard.prepare_optimizer(sgd(built(Net)), twin.model, step_on="matrices")


@pytest.mark.parametrize("step_on", ["parameters", "model"])
@on_ranks(hooks="gradients")
def test_whole_gradients_are_aligned_as_plain_torchs_are(backend, step_on):
    """Otherwise other kernels run, whose last bits a matrix method magnifies."""
    offsets = []

    class Looking(torch.optim.SGD):
        def step(self):
            for group in self.param_groups:
                offsets.extend(
                    p.grad.data_ptr() % 64 for p in group["params"] if p.grad is not None
                )

    twin = Twin(backend, optimizer=lambda model: Looking(model.parameters()), step_on=step_on)
    twin.backward()
    twin.optimizer.step()
    assert set(offsets) == {0}
