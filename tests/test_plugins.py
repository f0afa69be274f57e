"""Other people's plugins, really installed: good ones, faulty ones and broken ones."""

import json
import re

import torch

import anyshard
from anyshard.testing import run_ranks
from anyshard.testing.conformance.twin import Net, Twin, adamw, batch, built, squared_error
from environments import REPOSITORY, Environment, package

EXAMPLE = REPOSITORY / "examples" / "third_party_backend"
SUITE = ("-m", "pytest", "--pyargs", "anyshard.testing.conformance", "-q", "-p", "no:cacheprovider")

RELAY = """
    import sys
    import anyshard
    from anyshard.testing import run_ranks
    from anyshard.testing.conformance.twin import Twin, adamw

    def checkpointer(twin):
        return anyshard.Checkpointer(sys.argv[1], {"model": twin.model}, {"adamw": twin.optimizer})

    def save():
        twin = Twin("zro", optimizer=adamw)
        twin.train()
        assert 0 < len(twin.optimizer.state) < len(twin.plain_optimizer.state)
        checkpointer(twin).save(2)

    if __name__ == "__main__":
        run_ranks(save, 3)
"""


def resume(backend, directory):
    twin = Twin(backend, optimizer=adamw, seed=4)
    anyshard.Checkpointer(directory, {"model": twin.model}, {"adamw": twin.optimizer}).load()
    twin.plain, twin.batches = built(Net), 4
    twin.plain_optimizer = adamw(twin.plain)
    for step in range(2):
        for index in (2 * step + 1, 2 * step + 2):
            (
                squared_error(twin.plain, torch.cat([batch(index, rank) for rank in range(3)])) / 2
            ).backward()
        torch.nn.utils.clip_grad_norm_(twin.plain.parameters(), 0.5)
        twin.plain_optimizer.step()
        twin.plain_optimizer.zero_grad()
    twin.train()
    twin.check_optimizer()


def conforming(example, backend, folder):
    """An environment with the example installed, once it has passed the suite there."""
    source = (example / f"anyshard_{backend}.py").read_text()
    assert len(source.splitlines()) < 150
    assert "anyshard._" not in source
    environment = Environment(folder / "environment")
    environment.install(REPOSITORY / "core", example)
    assert re.search(r"\n\d\d+ passed in", environment.run(*SUITE, "--backend", backend))
    return environment


def test_the_example_backend_conforms_and_its_checkpoints_resume_elsewhere(tmp_path):
    environment = conforming(EXAMPLE, "zro", tmp_path)
    environment.script(RELAY, tmp_path / "saved")
    for backend in ("fsdp2", "zero3"):
        run_ranks(resume, 2, backend, tmp_path / "saved")


FAULTY = """
    import contextlib
    import torch
    from anyshard.backend import Backend, Binding, hookimpl

    class Sound:
        @hookimpl
        def gradients(self, shards, peers):
            peers.average_gradients([shard.data for shard in shards])
            return {s.name: s.data.grad for s in shards if s.data.grad is not None}

    class Sums:
        @hookimpl
        def gradients(self, shards, peers):
            return {s.name: peers.all_reduce(s.data.grad) for s in shards}

    class LocalNorm(Sound):
        @hookimpl
        def clip(self, engine, norm_type, default):
            local = torch.nn.utils.get_total_norm([p.grad for p in engine.parameters()], norm_type)
            default()
            return local

    class LosesEdits(Sound):
        @hookimpl
        @contextlib.contextmanager
        def summon(self, engine):
            before = [parameter.clone() for parameter in engine.parameters()]
            yield
            for parameter, value in zip(engine.parameters(), before):
                parameter.data.copy_(value)

    class DropsState(Sound):
        @hookimpl
        def bind_optimizer(self, optimizer):
            return Binding(optimizer.step, type(optimizer)(optimizer.param_groups))

    class Leaks(Sound):
        kept = []

        @hookimpl
        def wrap(self, module):
            self.kept.append(module)

    @hookimpl
    def backends():
        kinds = (Sound, Sums, LocalNorm, LosesEdits, DropsState, Leaks)
        return [Backend(kind.__name__, api_version=1, hooks=kind()) for kind in kinds]
"""
CAUGHT = {
    "Sums": ("test_nothing_clips_or_steps_unasked", "gradients"),
    "LocalNorm": ("test_norms_are_global_and_cost_one_all_reduce", "clip"),
    "LosesEdits": ("test_edits_and_loads_survive_the_next_step", "summon"),
    "DropsState": ("test_optimizers_may_be_built_before_or_after_wrap", "bind_optimizer"),
    "Leaks": ("test_dropped_models_are_freed", "close"),
}


def test_the_suite_catches_faulty_backends_and_points_at_the_hook(tmp_path):
    environment = Environment(tmp_path / "environment")
    environment.install(REPOSITORY / "core", package(tmp_path, "anyshard-faulty", FAULTY))
    chosen = " or ".join(f"({test} and ({name} or Sound))" for name, (test, _) in CAUGHT.items())
    output = environment.run(*SUITE, "-k", chosen, code=1)
    assert "5 failed, 5 passed" in output
    for name, (test, hook) in CAUGHT.items():
        assert re.search(
            rf"{test}\[{name}\] _*\nLook at these hooks of the backend '{name}': [^\n]*{hook}",
            output,
        )


def declaring(name, version=1, more=""):
    return (
        "from anyshard.backend import Backend, hookimpl\n"
        f"@hookimpl\ndef backends(): return [Backend({name!r}, api_version={version})]\n{more}"
    )


BROKEN = {
    "anyshard-raises": "raise OSError('libengine.so is missing')",
    "anyshard-misspelt": declaring("misspelt", more="@hookimpl\ndef no_synch(engine): pass"),
    "anyshard-argument": declaring("argument", more="@hookimpl\ndef no_sync(modul): pass"),
    "anyshard-future": declaring("future", version=2),
    "anyshard-one": declaring("same"),
    "anyshard-two": declaring("same"),
    "anyshard-printer": (
        "from anyshard import hookimpl\n"
        "class Printer:\n"
        "    def __init__(self, name, config, directory): pass\n"
        "    def log(self, metrics, step): print('logged', metrics, step)\n"
        "    def close(self): pass\n"
        "@hookimpl\ndef trackers(): return {'printer': Printer}"
    ),
}
ASK = """
    import sys, torch, anyshard

    for name in sys.argv[1:]:
        try:
            anyshard.wrap(torch.nn.Linear(1, 1), name)
            print(name, "works")
        except anyshard.BackendNotFoundError as error:
            print(name, error)
    anyshard.Tracker("printer").log({"loss": 1}, 2)
"""


def test_a_broken_plugin_fails_only_those_who_ask_for_it(tmp_path):
    environment = Environment(tmp_path / "environment")
    plugins = [package(tmp_path, name, source) for name, source in BROKEN.items()]
    environment.install(REPOSITORY / "core", REPOSITORY / "plugins/ddp", *plugins)
    expected = {
        "ddp": "works",
        "raises": "anyshard-raises failed to load.*libengine.so is missing",
        "misspelt": "anyshard-misspelt.*no_synch",
        "argument": "anyshard-argument.*no_sync.*modul",
        "future": "API version 2.*version 1",
        "same": "'anyshard-one', 'anyshard-two'",
    }
    output = environment.script(ASK, *expected)
    for name, words in expected.items():
        assert re.search(rf"(?ms)^{name} .*?{words}", output), output
    assert "logged {'loss': 1} 2" in output
    rows = json.loads(environment.run("-m", "anyshard", "backends", "--json"))
    statuses = {row["name"]: row["status"] for row in rows}
    assert [statuses[name] for name in (*expected, "zero3")] == ["ok", *["broken"] * 5, "missing"]


def test_the_sharding_example_conforms(tmp_path):
    conforming(REPOSITORY / "examples" / "sharding_backend", "mini", tmp_path)
