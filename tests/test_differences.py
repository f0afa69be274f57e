"""Each cell of the table of differences in docs/engines.md, tried on its backend."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import anyshard
from anyshard.testing import run_ranks
from anyshard.testing._collectives import counted
from anyshard.testing.conformance.twin import Net, Twin, batch, squared_error
from backend_names import every_engine
from environments import REPOSITORY


def create_graph(backend):
    twin = Twin(backend)
    squared_error(twin.model, batch(0)).backward(create_graph=True)
    assert twin.facade.clip_grad_norm(None) > 0


def named_inputs(backend):
    twin = Twin(backend)
    squared_error(twin.model, batch(0)).backward(inputs=list(twin.model.parameters()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        twin.optimizer.step()
    assert bool(caught) != bool(twin.facade.clip_grad_norm(None))
    return "warns" if caught else None


def functional_gradients(backend):
    twin = Twin(backend)
    found = [torch.autograd.grad(squared_error(m, batch(0)), list(m.parameters())) for m in twin]
    torch.testing.assert_close(*found)

    def norm_of_gradient(model, x, rank):
        loss, parameters = squared_error(model, x), list(model.parameters())
        slopes = torch.autograd.grad(loss, parameters, create_graph=True)
        return loss + sum(slope.square().sum() for slope in slopes) / 10

    twin.loss = norm_of_gradient
    twin.train(1)


def two_threads(backend):
    twin, results = Twin(backend), []

    def call_beside(*_):
        handle.remove()
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(twin.model, batch(1)))

    handle = twin.inner.stem.register_forward_hook(call_beside)
    torch.testing.assert_close(*(model(batch(0)) for model in twin))
    torch.testing.assert_close(results[0].result(), twin.plain(batch(1)))


def fp64(backend):
    Twin(
        backend,
        lambda: Net().double(),
        loss=lambda model, x, rank: squared_error(model, x.double()),
    ).train(1)


def weight_dtype(backend):
    twin, seen = Twin(backend, precision="bf16"), []
    twin.inner.stem.register_forward_hook(lambda module, *_: seen.append(module.weight.dtype))
    twin.backward()
    return {torch.float32: "fp32", torch.bfloat16: "bf16"}[seen[0]]


def mixed_no_sync(backend):
    twin, counts = Twin(backend, precision="bf16"), []
    for sync in (True, True, True, True, False):
        with counted() as collectives:
            twin.backward(sync=sync)
        counts.append(collectives.count)
    return "defers" if counts[-1] < counts[-2] else "reduces"


def offload(backend):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Twin(backend, cpu_offload=True).train(1)
    return "warns" if any("cpu_offload" in str(warning.message) for warning in caught) else None


def on_axis(axis, **settings):
    def attempt(backend):
        anyshard.init().close()
        with anyshard.init(**{axis: 2}):
            anyshard.wrap(Net(), backend, **settings)

    return attempt


ROWS = [
    create_graph,
    named_inputs,
    functional_gradients,
    two_threads,
    fp64,
    weight_dtype,
    mixed_no_sync,
    offload,
    on_axis("pipeline"),
    on_axis("tensor", tensor_plan={}),
]


def outcome(attempt, backend):
    try:
        return attempt(backend) or "works"
    except (anyshard.UnsupportedError, anyshard.StateError):
        return "refused"


def column(backend):
    return [outcome(attempt, backend) for attempt in ROWS]


@every_engine
def test_the_table_is_true(backend):
    section = (
        (REPOSITORY / "docs" / "engines.md").read_text().split("## Differences")[1].split("##")[0]
    )
    header, _, *rows = (line.split("|")[2:-1] for line in re.findall(r"(?m)^\|.*", section))
    index = next(index for index, title in enumerate(header) if f"`{backend}`" in title)
    assert run_ranks(column, 2, backend)[0] == [row[index].strip() for row in rows]


def collectives_of_a_step(backend):
    twin, counts = Twin(backend), []
    twin.train(4)
    for model in (twin.model, twin.inner):
        with counted() as collectives:
            squared_error(model, batch(0)).backward()
            twin.facade.clip_grad_norm(1.0)
            twin.optimizer.zero_grad()
        counts.append(collectives.count)
    # What is assigned after such a pass was cleared is still averaged.
    squared_error(twin.inner, batch(0)).backward()
    twin.optimizer.zero_grad()
    twin.inner.gain.grad = torch.full_like(twin.inner.gain, 2.0 * twin.world.rank)
    assert twin.facade.clip_grad_norm(None) == 1
    return counts


@pytest.mark.parametrize("backend", ["ddp", "zero1", "zero2"])
def test_a_call_of_the_inner_module_is_reduced_once(backend):
    through_wrapper, direct = run_ranks(collectives_of_a_step, 2, backend)[0]
    assert direct == through_wrapper
