"""What a summon for one rank, a gradient penalty and pure fp16 cost on the device."""

import pytest
import torch
from torch import nn

import anyshard
from anyshard._optim import widening
from anyshard._patching import shadowed
from anyshard.testing import run_ranks
from anyshard.testing.conformance.harness import MOST_RANKS
from backend_names import SHARDED, every_engine

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(MOST_RANKS < 2, reason="needs 2 ranks")]
WIDTH, DEPTH = 128, 24
UNIT = 4 * 2 * WIDTH * (WIDTH + 1)


class Unit(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def wrapped(backend, **settings):
    model = nn.Sequential(*(Unit() for _ in range(DEPTH)))
    if backend == "zero3":
        # By default it would prefetch all of so small a model.
        settings["options"] = {"zero_optimization": {"stage3_prefetch_bucket_size": 0}}
    return anyshard.wrap(model, backend, units=Unit, bucket_mb=0.1, **settings)


def growth(work):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def summon_growths(backend):
    model = wrapped(backend, precision="bf16")
    facade = anyshard.get_facade(model)

    def summon(**arguments):
        with facade.summon_full_parameters(writeback=False, **arguments):
            pass

    ways = [{"rank0_only": True, "device": "cpu"}, {"rank0_only": True}, {}]
    return [growth(lambda way=way: summon(**way)) / UNIT for way in ways]


@every_engine
def test_a_summon_for_the_first_rank_costs_the_others_at_most_a_unit(backend):
    first, other = run_ranks(summon_growths, 2, backend, device="cuda")
    print(f"{backend}, in units: {first} on the first rank, {other} on the other")
    assert max(first[0], *other[:2]) <= 1
    assert min(first[1], other[2]) >= DEPTH


def step_growths(backend):
    model = wrapped(backend)

    def backward(penalty):
        x = torch.randn(1, WIDTH, device="cuda", requires_grad=True)
        loss = model(x).sum()
        if penalty:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()
        model.zero_grad()

    found = [growth(lambda p=p: backward(p)) / (UNIT * DEPTH) for p in (True, True, False)]
    return found[1:]


@pytest.mark.parametrize("backend", SHARDED)
def test_a_penalty_holds_a_copy_of_the_weights(backend):
    with_penalty, without = run_ranks(step_growths, 2, backend, device="cuda")[0]
    print(f"{backend}, in models: {with_penalty:.2f} with a penalty, {without:.2f} without")
    # FSDP1 frees a unit when its gradient arrives, so the first pass keeps all of them too.
    assert with_penalty <= (2.1 if backend == "fsdp1" else without + 1.1)


def training_peak(backend, precision):
    model = wrapped(backend, precision=precision)
    optimizer = anyshard.prepare_optimizer(torch.optim.AdamW(model.parameters()), model)
    torch.cuda.reset_peak_memory_stats()
    # As small beside this model as the real one is beside a real model.
    with shadowed(widening, "BUCKET_BYTES", UNIT // 2):
        for _ in range(2):
            loss = model(torch.randn(1, WIDTH, device="cuda")).float().mean() / 100
            anyshard.get_facade(model).backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            assert not optimizer.step_skipped
    return torch.cuda.max_memory_allocated() / (UNIT * DEPTH / 4)


@every_engine
def test_pure_fp16_takes_less_than_mixed(backend):
    pure, mixed = (
        run_ranks(training_peak, 2, backend, precision, device="cuda")[0]
        for precision in ("16-true", "fp16")
    )
    print(f"{backend}, in bytes per parameter: {pure:.1f} pure, {mixed:.1f} mixed")
    assert pure < 0.9 * mixed
