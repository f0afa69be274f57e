"""The optimizers that people train with, each the real class, on every engine and across them."""

import copy
import re
import subprocess
import sys
import warnings

import adamp
import dadaptation
import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch

import anyshard.testing
import optimizer_census as census
from anyshard.testing.conformance.harness import on_ranks, two_and_three
from anyshard.testing.conformance.twin import Net, Twin, assert_close, groups, squared_error
from backend_names import ENGINES, every_engine
from environments import REPOSITORY
from test_other_code import MAKERS
from timm_optimizers import optim as timm

# How each is built, and what "auto" steps it on where parameters are split.
OPTIMIZERS = {
    "Muon": (lambda m: census.made(torch.optim.Muon, m), {"parameters"}),
    "Muon and AdamW": (lambda m: census.made(pytorch_optimizer.Muon, m), {"parameters", "shards"}),
    "Adafactor": (lambda m: torch.optim.Adafactor(groups(m)), {"parameters"}),
    "LAMB": (lambda m: timm.Lamb(groups(m), max_grad_norm=None), {"parameters"}),
    "LAMB that clips": (lambda m: timm.Lamb(groups(m), max_grad_norm=0.1), {"model"}),
    "LARS": (lambda m: timm.Lars(groups(m), momentum=0.9), {"parameters"}),
    "SOAP": (lambda m: pytorch_optimizer.SOAP(groups(m), precondition_frequency=2), {"parameters"}),
    "Shampoo": (lambda m: pytorch_optimizer.Shampoo(m.parameters(), momentum=0.5), {"parameters"}),
    "Prodigy": (lambda m: prodigyopt.Prodigy(m.parameters(), d0=1e-3), {"model"}),
    "D-Adapt Adam": (lambda m: dadaptation.DAdaptAdam(m.parameters(), d0=1e-3), {"model"}),
    "AdamP": (lambda m: adamp.AdamP(groups(m), lr=0.01), {"parameters"}),
    "schedule-free AdamW": (lambda m: schedulefree.AdamWScheduleFree(groups(m)), {"shards"}),
    "SAM": (lambda m: pytorch_optimizer.SAM(m.parameters(), torch.optim.SGD, lr=0.05), {"model"}),
    "LBFGS": (lambda m: torch.optim.LBFGS(m.parameters(), lr=0.1, max_iter=2), {"model"}),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@two_and_three
@on_ranks()
def test_it_equals_one_process_on_every_engine_and_across_resumes(name, ranks, tmp_path):
    warnings.simplefilter("ignore")
    make, modes = OPTIMIZERS[name]
    by_closure = census.needs_closure(make)
    twin = census.run_and_resume(
        make, by_closure, ENGINES[::-1] if ranks == 3 else ENGINES, tmp_path
    )
    if twin.facade.sharded:
        assert set(twin.optimizer.step_on) == modes


@every_engine
@on_ranks()
def test_schedule_free_weights_are_those_of_the_mode(backend):
    twin = Twin(backend, optimizer=OPTIMIZERS["schedule-free AdamW"][0])
    for _ in range(2):
        for method in ("train", "eval"):
            for optimizer in (twin.optimizer, twin.plain_optimizer):
                getattr(optimizer, method)()
            twin.train(2 if method == "train" else 0)
    x = census.batch(0)
    with torch.no_grad():
        assert_close(twin.model(x), twin.plain(x), "The output")


@pytest.mark.parametrize("name", ["SOAP", "Prodigy"])
def test_state_moves_to_another_number_of_ranks(name, tmp_path):
    for ranks, backend, first in ((3, "zero3", 0), (2, "fsdp2", 3), (1, "single", 6)):
        anyshard.testing.run_ranks(_go_on, ranks, name, backend, first, tmp_path)


def _go_on(name, backend, first, folder):
    warnings.simplefilter("ignore")
    twin = Twin(backend, census.Mixed, OPTIMIZERS[name][0])
    checkpointer = anyshard.Checkpointer(
        folder / "run", {"model": twin.model}, {"o": twin.optimizer}
    )
    if first:
        assert checkpointer.load() == first
        weights, state = torch.load(folder / f"{first}.pt")
        twin.plain.load_state_dict(weights)
        twin.plain_optimizer.load_state_dict(state)
    twin.batches = first
    census.train(twin, 3, by_closure=False)
    if twin.world.is_main:
        states = twin.plain.state_dict(), twin.plain_optimizer.state_dict()
        torch.save(states, folder / f"{first + 3}.pt")
    checkpointer.save(first + 3)


@on_ranks()
def test_the_whole_model_is_warned_of_with_the_way_out():
    class Mine(torch.optim.SGD):
        pass

    with pytest.warns(UserWarning, match="Mine steps on the whole model.*step_on='shards'"):
        Twin("fsdp2", optimizer=lambda model: Mine(model.parameters()))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Twin("ddp", optimizer=lambda model: Mine(model.parameters()))
        twin = Twin("ddp", optimizer=OPTIMIZERS["Muon"][0])
    # Nothing is split, so each rank's own state_dict() is the whole one.
    assert twin.optimizer.step_on == ("model",)


@on_ranks()
def test_an_optimizer_that_runs_the_model_by_itself_is_refused():
    class Probing(torch.optim.SGD):
        def step(self):
            twin.model(census.batch(0))

    twin = Twin("fsdp2", optimizer=lambda model: Probing(model.parameters()))
    with pytest.raises(anyshard.StateError, match=r"step\(closure\)"):
        twin.optimizer.step()


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp1 flat", "fsdp2", "fabric fsdp2"])
@on_ranks()
def test_whole_modes_work_on_other_codes_models(kind):
    warnings.simplefilter("ignore")
    rank = torch.distributed.get_rank()
    for step_on in ("parameters", "model"):
        torch.manual_seed(0)
        plain = Net()
        model, _ = MAKERS[kind][1](copy.deepcopy(plain))
        reference, original = (torch.optim.Adafactor(m.parameters()) for m in (plain, model))
        optimizer = anyshard.prepare_optimizer(original, model, step_on=step_on)
        facade, x = anyshard.get_facade(model), torch.randn(3, 2, 4, 5)
        for both in x:
            squared_error(plain, both).backward()
            facade.backward(squared_error(model, both[rank]))
            norms = {name: p.grad.norm() for name, p in plain.named_parameters()}
            assert_close(facade.grad_norms(), norms, "The norms")
            with facade.summon_full_parameters(with_grads=True) as whole:
                for each in (whole, plain):
                    each.stem.weight.grad[0].neg_()
            for each in (optimizer, reference):
                each.step()
                each.zero_grad()
        assert_close(facade.state_dict(), plain.state_dict(), "The state")


@on_ranks()
def test_other_codes_deepspeed_engine_refuses_whole_modes():
    model, optimizer = MAKERS["zero2"][1](Net())
    with pytest.raises(anyshard.UnsupportedError, match=r"anyshard\.wrap"):
        anyshard.prepare_optimizer(optimizer, model, step_on="parameters")


@on_ranks()
def test_flat_parameters_thaw():
    twin = Twin("fsdp1", lambda: Net().requires_grad_(False), options={"use_orig_params": False})
    for path in ("blocks.1.up", "blocks.0", ""):
        for model in twin:
            model.get_submodule(path).requires_grad_()
        twin.train()


def test_the_example_goes_on_with_another_engine(tmp_path):
    def losses(backend, *options):
        launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        launch += [
            "--rdzv-backend",
            "c10d",
            "--rdzv-endpoint",
            "127.0.0.1:0",
            "--local-addr",
            "127.0.0.1",
        ]
        script = [REPOSITORY / "examples" / "train_muon.py", "--backend", backend, *options]
        output = subprocess.check_output([*launch, *script, "--out", tmp_path], text=True)
        return {int(s): float(loss) for s, loss in re.findall(r"step (\d+), loss ([\d.]+)", output)}

    first, second = losses("fsdp2", "--stop-at", "5"), losses("ddp", "--stop-at", "10")
    assert list(first) == [5] and list(second) == [10] and second[10] < first[5]
