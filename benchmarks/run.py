"""`make bench`. Name parts to run only those: make bench ONLY="steps files"."""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

import report
from anyshard.testing import run_ranks
from measuring import Figure

ENGINES = ["ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"]
DEVICE = "cuda" if torch.cuda.device_count() >= 2 else "cpu"
PRELOAD = ["transformers.models.llama.modeling_llama", "anyshard_zero.hooks", "peft"]


def call(module, function, *args):
    # The engines that we compare with are run as they come, noise and all.
    warnings.simplefilter("ignore")
    return getattr(__import__(module), function)(*args)


def launch(*what, ranks=2, device=DEVICE):
    return run_ranks(
        call, ranks, *what, timeout=1800, device=device, preload=PRELOAD * (DEVICE == "cpu")
    )[0]


def launch_keeping_freed_memory(*what):
    """Make glibc reuse large blocks, as torch does on a GPU, or page faults are half of a step.

    It takes a new process: threads that are older than the setting keep arenas of their own,
    and then only the contender that uses their process group pays for the faults.
    """
    settings = {"arena_max": 1, "mmap_max": 0, "trim_threshold": sys.maxsize}
    tunables = ":".join(f"glibc.malloc.{name}={value}" for name, value in settings.items())
    with (
        mock.patch.dict(os.environ, GLIBC_TUNABLES=tunables),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(launch, *what).result()


def steps(folder):
    for backend in ENGINES:
        yield from launch_keeping_freed_memory("steps", "step", backend, True)


def tiny(folder):
    for backend in ENGINES:
        yield from launch_keeping_freed_memory("steps", "step", backend, False)


def optimizers(folder):
    for backend in ENGINES:
        yield from launch_keeping_freed_memory("optimizers", "muon_step", backend)


def trainer(folder):
    for backend in ENGINES:
        yield from launch_keeping_freed_memory("trainer", "step", backend, folder)


def files(folder):
    yield from launch("files", "beside_torch", folder)
    launch("files", "save_for_another_layout", folder, ranks=3, device="cpu")
    for function in ("load_another_layout", "beside_deepspeed", "adapter"):
        yield from launch("files", function, folder)


def background(folder):
    for backend in ("fsdp2", "ddp"):
        yield from launch("background", "beside_torch", backend, folder)


def buckets(folder):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import s3_server

    if not s3_server.WEED.exists():
        print("No S3 server is installed, so the rows of buckets are left out.")
        return
    url = f"s3://{s3_server.BUCKET}"
    with s3_server.Server(folder) as server, mock.patch.dict(os.environ, server.environment()):
        yield from launch("buckets", "beside_obstore", url)
        sizes = [launch("buckets", "extra_memory", url, scale) for scale in (1, 10)]
        yield from call("buckets", "growth", *sizes)


def overheads(folder):
    yield from call("overheads", "importing")
    yield from launch("overheads", "lookup", ranks=1)
    yield from launch("overheads", "planning", folder, ranks=1)


def scaling(folder):
    for function in ("beside_the_small_model", "beside_torch"):
        yield from launch("scaling", function, folder)


def ranks(folder):
    yield from call("ranks", "figures", folder)


def planning(folder):
    yield call("planning", "accuracy", folder, ENGINES)
    yield call("planning", "large_model", folder)


PARTS = {
    part.__name__: part
    for part in (
        *(steps, tiny, optimizers, trainer),
        *(files, background, buckets, scaling),
        *(overheads, ranks, planning),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {', '.join(PARTS)}")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/bench"), help="on the disk to measure"
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"unknown parts {sorted(unknown)}; choose from {', '.join(PARTS)}")
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.parts or PARTS:
        figures = []
        with tempfile.TemporaryDirectory(dir=args.out.absolute()) as scratch:
            for figure in PARTS[name](Path(scratch)):
                figures.append(figure)
                print(report.table([figure]).splitlines()[-1], flush=True)
        (args.out / f"{name}.json").write_text(json.dumps(figures))
    # The latest result of each part, so that one part can be run again alone.
    saved = (args.out / f"{name}.json" for name in PARTS)
    figures = [
        Figure(*row) for path in saved if path.exists() for row in json.loads(path.read_text())
    ]
    (args.out / "results.md").write_text(report.table(figures))
    report.chart(figures, args.out / "performance.png")
    print(f"The table and the chart are in {args.out}.")
