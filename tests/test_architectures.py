"""Other people's models with default settings: two SGD steps against one process, on each engine.

`make test` runs a slice. `make sweep` runs all, and skips those that plain torch cannot run shrunk.
"""

import copy
import os
import warnings

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import anyshard
import architectures
from anyshard.testing.conformance.harness import on_ranks
from anyshard.testing.conformance.twin import assert_close
from backend_names import ENGINES

SLICE = [
    "causal:qwen3_moe",
    "causal:mamba",
    "masked:big_bird",
    "seq2seq:bart",
    "image:resnet",
    "image:vit",
    "audio:wav2vec2",
    "speech:whisper",
    "diffusers:UNet2DConditionModel",
    "diffusers:DiTTransformer2DModel",
    "diffusers:VQModel",
]
# Deep ReLU nets on BatchNorm blow a last bit of the first step up past 1e-5 in the second.
# So once the first is compared, the plain model goes on from the engine's weights.
CHAOTIC = ("image:hgnet_v2", "image:regnet", "image:resnet", "image:textnet")
SWEEP = bool(os.environ.get("ANYSHARD_SWEEP"))


def loss_of(model, inputs, step, rank):
    torch.manual_seed(10 * step + rank), np.random.seed(10 * step + rank)
    device, dtype = anyshard.init().device, next(model.parameters()).dtype

    def placed(tensor):
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    output = model(**tree_map_only(torch.Tensor, placed, inputs()))
    if getattr(output, "loss", None) is not None:
        return output.loss
    return sum((tensor - 0.5).square().mean() for tensor in tree_leaves(output[0]))


def steps(model, inputs, ranks, prepare=lambda optimizer, model: optimizer):
    optimizer = prepare(torch.optim.SGD(model.parameters(), lr=0.1), model)
    for step in range(2):
        for rank in ranks:
            (loss_of(model, inputs, step, rank) / len(ranks)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert norm.isfinite() and norm > 0
        optimizer.step(), optimizer.zero_grad()
        yield model


def assert_same_weights(wrapped, plain, backend):
    # Buffers differ where one process runs the ranks' batches in turn.
    state, expected = anyshard.get_facade(wrapped).state_dict(), dict(plain.named_parameters())
    assert_close({key: state[key] for key in expected}, expected, backend)
    return state


@pytest.mark.parametrize("name", architectures.names() if SWEEP else SLICE)
def test_two_steps_equal_one_process(name, tmp_path):
    compare(name=name, report=tmp_path / "unusable")
    if (tmp_path / "unusable").exists():
        (pytest.skip if SWEEP else pytest.fail)((tmp_path / "unusable").read_text())


@on_ranks()
def compare(name, report):
    warnings.simplefilter("ignore")
    world = anyshard.init()
    try:
        torch.manual_seed(0)
        model, inputs = architectures.built(name)
        model = model.float().to(world.device).train()
        *_, expected = steps(copy.deepcopy(model), inputs, range(world.size))
    except Exception as error:
        report.write_text(f"plain torch: {error!r:.100}")
        return
    for backend in ENGINES:
        wrapped = anyshard.wrap(copy.deepcopy(model), backend)
        ours = steps(wrapped, inputs, [world.rank], anyshard.prepare_optimizer)
        if name in CHAOTIC:
            for plain in steps(copy.deepcopy(model), inputs, range(world.size)):
                plain.load_state_dict(assert_same_weights(next(ours), plain, backend))
        else:
            assert_same_weights([*ours][-1], expected, backend)
        anyshard.get_facade(wrapped).close()
