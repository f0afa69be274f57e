"""Each way to install, in a fresh environment outside the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from backend_names import BACKENDS
from environments import REPOSITORY, Environment

PACKAGES = ["core", "plugins/ddp", "plugins/fsdp1", "plugins/fsdp2", "plugins/zero"]

TRAIN = """
    import sys, tempfile
    import anyshard, torch

    assert anyshard.__file__.startswith(sys.prefix)

    def train(backend):
        from anyshard.testing.conformance.twin import Twin
        Twin(backend).train(1)

    def refusals():
        from torch.distributed.fsdp import fully_shard
        sharded = fully_shard(torch.nn.Linear(2, 2), mesh=anyshard.init().mesh("shard"))
        plain = torch.nn.Linear(1, 1)
        for call in (lambda: anyshard.wrap(plain, "zero3"), lambda: anyshard.get_facade(sharded)):
            try:
                call()
            except anyshard.BackendNotFoundError as error:
                print(error)

    def join(rank, size, store, work, *arguments):
        store = torch.distributed.FileStore(store)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
        work(*arguments)
        torch.distributed.barrier()

    def on_forks(size, *job):
        # The forkserver of `run_ranks` would import torch a second time.
        with tempfile.TemporaryDirectory() as folder:
            arguments = (size, f"{folder}/store", *job)
            torch.multiprocessing.start_processes(join, arguments, size, start_method="fork")

    anyshard.wrap, anyshard.get_facade, anyshard.Checkpointer
    assert not {"torch.distributed.fsdp", "deepspeed", "anyshard_ddp"} & sys.modules.keys()
    # Imported once for all ranks: what torch's optimizers need, and the engine.
    import torch._dynamo
    from anyshard._plugins.discovery import load_backend

    for backend in sys.argv[1:]:
        if backend == "refusals":
            on_forks(1, refusals)
        else:
            load_backend(backend)
            on_forks(2, train, backend)
            print("trained", backend)
"""


def train(environment, *backends):
    output = environment.script(TRAIN, *backends)
    assert all(f"trained {backend}" in output for backend in backends if backend != "refusals")
    return output


@pytest.fixture
def source(tmp_path):
    """A git repository with the working tree's packages."""
    copy = tmp_path / "source"
    for folder in ("core", "plugins"):
        shutil.copytree(
            REPOSITORY / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, copy)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
        subprocess.run(["git", *command], cwd=copy, check=True)
    return copy


def built(source, kind):
    for package in PACKAGES:
        command = [sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", source / "dist"]
        subprocess.run(command, cwd=source / package, check=True, capture_output=True)
    return sorted((source / "dist").iterdir())


def test_each_wheel_works_with_the_core_alone(source, tmp_path):
    core, *plugins = built(source, "wheel")
    for wheel in (core, *plugins):
        assert any(name.endswith("/py.typed") for name in zipfile.ZipFile(wheel).namelist())
    environment = Environment(tmp_path / "environment")
    environment.install(core)
    for wheel, backend in zip(plugins, ("ddp", "fsdp1", "fsdp2", "zero3"), strict=True):
        environment.install(wheel)
        output = train(environment, backend, *(["refusals"] if backend == "ddp" else []))
        if backend == "ddp":
            assert "'zero3' is not installed. Install anyshard-zero" in output
            assert "This module is distributed." in output and "Install anyshard-fsdp2" in output
        environment.run("-m", "pip", "uninstall", "--yes", wheel.name.split("-")[0])


def test_sdists_install_and_removing_one_leaves_the_rest(source, tmp_path):
    environment = Environment(tmp_path / "environment")
    environment.install(*built(source, "sdist"))
    environment.run("-m", "pip", "uninstall", "--yes", "anyshard-zero")
    assert "Install anyshard-zero" in train(environment, "ddp", "fsdp1", "fsdp2", "refusals")


def test_a_git_url_with_a_subdirectory(source, tmp_path):
    environment = Environment(tmp_path / "environment", without=["deepspeed", "typer"])
    environment.install(
        *(f"git+file://{source}#subdirectory={part}" for part in ("core", "plugins/fsdp2"))
    )
    train(environment, "fsdp2")
    assert "extra `cli`" in environment.run("-m", "anyshard", "backends", code=1)


def test_the_metapackage_brings_every_backend_and_the_command(source, tmp_path):
    environment = Environment(tmp_path / "environment")
    environment.install(f"git+file://{source}")
    train(environment, "zero1")
    listed = environment.run(environment.folder / "bin" / "anyshard", "backends", stderr=False)
    assert [line.split()[:2] for line in listed.splitlines()[1:]] == [
        [name, "ok"] for name in sorted(BACKENDS)
    ]
