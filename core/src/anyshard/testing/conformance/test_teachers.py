"""A student, and a teacher whose weights are its moving average."""

import pytest
import torch
from torch import nn

import anyshard
from anyshard.testing._collectives import counted
from anyshard.testing.conformance.harness import on_ranks
from anyshard.testing.conformance.test_background_saves import late_thread
from anyshard.testing.conformance.twin import Net, Tied, Twin, assert_close, batch, built

HOOKS = "shards, reshard, publish"


class WithPredictor(Net):
    def __init__(self):
        super().__init__()
        self.predictor = nn.Linear(3, 3)

    def forward(self, x):
        return self.predictor(super().forward(x))


class Distillation:
    """The pair on its backends, and the same in one process with the update written out."""

    def __init__(self, backend, other, student=WithPredictor, teacher=Net, seed=0, **settings):
        """`other` is the teacher's backend, or None for a plain one, and `settings` are its too."""
        self.twin = Twin(backend, student, loss=self.loss, seed=seed)
        self.teacher = built(teacher, seed + 50).requires_grad_(settings.pop("trainable", False))
        if other is not None:
            self.teacher = anyshard.wrap(self.teacher, other, **settings)
        self.ema = anyshard.EMA(self.twin.model, 0.7, into=self.teacher)
        self.expected = built(teacher)
        self.expected.load_state_dict(self.twin.plain.state_dict(), strict=False)

    def loss(self, model, x, rank):
        with torch.no_grad():
            target = (self.expected if model is self.twin.plain else self.teacher)(x.flip(1))
        return (model(x) - target - 0.5).square().mean()

    def update(self, decay=None):
        """Gives the number of collectives."""
        with counted() as collectives:
            self.ema.update(decay)
        kept = decay or 0.7
        for name, average in self.expected.named_parameters():
            new = self.twin.plain.get_parameter(name).data
            average.data.copy_(kept * average.data + (1 - kept) * new)
        return collectives.count

    def train(self):
        count = 0
        for decay in (None, 0.2):
            self.twin.train(1)
            count += self.update(decay)
        self.check()
        return count

    def check(self):
        state = anyshard.get_facade(self.teacher).state_dict()
        assert_close(state, self.expected.state_dict(), "The teacher")
        with torch.no_grad():
            assert_close(self.teacher(batch(0)), self.expected(batch(0)), "The teacher's output")

    def checkpointer(self, directory, parts=("teacher", "ema")):
        models = {"student": self.twin.model}
        models |= {"teacher": self.teacher} if "teacher" in parts else {}
        states = {"ema": self.ema} if "ema" in parts else {}
        return anyshard.Checkpointer(directory, models, {"sgd": self.twin.optimizer}, states)

    def go_on_from(self, other):
        self.twin.plain, self.twin.plain_optimizer = other.twin.plain, other.twin.plain_optimizer
        self.expected = other.expected
        self.check()


@on_ranks(3, hooks=HOOKS)
def test_a_teacher_like_its_student_follows_it_with_no_communication(backend):
    for build, trainable in ((Net, True), (Tied, False)):
        assert Distillation(backend, backend, build, build, trainable=trainable).train() == 0


@on_ranks(3, hooks=HOOKS)
def test_a_teacher_with_other_pieces_follows_too(backend):
    for student, teacher, settings in (
        (backend, backend, {}),
        (backend, backend, {"units": [nn.Linear]}),
        (backend, None, {}),
    ):
        pair = Distillation(student, teacher, **settings)
        pair.train()
        before = pair.twin.facade.state_dict()
        with pair.ema.swapped():
            assert_close(pair.twin.facade.state_dict(), before | pair.expected.state_dict(), "Swap")
        assert_close(pair.twin.facade.state_dict(), before, "After the swap", tolerance=0)
        pair.train()


@on_ranks(hooks=HOOKS)
def test_the_pair_resumes_with_the_teacher_or_the_average_or_both(backend, tmp_path):
    for parts in (("teacher", "ema"), ("teacher",), ("ema",)):
        first = Distillation(backend, backend)
        first.train()
        first.checkpointer(directory := tmp_path / "-".join(parts), parts).save(2)
        second = Distillation(backend, backend, seed=7, trainable=True, units=[nn.Linear])
        assert second.checkpointer(directory, parts).load() == 2
        second.go_on_from(first)
        second.train()


@on_ranks(hooks=HOOKS)
def test_an_update_waits_for_a_background_save(backend, tmp_path):
    for dtype in (torch.float32, torch.bfloat16):
        twin = Twin(backend)
        teacher = anyshard.wrap(built(Net).to(dtype).requires_grad_(False), backend)
        ema = anyshard.EMA(twin.model, 0.5, into=teacher)
        twin.train(1)
        for name, parts in (("states", {"ema": ema}), ("models", {"teacher": teacher})):
            checkpointer = anyshard.Checkpointer(tmp_path / f"{name} {dtype}", **{name: parts})
            (saved,) = parts.values()
            before = saved.state_dict() if saved is ema else anyshard.get_facade(saved).state_dict()
            with late_thread():
                checkpointer.save(1, blocking=False)
                ema.update()
            checkpointer.wait()
            checkpointer.load()
            after = saved.state_dict() if saved is ema else anyshard.get_facade(saved).state_dict()
            assert_close(after, before, "What was saved", tolerance=0)


@on_ranks(hooks=HOOKS)
def test_small_updates_add_up_in_a_teacher_that_runs_in_bf16(backend):
    for dtype, precision in ((torch.float32, "bf16"), (torch.bfloat16, None)):
        settings = {"precision": precision} if precision else {}
        student = anyshard.wrap(built(Net), backend, precision="bf16")
        teacher = anyshard.wrap(built(Net).to(dtype).requires_grad_(False), backend, **settings)
        ema, start = anyshard.EMA(student, 0.999, into=teacher), built(Net).state_dict()
        anyshard.get_facade(student).load_state_dict({k: v * 1.5 for k, v in start.items()})
        # Each is a thousandth of the weight or less, and bf16 resolves one part in 256.
        for _ in range(40):
            ema.update()
        with ema.swapped():
            averages = anyshard.get_facade(student).state_dict()
        expected = {key: value * (1.5 - 0.5 * 0.999**40) for key, value in start.items()}
        assert_close(averages, expected, "The averages")

        alike = built(Net).to(dtype).requires_grad_(False)
        alike.load_state_dict(averages)
        alike, x = anyshard.wrap(alike, backend, **settings), batch(0).to(dtype)
        assert_close(teacher(x), alike(x), "The teacher's output", tolerance=0)


@on_ranks(hooks=HOOKS)
def test_an_update_between_forward_and_backward(backend):
    pair = Distillation(backend, backend)
    twin = pair.twin
    twin.train(1)
    losses = [pair.loss(model, batch(1), 0) for model in twin]
    pair.update()
    torch.autograd.backward(losses)
    twin.step()
    twin.check()
    pair.train()

    gradients = []
    for teacher in (pair.teacher, pair.expected):
        teacher(x := batch(2).requires_grad_()).sum().backward()
        gradients.append(x.grad)
    assert_close(*gradients, "The gradient through the teacher")
    loss = pair.teacher(batch(2).requires_grad_()).sum()
    pair.update()
    with pytest.raises(RuntimeError, match=r"updated since its forward|inplace operation"):
        loss.backward()
