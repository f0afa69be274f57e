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
