import gc
import os
import subprocess
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard.testing import RankError, run_ranks


def identify(offset):
    return dist.get_rank() + offset, os.environ["MASTER_ADDR"]


def test_results_come_in_rank_order():
    assert run_ranks(identify, 3, 10) == [(rank, "127.0.0.1") for rank in (10, 11, 12)]


def collects_garbage():
    return gc.isenabled()


def test_only_the_forkserver_goes_without_garbage_collection():
    import anyshard.testing._pause_collection  # noqa: F401

    assert gc.isenabled()
    assert run_ranks(collects_garbage, 1, init=False) == [True]


def frees_a_cycle_after_forking():
    model = torch.nn.Linear(1, 1)
    model.cycle, reference = [model], weakref.ref(model)
    list(torch.utils.data.DataLoader([0], num_workers=1, multiprocessing_context="fork"))
    del model
    gc.collect()
    return reference() is None


def test_a_rank_that_forks_a_worker_still_frees_its_models():
    assert run_ranks(frees_a_cycle_after_forking, 1, init=False) == [True]


def misbehave(how, folder):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
    (folder / str(dist.get_rank())).write_text(f"{os.getpid()} {child.pid}")
    dist.barrier()
    if dist.get_rank() == 1 and how == "raise":
        raise ValueError("the cause")
    if dist.get_rank() == 1 and how == "exit":
        os._exit(3)
    time.sleep(100)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("how", "report"),
    [
        ("raise", "rank 1 failed.*in misbehave.*ValueError: the cause"),
        ("exit", "rank 1 died with exit code 3"),
        ("hang", "rank 0, rank 1 timed out after 4 s.*in misbehave"),
    ],
)
def test_a_failure_is_reported_and_leaves_no_process(how, report, tmp_path):
    with pytest.raises(RankError, match=f"(?s){report}"):
        run_ranks(misbehave, 2, how, tmp_path, timeout=4 if how == "hang" else 60)
    time.sleep(0.2)
    pids = [pid for path in tmp_path.iterdir() for pid in path.read_text().split()]
    assert len(pids) == 4
    assert not any(map(is_running, pids))


def test_a_lambda_is_refused_with_the_remedy():
    with pytest.raises(anyshard.ConfigError, match="top of a module"):
        run_ranks(lambda: None, 1)
