"""examples/train.py on two torchrun nodes, with a worker killed on the way."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil

from anyshard.testing import run_ranks
from environments import REPOSITORY

EXAMPLES = REPOSITORY / "examples"


def unbroken_loss():
    sys.path.insert(0, str(EXAMPLES))
    import demo

    return demo.plain_run(None)[0]


def end(agent):
    """The agent passes SIGTERM on to its workers."""
    with suppress(ProcessLookupError):
        agent.terminate()
    agent.wait(60)


def test_a_job_that_torchrun_restarts_ends_at_the_unbroken_loss(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes",
        "2",
        "--nproc-per-node",
        "1",
    ]
    command += ["--max-restarts", "3", "--local-addr", "127.0.0.1", "--rdzv-backend", "c10d"]
    command += ["--rdzv-endpoint", f"127.0.0.1:{port}", "--rdzv-conf"]
    script = [EXAMPLES / "train.py", "--backend", "fsdp2", "--out", tmp_path]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with ExitStack() as stack:
        log, agents = stack.enter_context(open(tmp_path / "output", "w")), []
        for hosts in (1, 0):
            arguments = [*command, f"is_host={hosts}", *script]
            agents.append(subprocess.Popen(arguments, stdout=log, stderr=log, env=variables))
            stack.callback(end, agents[-1])
        deadline = time.monotonic() + 180
        while not (tmp_path / "checkpoints" / "step-00000005").exists():
            assert time.monotonic() < deadline and agents[1].poll() is None, (
                tmp_path / "output"
            ).read_text()
            time.sleep(0.01)
        (worker,) = psutil.Process(agents[1].pid).children()
        worker.send_signal(signal.SIGKILL)
        assert [agent.wait(300) for agent in agents] == [0, 0], (tmp_path / "output").read_text()
    assert (
        "SIGKILL" in (tmp_path / "output").read_text()
        or "exitcode: -9" in (tmp_path / "output").read_text()
    )
    rows = [
        json.loads(line) for line in (tmp_path / "log" / "metrics.jsonl").read_text().splitlines()
    ]
    assert [row["step"] for row in rows].count(1) == 1, "The job started afresh"
    assert rows[-1]["step"] == 20
    assert abs(rows[-1]["loss"] - run_ranks(unbroken_loss, 1)[0]) < 1e-5
