"""Checkpoints, export, loading of weights and the moving average."""

import json
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn

import anyshard
from anyshard.testing._collectives import counted
from anyshard.testing.conformance.harness import on_ranks
from anyshard.testing.conformance.test_models import Odd
from anyshard.testing.conformance.twin import (
    Block,
    Net,
    Tied,
    Twin,
    adamw,
    assert_close,
    batch,
    built,
    sgd,
    squared_error,
)

HOOKS = "shards, publish, bind_optimizer"


def checkpointer_of(twin, directory, **options):
    return anyshard.Checkpointer(
        directory, models={"model": twin.model}, optimizers={"optimizer": twin.optimizer}, **options
    )


@on_ranks(3, hooks=HOOKS)
def test_a_checkpoint_resumes_the_unbroken_run(backend, tmp_path):
    first = Twin(backend, Odd, adamw)
    first.train()
    folder = checkpointer_of(first, tmp_path).save(2)
    first.check()
    state = 3 * sum(p.nbytes for p in first.plain.parameters())
    sizes = [
        sum(
            t.nbytes
            for k, t in safetensors.torch.load_file(path).items()
            if k.startswith(("models", "opt"))
        )
        for path in folder.glob("*.safetensors")
    ]
    assert sum(sizes) <= state, "Replicated data was written more than once"
    assert min(sizes) > state / 10, "The writing was not spread over the ranks"

    second = Twin(backend, Odd, adamw, seed=9)
    assert checkpointer_of(second, tmp_path).load() == 2
    second.plain, second.plain_optimizer = first.plain, first.plain_optimizer
    second.check_optimizer()
    second.train()

    plain = built(Odd, seed=4)
    optimizer = anyshard.prepare_optimizer(adamw(plain), plain)
    anyshard.Checkpointer(tmp_path, {"model": plain}, {"optimizer": optimizer}).load(2)
    assert_close(plain.state_dict(), first.facade.state_dict(), "A plain model", tolerance=0)
    expected = first.optimizer.state_dict("full")
    assert_close(optimizer.state_dict("full"), expected, "Its optimizer", tolerance=0)


def with_dropout():
    model = Net()
    model.blocks.insert(1, nn.Dropout(0.3))
    return model


@on_ranks(hooks=HOOKS)
def test_the_same_layout_resumes_bit_for_bit(backend, tmp_path):
    def run(twin, steps):
        for step in steps:
            twin.facade.backward(squared_error(twin.model, batch(step, twin.world.rank)))
            twin.facade.clip_grad_norm(0.5)
            twin.optimizer.step()
            twin.optimizer.zero_grad()

    for precision, blocking in ((None, True), ("bf16", False)):
        first = Twin(backend, with_dropout, adamw, precision=precision)
        first.world.seed(5)
        run(first, range(2))
        saver = checkpointer_of(first, tmp_path / str(precision))
        saver.save(2, blocking=blocking)
        run(first, range(2, 4))
        saver.wait()
        second = Twin(backend, with_dropout, adamw, precision=precision, seed=8)
        run(second, range(1))
        checkpointer_of(second, tmp_path / str(precision)).load()
        run(second, range(2, 4))
        assert_close(second.facade.state_dict(), first.facade.state_dict(), "Resumed", tolerance=0)


def half_frozen():
    model = Net()
    model.blocks.requires_grad_(False)
    return model


@on_ranks(hooks=HOOKS)
def test_a_trainable_only_checkpoint_is_small_and_says_what_it_lacks(backend, tmp_path):
    first = Twin(backend, half_frozen, precision="bf16")
    first.train(1, tolerance=0.02)
    saved = first.facade.state_dict()
    checkpointer_of(first, tmp_path / "full").save(1)
    folder = checkpointer_of(first, tmp_path / "part", trainable_only=True).save(1)
    assert not any(
        "blocks" in key
        for path in folder.glob("*.safetensors")
        for key in safetensors.torch.load_file(path)
    )

    second = Twin(backend, half_frozen, precision="bf16", seed=3)
    with pytest.warns(UserWarning, match="lacks 12 frozen tensors.*blocks.0"):
        checkpointer_of(second, tmp_path / "part").load()
    expected = saved | {k: v for k, v in second.plain.state_dict().items() if "blocks" in k}
    assert_close(second.facade.state_dict(), expected, "Trainable only", tolerance=0)
    with warnings.catch_warnings(action="error"):
        checkpointer_of(second, tmp_path / "full").load()
    assert_close(second.facade.state_dict(), saved, "Full", tolerance=0)
    assert_close(second.model(batch(0)), first.model(batch(0)), "The output", tolerance=0)


@on_ranks(3, hooks="shards, publish")
def test_an_export_has_whole_tensors_and_loads_back(backend, tmp_path):
    twin = Twin(backend, Odd)
    twin.train(1)
    expected = dict(twin.plain.named_parameters())
    anyshard.export(twin.model, tmp_path, max_shard_size=400)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    files = {name: safetensors.torch.load_file(tmp_path / name) for name in set(index.values())}
    assert_close({key: files[name][key] for key, name in index.items()}, expected, "The export")

    other = Twin(backend, Odd, seed=2)
    anyshard.load_weights(other.model, tmp_path)
    other.plain.load_state_dict(twin.plain.state_dict())
    other.train(1)

    anyshard.export(twin.model, tmp_path, include="temperature|head", dtype=torch.bfloat16)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    part = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert part["temperature"].shape == ()
    assert {key: t.dtype for key, t in part.items()} == dict.fromkeys(
        ("temperature", "head.weight", "head.bias"), torch.bfloat16
    )
    with pytest.raises(anyshard.ConfigError, match="matches nothing"):
        anyshard.export_adapter(twin.model, tmp_path / "none", include="lora")
    with pytest.raises(anyshard.CheckpointError, match="No key"):
        anyshard.load_weights(anyshard.wrap(nn.Linear(2, 2), backend), tmp_path, strict=False)


class Buffered(Tied):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(()))
        self.register_buffer("scale", torch.rand(13))
        self.register_buffer("ramp", torch.arange(13.0), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.scale + self.ramp / 13 + self.shift


@on_ranks(hooks="wrap, shards, publish")
def test_a_model_built_on_the_meta_device_gets_its_weights(backend, tmp_path):
    twin = Twin(backend, Buffered)
    anyshard.export(twin.model, tmp_path)
    with torch.device("meta"):
        inner = Buffered()
    with pytest.raises(anyshard.ConfigError, match="weights="):
        anyshard.wrap(inner, backend)
    with pytest.raises(anyshard.CheckpointError, match="ramp"):
        anyshard.wrap(inner, backend, weights=tmp_path)
    inner.ramp = torch.arange(13.0)
    original = sgd(inner)
    twin.model = anyshard.wrap(
        inner, backend, weights=tmp_path, units=[nn.Embedding, nn.Linear, Block]
    )
    twin.facade = anyshard.get_facade(twin.model)
    twin.optimizer = anyshard.prepare_optimizer(original, twin.model)
    twin.check(tolerance=0)
    twin.train()


@on_ranks(hooks="shards, publish")
def test_a_moving_average_swaps_in_and_exactly_back(backend, tmp_path):
    twin = Twin(backend)
    ema, expected = anyshard.EMA(twin.model, 0.8), built(Net)
    for decay in (None, 0.5, None):
        twin.train(1)
        with counted() as collectives:
            ema.update(decay)
        assert collectives.count == 0
        for average, parameter in zip(expected.parameters(), twin.plain.parameters(), strict=True):
            average.data.lerp_(parameter.data, 1 - (decay or 0.8))
    before = twin.facade.state_dict()
    with ema.swapped(), torch.no_grad():
        assert_close(twin.model(batch(0)), expected(batch(0)), "The averaged model")
    assert_close(twin.facade.state_dict(), before, "After the swap", tolerance=0)
    twin.train(1)

    anyshard.Checkpointer(tmp_path, {"model": twin.model}, states={"ema": ema}).save(1)
    plain = built(Net, seed=6)
    loaded = anyshard.EMA(plain, 0.1)
    anyshard.Checkpointer(tmp_path, states={"ema": loaded}).load()
    with loaded.swapped():
        assert_close(plain.state_dict(), expected.state_dict(), "The average in a plain model")
    assert loaded.decay == 0.8
