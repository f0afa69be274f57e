"""Samplers, streams and subsets whose order is not simply the seed's."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    random_split,
)

import anyshard
from anyshard.testing.conformance.harness import on_ranks

DATA = list(range(24))


class ShufflesInPlace:
    def __init__(self):
        self.indices = list(DATA)

    def __len__(self):
        return len(DATA)

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class OwnGenerator(ShufflesInPlace):
    def __init__(self, seed=0):
        self.generator = np.random.default_rng(seed)

    def __iter__(self):
        return iter(self.generator.permutation(DATA))


class Files(ShufflesInPlace, IterableDataset):
    pass


def stopped_in_the_third_epoch(make):
    """A fresh loader at that place, and what the first one went on to give."""
    first, second = (anyshard.prepare_dataloader(make()) for _ in range(2))
    list(first), list(first)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    return second, [batch.tolist() for batch in batches]


@on_ranks()
def test_a_sampler_that_carries_state_between_epochs_resumes():
    for kind in (ShufflesInPlace, OwnGenerator):
        resumed, rest = stopped_in_the_third_epoch(lambda k=kind: DataLoader(DATA, 2, sampler=k()))
        assert [batch.tolist() for batch in resumed] == rest


@on_ranks()
def test_an_order_that_cannot_be_found_again_is_reported():
    seeds = itertools.count()
    for make in (
        lambda: DataLoader(DATA, 2, sampler=OwnGenerator(next(seeds))),
        lambda: DataLoader(Files(), 4),
    ):
        resumed, _ = stopped_in_the_third_epoch(make)
        with pytest.warns(UserWarning, match="another order"):
            list(resumed)
    sizes = iter((2, 3))
    with pytest.raises(anyshard.StateError, match="same batch_size and num_workers"):
        stopped_in_the_third_epoch(lambda: DataLoader(Files(), next(sizes)))


@on_ranks()
def test_ranks_that_disagree_on_the_data_are_refused():
    world = anyshard.init(seed=0)
    with pytest.raises(anyshard.ConfigError, match="random_split"):
        anyshard.prepare_dataloader(DataLoader(random_split(DATA, [12, 12])[0]))
    part, _ = random_split(DATA, [12, 12], torch.Generator().manual_seed(0))
    assert len(anyshard.prepare_dataloader(DataLoader(part))) == 6
    loader = anyshard.prepare_dataloader(DataLoader(DATA, 2, sampler=OwnGenerator(world.rank)))
    with pytest.raises(anyshard.ConfigError, match="each rank another order"):
        next(iter(loader))


@on_ranks()
def test_a_split_deep_inside_is_not_made_again():
    shares = ConcatDataset([anyshard.prepare_dataset(half) for half in (DATA[:12], DATA[12:])])
    batches = BatchSampler(DistributedSampler(DATA), 2, drop_last=False)
    for loader in (DataLoader(shares, 2), DataLoader(torch.tensor(DATA), None, sampler=batches)):
        seen = torch.cat(list(anyshard.prepare_dataloader(loader))).bincount(minlength=len(DATA))
        assert anyshard.init().sum(seen).eq(1).all()


@on_ranks()
def test_only_one_pipeline_stage_need_read_the_loader():
    world = anyshard.init(pipeline=2, timeout=10)
    loader = anyshard.prepare_dataloader(DataLoader(DATA, 2, sampler=OwnGenerator()))
    if world.is_main:
        assert len(list(loader)) == 12
    world.barrier()


@on_ranks(1)
def test_a_loader_with_its_own_iteration_is_refused():
    class Shifted(DataLoader):
        def __iter__(self):
            return (batch + 1 for batch in super().__iter__())

    with pytest.raises(anyshard.ConfigError, match="own __iter__"):
        anyshard.prepare_dataloader(Shifted(DATA))
