"""What each rank holds: at rest, in a step, and while saving, loading and exporting."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

import anyshard
from anyshard.testing import run_ranks
from anyshard.testing._memory import optimizer_bytes, parameter_bytes, peak_growth
from anyshard.testing.conformance.twin import adamw
from backend_names import SHARDED, every_engine


def stack(width, depth):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))


def stepped(backend, width, depth, **settings):
    inner = stack(width, depth)
    original = adamw(inner)
    model = anyshard.wrap(inner, backend, **settings)
    optimizer = anyshard.prepare_optimizer(original, model)
    model(torch.randn(2, width)).float().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def shares(backend):
    model, optimizer = stepped(backend, 500, 4)
    whole = 4 * 4 * 500 * 501
    return parameter_bytes(model) / whole, optimizer_bytes(optimizer) / (2 * whole)


@every_engine
def test_sharding_is_real(backend):
    for parameters, state in run_ranks(shares, 2, backend):
        assert parameters <= 0.55 if backend in SHARDED else 1 <= parameters <= 1.01
        assert state >= 1 if backend == "ddp" else 0.45 <= state <= 0.55


@contextmanager
def growth(into, name):
    with peak_growth() as grown:
        yield
    into[name] = grown.nbytes


def step_peaks(backend):
    found = {}
    for width in (8, 1024):
        for step_on in ("parameters", "model"):
            model = anyshard.wrap(stack(width, 48), backend)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            optimizer = anyshard.prepare_optimizer(optimizer, model, step_on=step_on)
            model(torch.randn(2, width)).sum().backward()
            with growth(found, step_on):
                optimizer.step()
    return found


@pytest.mark.parametrize("backend", SHARDED)
def test_owners_of_parameters_never_hold_the_whole_model(backend):
    whole = 48 * 4 * 1024 * 1025
    for found in run_ranks(step_peaks, 4, backend):
        # A quarter of the weights and of the gradients, and the buckets in flight.
        assert found["parameters"] < 0.8 * whole < found["model"] / 2, found


def peaks(backend, directory):
    # Once small, so that code which is loaded on first use is not counted.
    for width in (8, 1024):
        found, folder = {}, directory / str(width)
        model, optimizer = stepped(backend, width, 24)
        checkpointer = anyshard.Checkpointer(folder, {"model": model}, {"adamw": optimizer})
        with growth(found, "save"):
            checkpointer.save(1)
        with growth(found, "load"):
            checkpointer.load()
        with growth(found, "export"):
            anyshard.export(model, folder / "export", max_shard_size="10MB")
        with torch.device("meta"):
            blank = stack(width, 24)
        with growth(found, "meta"):
            fresh = anyshard.wrap(blank, backend, weights=folder, precision="bf16")
        with growth(found, "forward"):
            loss = fresh(torch.randn(2, width)).float().sum()
        loss.backward()
    return found, parameter_bytes(model) + optimizer_bytes(optimizer)


@pytest.mark.parametrize("backend", SHARDED)
def test_files_and_forward_cost_little_beyond_the_training_state(backend, tmp_path):
    whole = 24 * 4 * 1024 * 1025
    for found, state in run_ranks(peaks, 2, backend, tmp_path):
        assert found["save"] < 0.1 * state
        assert found["load"] < 0.1 * state
        assert found["export"] < 1.25 * 10**7
        # Half of the model in bf16: weights that autograd saved would be twice that.
        assert found["forward"] < whole / 4
        # ZeRO-3 also makes its gradient shards and a bucket.
        assert found["meta"] < whole * (0.8 if backend != "zero3" else 1.6), found


def export_peak(backend, directory):
    for width in (8, 2048):
        model = anyshard.wrap(stack(width, 3), backend)
        with peak_growth() as grown:
            anyshard.export(model, directory / str(width), max_shard_size="1MB")
    return grown.nbytes


@pytest.mark.parametrize("backend", SHARDED)
def test_an_export_holds_one_large_tensor_at_a_time(backend, tmp_path):
    assert max(run_ranks(export_peak, 2, backend, tmp_path)) < 1.25 * 4 * 2048**2
