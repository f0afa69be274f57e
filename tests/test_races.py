"""The race checker itself, and the cases that need an engine set up by hand to show a race."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

import anyshard
from anyshard.testing import run_ranks
from anyshard.testing.conformance.test_devices import assert_same_output, step_without_waiting
from anyshard.testing.conformance.twin import Block, Net, Twin, assert_close, built
from backend_names import ENGINES
from bare_engines import bare, deepspeed_engine

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]
on_gpus = functools.partial(run_ranks, device="cuda")


def noise():
    return torch.randn(4, 5, device="cuda")


def mixing_devices():
    here, host = torch.ones(2, 2, device="cuda"), torch.ones(2, 2)
    for mix in (torch.add, torch.mm, torch.Tensor.add_, lambda a, b: torch.cat([a, b])):
        for pair in ((here, host), (host, here), (here, here.to("cuda:7"))):
            with pytest.raises(RuntimeError, match="same device"):
                mix(*pair)
    assert (here * torch.tensor(2.0))[torch.tensor([0])].tolist() == [[2, 2]]


def test_mixing_devices_raises():
    on_gpus(mixing_devices, 1)


def missing_stream_wait(main, side, remedy):
    x = noise()
    x.sum().item()  # A user may leave this out, so it must hide nothing.
    if remedy:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        x.add_(1)


def missing_record_stream(main, side, remedy):
    with torch.cuda.stream(side):
        x = noise()
    main.wait_event(side.record_event())
    x.sum()
    if remedy:
        x.record_stream(main)
    del x
    with torch.cuda.stream(side):
        noise()


def early_host_write(main, side, remedy):
    pinned = torch.ones(4).pin_memory()
    pinned.to("cuda", non_blocking=True)
    if remedy:
        main.synchronize()
    pinned.zero_()


def unfinished_collective(main, side, remedy):
    work = dist.all_reduce(x := noise(), async_op=True)
    if remedy:
        work.wait()
    x.sum()


def races_in(program):
    from simulated_gpu import races

    raced = []
    for remedy in (False, True):
        with races.expected() as found:
            program(torch.cuda.current_stream(), torch.cuda.Stream(), remedy)
        torch.cuda.synchronize()
        raced.append(bool(found))
    return raced


@pytest.mark.parametrize(
    "program", [missing_stream_wait, missing_record_stream, early_host_write, unfinished_collective]
)
def test_each_kind_of_race_is_found_and_its_remedy_accepted(program):
    assert on_gpus(races_in, 2, program) == [[True, False]] * 2


def test_a_race_on_a_rank_fails_its_test_and_its_script(tmp_path):
    source = (
        "import torch\n"
        "def test_racy():\n"
        "    x = torch.ones(2, device='cuda')\n"
        "    with torch.cuda.stream(torch.cuda.Stream()):\n"
        "        x.add_(1)\n"
        "if __name__ == '__main__':\n"
        "    test_racy()\n"
    )
    (script := tmp_path / "test_racy.py").write_text(source)
    tool = sys.modules["simulated_gpu"].__path__[0]
    for arguments in ([script], ["-m", "pytest", script]):
        command = [sys.executable, tool, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 1
        assert "1 x write after write: aten::add_ on a side stream" in done.stdout + done.stderr


def bare_steps(backend):
    from simulated_gpu import races

    model, step = bare(backend, Net(), Block)
    with races.expected() as found:
        for _ in range(4):
            step(model(noise()).square().mean())
    return found


@pytest.mark.parametrize("backend", ENGINES)
def test_the_bare_engines_have_no_race(backend):
    assert on_gpus(bare_steps, 2, backend) == [[], []]


def clipping_offloaded_gradients(stage):
    engine = deepspeed_engine(built(Net), stage, offload=True)
    facade = anyshard.get_facade(engine)
    for _ in range(2):
        facade.backward(engine(noise()).square().mean())
        facade.clip_grad_norm(0.01)
        assert_close(facade.clip_grad_norm(None), torch.tensor(0.01), "The clipped norm")
        engine.step()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_clip_waits_for_the_gradients_that_other_codes_engine_offloads(stage):
    on_gpus(clipping_offloaded_gradients, 2, stage)


def loading_into_other_codes_engine(backend, offload):
    model, step = bare(backend, built(Net).cpu(), Block, offload=offload)
    facade, x = anyshard.get_facade(model), noise()
    for seed in range(1, 5):
        step(model(x).square().mean())
        if backend == "fsdp2":
            # The next forward then waits for this event alone.
            model.set_post_optim_event(torch.cuda.current_stream().record_event())
        other = built(Net, seed)
        facade.load_state_dict(other.state_dict())
        with torch.no_grad():
            assert_close(model(x), other(x), "The output after the load")
        facade.load_state_dict(other.state_dict())


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2", "zero2", "zero3"])
def test_a_load_is_ordered_with_the_streams_of_other_codes_engine(backend, offload):
    on_gpus(loading_into_other_codes_engine, 2, backend, offload)


class Skipping(Net):
    def __init__(self):
        super().__init__()
        self.last = Block()

    def forward(self, x, skip=False):
        x = self.features(x)
        return self.head(x if skip else self.last(x))


def writing_after_an_unused_prefetch(backend, offload):
    options = {"forward_prefetch": True} if backend == "fsdp1" else {}
    twin = Twin(backend, Skipping, units=Block, cpu_offload=offload, options=options)
    if isinstance(twin.inner.last, fsdp.FSDPModule):
        twin.inner.blocks[1].set_modules_to_forward_prefetch([twin.inner.last])
    for _ in range(3):
        step_without_waiting(twin)
    with torch.no_grad():
        twin.model(noise(), skip=True)
    twin.plain.load_state_dict(built(Skipping, seed=5).state_dict())
    twin.facade.load_state_dict(twin.plain.state_dict())
    assert_same_output(twin, "The output after the load")


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2", "zero3"])
def test_a_write_waits_for_a_prefetch_that_no_unit_used(backend, offload):
    on_gpus(writing_after_an_unused_prefetch, 2, backend, offload)


def loading_through_raw_memory(folder):
    from anyshard._checkpoint import reader

    # The checker cannot see a read from a file into memory, so tell it with a write of torch's.
    raw_bytes = reader.raw_bytes
    reader.raw_bytes = lambda tensor: raw_bytes(tensor.mul_(1))
    twin = Twin("fsdp2", cpu_offload=True)
    saver = anyshard.Checkpointer(folder, {"model": twin.model})
    saver.save(1)
    twin.model(noise())
    saver.load()
    twin.check(tolerance=0)


def test_a_checkpoint_is_not_read_into_shards_that_the_device_is_copying(tmp_path):
    on_gpus(loading_through_raw_memory, 2, tmp_path)


def training_with(backend, settings, own_stream):
    stream = torch.cuda.Stream() if own_stream else torch.cuda.current_stream()
    with torch.cuda.stream(stream):
        twin = Twin(backend, units=[Block, nn.Linear], **settings)
        for _ in range(4):
            step_without_waiting(twin)
        twin.train()


def zero_options(**options):
    return {"bucket_mb": 2e-4, "options": {"zero_optimization": options}}


@pytest.mark.parametrize(
    ("backend", "settings"),
    [
        *((backend, {}) for backend in ENGINES),
        ("fsdp1", {"options": {"forward_prefetch": True, "use_orig_params": False}}),
        ("zero1", zero_options(overlap_comm=True)),
        ("zero2", zero_options(overlap_comm=True)),
        ("zero2", zero_options(overlap_comm=True) | {"cpu_offload": True}),
        ("zero3", zero_options(overlap_comm=False)),
        ("zero3", zero_options(stage3_param_persistence_threshold=12)),
        ("zero3", zero_options(stage3_max_reuse_distance=1000)),
    ],
)
def test_engine_options_and_a_stream_of_the_users_add_no_race(backend, settings):
    for own_stream in (False, True):
        on_gpus(training_with, 2, backend, settings, own_stream)


@pytest.mark.parametrize(
    ("visible", "words"),
    [("0,1,2", "each on its own GPU"), ("0", "3 ranks that share 1 GPU"), ("", "No GPU")],
)
def test_the_command_for_real_gpus_reports_what_it_ran(visible, words):
    cases = "(test_training_equals_one_process and fsdp2) or staging"
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "tools/real_gpu.py", "-k", cases],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": visible},
        capture_output=True,
        text=True,
        check=False,
    )
    shown = done.stdout + done.stderr
    assert words in shown and done.returncode == (not visible), shown
    assert ("4 passed, 0 failed, 0 left out" in shown) == ("SIMULATED" in shown) == bool(visible)
