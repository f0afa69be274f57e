import json
import textwrap
from pathlib import Path

import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

import anyshard
from anyshard._cli.commands import app
from anyshard.testing import check, run_ranks
from anyshard.testing.conformance.twin import assert_close, built
from backend_names import BACKENDS
from test_durability import flip
from test_resume_anywhere import FORMAT_1
from tiny_transformers import tiny, with_lora


def run(*arguments, code=0):
    result = CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False
    )
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def list_backends():
    return run("backends", "--json")


def test_backends():
    (rows,) = run_ranks(list_backends, 1, init=False)
    assert {row["name"]: row["status"] for row in rows} == dict.fromkeys(BACKENDS, "ok")


def test_inspect():
    facts = run("inspect", FORMAT_1, "--json")
    assert (facts["step"], facts["ranks"], list(facts["states"])) == (2, 3, ["scheduler"])
    assert facts["models"]["model"]["tensors"]["temperature"] == {"shape": [], "dtype": "float32"}
    assert "head.weight/exp_avg" in run("inspect", FORMAT_1, "--tensors")
    assert "does not exist" in run("inspect", FORMAT_1 / "nope", code=1)


def test_verify_names_the_damaged_file_and_names_stay_text(tmp_path):
    folder = anyshard.Checkpointer(tmp_path, {"[bold]\x1b[2J": torch.nn.Linear(9, 9)}).save(1)
    assert r"[bold]\x1b[2J" in run("inspect", folder)
    assert "is whole" in run("verify", folder)
    flip(folder / "rank-00000.safetensors")
    (problem,) = run("verify", tmp_path, "--json", code=1)["problems"]
    assert "rank-00000.safetensors is corrupt" in problem
    assert "corrupt" in run("export", folder, tmp_path / "out", code=1)
    assert not (tmp_path / "out").exists()


def adapted():
    return with_lora(tiny(), init_lora_weights=False)


def save_models(directory):
    models = {
        "base": anyshard.wrap(built(tiny), "fsdp2"),
        "tuned": anyshard.wrap(built(adapted), "fsdp1"),
    }
    anyshard.Checkpointer(directory, models, trainable_only=True).save(1)


def test_export_needs_no_model_code(tmp_path, world):
    run_ranks(save_models, 2, tmp_path)
    assert "--model" in run("export", tmp_path, tmp_path / "out", code=1)
    run("export", tmp_path, tmp_path / "base", "--model", "base", "--max-shard-size", "5KB")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", output_loading_info=True
    )
    assert not any(report.values())
    assert_close(model.state_dict(), built(tiny).state_dict(), "The export", tolerance=0)
    run("export", tmp_path, tmp_path / "tuned", "--model", "tuned")
    tuned = peft.PeftModel.from_pretrained(model, tmp_path / "tuned")
    assert_close(tuned.state_dict(), built(adapted).state_dict(), "The adapter", tolerance=0)
    run("export", tmp_path, tmp_path / "half", "--model", "base", "--dtype", "bf16")
    assert (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "half").dtype == torch.bfloat16
    )


CASES = """
    import torch
    from torch import nn

    def random_layers():
        model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        return model, torch.randn(5, 6, 3), lambda model, x: model(x).square().mean()

    class Forgetful(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += self.training * torch.is_grad_enabled()
            return super().forward(x) + (self.calls > 2)

    def hidden_state():
        return Forgetful(3, 1), torch.randn(5, 6, 3), lambda model, x: model(x).square().mean()

    def overflows_at_first():
        model, _, _ = random_layers()
        return {
            "model": model,
            "batches": torch.randn(5, 6, 3),
            "loss": lambda model, x: 100 * model(x).float().square().mean(),
            "settings": {"precision": "fp16"},
        }

    def wrong():
        return nn.Linear(1, 1)
"""


@pytest.fixture
def cases(tmp_path):
    (tmp_path / "my cases.py").write_text(textwrap.dedent(CASES))
    return tmp_path / "my cases.py"


def test_check_passes_on_every_backend_and_names_dropout_and_batch_norm(cases):
    results = check(f"{cases}:random_layers")
    assert [result.backend for result in results if result.ok] == sorted(BACKENDS), results
    assert [note.split(":")[0] for note in results[0].notes] == ["Dropout", "BatchNorm"]
    held = {result.backend: result.optimizer_bytes for result in results}
    assert 0 < held["zero2"] < 0.7 * held["ddp"]


def test_check_reports_the_first_step_and_parameter_that_differ(cases):
    (result,) = run("check", f"{cases}:hidden_state", "--backend", "single", "--json", code=1)
    assert (result["ok"], result["step"], result["parameter"]) == (False, 3, "weight")
    assert "must return (model, batches, loss)" in run(
        "check", f"{cases}:wrong", "--backend", "ddp", code=1
    )
    assert "FILE.py:FUNCTION" in run("check", cases, code=1)
    example = Path(__file__).parents[1] / "examples" / "check_model.py"
    assert " ok " in run("check", f"{example}:tiny_lm", "--backend", "zero3", "--ranks", "3")


def test_check_waits_for_the_loss_scale(cases):
    (result,) = check(f"{cases}:overflows_at_first", ["ddp"], tolerance=0.02)
    assert result.ok, result
