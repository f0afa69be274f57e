"""QLoRA: trainable adapters on a frozen quantized base, which stays bit for bit as it is."""

import pytest
import torch
from torch import nn

import anyshard
from anyshard._shards import quantized
from anyshard._shards.names import Slot
from anyshard.testing.conformance.harness import on_ranks
from anyshard.testing.conformance.twin import Twin, assert_close, batch, built
from backend_names import every_backend


def base(kind):
    import bitsandbytes
    from torchao import quantization

    if kind == "bnb-nf4":
        return bitsandbytes.nn.Linear4bit(64, 64, bias=False, quant_type="nf4").to("cpu")
    if kind == "bnb-int8":
        return bitsandbytes.nn.Linear8bitLt(64, 64, bias=False, has_fp16_weights=False).to("cpu")
    layer = nn.Linear(64, 64, bias=False)
    if kind == "int8":
        quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    else:
        layer.weight = nn.Parameter(quantization.to_nf4(layer.weight.data, 32, 2), False)
    return layer.requires_grad_(False)


class Adapted(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.base, self.down, self.up = base(kind), nn.Linear(64, 2), nn.Linear(2, 64)

    def forward(self, x):
        return torch.tanh(self.base(x) + self.up(self.down(x)))


def bits(model):
    layers = [block.base for block in list(model.children())[1:]]
    return [
        part.clone() for base in layers for part in quantized.parts(Slot(base, "weight")).values()
    ]


def same_bits(model, expected):
    assert len(expected) >= 4, "The scales are missing"
    return all(torch.equal(a, b) for a, b in zip(bits(model), expected, strict=True))


@every_backend
@pytest.mark.parametrize("kind, ranks", [("nf4", 2), ("int8", 3), ("bnb-nf4", 3), ("bnb-int8", 2)])
@on_ranks()
def test_adapters_train_and_the_base_keeps_its_bits(backend, kind, ranks, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(5, 64), Adapted(kind), Adapted(kind))

    def check(twin, plain):
        trained = {name: p for name, p in plain.named_parameters() if p.requires_grad}
        state = twin.facade.state_dict()
        assert_close({name: state[name] for name in trained}, trained, "The adapters")
        assert same_bits(twin.inner, original)

    twin, original = Twin(backend, build), bits(built(build))
    for _ in range(2):
        twin.backward(), twin.clip(), twin.step()
    for writeback in (True, False):
        with twin.facade.summon_full_parameters(writeback=writeback) as plain:
            assert same_bits(plain, original)
            assert_close(plain(batch(0)), twin.plain(batch(0)), "The output")
    check(twin, twin.plain)

    anyshard.Checkpointer(tmp_path, {"m": twin.model}, {"o": twin.optimizer}).save(1)
    resumed = Twin(backend, build, seed=5)
    anyshard.Checkpointer(tmp_path, {"m": resumed.model}, {"o": resumed.optimizer}).load()
    loaded = Twin(backend, build, seed=9)
    loaded.facade.load_state_dict(twin.facade.state_dict())
    for other in (resumed, loaded):
        check(other, twin.plain)
        assert_close(other.model(batch(0)), twin.model(batch(0)), "The output", 0)

    mixed = Twin(backend, build, precision="bf16")
    assert mixed.backward() < 0.02
    mixed.step()
    assert same_bits(mixed.inner, original)
