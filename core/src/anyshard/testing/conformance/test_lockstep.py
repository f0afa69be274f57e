"""Ranks that fall out of step get an error, all of them, and never drift or stall."""

import pytest
import torch
from torch import nn

import anyshard
from anyshard.testing.conformance.harness import communicating, on_ranks, two_and_three
from anyshard.testing.conformance.twin import Block, Net, Twin, batch, squared_error


class Captioner(nn.Module):
    """Only some ranks have an image, and only the image's path is trained."""

    def __init__(self):
        super().__init__()
        self.text = nn.Linear(5, 7).requires_grad_(False)
        self.vision = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5)) for _ in range(2)))
        self.project = nn.Linear(5, 7)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x, has_image):
        hidden = self.text(x)
        return self.blocks(hidden + self.project(self.vision(x)) if has_image else hidden)


def captioned(model, x, rank):
    return model(x, rank == 0).square().mean()


@two_and_three
@on_ranks(hooks="wrap, gradients", needs="dynamic")
def test_a_units_input_may_need_a_gradient_on_one_rank_only(backend, ranks):
    Twin(backend, Captioner, loss=captioned, dynamic=True, units=[Block]).train()


@two_and_three
@on_ranks(applies=lambda backend: backend.sharded)
def test_without_dynamic_the_error_names_it(backend, ranks):
    twin = Twin(backend, Captioner, loss=captioned)
    with pytest.raises(anyshard.CollectiveError, match="dynamic=True"):
        twin.backward()
    twin.check()


@two_and_three
@on_ranks(applies=communicating)
def test_unequal_numbers_of_micro_batches_are_named(backend, ranks):
    twin = Twin(backend)
    twin.train(1)
    with pytest.raises(anyshard.CollectiveError, match="number of micro-batches"):
        for index in range(2 if twin.world.is_main else 1):
            twin.facade.backward(squared_error(twin.model, batch(index)))
        twin.optimizer.step()
    twin.check()


class Fragile(Net):
    def forward(self, x):
        if x.isnan().any():
            raise torch.OutOfMemoryError
        return super().forward(x)


@two_and_three
@on_ranks(applies=communicating)
def test_a_batch_that_one_rank_skips_stops_the_next_step(backend, ranks):
    twin = Twin(backend, Fragile)
    twin.train(1)
    with pytest.raises(anyshard.CollectiveError, match="out of step"):
        for index in range(2):
            x = batch(index) * (torch.nan if (index, twin.world.rank) == (0, 1) else 1)
            try:
                twin.facade.backward(squared_error(twin.model, x))
            except torch.OutOfMemoryError:
                continue
            twin.optimizer.step()
    twin.check()
