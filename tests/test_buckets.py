"""Checkpoints, exports and weights in a bucket of a real S3 server."""

import itertools
import multiprocessing
import os
import re
import signal
import tempfile
import threading
import time
import uuid
from pathlib import Path

import obstore
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import anyshard
from anyshard._checkpoint import manifest, saving
from anyshard._storage import bucket, downloads, lease, tensor_file
from anyshard._storage.addresses import locate
from anyshard.testing import RankError, run_ranks
from anyshard.testing.conformance.twin import Net, assert_close
from runs import Run
from s3_server import BUCKET, WEED, Proxy, Server
from test_cli import run as cli
from test_resume_anywhere import FORMAT_1, resume_each
from tiny_transformers import tiny


def started(folder):
    if not WEED.exists():
        missing = "SeaweedFS is not installed: `make test` gets it if it finds micromamba"
        pytest.fail(missing) if os.environ.get("CI") else pytest.skip(missing)
    return Server(folder)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with started(tmp_path_factory.mktemp("s3")) as running:
        yield running


def point_at(monkeypatch, server, port=None):
    for name, value in server.environment(port).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def url(server, monkeypatch):
    point_at(monkeypatch, server)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def proxy(server, url, monkeypatch):
    with Proxy(server) as made:
        point_at(monkeypatch, server, made.server_port)
        yield made


def key_of(url):
    return url.removeprefix(f"s3://{BUCKET}/")


def files(server, url):
    return [re.sub(r"\.[0-9a-f]{16}\.", ".", name) for name in server.files(key_of(url))]


def whole(*steps, ranks=2):
    names = ["manifest.json", *(f"rank-{rank:05d}.safetensors" for rank in range(ranks))]
    return [f"step-{step:08d}/{name}" for step in steps for name in names]


def upload(server, folder, url):
    for path in filter(Path.is_file, folder.rglob("*")):
        obstore.put(server.client(), f"{key_of(url)}/{path.relative_to(folder)}", path)


def leg(backend, url, end, empty):
    os.chdir(empty)
    tempfile.tempdir = str(empty)
    run = Run(backend, f"{url}/run", seed=end - 3, keep=2)
    for step in range(run.checkpointer.load() or 0, end):
        folder = run.train([step]).checkpointer.save(step + 1, blocking=step % 2 == 0)
        assert folder == f"{url}/run/step-{step + 1:08d}"
    run.checkpointer.wait()
    run.assert_equals(plain := Run(None, None).train(range(end)))
    assert anyshard.export(run.model, f"{url}/out", max_shard_size=900) == f"{url}/out"
    for source in ("out", "run"):
        other = Run(backend, "unused", seed=9, settings={"weights": f"{url}/{source}"})
        assert_close(other.facade.state_dict(), plain.model.state_dict(), source)


def test_a_run_changes_engine_and_ranks_rotates_and_exports(server, url, tmp_path):
    run_ranks(leg, 2, "fsdp2", url, 3, tmp_path)
    assert files(server, f"{url}/run") == whole(2, 3)
    run_ranks(leg, 3, "zero2", url, 5, tmp_path)
    assert files(server, f"{url}/run") == whole(4, 5, ranks=3)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert cli("inspect", f"{url}/run", "--json")["step"] == 5
    assert "is whole" in cli("verify", f"{url}/run/step-00000004")
    cli("export", f"{url}/run", f"{url}/again")
    assert cli("diff", f"{url}/again", f"{url}/out", "--json")["equal"]


def test_a_diffusers_adapter_goes_to_a_bucket_and_back(url):
    from test_added_adapters import SD3, adapted, assert_same_outputs

    for model in (adapted(SD3, 3, r=3), adapted(SD3)):
        anyshard.export_adapter(model, f"{url}/lora")
    anyshard.load_weights(again := adapted(SD3, 2), f"{url}/lora")
    assert_same_outputs(again, model, SD3)
    with pytest.raises(anyshard.CheckpointError, match="lora_alpha"):
        anyshard.load_weights(adapted(SD3, lora_alpha=1), f"{url}/lora")


PHASES = {
    "while writing": (1, tensor_file, "raw_bytes"),
    "before reporting": (1, saving.Save, "_report"),
    "before the manifest": (0, manifest, "compose"),
    "while pruning": (0, bucket.Bucket, "remove_all"),
}


def die_in_save(url, phase, step):
    run = Run("fsdp2", url, keep=1).train([0])
    run.checkpointer.save(1)
    run.train(range(1, step))
    rank, owner, name = PHASES[phase]
    original = getattr(owner, name)

    def dying(*args):
        if phase != "while pruning" or any(n.startswith("rank-") for n in args[1]):
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args)

    if dist.get_rank() == rank:
        setattr(owner, name, dying)
    run.checkpointer.save(step)


def restart(url):
    lease._STALE_SECONDS = 2
    run = Run("ddp", url, seed=5, keep=3)
    step = run.checkpointer.load()
    run.train(range(step, 3)).assert_equals(Run(None, None).train(range(3)))
    run.checkpointer.save(3)
    return step


@pytest.mark.parametrize(
    ("phase", "step", "resumed"),
    [
        *((p, 2, 1) for p in list(PHASES)[:3]),
        ("before the manifest", 1, 1),
        ("while pruning", 2, 2),
    ],
)
def test_a_rank_killed_in_a_save_loses_nothing(server, url, phase, step, resumed):
    with pytest.raises(RankError, match="SIGKILL"):
        run_ranks(die_in_save, 2, url, phase, step)
    assert run_ranks(restart, 2, url) == [resumed] * 2
    assert files(server, url) == whole(resumed, 3)


def outlive_the_server(url, process):
    bucket.RETRY_SECONDS, bucket._BRIEF_RETRY_SECONDS = 1, 0.2
    run = Run("zero3", url, keep=1).train([0])
    run.checkpointer.save(1)
    write = tensor_file.write

    def killing(*args):
        written = write(*args)
        dist.barrier()
        if dist.get_rank() == 0:
            os.kill(process, signal.SIGKILL)
        dist.barrier()
        return written

    tensor_file.write = killing
    with pytest.raises(anyshard.CheckpointError, match=r"save\(2\)|Cannot write"):
        run.train([1]).checkpointer.save(2)


def test_a_server_killed_in_a_save_loses_nothing(tmp_path, monkeypatch):
    with started(tmp_path) as own:
        point_at(monkeypatch, own)
        run_ranks(outlive_the_server, 2, url := f"s3://{BUCKET}/run", own.process.pid)
        own.kill()
        own.start()
        assert "step-00000002/rank-00001.safetensors" in files(own, url)
        assert run_ranks(restart, 2, url) == [1, 1]
        assert files(own, url) == whole(1, 3)


def large(rows=6000):
    """48 MB, so that it takes several parts and requests."""
    return nn.Sequential(nn.Linear(1000, rows), nn.Linear(rows, 1000))


def load_large(url):
    downloads.KEPT_BYTES = 1 << 30
    model = anyshard.wrap(large(), "fsdp2")
    if url.endswith("out"):
        anyshard.load_weights(model, url)
    else:
        anyshard.Checkpointer(url, {"model": model}).load()
    state = anyshard.get_facade(model).state_dict()
    return {key: value.double().sum().item() for key, value in state.items()}


@pytest.mark.parametrize("source", ["run", "out"])
def test_a_rank_downloads_only_its_own_ranges(proxy, url, source):
    model = large()
    anyshard.Checkpointer(f"{url}/run", {"model": model}).save(1)
    anyshard.export(model, f"{url}/out")
    proxy.downloaded.clear()
    sums = run_ranks(load_large, 2, f"{url}/{source}")[0]
    assert sums == pytest.approx(
        {k: v.double().sum().item() for k, v in model.state_dict().items()}
    )
    assert 48e6 < sum(size for _, size in proxy.downloaded) < 1.25 * 48e6


def trained(model):
    optimizer = anyshard.prepare_optimizer(torch.optim.AdamW(model.parameters()), model)
    return {"model": model}, {"adamw": optimizer}


def test_a_resume_downloads_the_optimizers_state_once_and_holds_little(proxy, url, monkeypatch):
    monkeypatch.setattr(downloads, "KEPT_BYTES", 4 << 20)
    models, optimizers = trained(large())
    models["model"](torch.ones(1000)).sum().backward()
    optimizers["adamw"].step()
    anyshard.Checkpointer(url, models, optimizers).save(1)
    proxy.downloaded.clear()
    anyshard.Checkpointer(url, *(fresh := trained(large()))).load()
    assert sum(size for _, size in proxy.downloaded) < 4.15 * 48e6
    assert_close(
        fresh[0]["model"].state_dict(), models["model"].state_dict(), "Weights", tolerance=0
    )
    states = (each["adamw"].state_dict()["state"] for each in (fresh[1], optimizers))
    assert_close(*states, "The optimizer", tolerance=0)


def test_damage_changes_nothing_and_is_passed_over(server, url, monkeypatch):
    monkeypatch.setattr(downloads, "KEPT_BYTES", 0)
    checkpointer = anyshard.Checkpointer(url, {"model": (model := large(600))})
    checkpointer.save(1), checkpointer.save(2)
    name = f"{key_of(url)}/{server.files(key_of(url))[-1]}"
    content = bytearray(obstore.get(server.client(), name).bytes())
    content[-2_000_000] ^= 1
    obstore.put(server.client(), name, content)
    nn.init.zeros_(model[0].weight), nn.init.zeros_(model[1].weight)
    with pytest.raises(anyshard.CheckpointError, match="is corrupt"):
        checkpointer.load(2)
    assert not model[0].weight.any() and not model[1].weight.any()
    with pytest.warns(UserWarning, match="Passing over the checkpoint of step 2"):
        assert checkpointer.load() == 1


@pytest.mark.parametrize("fault", [503, 429, "cut", "lose the answer"])
def test_passing_errors_are_retried(server, proxy, url, fault):
    seen = set()

    def first_try_fails(method, path):
        is_first = (method, path) not in seen
        seen.add((method, path))
        is_download = method == "GET" and "rank-" in path
        applies = {"cut": is_download, "lose the answer": method == "PUT"}.get(fault, True)
        return fault if is_first and applies else None

    proxy.fault, model, fresh = first_try_fails, large(3000), large(3000)
    anyshard.Checkpointer(url, {"model": model}).save(1)
    assert anyshard.Checkpointer(url, {"model": fresh}).load() == 1
    assert torch.equal(fresh[1].weight, model[1].weight)
    assert files(server, url) == whole(1, ranks=1)


def test_an_outage_is_no_damage(proxy, url, monkeypatch):
    monkeypatch.setattr(bucket, "RETRY_SECONDS", 0.5)
    checkpointer = anyshard.Checkpointer(url, {"model": Net()})
    checkpointer.save(1), checkpointer.save(2)
    proxy.fault = lambda method, path: 500 if "00002/rank" in path and method == "GET" else None
    with pytest.raises(anyshard.CheckpointError, match="It may be whole"):
        checkpointer.load()


@pytest.mark.parametrize(
    ("change", "name", "cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, BUCKET, "SignatureDoesNotMatch"),
        ({"AWS_ACCESS_KEY_ID": "nobody"}, BUCKET, "InvalidAccessKeyId"),
        ({}, "absent", "NoSuchBucket"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, BUCKET, "127.0.0.1:1"),
    ],
)
def test_what_cannot_be_reached_is_found_at_once(url, monkeypatch, change, name, cause):
    for variable, value in change.items():
        monkeypatch.setenv(variable, value)
    start = time.monotonic()
    with pytest.raises(anyshard.CheckpointError, match=f"cannot be reached.*{cause}"):
        anyshard.Checkpointer(f"s3://{name}/run", {"model": Net()})
    assert time.monotonic() - start < bucket.RETRY_SECONDS / 2
    assert anyshard.Checkpointer(f"s3://{name}/run", {"model": Net()}, enabled=False).load() is None


def test_keys_that_only_read_can_load_and_are_told_at_the_first_save(url, monkeypatch):
    anyshard.Checkpointer(url, {"model": Net()}).save(1)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    checkpointer = anyshard.Checkpointer(url, {"model": Net()}, every=100)
    assert checkpointer.load() == 1
    with pytest.raises(anyshard.CheckpointError, match=r"Cannot save into.*allowed to"):
        checkpointer.save(2)


@pytest.mark.parametrize("name", ["lr=1e-3 (b) é", "50%20off#1?x", "a+b&c/[d]~*"])
def test_a_url_as_it_is_typed(server, url, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, plain = Net(), f"{url}/{name}"
    for step, spelt in enumerate((plain, Path(plain), f"{plain}/", f"{url}//{name}")):
        checkpointer = anyshard.Checkpointer(spelt, {"model": model}, keep=1)
        assert checkpointer.load() == (step - 1 if step else None)
        assert checkpointer.save(step) == f"{plain}/step-{step:08d}"
    assert files(server, url) == [f"{name}/{file}" for file in whole(3, ranks=1)]
    assert not os.listdir()
    with pytest.raises(anyshard.ConfigError, match="Give credentials") as caught:
        anyshard.export(model, "s3://key:hunter2@runs/out")
    assert "hunter2" not in str(caught.value)


def test_a_listing_of_several_pages_and_the_users_files(server, url):
    checkpointer = anyshard.Checkpointer(url, {"model": Net()}, keep=1)
    checkpointer.save(1)
    client, notes = server.client(), [f"log-{n:04d}/a" for n in range(1050)]
    for name in (*notes, "step-00000001/tokenizer.json"):
        obstore.put(client, f"{key_of(url)}/{name}", b"mine")
    checkpointer.save(2), checkpointer.save(2)
    assert checkpointer.load() == 2
    assert files(server, url) == [*notes, "step-00000001/tokenizer.json", *whole(2, ranks=1)]


def save_as_another_job(url):
    checkpointer = anyshard.Checkpointer(url, {"model": Net()}, keep=1)
    with pytest.raises(anyshard.CheckpointError, match="Another job is saving"):
        checkpointer.save(7)


def test_a_second_job_leaves_an_unfinished_save_alone(server, url, monkeypatch):
    release, compose = threading.Event(), manifest.compose
    monkeypatch.setattr(manifest, "compose", lambda *args: release.wait(60) and compose(*args))
    checkpointer = anyshard.Checkpointer(url, {"model": Net()})
    checkpointer.save(1, blocking=False)
    try:
        run_ranks(save_as_another_job, 1, url)
    finally:
        release.set()
    checkpointer.wait()
    assert files(server, url) == whole(1, ranks=1)
    with pytest.raises(anyshard.CheckpointError, match="another model"):
        anyshard.Checkpointer(url, {"model": nn.Linear(1, 1)}, keep=1).save(2)


def share_a_plain_model(url):
    checkpointer = anyshard.Checkpointer(url, {"model": Net()}, keep=1)
    for step in range(6):
        anyshard.init().barrier()
        checkpointer.save(step, blocking=step % 2 == 0)
        assert checkpointer.load() == step


def test_every_rank_may_save_a_plain_model_to_one_place(server, url):
    run_ranks(share_a_plain_model, 2, url)
    assert files(server, url) == whole(5, ranks=1)


def test_an_export_replaces_the_earlier_one_and_transformers_loads_it(server, url, tmp_path):
    obstore.put(server.client(), f"{key_of(url)}/README.md", b"mine")
    for size in ("5KB", "5KB", "1GB"):
        anyshard.export(model := tiny("gpt2"), url, max_shard_size=size)
        anyshard.load_weights(fresh := tiny("gpt2"), url)
        assert_close(fresh.state_dict(), model.state_dict(), size, tolerance=0)
    names = files(server, url)
    assert names == ["README.md", "config.json", "generation_config.json", "model.safetensors"]
    for name in names:
        content = obstore.get(server.client(), f"{key_of(url)}/{name}").bytes()
        (tmp_path / name).write_bytes(content)
    stock = type(model).from_pretrained(tmp_path)
    assert_close(stock.state_dict(), model.state_dict(), "from_pretrained", tolerance=0)


def export_large(url):
    torch.manual_seed(0)
    plain = large()
    expected = {key: value.clone() for key, value in plain.state_dict().items()}
    anyshard.export(anyshard.wrap(plain, "fsdp2"), url)
    anyshard.load_weights(fresh := large(), url)
    assert_close(fresh.state_dict(), expected, "The export", tolerance=0)


def test_an_export_is_gathered_as_its_parts_are_uploaded(url):
    run_ranks(export_large, 2, url)


def test_a_failed_upload_leaves_no_file(server, url):
    def chunks():
        yield from itertools.repeat(memoryview(bytes(1 << 20)), 20)
        raise anyshard.CollectiveError("a rank is lost")

    with pytest.raises(anyshard.CollectiveError, match="a rank is lost"):
        locate(f"{url}/file", "url").write(chunks(), 40 << 20)
    assert files(server, url) == []


def test_parts_grow_with_the_file(proxy, url, monkeypatch):
    monkeypatch.setattr(bucket, "_MOST_PARTS", 2)
    anyshard.export(large(), url)
    assert sum("partNumber" in path for path, _ in proxy.downloaded) == 2


def test_other_files_and_format_1_load_from_a_bucket(server, url, tmp_path):
    model = Net()
    model.head.weight.data = model.head.weight.data.t().contiguous().t()
    models = {"model": Net()}
    torch.save({"model": model.state_dict(), "epoch": 3}, tmp_path / "w.pt")
    dcp.save({"model": model.state_dict(), "step": 4}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    upload(server, tmp_path, url)
    for name in ("w.pt", "dcp"):
        anyshard.load_weights(fresh := Net(), f"{url}/{name}")
        assert_close(fresh.state_dict(), model.state_dict(), name, tolerance=0)
    assert anyshard.Checkpointer(tmp_path / "new", models).load_from(f"{url}/dcp") == 4
    assert_close(models["model"].state_dict(), model.state_dict(), "load_from", tolerance=0)
    upload(server, FORMAT_1, f"{url}/old")
    run_ranks(resume_each, 2, "fsdp1", [f"{url}/old"])


def test_torchs_old_format_loads_from_a_bucket_as_from_a_disk(server, url, tmp_path):
    def outcome(path):
        try:
            anyshard.load_weights(model := Net(), path)
        except anyshard.CheckpointError as error:
            return "not in torch's zip format" in str(error)
        return torch.equal(model.head.weight, state["head.weight"])

    torch.save(state := Net().state_dict(), tmp_path / "w.pt", _use_new_zipfile_serialization=False)
    upload(server, tmp_path, url)
    assert outcome(f"{url}/w.pt") and outcome(tmp_path / "w.pt")


def test_a_forked_child_is_told_and_does_not_hang(url):
    anyshard.export(Net(), url)
    answers = multiprocessing.get_context("fork").SimpleQueue()

    def child():
        try:
            anyshard.load_weights(Net(), url)
        except anyshard.CheckpointError as error:
            answers.put(str(error))

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start(), process.join(30)
    assert not answers.empty() and "'spawn'" in answers.get()
