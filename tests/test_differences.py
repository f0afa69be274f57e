"""Each cell of the table of differences in docs/engines.md, tried on its backend."""

import re
import warnings

import torch

import anyshard
from anyshard.testing import run_ranks
from anyshard.testing._collectives import counted
from anyshard.testing.conformance.twin import Net, Twin, batch, squared_error
from backend_names import every_engine
from environments import REPOSITORY


def whole_tensors(backend):
    Twin(backend, optimizer=lambda model: torch.optim.Adafactor(model.parameters())).train(1)


def around_the_wrapper(backend):
    def inner(model, x, rank):
        return squared_error(anyshard.get_facade(model).unwrapped, x)

    def penalty(model, x, rank):
        return dict(model.named_parameters())["blocks.0.up.weight"].square().sum()

    first, second = (
        outcome(lambda b, loss=loss: Twin(b, loss=loss).train(1), backend)
        for loss in (inner, penalty)
    )
    assert first == second
    return first


def create_graph(backend):
    def loss(model, x, rank):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean()

    Twin(backend, loss=loss).train(1)


def second_backward(backend):
    twin = Twin(backend)
    loss = squared_error(twin.model, batch(0))
    loss.backward(retain_graph=True)
    loss.backward()


def gradient_hook(backend):
    twin = Twin(backend)
    for model in (twin.model, twin.plain):
        dict(model.named_parameters())["head.weight"].register_hook(torch.zeros_like)
    twin.train(1)


def named_inputs(backend):
    twin = Twin(backend)
    squared_error(twin.model, batch(0)).backward(inputs=list(twin.model.parameters()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        twin.optimizer.step()
    assert bool(caught) != bool(twin.facade.clip_grad_norm(None))
    return "warns" if caught else None


def assigned_gradients(backend):
    twin = Twin(backend)
    for step in (1, 2):
        for model, value in ((twin.model, twin.world.rank), (twin.plain, 0.5)):
            for parameter in model.parameters():
                parameter.grad = torch.full_like(parameter, step * value)
        twin.optimizer.step(), twin.plain_optimizer.step()
    twin.check()


def edit_through_data(backend):
    twin = Twin(backend, precision="bf16")
    for parameter in twin.model.parameters():
        parameter.data.zero_()
    return "lost" if twin.facade.state_dict()["head.weight"].any() else None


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
    whole_tensors,
    around_the_wrapper,
    create_graph,
    second_backward,
    gradient_hook,
    named_inputs,
    assigned_gradients,
    edit_through_data,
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
