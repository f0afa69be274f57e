"""Between calls a parameter and its `.grad` tell the truth, whatever the engine holds."""

import copy
import io
import pickle
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard
from anyshard.testing._collectives import counted
from anyshard.testing.conformance.harness import (
    communicating,
    on_ranks,
    right_or_refused,
    two_and_three,
)
from anyshard.testing.conformance.twin import (
    Net,
    Tied,
    Twin,
    adamw,
    assert_close,
    batch,
    built,
    squared_error,
)

HOOKS = "shards, gradients, publish"


def whole(tensor):
    return copy.deepcopy(tensor.detach())


@two_and_three
@on_ranks(hooks=HOOKS)
def test_torchs_own_clips_work(backend, ranks):
    twin = Twin(backend)
    for sync, norm_type, foreach in ((True, 2, None), (False, "inf", None), (False, 1, False)):
        twin.backward(sync=sync)
        norms = [
            nn.utils.clip_grad_norm_(m.parameters(), 0.01, norm_type, foreach=foreach) for m in twin
        ]
        assert_close(*norms, "The norm")
        twin.step()
    twin.backward()
    for optimizer in (twin.optimizer, twin.plain_optimizer):
        nn.utils.clip_grad_value_(optimizer.param_groups[0]["params"], 0.01)
    twin.step()
    twin.check()


@on_ranks(hooks=HOOKS)
def test_torchs_clip_takes_one_collective(backend):
    twin = Twin(backend)
    twin.backward()
    twin.facade.clip_grad_norm(None)
    with counted() as collectives:
        nn.utils.clip_grad_norm_(twin.model.parameters(), 0.01)
    assert collectives.count <= 1


class Partly(Net):
    def __init__(self):
        super().__init__()
        self.never, self.rarely = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x, rank=0):
        return self.rarely(super().forward(x)) if rank == 1 else super().forward(x)


def partly(model, x, rank):
    return model(x, rank).square().mean()


@two_and_three
@on_ranks(hooks=HOOKS)
def test_loops_over_grad_see_what_one_process_would(backend, ranks):
    twin = Twin(backend, Partly, adamw, loss=partly)
    for sync in (True, False):
        twin.backward(sync=sync)
        seen = [
            {n: p.grad if p.grad is None else whole(p.grad) for n, p in model.named_parameters()}
            for model in twin
        ]
        assert_close(*seen, "The gradients")
        for model in twin:
            model.head.weight.grad = None
            model.head.bias.grad = model.head.bias.grad * 2
            model.stem.weight.grad[2:4] = 0
            model.stem.bias.grad.view(-1)[::2].mul_(3)
            model.never.bias.grad = torch.ones_like(model.never.bias)
        twin.clip()
        twin.step()
    twin.check()


@on_ranks(hooks=HOOKS)
def test_gradients_assigned_in_place_of_a_backward_are_averaged(backend):
    twin = Twin(backend)
    mean = (twin.world.size - 1) / 2
    for step in (1, 2):
        for model, value in zip(twin, (twin.world.rank, mean), strict=True):
            for parameter in model.parameters():
                parameter.grad = torch.full_like(parameter, step * value)
        twin.optimizer.step(), twin.plain_optimizer.step()
    twin.check()


@two_and_three
@on_ranks(hooks=HOOKS)
def test_sharpness_aware_minimisation(backend, ranks):
    twin = Twin(backend)
    for _ in range(2):
        twin.backward()
        kept = []
        with torch.no_grad():
            for model in twin:
                norm = torch.stack([p.grad.norm(p=2) for p in model.parameters()]).norm()
                for p in model.parameters():
                    kept.append((p, p.data.clone(), p.grad))
                    p.add_(p.grad * (0.5 / norm).to(p))
        twin.zero_grad()
        twin.backward()
        for p, old, first in kept:
            p.data = old
            p.grad.add_(first, alpha=0.5)
        twin.step()
    twin.check()


@on_ranks(hooks=HOOKS)
def test_grad_is_unscaled_under_fp16(backend):
    twin = Twin(backend, precision="fp16")
    twin.backward(weight=0.1)
    norms = [nn.utils.clip_grad_norm_(model.parameters(), 0.01) for model in twin]
    assert_close(*norms, "The norm", 1e-2)
    assert twin.facade.clip_grad_norm(None).item() == pytest.approx(0.01, rel=1e-3)


@two_and_three
@on_ranks(hooks=HOOKS)
def test_shapes_and_reductions_are_the_whole_tensors(backend, ranks):
    def by_ndim(model):
        matrices = [p for p in model.parameters() if p.ndim > 1]
        others = [p for p in model.parameters() if p.ndim < 2]
        return torch.optim.SGD([{"params": matrices, "weight_decay": 0.5}, {"params": others}], 0.1)

    twin = Twin(backend, Tied, by_ndim, after_wrap=lambda model: None)
    twin.train(1)
    for mine, plain in zip(twin.inner.parameters(), twin.plain.parameters(), strict=True):
        assert isinstance(mine, nn.Parameter)
        assert (mine.shape, mine.dtype, mine.device) == (plain.shape, plain.dtype, plain.device)
    for read in (
        lambda p: p.data.norm(),
        lambda p: p.data.abs().max(),
        lambda p: (p.data * 2 - 1).sum(),
        lambda p: p.data.mean(),
        lambda p: p.data.norm(dim=0),
        lambda p: p.std().detach(),
        lambda p: torch.isfinite(p.data).all(),
        lambda p: (p.data > 9).any(),
        lambda p: p.detach().double().cpu(),
        lambda p: torch.tensor(p.tolist()),
        lambda p: torch.cat([p.data.flatten(), p.data.t()[0]]),
        lambda p: p.data + torch.ones_like(p),
        lambda p: nn.Parameter(p.data.clone()),
        lambda p: nn.Parameter(p.data[:2]),
        lambda p: pickle.loads(pickle.dumps(p)),
    ):
        assert_close(*(read(model.blocks[1].up.weight) for model in twin), "What was read")


def edits(model):
    torch.manual_seed(7)
    for parameter in model.parameters():
        parameter.data.clamp_(-0.3, 0.3)
    block = model.blocks[0]
    block.up.weight.data[3].zero_()
    block.up.bias.data += 0.001
    block.down.weight.data = block.down.weight.data * 0.999
    nn.init.normal_(block.down.bias)
    with torch.no_grad():
        model.head.weight[:, 1] = 0.25
        torch._foreach_mul_(list(model.stem.parameters()), 1.001)
    # A swap and a swap back.
    own = model.gain.data
    model.gain.data = torch.zeros_like(own)
    model.gain.data = own


@two_and_three
@on_ranks(hooks=HOOKS)
def test_edits_reach_the_masters_and_the_next_forward(backend, ranks):
    twin = Twin(backend)
    twin.train(1)
    twin.model(batch(0))
    edits(twin.model), edits(twin.plain)
    twin.train(1)

    twin = Twin(backend, precision="bf16")
    twin.model(batch(0))
    edits(twin.model), edits(twin.plain)
    twin.check(0)
    fresh = anyshard.wrap(copy.deepcopy(twin.plain), backend, precision="bf16")
    assert_close(twin.model(batch(0)), fresh(batch(0)), "The output", 0)


@two_and_three
@on_ranks(hooks=HOOKS)
def test_a_teacher_follows_its_student(backend, ranks):
    def through_data(teacher, student):
        for mine, theirs in zip(teacher.parameters(), student.parameters(), strict=True):
            mine.data.mul_(0.99).add_(theirs.data, alpha=0.01)
            mine.data = 0.99 * mine.data + 0.01 * theirs.data

    def through_state(teacher, student):
        theirs = student.state_dict()
        for key, value in teacher.state_dict().items():
            value.data.lerp_(theirs[key].to(value.device), 0.01)

    def taking_over(teacher, student):
        teacher.head.weight.data = student.head.weight.data.clone()

    twin = Twin(backend, precision="bf16")
    expected, plain = (built(Net, 1).requires_grad_(False) for _ in range(2))
    wrapped = anyshard.wrap(copy.deepcopy(plain), backend, precision="bf16")
    for update in (through_data, through_state, taking_over):
        update(expected, twin.plain), update(plain, twin.model), update(wrapped, twin.model)
        for teacher in (plain, anyshard.get_facade(wrapped)):
            assert_close(teacher.state_dict(), expected.state_dict(), update.__name__, 1e-7)


@on_ranks(hooks=HOOKS)
def test_a_state_dict_that_the_model_has_left_behind_is_not_written_back(backend):
    twin = Twin(backend)
    state, before = twin.model.state_dict(), copy.deepcopy(twin.plain.state_dict())
    twin.train(1)
    torch.save(state, file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue())), before, "The snapshot")
    with pytest.raises(anyshard.StateError, match="has changed since"):
        state["gain"].zero_()
    twin.check()


@on_ranks(hooks=HOOKS)
def test_the_inner_module_saves_copies_and_loads(backend):
    twin = Twin(backend, Tied)
    twin.train(1)
    for state in (twin.inner.state_dict(), copy.deepcopy(twin.inner.blocks[0]).state_dict()):
        plain = twin.plain if "head.weight" in state else twin.plain.blocks[0]
        assert_close(copy.deepcopy(dict(state)), plain.state_dict(), "The state")
    assert_close(copy.deepcopy(twin.inner)(batch(0)), twin.plain(batch(0)), "The copy's output")
    for model in (twin.inner, twin.plain):
        model.load_state_dict(built(Tied, 5).state_dict())
    twin.train(1)
    with twin.facade.summon_full_parameters() as plain:
        for model in (plain, twin.plain):
            model.load_state_dict(built(Tied, 6).state_dict())
        copied = pickle.loads(pickle.dumps(copy.deepcopy(plain)))
    assert_close(copied(batch(0)), twin.plain(batch(0)), "The copy's output")
    twin.train(1)


@on_ranks(hooks=HOOKS)
def test_a_collective_of_the_users_own_works_on_a_parameter(backend):
    twin = Twin(backend)
    twin.backward()
    for tensor in (twin.model.head.weight.grad, twin.model.head.bias.data):
        dist.all_reduce(tensor)
        tensor /= twin.world.size
    twin.step()
    twin.check()


@on_ranks(hooks=HOOKS, applies=communicating)
def test_one_rank_alone_may_print_and_is_stopped_if_it_needs_the_others(backend):
    twin = Twin(backend, Partly, loss=partly)
    twin.backward()
    twin.facade.clip_grad_norm(None)
    weight, plain = twin.model.head.weight, twin.plain.head.weight
    anyshard.init(timeout=1)
    if twin.world.is_main:
        with counted() as collectives:
            assert "Linear" in f"{twin.model} {list(twin.model.parameters())} {weight.grad}"
            assert twin.model.never.weight.grad is None
            assert (twin.model.rarely.weight.grad * 2).shape == (3, 3)
        assert collectives.count == 0
        anyshard.init(timeout=0.1)
        start = time.monotonic()
        for read in (lambda p: p.grad.norm(), lambda p: p.t() @ p):
            with right_or_refused(anyshard.CollectiveError):
                assert_close(read(weight), read(plain), "What one rank read")
        assert time.monotonic() - start < 5
    dist.barrier()
    anyshard.init(timeout=60)
    twin.step()
    twin.check()


@two_and_three
@on_ranks(hooks="wrap")
def test_gradient_hooks_run(backend, ranks):
    def mask(gradient):
        return gradient * (torch.arange(len(gradient), device=gradient.device) % 2)[:, None]

    def build():
        model = Net()
        model.head.weight.register_hook(mask)
        return model

    twin, seen = Twin(backend, build), []
    handles = [model.blocks[0].up.weight.register_hook(mask) for model in twin]
    twin.train(1)
    for handle in handles:
        handle.remove()
    with twin.model.stem.bias.register_post_accumulate_grad_hook(seen.append):
        twin.train(1)
    assert [p is twin.model.stem.bias for p in seen] == [True, True]


class Tagged(nn.Parameter):
    def doubled(self):
        return self.data * 2


def tagged():
    model = Net()
    model.head.weight = Tagged(model.head.weight.data)
    model.head.weight.decays = False
    return model


@on_ranks(hooks="wrap, summon")
def test_a_parameter_keeps_its_identity_class_and_attributes(backend, tmp_path):
    plain = built(tagged)
    anyshard.export(anyshard.wrap(built(tagged), backend), tmp_path)
    with torch.device("meta"):
        blank = tagged()
    for inner, settings in ((built(tagged), {}), (blank, {"weights": tmp_path})):
        weight = inner.head.weight
        model = anyshard.wrap(inner, backend, **settings)
        assert model.head.weight is weight
        assert isinstance(weight, Tagged) and weight.decays is False
        assert_close(whole(weight.doubled()), plain.head.weight.doubled(), "The method's result")
        with anyshard.get_facade(model).summon_full_parameters() as shown:
            assert type(shown.head.weight) is Tagged and shown.head.weight.decays is False


@on_ranks(hooks="wrap, summon")
def test_channels_last_is_kept(backend, tmp_path):
    def build():
        layers = nn.Unflatten(1, (5, 1, 1)), nn.Conv2d(5, 6, 3, padding=2), nn.Conv2d(6, 2, 3)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def is_kept(model):
        weight = model.get_submodule("1").weight
        return (
            weight.is_contiguous(memory_format=torch.channels_last) and not weight.is_contiguous()
        )

    twin = Twin(backend, build, adamw)
    twin.train(1)
    checkpointer = anyshard.Checkpointer(tmp_path, {"m": twin.model}, {"o": twin.optimizer})
    checkpointer.save(1)
    twin.model.get_submodule("1").weight.data.zero_()
    checkpointer.load()
    twin.train(1)
    assert is_kept(twin.model)
    with twin.facade.summon_full_parameters() as plain:
        assert is_kept(plain)


@on_ranks(hooks="summon")
def test_a_cast_is_discarded_or_refused(backend):
    twin = Twin(backend)
    twin.backward()
    with twin.facade.summon_full_parameters(writeback=False) as plain:
        assert plain.to(torch.bfloat16)(batch(0).bfloat16()).dtype == torch.bfloat16
    twin.train()
    twin.inner.to(twin.world.device).float()
    with right_or_refused():
        twin.inner.double().float()
    with pytest.raises(anyshard.UnsupportedError, match=r"head\.bias.*before wrap"):
        twin.inner.head.bias.data = torch.zeros(4, device=twin.world.device)
    twin.train()


@on_ranks(hooks="wrap")
def test_an_optimizer_may_be_prepared_before_wrap(backend):
    twin, inner = Twin(backend), built(Net)
    twin.optimizer = anyshard.prepare_optimizer(type(twin.original)(inner.parameters(), 0.1), inner)
    twin.plain_optimizer = type(twin.original)(twin.plain.parameters(), 0.1)
    twin.model = anyshard.wrap(inner, backend)
    twin.facade = anyshard.get_facade(twin.model)
    twin.train()


@on_ranks(hooks="wrap, gradients")
def test_an_unprepared_optimizer_leaves_frozen_and_unused_weights_alone(backend):
    twin = Twin(backend, Partly, adamw, loss=partly)
    twin.optimizer = adamw(twin.model)
    for model in twin:
        model.stem.weight.requires_grad_(False)
    with right_or_refused(anyshard.StateError):
        twin.train()


@two_and_three
@on_ranks(hooks="wrap")
def test_freezing_may_be_toggled(backend, ranks):
    twin = Twin(backend)
    for _ in range(2):
        twin.model.requires_grad_(False)
        twin.model(batch(0).requires_grad_())
        twin.model.requires_grad_(True)
        twin.train(1)
        twin.model.requires_grad_(False)
        loss = squared_error(twin.model, batch(0).requires_grad_())
        twin.model.requires_grad_(True)
        loss.backward()
        twin.train(1)


@on_ranks(applies=communicating)
def test_a_second_engine_is_refused(backend):
    twin = Twin(backend)
    with pytest.raises(anyshard.UnsupportedError, match="engine already"):
        nn.parallel.DistributedDataParallel(twin.model)
    twin.train(1)
    with pytest.raises(anyshard.UnsupportedError, match="engine already"):
        nn.parallel.DistributedDataParallel(nn.Sequential(twin.model), init_sync=False)(batch(0))
