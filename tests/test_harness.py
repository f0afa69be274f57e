"""What the conformance cases stand on: shared ranks, and the comparison of tensors."""

import math
import os
from contextlib import closing

import psutil
import pytest
import torch
import torch.distributed as dist

from anyshard.testing import RankError
from anyshard.testing.conformance.kept_ranks import KeptRanks
from anyshard.testing.conformance.twin import assert_close


@pytest.fixture
def kept():
    with closing(KeptRanks((), "cpu")) as ranks:
        yield ranks


def leave_traces(folder):
    assert "TRACE" not in os.environ and not os.path.samefile(".", folder)
    assert dist.group.WORLD.get_group_store().add(f"jobs/{dist.get_rank()}", 1) == 1
    os.environ["TRACE"] = "left"
    os.chdir(folder)
    print(os.getpid())


def pids(kept, capsys, backend, size, folder):
    kept.run(backend, size, leave_traces, folder)
    found = {int(pid) for pid in capsys.readouterr().out.split()}
    assert len(found) == size
    return found


def test_a_backend_keeps_its_ranks_and_each_case_starts_clean(kept, capsys, tmp_path):
    pair, alone = (pids(kept, capsys, "one", size, tmp_path) for size in (2, 1))
    assert pids(kept, capsys, "one", 2, tmp_path) == pair
    others = pids(kept, capsys, "other", 2, tmp_path)
    assert not any(map(psutil.pid_exists, pair | alone))
    kept.close()
    assert not any(map(psutil.pid_exists, others))


def fail_on_one_rank(how):
    if dist.get_rank() and how == "raise":
        raise ValueError("the cause")
    if dist.get_rank():
        os._exit(0)


@pytest.mark.parametrize(
    ("how", "report"), [("raise", "ValueError: the cause"), ("exit", "died with exit code 0")]
)
def test_a_failure_ends_the_ranks(how, report, kept, capsys, tmp_path):
    before = pids(kept, capsys, "one", 2, tmp_path)
    with pytest.raises(RankError, match=f"(?s){report}.*Earlier cases ran on these ranks"):
        kept.run("one", 2, fail_on_one_rank, how)
    assert not any(map(psutil.pid_exists, before))
    with pytest.raises(RankError, match=report) as fresh:
        kept.run("one", 2, fail_on_one_rank, how)
    assert "Earlier cases" not in str(fresh.value)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (torch.full((2,), 100.0001), torch.full((2,), 100.0)),
        (torch.ones(1, 2), torch.ones(2)),
        (torch.ones(2).double(), torch.ones(2)),
        (torch.tensor(math.nan), torch.tensor(math.nan)),
        (torch.tensor(2**40 + 1).view(1), torch.tensor(2**40).view(1)),
    ],
)
def test_the_comparison_notices(actual, expected):
    with pytest.raises(AssertionError, match="not what one process gives"):
        assert_close(actual, expected, "The tensor")
