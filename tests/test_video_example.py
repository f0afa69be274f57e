"""examples/finetune_video.py: split over two ranks and restarted, beside one unbroken process."""

import json
import subprocess
import sys

import numpy as np
import PIL.Image
import PIL.ImageSequence
import pytest
import safetensors.torch
import torch

from environments import REPOSITORY

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def run(folder, launcher, *options):
    script = [REPOSITORY / "examples/finetune_video.py", f"--out={folder}", "--steps=12"]
    command = [sys.executable, *launcher, *script, *options]
    return subprocess.check_output(command, text=True, timeout=400)


def logged(folder, key):
    lines = map(json.loads, (folder / "log/metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]


def frames(folder, entry):
    with PIL.Image.open(folder / "log" / entry["videos"][0]) as video:
        return np.stack([f.convert("RGB") for f in PIL.ImageSequence.Iterator(video)]).astype(float)


def adapter(folder):
    return safetensors.torch.load_file(folder / "adapter/pytorch_lora_weights.safetensors")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    run(folder, [], "--backend=single", "--context=1", "--precision=fp32")
    return folder


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.02)])
def test_it_restarts_on_another_engine_and_the_stock_pipeline_loads_it(
    alone, tmp_path, precision, tolerance
):
    run(tmp_path, TORCHRUN, f"--precision={precision}", "--backend=fsdp2", "--stop=7")
    output = run(tmp_path, TORCHRUN, f"--precision={precision}", "--backend=zero3")
    assert output.startswith("step 8/12")
    assert logged(tmp_path, "loss") == pytest.approx(logged(alone, "loss"), rel=tolerance)
    if precision == "fp32":
        torch.testing.assert_close(adapter(tmp_path), adapter(alone), atol=tolerance, rtol=0)
    earlier, last = (frames(tmp_path, entry) for entry in logged(tmp_path, "sample"))
    stock = frames(tmp_path, *logged(tmp_path, "stock_sample"))
    assert last.shape == (9, 48, 48, 3)
    assert abs(stock - last).mean() < abs(stock - earlier).mean() / 20
