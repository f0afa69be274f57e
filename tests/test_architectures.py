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
# Deep ReLU nets on BatchNorm, which in fp32 blow the last bit of the clip's norm up past 1e-5.
# They run in fp64, and so not on ZeRO.
IN_FP64 = ("image:hgnet_v2", "image:regnet", "image:textnet")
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


def trained(model, inputs, ranks, prepare=lambda optimizer, model: optimizer):
    optimizer = prepare(torch.optim.SGD(model.parameters(), lr=0.1), model)
    for step in range(2):
        for rank in ranks:
            (loss_of(model, inputs, step, rank) / len(ranks)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert norm.isfinite() and norm > 0
        optimizer.step(), optimizer.zero_grad()
    return model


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
        model = (model.double() if name in IN_FP64 else model.float()).to(world.device).train()
        expected = dict(trained(copy.deepcopy(model), inputs, range(world.size)).named_parameters())
    except Exception as error:
        report.write_text(f"plain torch: {error!r:.100}")
        return
    for backend in [b for b in ENGINES if name not in IN_FP64 or "zero" not in b]:
        wrapped = anyshard.wrap(copy.deepcopy(model), backend)
        trained(wrapped, inputs, [world.rank], anyshard.prepare_optimizer)
        # Buffers differ where one process runs the ranks' batches in turn.
        state = anyshard.get_facade(wrapped).state_dict()
        assert_close({key: state[key] for key in expected}, expected, backend)
        anyshard.get_facade(wrapped).close()
