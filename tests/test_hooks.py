"""pluggy's wrappers around any backend's hooks, and the errors for a hook's wrong result."""

import json
import types

import attrs
import pytest
import torch
from torch import nn

import anyshard
from anyshard.backend import Shard
from environments import REPOSITORY, Environment, package

TIMING = """
    import collections, time
    from anyshard import hookimpl

    seconds = collections.defaultdict(list)

    def timed(name):
        start = time.perf_counter()
        try:
            return (yield)
        finally:
            seconds[name].append(time.perf_counter() - start)

    @hookimpl(wrapper=True)
    def backward():
        return (yield from timed("backward"))

    @hookimpl(wrapper=True)
    def clip():
        return (yield from timed("clip"))

    @hookimpl(wrapper=True)
    def publish():
        return (yield from timed("publish"))

    @hookimpl(wrapper=True)
    def detect():
        return (yield from timed("detect"))

    @hookimpl(wrapper=True)
    def trackers():
        return (yield)
"""
TIMED_RUN = """
    import json, pathlib, torch, anyshard, anyshard_timing
    from anyshard.testing.conformance.twin import Net, Twin, batch, squared_error

    def counts():
        assert all(min(each) > 0 for each in anyshard_timing.seconds.values())
        found = {name: len(each) for name, each in anyshard_timing.seconds.items()}
        anyshard_timing.seconds.clear()
        return found

    anyshard.Tracker(directory="logs").close()
    report = {}
    for backend in ("single", "ddp", "fsdp2"):
        Twin(backend).train(3)
        report[backend] = counts()
    for model in (Net(), torch.nn.parallel.DistributedDataParallel(Net())):
        facade = anyshard.get_facade(model)
        facade.backward(squared_error(model, batch(0)))
        report[f"other code's {facade.backend}"] = counts()
    pathlib.Path("report.json").write_text(json.dumps(report))
"""


def test_a_timing_plugin_wraps_the_hooks_of_every_backend(tmp_path):
    environment = Environment(tmp_path / "environment")
    plugins = [REPOSITORY / "plugins" / name for name in ("ddp", "fsdp2")]
    environment.install(REPOSITORY / "core", *plugins, package(tmp_path, "anyshard-timing", TIMING))
    environment.script(TIMED_RUN)
    report = json.loads((environment.folder / "report.json").read_text())
    assert all(counts.pop("detect") for counts in report.values())
    assert report == {
        **dict.fromkeys(("single", "ddp", "fsdp2"), {"backward": 6, "clip": 3, "publish": 3}),  # noqa: RUF024
        "other code's single": {"backward": 1},
        "other code's ddp": {"backward": 1},
    }


WRONG_PLUGINS = {
    "anyshard-names": "@hookimpl\ndef backends(): return ['names']",
    "anyshard-engine": (
        "@hookimpl\ndef backends(): return [Backend('engine', api_version=1)]\n"
        "@hookimpl\ndef wrap(module): return [module]\n"
        "@hookimpl(wrapper=True)\ndef clip(): raise KeyError('only for its own'); yield"
    ),
    "anyshard-finder": "@hookimpl\ndef detect(module): return hasattr(module, 'mine') or None",
    "anyshard-forgetful": "@hookimpl(wrapper=True)\ndef state_dict(): yield",
}
ASK = """
    import anyshard, torch

    mine, plain = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    mine.mine = True
    anyshard.get_facade(plain).clip_grad_norm(1.0)
    for call in (
        lambda: anyshard.wrap(plain, "names"),
        lambda: anyshard.wrap(plain, "engine"),
        lambda: anyshard.get_facade(mine),
        lambda: anyshard.get_facade(plain).state_dict(),
    ):
        try:
            call()
        except anyshard.AnyshardError as error:
            print(error)
"""


def test_a_wrong_result_names_the_plugin_the_hook_and_what_was_expected(tmp_path):
    environment = Environment(tmp_path / "environment")
    head = "from anyshard.backend import Backend, hookimpl\n"
    plugins = [package(tmp_path, name, head + source) for name, source in WRONG_PLUGINS.items()]
    environment.install(REPOSITORY / "core", *plugins)
    output = environment.script(ASK)
    for words in (
        "'backends' of the plugin anyshard-names must return a list of Backend, not 'names'",
        "'wrap' of the plugin anyshard-engine must return the module to call, not [",
        "'detect' of the plugin anyshard-finder:finder must return a Found, not True",
        "'state_dict' of the plugin anyshard-forgetful:forgetful must return a dict, not None",
    ):
        assert words in output, output


def whole(name="weight", **changes):
    return attrs.evolve(Shard(name, (3, 2), torch.zeros(3, 2)), **changes)


@pytest.mark.parametrize(
    ("hook", "result", "words"),
    [
        ("shards", 3, "a list of Shard, not 3"),
        ("shards", [torch.ones(1)], r"a list of Shard, not \[tensor"),
        ("shards", {"weight": 1}, "a list of Shard, not {'weight': 1}"),
        (
            "shards",
            [whole("module.weight")],
            "names in model.slots, once each, not 'module.weight'",
        ),
        ("shards", [whole(), whole()], "names in model.slots, once each, not 'weight'"),
        ("shards", [whole(data=torch.ones(4), at=4)], r"pieces without padding, not \(4,\) at 4"),
        ("shards", [whole(at=(1, 0))], "pieces without padding"),
        ("gradients", [torch.ones(3, 2)], "a dict of gradients"),
        ("gradients", {"weights": torch.ones(3, 2)}, "the names of its shards, not 'weights'"),
        ("gradients", {"weight": torch.ones(6)}, r"a tensor shaped .* \(3, 2\), not \(6,\)"),
        ("clip", 1.0, "the norm as a tensor, not 1.0"),
        ("no_sync", iter([]), "a context manager"),
    ],
)
def test_each_kind_of_wrong_result(hook, result, words):
    model = nn.Linear(2, 3)
    hooks = types.SimpleNamespace(**{hook: anyshard.hookimpl(lambda: result)})
    facade = anyshard.Facade(model, hooks, backend="mine")
    message = f"{hook}' of the plugin .*'mine' must return {words}"
    with pytest.raises(anyshard.AnyshardError, match=message):
        with facade.no_sync():
            facade.backward(model(torch.ones(2)).sum())
        facade.clip_grad_norm(1.0)
