import os
from contextlib import suppress

import pytest
from hypothesis import settings

import anyshard
from anyshard._kernel.world import active_world
from anyshard.testing import _ranks
from anyshard.testing.conformance.harness import DEVICE, slow_imports

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_DISABLE_PROGRESS_BARS="1")

# With more ranks than cores, gloo's socket thread preempts the holder of its lock and then spins.
# Batch scheduling, which all ranks inherit, stops that.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# Whichever test starts the forkserver, it imports these once for all ranks.
_ranks._PRELOAD += slow_imports()
if DEVICE == "cpu":
    _ranks._PRELOAD += [
        "transformers.models.llama.modeling_llama",
        "transformers.models.gpt2.modeling_gpt2",
        "deepspeed.module_inject.auto_ep_layer",
        "deepspeed.module_inject.auto_ep_config",
        "deepspeed.runtime.quantization.config",
        "torch.distributed.tensor.experimental",
        "peft",
        "hypothesis",
    ]


@pytest.fixture
def world():
    """A world of one process, for tests that need no ranks."""
    with anyshard.init(device="cpu") as made:
        yield made


@pytest.fixture(autouse=True)
def _no_world_leaks():
    yield
    if (left := active_world()) is not None:
        left.close()
