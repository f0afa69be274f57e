from pathlib import Path

import pytest

from anyshard.testing import run_ranks
from anyshard.testing.conformance.test_penalties import relay_a_gan
from backend_names import BACKENDS, ENGINES
from runs import Run

FORMAT_1 = Path(__file__).parent / "data" / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")


def save(backend, directory):
    Run(backend, directory / backend).train(range(2)).checkpointer.save(2)


def resume_each(backend, directories):
    unbroken = Run(None, None).train(range(4))
    for directory in directories:
        run = Run(backend, directory, seed=11)
        assert run.checkpointer.load() == 2
        run.train(range(2, 4)).assert_equals(unbroken)


def test_all_49_pairs_of_backends_with_other_rank_counts(tmp_path):
    saved_on = dict(zip(BACKENDS, [1, 2, 3, 2, 3, 2, 2], strict=True))
    loaded_on = dict(zip(BACKENDS, [1, 2, 2, 3, 2, 3, 3], strict=True))
    for backend, ranks in saved_on.items():
        run_ranks(save, ranks, backend, tmp_path)
    for backend, ranks in loaded_on.items():
        run_ranks(resume_each, ranks, backend, [tmp_path / source for source in BACKENDS])


@pytest.mark.parametrize(("backend", "ranks"), [("single", 1), ("fsdp2", 2)])
def test_the_committed_checkpoint_of_format_1_resumes(backend, ranks):
    """Written by fsdp1 on 3 ranks. Never regenerate it: add a folder for each new format."""
    run_ranks(resume_each, ranks, backend, [FORMAT_1])


@pytest.mark.parametrize(("backend", "ranks"), [("single", 1), ("fsdp2", 2)])
def test_the_committed_checkpoint_of_format_2_resumes(backend, ranks):
    """Written by zero3 on 3 ranks into a bucket, with a score, and then downloaded."""
    run_ranks(resume_each, ranks, backend, [FORMAT_2])


def test_a_gan_with_a_penalty_goes_from_each_engine_to_the_next(tmp_path):
    run_ranks(relay_a_gan, 2, [*ENGINES, ENGINES[0]], tmp_path)
