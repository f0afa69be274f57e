"""`EMA(into=...)` across backends, and with models that differ from each other."""

import copy
import gc

import pytest
import torch
from torch import nn

import anyshard
from anyshard.testing import run_ranks
from anyshard.testing._collectives import counted
from anyshard.testing._memory import peak_growth
from anyshard.testing.conformance.harness import on_ranks
from anyshard.testing.conformance.test_teachers import Distillation, WithPredictor
from anyshard.testing.conformance.twin import Net, Tied, Twin, assert_close, batch, built
from backend_names import ENGINES, every_engine


def saved_on_each(directory):
    for backend in ENGINES:
        (pair := Distillation(backend, backend)).train()
        pair.checkpointer(directory / backend).save(2)
    twin = pair.twin
    return twin.plain.state_dict(), twin.plain_optimizer.state_dict(), pair.expected.state_dict()


def resumed_on_the_next(directory, states):
    for index, saved_on in enumerate(ENGINES):
        student, teacher = (ENGINES[(index + step) % len(ENGINES)] for step in (1, 3))
        pair = Distillation(student, teacher, seed=4)
        assert pair.checkpointer(directory / saved_on).load() == 2
        plain = pair.twin.plain, pair.twin.plain_optimizer, pair.expected
        for each, state in zip(plain, copy.deepcopy(states), strict=True):
            each.load_state_dict(state)
        pair.check()
        pair.train()


def test_every_backend_s_pair_resumes_on_others_and_on_more_ranks(tmp_path):
    states, _ = run_ranks(saved_on_each, 2, tmp_path)
    run_ranks(resumed_on_the_next, 3, tmp_path, states)


def collectives_of_an_update(student, teacher, build=Net, **settings):
    student = anyshard.wrap(built(build), student, **settings)
    teacher = anyshard.wrap(built(Net).requires_grad_(False), teacher, **settings)
    ema = anyshard.EMA(student, 0.5, into=teacher)
    with counted() as collectives:
        ema.update()
    return collectives.count


@on_ranks()
def test_what_communicates_is_what_the_docs_say():
    for backend in ENGINES:
        is_split_beside_whole = backend in ("zero1", "zero2")
        count = collectives_of_an_update(backend, backend, precision="bf16")
        assert bool(count) == is_split_beside_whole
        assert collectives_of_an_update("zero2", backend) == 0
        assert bool(collectives_of_an_update(backend, backend, WithPredictor)) == (
            backend == "fsdp1"
        )
    assert collectives_of_an_update("fsdp1", "fsdp1", WithPredictor, units=[nn.Linear]) == 0
    assert collectives_of_an_update("fsdp2", "ddp") > 0


@on_ranks()
def test_rows_and_flat_ranges_that_coincide_are_not_gathered():
    student = anyshard.wrap(built(lambda: nn.Linear(4, 6)), "fsdp2")
    teacher = anyshard.wrap(nn.Linear(4, 6).requires_grad_(False), "zero3")
    ema = anyshard.EMA(student, 0.5, into=teacher)
    with torch.no_grad():
        student.weight.mul_(3)
    with counted() as collectives:
        ema.update()
    expected = built(lambda: nn.Linear(4, 6)).weight.detach() * 2
    assert_close(anyshard.get_facade(teacher).state_dict()["weight"], expected, "The teacher")
    assert collectives.count == 0


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.online = nn.ModuleDict({"encoder": Net(), "predictor": nn.Linear(3, 3)})
        self.target = copy.deepcopy(self.online.encoder).requires_grad_(False)

    def forward(self, x):
        return self.online.predictor(self.online.encoder(x)) - self.target(x.flip(1))


@every_engine
@on_ranks()
def test_both_may_be_parts_of_one_model(backend):
    twin = Twin(backend, Both)
    ema = anyshard.EMA(twin.model.online.encoder, 0.6, into=twin.model.target)
    for _ in range(2):
        twin.train(1)
        with counted() as collectives:
            ema.update()
        assert collectives.count == 0 or backend == "fsdp1"
        plain = twin.plain.target.parameters(), twin.plain.online.encoder.parameters()
        for average, new in zip(*plain, strict=True):
            average.lerp_(new.data, 0.4)
    twin.train(1)


@on_ranks(4)
def test_replicas_of_shards_and_a_compiled_teacher():
    anyshard.init(replicate=2)
    pair = Distillation("fsdp2", "fsdp2")
    pair.teacher = torch.compile(pair.teacher, backend="eager")
    assert pair.train() == 0
    assert Distillation("fsdp1", "zero3").train() > 0


def growth_of_an_update():
    def build():
        return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(64)))

    student = anyshard.wrap(build(), "fsdp1", units=[nn.Linear])
    teacher = anyshard.wrap(build().requires_grad_(False), "fsdp2", units=[nn.Linear])
    ema = anyshard.EMA(student, 0.5, into=teacher)
    gc.disable()
    with peak_growth() as grown, counted() as collectives:
        ema.update()
    return grown.nbytes, collectives.count


def test_gathering_holds_only_a_few_buckets():
    for nbytes, count in run_ranks(growth_of_an_update, 2):
        assert count and nbytes < 128 << 20, "The model has 256 MiB"


def normed():
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4))
    model.register_buffer("center", torch.rand(4))
    return model


@pytest.mark.parametrize("training", [True, False])
def test_only_a_norm_in_eval_mode_takes_the_student_s_statistics(training):
    student, teacher = normed(), normed().train(training)
    ema = anyshard.EMA(student, 0.5, into=teacher)
    assert_close(teacher.state_dict(), student.state_dict(), "The start", tolerance=0)
    student(torch.randn(8, 5)), teacher(torch.randn(8, 5))
    teacher.center += 1
    own = copy.deepcopy(teacher)
    ema.update()
    assert torch.equal(teacher[1].running_mean, (own if training else student)[1].running_mean)
    assert torch.equal(teacher.center, own.center)


def test_frozen_parameters_are_copied_once_and_include_touches_only_its_own():
    student, teacher = Net(), Net()
    student.stem.requires_grad_(False)
    ema = anyshard.EMA(student, 0.5, into=teacher)
    assert_close(teacher.state_dict(), student.state_dict(), "The start", tolerance=0)
    student.stem.requires_grad_()
    with pytest.warns(UserWarning, match="now trains 'stem.bias', 'stem.weight'"):
        ema.update()
    before = copy.deepcopy((teacher := Net()).state_dict())
    anyshard.EMA(student, 0.5, include="^head", into=teacher)
    head = student.head.state_dict(prefix="head.")
    assert_close(teacher.state_dict(), before | head, "The teacher", tolerance=0)


def test_a_16_bit_teacher_goes_on_from_what_is_loaded_into_it_or_into_the_average(tmp_path):
    student, teacher = nn.Linear(4, 4), nn.Linear(4, 4).bfloat16()
    ema = anyshard.EMA(student, 0.5, into=teacher)
    start, saved = student.weight.detach().clone(), ema.state_dict()
    assert torch.equal(saved["averages"]["weight"], start)
    teacher.load_state_dict({"weight": torch.full((4, 4), 8.0)}, strict=False)
    ema.update()
    assert_close(ema.state_dict()["averages"]["weight"], start / 2 + 4, "The average")
    ema.load_state_dict(saved)
    assert torch.equal(teacher.weight, start.bfloat16())

    # An average that had no teacher.
    anyshard.Checkpointer(
        tmp_path, states={"ema": anyshard.EMA(other := nn.Linear(4, 4), 0.1)}
    ).save(1)
    anyshard.Checkpointer(tmp_path, states={"ema": ema}).load()
    assert torch.equal(teacher.weight, other.weight.bfloat16()) and ema.decay == 0.1
    assert torch.equal(ema.state_dict()["averages"]["weight"], other.weight)


@pytest.mark.parametrize("saved_as", ["teacher", "ema", "nothing"])
@pytest.mark.filterwarnings("ignore::UserWarning")
@on_ranks()
def test_another_tool_s_checkpoint_reaches_the_teacher(saved_as, tmp_path):
    world, theirs = anyshard.init(), {"student": built(Net, 1), saved_as: built(Net, 2)}
    theirs.pop("nothing", None)
    if world.is_main:
        torch.save(
            {name: model.state_dict() for name, model in theirs.items()}, tmp_path / "run.pt"
        )
    world.barrier()
    student = anyshard.wrap(built(Net), "fsdp2")
    teacher = anyshard.wrap(built(Net).requires_grad_(False), "zero3", precision="bf16")
    ema = anyshard.EMA(student, 0.5, into=teacher)
    models = {"student": student} | ({"teacher": teacher} if saved_as == "teacher" else {})
    anyshard.Checkpointer(tmp_path / "ours", models, states={"ema": ema}).load_from(
        tmp_path / "run.pt"
    )
    expected = theirs.get(saved_as, theirs["student"]).requires_grad_(False)
    expected = anyshard.wrap(expected, "zero3", precision="bf16")
    assert_close(teacher(batch(0)), expected(batch(0)), "The teacher's output", tolerance=0)


def untied():
    (model := Tied()).head.weight = nn.Parameter(torch.zeros(13, 7))
    return model


@pytest.mark.parametrize(
    ("student", "teacher", "message"),
    [
        (lambda: nn.Sequential(Net()), Net, "lacks the teacher's 'gain'"),
        (lambda: nn.Linear(2, 3), lambda: nn.Linear(2, 4), "has shape"),
        (untied, Tied, "tied in the teacher but not"),
        (lambda: Net().requires_grad_(False), Net, "trains nothing"),
        (Net, lambda: "teacher", "into must be"),
    ],
)
def test_models_that_do_not_pair_are_refused(student, teacher, message):
    with pytest.raises(anyshard.ConfigError, match=message):
        anyshard.EMA(student(), 0.5, into=teacher())


@on_ranks()
def test_calls_at_the_wrong_time_are_refused():
    student, teacher = built(Net), built(Net)
    with pytest.raises(anyshard.ConfigError, match="deepcopy"):
        anyshard.EMA(student, 0.5, into=student)
    early = anyshard.EMA(student, 0.5, into=teacher)
    student, teacher = anyshard.wrap(student, "fsdp1"), anyshard.wrap(teacher, "fsdp1")
    with pytest.raises(anyshard.StateError, match="wrapped after"):
        early.update()
    ema = anyshard.EMA(student, 0.5, into=teacher)
    with ema.swapped(), pytest.raises(anyshard.StateError, match="swapped in"):
        ema.update()
    for model in (student, teacher):
        summon = anyshard.get_facade(model).summon_full_parameters()
        with summon, pytest.raises(anyshard.StateError, match="inside summon"):
            ema.update()
