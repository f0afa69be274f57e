"""`init` under mpirun and srun. Slurm's tasks are stood in for by its documented variables."""

import json
import os
import pty
import shutil
import socket
import subprocess
import sys
import time
import warnings

import pytest

import anyshard
from anyshard._distributed import launchers

SCRIPT = """
import json, pathlib, sys
import anyshard, psutil, torch
from anyshard.testing.conformance.twin import Twin

def listening():
    return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

inherited = listening()
world = anyshard.init(timeout=60)
Twin(sys.argv[2]).train(1)
listens = {address.ip for address in listening() - inherited}
facts = [world.size, world.local_rank, world.sum(world.rank + 1), sorted(listens)]
pathlib.Path(sys.argv[1], f"{world.rank}.json").write_text(json.dumps(facts))
"""
MPIRUNS = {
    "mpirun.openmpi": [
        *("--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--host", "localhost:2"),
        *("--mca", "oob_tcp_if_include", "lo"),
    ],
    "mpirun.mpich": ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"],
}


def command(folder, backend="ddp"):
    (folder / "script.py").write_text(SCRIPT)
    return [sys.executable, folder / "script.py", folder, backend]


def assert_two_ranks_met(folder):
    found = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    assert found == [[2, rank, 3, ["127.0.0.1"]] for rank in range(2)]


def slurm_task(rank, size=2, hosts="node7", job=None):
    return {
        "SLURM_JOB_ID": str(job or os.getpid()),
        "SLURM_STEP_ID": "0",
        "SLURM_NTASKS": str(size),
        "SLURM_STEP_NUM_TASKS": str(size),
        "SLURM_STEP_NODELIST": hosts,
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(rank),
    }


@pytest.mark.parametrize(
    ("mpirun", "backend"), [("mpirun.openmpi", "zero3"), ("mpirun.mpich", "fsdp2")]
)
def test_ranks_of_a_real_mpirun_train_together(mpirun, backend, tmp_path):
    if shutil.which(mpirun) is None:
        pytest.skip(f"needs {mpirun}, from Debian's openmpi-bin or mpich")
    launch = [mpirun, *MPIRUNS[mpirun], "-np", "2", *command(tmp_path, backend)]
    subprocess.run(launch, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, timeout=240, check=True)
    assert_two_ranks_met(tmp_path)


@pytest.mark.skipif(not shutil.which("mpirun.mpich"), reason="needs Debian's mpich")
def test_two_jobs_of_mpich_on_one_host_have_a_port_each():
    script = (
        "from anyshard._distributed.launchers import find_launcher; import os;"
        "os.write(1, b'%d ' % find_launcher().meeting_point()[1])"
    )
    launch = ["mpirun.mpich", *MPIRUNS["mpirun.mpich"], "-np", "2", sys.executable, "-c", script]
    jobs = [set(subprocess.check_output(launch, timeout=120).split()) for _ in range(3)]
    assert [len(ports) for ports in jobs] == [1, 1, 1]
    assert len(set.union(*jobs)) > 1


def test_tasks_of_srun_train_together(tmp_path):
    shared, arguments = os.environ | {"CUDA_VISIBLE_DEVICES": ""}, command(tmp_path)
    tasks = [subprocess.Popen(arguments, env=shared | slurm_task(rank)) for rank in (1, 0)]
    try:
        assert [task.wait(240) for task in tasks] == [0, 0]
    finally:
        for task in tasks:
            task.kill()
    assert_two_ranks_met(tmp_path)


@pytest.fixture
def given(monkeypatch):
    def set_variables(*tables, **more):
        for table in (*tables, more):
            for name, value in table.items():
                monkeypatch.setenv(name, value)

    return set_variables


OPEN_MPI = {
    "OMPI_COMM_WORLD_SIZE": "8",
    "OMPI_COMM_WORLD_RANK": "6",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "2",
}
HYDRA = {"PMI_SIZE": "8", "PMI_RANK": "6", "MPI_LOCALNRANKS": "4", "MPI_LOCALRANKID": "2"}
TORCHRUN = {"WORLD_SIZE": "8", "RANK": "6", "LOCAL_RANK": "2"}
SRUN = slurm_task(6, 8) | {"SLURM_LOCALID": "2"}


@pytest.mark.parametrize(
    "variables",
    [
        SRUN,
        SRUN | {"WORLD_SIZE": "8"},
        SRUN | {"PMI_SIZE": "8", "PMI_RANK": "6"},
        SRUN | {"SLURM_PROCID": " 6\r"},
        slurm_task(1) | TORCHRUN,
        slurm_task(1, 8) | TORCHRUN,
        OPEN_MPI | {"OMPI_COMM_WORLD_RANK": "1"} | TORCHRUN,
        slurm_task(1) | OPEN_MPI,
        slurm_task(1) | HYDRA,
    ],
)
def test_the_innermost_launcher_gives_the_place(variables, given):
    given(variables)
    assert (launchers.rank_and_size(), launchers.local_rank(8)) == ((6, 8), 2)


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("node7", "127.0.0.1"),
        ("a,b", "a"),
        ("gpu[07-09,12],cpu1", "gpu07"),
        ("cpu1,gpu[07,12]", "cpu1"),
        ("rack[1-2]-n[001-004].hpc", "rack1-n001.hpc"),
    ],
)
def test_slurm_tasks_meet_on_the_first_host(hosts, first, given):
    given(slurm_task(1, hosts=hosts))
    assert launchers.find_launcher().meeting_point()[0] == first


def test_each_step_has_its_own_port_unless_one_is_given(given):
    ports = set()
    for job, step in ((100, "0"), (100, "1"), (101, "0")):
        given(slurm_task(1, job=job), SLURM_STEP_ID=step)
        ports.add(launchers.find_launcher().meeting_point()[1])
    assert len(ports) == 3
    given(MASTER_ADDR="head", MASTER_PORT="1234")
    assert launchers.find_launcher().meeting_point() == ("head", 1234)


@pytest.mark.parametrize(
    "variables",
    [
        slurm_task(0, 4) | {"SLURM_STEP_NUM_TASKS": None, "SLURM_STEP_NODELIST": None},
        slurm_task(0, 1) | {"SLURM_NTASKS": "4"},
        slurm_task(3, 4) | {"WORLD_SIZE": "1"},
        slurm_task(3, 4) | {"OMPI_COMM_WORLD_SIZE": "1"},
        {"WORLD_SIZE": "-1", "RANK": "-1", "LOCAL_RANK": "-1"},
    ],
    ids=["batch script", "one task", "separate runs", "mpirun -np 1", "-1 for none"],
)
def test_a_lone_process_in_an_allocation_waits_for_nobody(variables, given):
    given({name: value for name, value in variables.items() if value is not None})
    with warnings.catch_warnings(action="error"), anyshard.init(device="cpu", timeout=5) as world:
        assert (world.rank, world.size) == (0, 1)


def test_the_terminal_of_srun_pty_trains_alone_and_says_so():
    script = (
        "import os, sys; os.login_tty(int(sys.argv[1])); import anyshard;"
        "print('size', anyshard.init(device='cpu', timeout=5).size)"
    )
    ours, theirs = pty.openpty()
    variables = os.environ | slurm_task(0, 4) | {"SLURM_PTY_PORT": "4000"}
    arguments = [sys.executable, "-c", script, str(theirs)]
    subprocess.run(arguments, env=variables, pass_fds=[theirs], timeout=120, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "size 1" in shown and "<string>:1: UserWarning" in shown and "srun --pty" in shown


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (OPEN_MPI, "MASTER_ADDR is not set"),
        (HYDRA, "MASTER_ADDR is not set"),
        ({"PMI_SIZE": "4"}, "PMI_RANK is not set"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "SLURM_PROCID is not set"),
        (SRUN | {"SLURM_STEP_NODELIST": ""}, "SLURM_STEP_NODELIST is not set"),
        (SRUN | {"SLURM_LOCALID": ""}, "SLURM_LOCALID is not set"),
        (SRUN | {"SLURM_PROCID": "8"}, "SLURM_PROCID is 8"),
        (SRUN | {"MASTER_PORT": "http"}, "MASTER_PORT must be a whole number"),
        (SRUN | {"MASTER_PORT": "70000"}, "MASTER_PORT must be"),
        (SRUN | {"WORLD_SIZE": "16"}, "RANK is not set"),
        (TORCHRUN | {"MASTER_PORT": "1234"}, "MASTER_ADDR is not set"),
    ],
)
def test_a_missing_or_wrong_variable_is_named(variables, words, given):
    given(variables)
    with pytest.raises(anyshard.ConfigError, match=words):
        anyshard.init(device="cpu", timeout=5)


def test_a_port_that_is_taken_is_named_at_once(given):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        given(slurm_task(0), MASTER_PORT=str(taken.getsockname()[1]))
        start = time.monotonic()
        with pytest.raises(anyshard.CollectiveError, match="MASTER_PORT"):
            anyshard.init(device="cpu", timeout=60)
        assert time.monotonic() - start < 30


def test_only_the_main_task_tracks_before_init(given, tmp_path):
    given(SRUN)
    anyshard.Tracker(directory=tmp_path).close()
    assert not list(tmp_path.iterdir())
