"""What context parallelism saves, by the simulated device's own statistics."""

import os

import pytest
import torch

import anyshard
from anyshard.testing import run_ranks
from tiny_diffusers import inputs, settings, tiny

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]
SWEEP = bool(os.environ.get("ANYSHARD_SWEEP"))
# The simulated attention keeps its scores, which a fused kernel would not. A model that is wide
# for its length has few of those.
WIDE = {"num_attention_heads": 4, "attention_head_dim": 64}
FAMILIES = {
    "wan": {"ffn_dim": 1024},
    "cogvideox": {"max_text_seq_length": 16},
    "ltx": {"cross_attention_dim": 256},
    "flux": {"axes_dims_rope": (16, 24, 24), "num_layers": 1, "num_single_layers": 1},
}


def step_memory(family, plan):
    """Bytes above those at rest: held when forward ends, and at the peak of the step."""
    model = tiny(family, **WIDE, **FAMILIES[family])
    for module in model.modules():
        # The simulated device has no backward for the convolution that cuts patches.
        if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
            module.requires_grad_(False)
    model = anyshard.wrap(model, "ddp", **plan)
    # The first step allocates the gradients and the libraries' workspaces.
    for size, grid in ((1, (2, 2, 2)), (2, (4, 8, 8))):
        given = inputs(family, size=size, grid=grid, text=16, device="cuda")
        at_rest = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        loss = model(**given).sample.square().mean()
        held = torch.cuda.memory_allocated() - at_rest
        loss.backward()
        del loss
    return held, torch.cuda.max_memory_allocated() - at_rest


def whole_and_split(family, ranks):
    anyshard.init(context=ranks)
    return [step_memory(family, plan) for plan in ({"context_plan": False}, settings(family))]


@pytest.mark.parametrize("ranks", [2, 4] if SWEEP else [2])
@pytest.mark.parametrize("family", list(FAMILIES) if SWEEP else ["wan", "flux"])
def test_activations_fall_with_the_split(family, ranks):
    results = run_ranks(whole_and_split, ranks, family, ranks, device="cuda")
    whole, split = torch.tensor(results).amax(0) / 2**20
    print(f"{family} on {ranks}: MiB held and at the peak fall from {whole} to {split}")
    assert split[0] < whole[0] * (1 / ranks + 0.1)
    # The peak has the new gradients too, which do not shrink. The exchanges must add little to it.
    assert whole[1] - split[1] > 0.9 * (whole[0] - split[0])
