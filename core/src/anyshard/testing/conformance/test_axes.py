"""The world's further axes. A backend that lacks one must refuse it.

The cases import torch's parallel packages themselves: those take seconds, and only ranks need them.
"""

from collections import OrderedDict

import torch
from torch import nn

import anyshard
from anyshard.testing.conformance.harness import communicating, on_ranks
from anyshard.testing.conformance.twin import Twin, assert_close, batch, built, squared_error


def mlp():
    return nn.Sequential(OrderedDict(up=nn.Linear(5, 8), act=nn.Tanh(), down=nn.Linear(8, 3)))


@on_ranks(hooks="wrap, shards", needs="tensor_plan", applies=communicating)
def test_a_tensor_plan_equals_one_process(backend):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    anyshard.init(tensor=2)
    Twin(backend, mlp, tensor_plan={"up": ColwiseParallel(), "down": RowwiseParallel()}).train()


class JointBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Linear(4, 12)

    def forward(self, image, text):
        tokens = self.mix(torch.cat([text, image])).view(1, -1, 6, 2).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(*tokens.chunk(3, dim=1))
        mixed = mixed.transpose(1, 2).reshape(-1, 4)
        return image + mixed[len(text) :], text + mixed[: len(text)]


class Joint(nn.Module):
    """A batch's five columns are its image tokens, and the first two are its text too."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList([JointBlock(), JointBlock()])

    def forward(self, x):
        image, text = x.T, x.T[:2].cos()
        for block in self.blocks:
            image, text = block(image, text)
        return image


@on_ranks(hooks="wrap, gradients", applies=communicating)
def test_a_context_plan_equals_one_process(backend):
    anyshard.init(context=2)
    plan = anyshard.ContextPlan(split={"blocks.0:image": 0}, gather={"output": 0})
    for recompute in (False, True):
        Twin(backend, Joint, context_plan=plan, checkpoint_activations=recompute).train()


@on_ranks(hooks="wrap, gradients", needs="pipeline", applies=communicating)
def test_the_norm_spans_pipeline_stages(backend):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    world, plain = anyshard.init(pipeline=2), built(mlp)
    model = anyshard.wrap(built(mlp)[2:] if world.rank else built(mlp)[:2], backend)
    stage = PipelineStage(model, world.rank, 2, world.device)
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    if world.rank:
        schedule.step(target=torch.full((4, 3), 0.5, device=world.device))
    else:
        schedule.step(batch(0))
    squared_error(plain, batch(0)).backward()
    expected = nn.utils.get_total_norm([parameter.grad for parameter in plain.parameters()])
    assert_close(anyshard.get_facade(model).clip_grad_norm(None), expected, "The norm")
