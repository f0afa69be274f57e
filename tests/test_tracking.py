import dataclasses
import json

import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard.testing import run_ranks


@dataclasses.dataclass
class Settings:
    lr: float = 0.1
    dtype: torch.dtype = torch.bfloat16


def log_on_every_rank(directory):
    for step in (1, 2):
        with anyshard.Tracker(name="../a\nb", config=Settings(), directory=directory) as tracker:
            tracker.log(
                {"loss": torch.tensor([0.5 + dist.get_rank()]), 'odd"\n': float("nan")}, step
            )


def test_json_lines_come_from_the_main_rank_and_a_restart_appends(tmp_path):
    run_ranks(log_on_every_rank, 2, tmp_path / "runs")
    (folder,) = (tmp_path / "runs").iterdir()
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert lines == [{"step": step, "loss": 0.5, 'odd"\n': "nan"} for step in (1, 2)]
    run = {"name": "../a\nb", "config": {"lr": 0.1, "dtype": "torch.bfloat16"}}
    assert json.loads((folder / "run.json").read_text()) == run


def test_tensorboard_reads_what_was_logged(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with anyshard.Tracker(
        ["jsonl", "tensorboard"], name="run", config={"lr": 0.1}, directory=tmp_path
    ) as tracker:
        tracker.log({"loss": 0.25, "test": {"loss": 0.5}}, 7)
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    assert events.Scalars("test/loss")[0].value == 0.5
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(7, 0.25)]
    assert b'"lr": 0.1' in events.Tensors("config/text_summary")[0].tensor_proto.string_val[0]


def log_to_wandb(directory):
    import wandb

    with anyshard.Tracker(
        "wandb", name="my-run-name", config={"my_setting": 1}, directory=directory
    ) as tracker:
        tracker.log({"my_loss": 0.3125}, 7)
    wandb.teardown()


def test_weights_and_biases_offline(tmp_path, monkeypatch):
    for folder in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{folder}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run_ranks(log_to_wandb, 2, tmp_path)
    (record,) = tmp_path.glob("my-run-name/wandb/offline-run-*/*.wandb")
    assert all(
        text in record.read_bytes()
        for text in (b"my-run-name", b"my_setting", b"my_loss", b"0.3125")
    )


def test_bad_input(tmp_path):
    with pytest.raises(anyshard.ConfigError, match="'jsonl', 'tensorboard', 'wandb'"):
        anyshard.Tracker("tensorbord", directory=tmp_path)
    with (
        anyshard.Tracker(directory=tmp_path) as tracker,
        pytest.raises(anyshard.ConfigError, match="one number"),
    ):
        tracker.log({"loss": torch.ones(2)}, 1)
    with pytest.raises(anyshard.StateError, match="closed"):
        tracker.log({}, 1)


def test_long_names_that_differ_at_the_end_keep_apart(tmp_path):
    for seed in (1, 2):
        anyshard.Tracker(name=f"{'試' * 120},seed={seed}", directory=tmp_path).close()
    assert len(list(tmp_path.iterdir())) == 2
