"""In bf16, every backend gives the numbers of a plain process that rounds the same values."""

import pytest
import torch
from torch.func import functional_call

from anyshard.testing import run_ranks
from anyshard.testing.conformance.twin import Twin, adamw, assert_close, batch, sgd, squared_error
from backend_names import BACKENDS, ENGINES


def rounded_parameters(model):
    """Norm layers get their rounded weights back as fp32."""
    return {
        name: p.bfloat16().float() if ".norm." in name else p.bfloat16()
        for name, p in model.named_parameters()
    }


def plain_loss(model, x, backend):
    parameters = {} if backend in ("single", "ddp") else rounded_parameters(model)
    with torch.autocast("cpu", torch.bfloat16):
        return squared_error(lambda x: functional_call(model, parameters, (x,)), x)


def accumulate(twin, step, backend):
    data = twin.world.data
    for index, sync in ((2 * step, False), (2 * step + 1, True)):
        expected = [plain_loss(twin.plain, batch(index, r), backend) for r in range(data.size)]
        sum(expected).backward()
        with twin.facade.no_sync(enabled=not sync):
            loss = squared_error(twin.model, batch(index, data.rank))
            twin.facade.backward(loss)
        assert_close(loss, expected[data.rank], "The loss")
    # Ranks average after backward, in fp32. A third of the loss would round differently.
    for p in twin.plain.parameters():
        p.grad /= data.size


def train(backend, optimizer):
    twin = Twin(backend, optimizer=optimizer, precision="bf16")
    schedulers = [
        torch.optim.lr_scheduler.CosineAnnealingLR(steered, 4)
        for steered in (twin.plain_optimizer, twin.optimizer)
    ]
    for step in range(3):
        accumulate(twin, step, backend)
        assert twin.clip(0.5) > 0.5
        twin.step()
        twin.check()
        for scheduler in schedulers:
            scheduler.step()
        # Two masters that differ in their last bit could round to different bf16 values.
        twin.plain.load_state_dict(twin.facade.state_dict())
    twin.check_optimizer()
    twin.facade.close()


def train_each(backends):
    for backend in backends:
        for optimizer in (sgd, adamw):
            try:
                train(backend, optimizer)
            except AssertionError as error:
                error.add_note(f"On {backend}, with {optimizer.__name__}.")
                raise


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_training_equals_one_process_in_bf16(ranks):
    run_ranks(train_each, ranks, BACKENDS if ranks == 1 else ENGINES)
