"""What can be seen only on a GPU."""

import warnings

import pytest
import torch

import anyshard
from anyshard.testing import run_ranks
from anyshard.testing.conformance.twin import Twin, adamw, batch, squared_error
from backend_names import every_engine

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
RANKS = min(2, torch.cuda.device_count())


def staging_is_pinned(directory):
    twin = Twin("fsdp2", optimizer=adamw)
    twin.train(1)
    checkpointer = anyshard.Checkpointer(
        directory, {"model": twin.model}, {"adamw": twin.optimizer}
    )
    checkpointer.save(1, blocking=False)
    checkpointer.wait()
    kept = [buffer for key, buffer in checkpointer._buffers._kept.items() if key[0] == "models"]
    assert kept and all(buffer.is_pinned() for buffer in kept)
    checkpointer.load()
    twin.train(1)


def test_staging_buffers_are_pinned(tmp_path):
    run_ranks(staging_is_pinned, RANKS, tmp_path, device="cuda")


def our_syncs(backend):
    twin, x = Twin(backend, optimizer=adamw), batch(0)
    twin.train(3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        twin.facade.backward(squared_error(twin.model, x))
        twin.facade.clip_grad_norm(0.1)
        twin.optimizer.step()
        twin.optimizer.zero_grad()
    syncs = (w for w in caught if "synchronizing" in str(w.message))
    return [
        f"{w.filename}:{w.lineno}"
        for w in syncs
        if "/anyshard" in w.filename and "/site-packages/torch/" not in w.filename
    ]


@every_engine
def test_a_step_has_at_most_one_host_sync_of_ours(backend):
    for places in run_ranks(our_syncs, RANKS, backend, device="cuda"):
        assert len(places) <= 1, places
