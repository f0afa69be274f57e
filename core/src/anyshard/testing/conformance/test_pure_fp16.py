"""fp16 with no masters, beside one process that steps in fp32 and rounds its weights after."""

import copy

import pytest
import torch
from torch import nn

import anyshard
from anyshard._optim import widening
from anyshard._patching import shadowed
from anyshard.testing.conformance.harness import on_ranks
from anyshard.testing.conformance.twin import (
    Net,
    Twin,
    adagrad,
    adamw,
    assert_close,
    batch,
    named_state,
    sgd,
    squared_error,
)

# One step of fp16, for weights between 1 and 2.
ROUNDING = 2.0**-10


class Unlisted(torch.optim.AdamW):
    pass


def unlisted(model):
    return Unlisted(model.parameters(), lr=0.01)


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


def pure(backend, optimizer=adamw, **settings):
    twin = Twin(backend, lambda: Net().half().float(), optimizer, precision="16-true", **settings)
    state = twin.optimizer.state_dict()
    twin.optimizer.load_state_dict(state | {"loss_scale": {"value": 1024.0, "clean_steps": 0}})
    return twin


def step(twin):
    """The gradients are so small that their squares are zero in fp16."""
    for sync in (False, True):
        twin.backward(sync=sync, weight=1e-3)
    for name, gradient in twin.whole_gradients().items():
        parameter = twin.plain.get_parameter(name)
        assert_close(gradient.float(), parameter.grad, f"The gradient of {name}", 1e-5)
        parameter.grad = gradient.float()
    twin.step()
    assert not twin.optimizer.step_skipped
    state = twin.facade.state_dict()
    rounded = copy.deepcopy(twin.plain).half().state_dict()
    assert_close(state, rounded, "The weights", ROUNDING)
    twin.plain.load_state_dict(state)


@on_ranks(hooks="wrap, shards, gradients, publish")
@pytest.mark.parametrize("optimizer", [sgd, adamw, adagrad, adafactor, unlisted])
def test_weights_are_fp16_and_the_step_is_fp32(backend, optimizer):
    twin = pure(backend, optimizer)
    assert {parameter.dtype for parameter in twin.model.parameters()} == {torch.float16}
    with shadowed(widening, "BUCKET_BYTES", 100):
        for _ in range(3):
            step(twin)
    expected = named_state(twin.plain_optimizer, twin.plain)
    for name, state in twin.optimizer.state_dict("full")["state"].items():
        for key, value in state.items():
            wanted = expected[name][key]
            assert_close(value, wanted, f"{name}: {key}", 1e-3 * float(wanted.abs().max()))


@on_ranks(hooks="wrap, backward, gradients")
def test_an_overflow_on_one_rank_skips_the_step(backend):
    twin = pure(backend)
    step(twin)
    before = twin.facade.state_dict(), twin.optimizer.state_dict("full")["state"]
    twin.facade.backward(squared_error(twin.model, batch(0)) * (1e6 if twin.world.is_main else 1))
    twin.optimizer.step()
    twin.optimizer.zero_grad()
    assert twin.optimizer.step_skipped
    assert twin.optimizer.state_dict()["loss_scale"]["value"] == 512
    assert_close(twin.facade.state_dict(), before[0], "The weights", 0)
    assert_close(twin.optimizer.state_dict("full")["state"], before[1], "The state", 0)
    with pytest.raises(anyshard.StateError, match="unscaled"):
        squared_error(twin.model, batch(0)).backward()
    twin.optimizer.zero_grad()
    for model in twin:
        model.head.bias.data = torch.zeros_like(model.head.bias)
    step(twin)


@on_ranks(hooks="wrap, shards, publish")
def test_a_resume_keeps_the_optimizers_state_in_fp32(backend, tmp_path):
    def checkpointer(twin):
        return anyshard.Checkpointer(tmp_path, {"model": twin.model}, {"adamw": twin.optimizer})

    first = pure(backend)
    step(first)
    checkpointer(first).save(1)
    second = pure(backend, seed=5)
    checkpointer(second).load()
    assert_close(*(twin.optimizer.state_dict("full") for twin in (second, first)), "The state", 0)
    second.plain, second.plain_optimizer = first.plain, first.plain_optimizer
    step(second)


@on_ranks(hooks="wrap, shards")
def test_kept_layers_have_masters(backend):
    precision = anyshard.Precision("fp16", master="fp16", keep_fp32=nn.LayerNorm)
    twin = Twin(backend, precision=precision)
    state = twin.optimizer.state_dict()
    twin.optimizer.load_state_dict(state | {"loss_scale": {"value": 256.0, "clean_steps": 0}})
    twin.backward()
    twin.step()
    state = twin.facade.state_dict()
    assert state["blocks.0.norm.bias"].dtype == torch.float32
    assert state["stem.bias"].dtype == torch.float16
    widened = {key: value.float() for key, value in state.items()}
    assert_close(widened, twin.plain.state_dict(), "The weights", ROUNDING)
