"""`make demo`: train.py on every backend beside plain torch, then one run relayed across them."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import train
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from safetensors.torch import load_file

STEPS, TOLERANCE = 20, 1e-5
BACKENDS = ["single", "ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"]
RELAY = [("ddp", 2), ("fsdp1", 3), ("zero3", 2), ("fsdp2", 2), ("single", 1)]
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TORCHRUN = ["-m", "torch.distributed.run", *LOOPBACK]


def plain_run(text):
    """The same steps in plain torch. Only the order of the data is train.py's."""
    model, optimizer, scheduler = train.build(STEPS)
    batches = train.endless(train.batches_of(text, train.BATCH // train.MICRO_BATCHES))
    for _ in range(STEPS):
        loss = model(torch.cat([next(batches)[0].cpu() for _ in range(train.MICRO_BATCHES)]))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return loss.item(), model.state_dict()


def launch(backend, ranks, out, text, stop_at=STEPS):
    torchrun = [*TORCHRUN, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    script = Path(__file__).with_name("measured_train.py")
    flags = [f"--backend={backend}", f"--steps={STEPS}", f"--stop-at={stop_at}", f"--out={out}"]
    flags += [f"--text={text}"] if text else []
    start = time.perf_counter()
    if subprocess.run([sys.executable, *torchrun, script, *flags], check=False).returncode:
        sys.exit(f"The run on {backend} failed.")
    return time.perf_counter() - start


def compare(out, expected_loss, expected):
    loss = json.loads((out / "log/metrics.jsonl").read_text().splitlines()[-1])["loss"]
    weights = load_file(out / "model/model.safetensors")
    gaps = [(weights[key] - value).abs().max() for key, value in expected.items()]
    return float(loss), torch.tensor([*gaps, abs(float(loss) - expected_loss)]).max().item()


def main(text, device):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif torch.cuda.device_count() < max(ranks for _, ranks in RELAY):
        sys.exit(f"The relay needs three GPUs, and there are {torch.cuda.device_count()}.")
    expected_loss, expected = plain_run(text)
    columns = (
        "backend",
        "ranks",
        "final loss",
        "largest difference",
        "parameters /rank",
        "optimizer /rank",
        "time",
    )
    table, differences = Table(*columns, box=None), {}
    table.add_row("plain torch", "1", f"{expected_loss:.6f}")
    with tempfile.TemporaryDirectory() as scratch:
        for backend in BACKENDS:
            out, ranks = Path(scratch, backend), 1 if backend == "single" else 2
            seconds = launch(backend, ranks, out, text)
            loss, differences[backend] = compare(out, expected_loss, expected)
            reports = [json.loads(path.read_text()) for path in out.glob("held-*.json")]
            held = [decimal(max(r[kind] for r in reports)) for kind in ("parameters", "optimizer")]
            table.add_row(
                backend,
                str(ranks),
                f"{loss:.6f}",
                f"{differences[backend]:.1e}",
                *held,
                f"{seconds:.0f} s",
            )

        out, seconds = Path(scratch, "relay"), 0.0
        for leg, (backend, ranks) in enumerate(RELAY, start=1):
            stop_at = leg * STEPS // len(RELAY)
            print(f"relay: {backend} on {ranks} rank(s), up to step {stop_at}", flush=True)
            seconds += launch(backend, ranks, out, text, stop_at)
        loss, differences["relay"] = compare(out, expected_loss, expected)
        legs = ",".join(str(ranks) for _, ranks in RELAY)
        table.add_row(
            "relay", legs, f"{loss:.6f}", f"{differences['relay']:.1e}", "", "", f"{seconds:.0f} s"
        )
    print()
    Console(width=110).print(table)
    route = " > ".join(backend for backend, _ in RELAY)
    print(f"\nThe relay is one run: {route}. Times include start-up.")
    if wrong := [name for name, difference in differences.items() if not difference <= TOLERANCE]:
        sys.exit(f"Further than {TOLERANCE} from plain torch: {', '.join(wrong)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help="a file to learn from")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    main(**vars(parser.parse_args()))
