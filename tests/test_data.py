import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import anyshard
from anyshard._data import splitting
from anyshard.testing import RankError, run_ranks
from anyshard.testing.conformance.twin import assert_close


class Noisy(Dataset):
    """A sample's index, with a random transform."""

    def __len__(self):
        return 14

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()) + random.random()])


class Stream(IterableDataset):
    def __init__(self, length=14):
        self.length = length

    def __iter__(self):
        worker = get_worker_info()
        indices = (
            range(worker.id, self.length, worker.num_workers) if worker else range(self.length)
        )
        return (torch.tensor([index, random.random()]) for index in indices)


class StatefulStream(IterableDataset):
    def __init__(self):
        self.next = 0

    def __iter__(self):
        worker = get_worker_info()
        mine = range(worker.id, 14, worker.num_workers) if worker else range(14)
        while self.next < len(mine):
            self.next += 1
            yield torch.tensor([mine[self.next - 1], 0.5])
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def run_epochs(kind, workers, directory, stop=None, seed=0):
    """Three epochs with dropout; with `stop`, end after that many steps in all."""
    anyshard.init().seed(seed)
    model = anyshard.wrap(nn.Sequential(nn.Dropout(0.5), nn.Linear(2, 1)), "ddp")
    optimizer = anyshard.prepare_optimizer(torch.optim.SGD(model.parameters(), lr=1e-3), model)
    loader = anyshard.prepare_dataloader(
        DataLoader(kind(), 2, shuffle=kind is Noisy, num_workers=workers)
    )
    checkpointer = anyshard.Checkpointer(
        directory, {"model": model}, {"sgd": optimizer}, {"loader": loader}
    )
    step, history = checkpointer.load() or 0, []
    for epoch in range(loader.epoch, 3):
        for samples in loader:
            loss = model(samples).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            history.append((epoch, samples.tolist(), loss.item()))
            if (step := step + 1) == stop:
                checkpointer.save(step)
                return history
    return history


def broken_and_unbroken(kind, workers, directory):
    unbroken = run_epochs(kind, workers, directory / "unbroken")
    length = len(unbroken) // 3
    parts = [
        run_epochs(kind, workers, directory, stop, seed)
        for seed, stop in enumerate((length + 1, 2 * length, None))
    ]
    assert [*itertools.chain(*parts)] == unbroken
    return [
        [int(s[0]) for e, samples, _ in unbroken if e == epoch for s in samples]
        for epoch in range(3)
    ]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Noisy, Stream, StatefulStream])
def test_a_run_stopped_in_an_epoch_and_at_its_end_repeats_the_unbroken_one(kind, workers, tmp_path):
    first, second = run_ranks(broken_and_unbroken, 2, kind, workers, tmp_path)
    for mine, theirs in zip(first, second, strict=True):
        assert len({*mine, *theirs}) == len(mine + theirs)
        assert len(mine + theirs) == 14 or (kind is not Noisy and workers)
    assert (first[0] != first[1]) == (kind is Noisy)


def test_a_map_style_epoch_resumes_on_another_rank_count(tmp_path):
    before = run_ranks(run_epochs, 2, Noisy, 0, tmp_path, 1)
    after = run_ranks(run_epochs, 3, Noisy, 0, tmp_path)
    assert len({len(history) for history in after}) == 1
    seen = [
        s[0]
        for history in before + after
        for epoch, samples, _ in history
        if not epoch
        for s in samples
    ]
    assert sorted(seen) == list(range(14))


def test_a_stream_refuses_another_rank_count(tmp_path):
    run_ranks(run_epochs, 2, Stream, 0, tmp_path, 1)
    with pytest.raises(RankError, match="'loader' is kept per rank"):
        run_ranks(run_epochs, 3, Stream, 0, tmp_path)


@given(st.integers(0, 60), st.integers(1, 5), st.integers(2, 5))
def test_dealing_loses_and_repeats_nothing(count, ranks, size):
    order, waiting, batches = iter(range(count)), [], []
    while taken := splitting.take_round(order, waiting, ranks, size, drop_last=False):
        batches += [splitting.share(taken, rank, ranks) for rank in range(ranks)]
    assert len(batches) == ranks * splitting.count_rounds(count, ranks, size, drop_last=False)
    assert all(1 <= len(batch) <= size for batch in batches)
    if count >= ranks and (count <= ranks * size or count >= 2 * ranks):
        assert [*itertools.chain(*batches)] == list(range(count))


def uneven_ranks():
    rank = anyshard.init().rank
    length = [3, 5][rank]
    counts = [len(list(anyshard.prepare_dataloader(DataLoader(Stream(length)), split=False)))]
    with pytest.warns(UserWarning, match="differs by rank"):
        loader = anyshard.prepare_dataloader(DataLoader(range(length)))
    counts += [len(list(loader)), len(loader)]
    with pytest.warns(UserWarning, match="last 1 of"):
        counts.append(len(list(anyshard.prepare_dataloader(DataLoader(range(7))))))
    return counts


def test_ranks_with_three_and_five_batches_agree_to_stop():
    assert run_ranks(uneven_ranks, 2) == [[3, 3, 3, 3]] * 2


def other_ways_to_split():
    torch.manual_seed(anyshard.init().rank)
    data = list(range(8))
    loaders = [
        DataLoader(data, 2, sampler=DistributedSampler(data)),
        DataLoader(anyshard.prepare_dataset(data), 2, shuffle=True),
        DataLoader(anyshard.prepare_dataset(iter(data)), 2),
        DataLoader(data, 2, sampler=WeightedRandomSampler(range(1, 9), 8, replacement=False)),
        DataLoader(data, batch_sampler=[[0], [1, 2, 3], [4, 5], [6, 7]]),
    ]
    return [torch.cat(list(anyshard.prepare_dataloader(loader))).tolist() for loader in loaders]


def test_samplers_and_shares_are_split_exactly_once():
    for mine, theirs in zip(*run_ranks(other_ways_to_split, 2), strict=True):
        assert sorted(mine + theirs) == list(range(8))


class Endless:
    def __iter__(self):
        while True:
            yield from torch.randperm(12).tolist()


def endless_epoch(workers):
    first, second = (
        anyshard.prepare_dataloader(
            DataLoader(
                range(12), 2, sampler=Endless(), num_workers=workers, persistent_workers=workers > 0
            )
        )
        for _ in range(2)
    )
    with pytest.raises(TypeError, match="no length"):
        len(first)
    batches = iter(first)
    seen = torch.cat(list(itertools.islice(batches, 6))).tolist()
    second.load_state_dict(first.state_dict())
    for expected, resumed in zip(itertools.islice(batches, 4), second, strict=False):
        assert torch.equal(expected, resumed)
    assert len(list(itertools.islice(second, 3))) == 3
    return seen


@pytest.mark.parametrize("workers", [0, 1])
def test_an_endless_sampler_is_split_and_resumed(workers):
    mine, theirs = run_ranks(endless_epoch, 2, workers)
    assert sorted(mine + theirs) == sorted([*range(12)] * 2)


def same_batch_within_a_context():
    anyshard.init(context=2, seed=1)
    return torch.cat(
        list(anyshard.prepare_dataloader(DataLoader(Noisy(), 7, shuffle=True)))
    ).tolist()


def test_context_ranks_get_the_same_batches():
    a, b, c, d = run_ranks(same_batch_within_a_context, 4)
    assert a == b != c == d


def token_weighted(backend):
    world = anyshard.init()
    torch.manual_seed(0)
    plain, inputs = nn.Linear(3, 1), torch.randn(2, 2, 30, 3)
    masks = torch.arange(30) < torch.tensor([[1, 9], [0, 30]])[..., None]
    inner = nn.Linear(3, 1)
    inner.load_state_dict(plain.state_dict())
    model = anyshard.wrap(inner, backend)
    optimizer = anyshard.prepare_optimizer(torch.optim.SGD(model.parameters(), lr=1), model)
    tokens = world.mean(masks[world.rank].sum())
    for x, mask in zip(inputs[world.rank], masks[world.rank], strict=True):
        (model(x)[mask].square().sum() / tokens).backward()
    optimizer.step()
    (plain(inputs)[masks].square().sum() / 40).backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    assert_close(anyshard.get_facade(model).state_dict(), plain.state_dict(), "The weights")


@pytest.mark.parametrize("backend", ["ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"])
def test_a_loss_normalised_by_the_tokens_of_all_ranks(backend):
    run_ranks(token_weighted, 2, backend)
