"""Summon, state dicts and `full_tensors`."""

import copy
import time

import pytest
import torch
from torch import nn

import anyshard
from anyshard.testing._collectives import counted
from anyshard.testing.conformance.harness import communicating, on_ranks
from anyshard.testing.conformance.twin import (
    Net,
    Tied,
    Twin,
    adagrad,
    adamw,
    assert_close,
    batch,
    built,
    sgd,
    squared_error,
)

HOOKS = "summon, shards, publish"


def decode(model, count):
    tokens = torch.tensor([[3]], device=anyshard.init().device)
    for _ in range(count):
        scores = model(tokens)[:, -1].sort().indices
        tokens = torch.cat([tokens, scores[:, -2:-1]], dim=1)
    return tokens


@on_ranks(hooks=HOOKS)
def test_ranks_may_diverge_inside_summon(backend):
    twin = Twin(backend, Tied)
    twin.train(1)
    twin.backward(sync=False)
    count = 7 if twin.world.rank else 2
    with twin.facade.summon_full_parameters() as plain, counted() as collectives:
        assert plain is twin.inner
        assert_close(decode(plain, count), decode(twin.plain, count), "The tokens")
        assert_close(decode(twin.model, count), decode(twin.plain, count), "The tokens")
        assert_close(plain.state_dict(), twin.plain.state_dict(), "The module's own state")
        assert_close(dict(plain.named_parameters()), dict(twin.plain.named_parameters()), "Names")
    assert collectives.count == 0
    twin.train()


@on_ranks(hooks=HOOKS)
def test_edits_and_loads_survive_the_next_step(backend):
    for precision in (None, "bf16"):
        twin = Twin(backend, precision=precision)
        twin.plain.stem.requires_grad_(False)
        for group in twin.optimizer.param_groups:
            group["lr"] = 0.0

        def survives(twin=twin, precision=precision):
            assert twin.backward() < (0.02 if precision else 1e-5), "Forward sees the old weights"
            twin.optimizer.step()
            twin.check(tolerance=0)

        with twin.facade.summon_full_parameters() as plain, torch.no_grad():
            for model in (plain, twin.plain):
                model.blocks[0].up.weight.zero_()
                model.head.weight.data = model.head.weight * 3.001
                model.head.bias = nn.Parameter(model.head.bias + 1)
            assert_close(
                dict(twin.facade.full_tensors()), twin.plain.state_dict(), "Inside", tolerance=0
            )
        survives()
        twin.plain.load_state_dict(built(Net, seed=5).state_dict())
        twin.facade.load_state_dict(twin.plain.state_dict())
        survives()


@on_ranks(hooks=HOOKS)
def test_without_writeback_edits_are_discarded(backend):
    def build():
        model = Net()
        model.register_buffer("count", torch.zeros(2))
        return model

    twin = Twin(backend, build, precision="bf16")
    for dtype, expected in (("master", torch.float32), ("compute", torch.bfloat16)):
        with (
            twin.facade.summon_full_parameters(writeback=False, dtype=dtype) as plain,
            torch.no_grad(),
        ):
            assert plain.stem.weight.dtype == plain(batch(0)).dtype == expected
            for tensor in (*plain.parameters(), plain.count):
                tensor.fill_(9)
        twin.check(tolerance=0)
    twin.train(tolerance=0.02)


@on_ranks(hooks=HOOKS)
def test_summon_nests_and_survives_an_exception(backend):
    twin = Twin(backend)
    summon = twin.facade.summon_full_parameters
    twin.backward()
    with summon() as outer, torch.no_grad():
        outer.stem.bias.fill_(1)
        with summon(writeback=False) as inner:
            assert inner.stem.bias.eq(1).all()
            inner.stem.bias.fill_(2)
        with summon(["head.bias"]) as inner:
            inner.head.bias.fill_(3)
        assert outer.stem.bias.eq(1).all()
        clone = copy.deepcopy(outer)
    twin.plain.stem.bias.data.fill_(1)
    twin.plain.head.bias.data.fill_(3)
    assert_close(clone(batch(0)), twin.plain(batch(0)), "A copy made inside")
    assert anyshard.get_facade(clone).backend == "single"
    with pytest.raises(KeyError), summon(), summon():
        raise KeyError
    twin.step()
    twin.check()
    with summon() as plain:
        with pytest.raises(anyshard.StateError):
            squared_error(plain, batch(0)).backward()
        with pytest.raises(anyshard.StateError):
            twin.optimizer.step()
    twin.train()


@on_ranks(hooks=HOOKS)
def test_summon_of_some_parameters_leaves_the_others_to_gather_as_they_run(backend):
    twin = Twin(backend)
    handle = dict(twin.model.named_parameters())["head.weight"]
    for value, choice in enumerate(
        ({"params": ["head.weight"]}, {"params": [handle]}, {"recurse": False})
    ):
        with twin.facade.summon_full_parameters(**choice) as plain, torch.no_grad():
            for model in (plain, twin.plain):
                model.head.weight.fill_(value / 10)
            weight = getattr(plain.blocks[0].up, "weight", torch.empty(0))
            sharded = getattr(weight, "_local_tensor", weight).shape != (11, 7)
            assert sharded == twin.facade.sharded or "weight" not in plain.blocks[0].up._parameters
            assert_close(plain(batch(0)), twin.plain(batch(0)), "The output")
        twin.train(1)


class WithExtras(Tied):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.arange(3))
        self.register_buffer("scratch", torch.ones(2), persistent=False)
        self.note = {"version": 1}

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


@on_ranks(3, hooks="state_dict, shards, publish")
def test_state_dict_scopes_load_back(backend):
    twin = Twin(backend, WithExtras)
    twin.train(1)
    expected = copy.deepcopy(twin.plain.state_dict())
    states = {scope: twin.facade.state_dict(scope) for scope in ("full", "rank0")}
    with counted() as collectives:
        states["sharded"] = twin.facade.state_dict("sharded")
    assert collectives.count == 0
    assert list(states["full"]) == list(states["sharded"]) == list(expected)
    assert_close(states["rank0"], expected if twin.world.is_main else {}, "rank0")
    for scope, from_rank0 in (
        ("full", False),
        ("rank0", True),
        ("rank0", False),
        ("sharded", False),
    ):
        twin.train(1)
        twin.inner.note = None
        twin.facade.load_state_dict(states[scope], from_rank0=from_rank0)
        twin.plain.load_state_dict(expected)
        twin.check()
    assert_close(states["full"], expected, "A state that was read earlier")

    for include in (r"\.up\.", lambda name: ".up." in name):
        part = {key: value for key, value in expected.items() if ".up." in key}
        assert_close(twin.facade.state_dict(include=include), part, "include")
    result = twin.facade.load_state_dict({**part, "stranger": torch.ones(1)}, strict=False)
    assert result.unexpected_keys == ["stranger"]
    assert "embed.weight" in result.missing_keys
    halves = dict(twin.facade.full_tensors("embed|seen", dtype=torch.bfloat16, device="cpu"))
    assert {name: t.dtype for name, t in halves.items()} == {
        "seen": torch.long,
        "embed.weight": torch.bfloat16,
    }


@on_ranks(3, hooks="bind_optimizer, shards")
def test_optimizer_state_moves_to_and_from_a_plain_model(backend):
    for optimizer in (sgd, adamw, adagrad):
        source = Twin(backend, optimizer=optimizer)
        source.train()
        source.check_optimizer()
        source.optimizer.param_groups[1]["lr"] = source.plain_optimizer.param_groups[1]["lr"] = (
            0.003
        )
        plain = built(Net)
        relay = anyshard.prepare_optimizer(optimizer(plain), plain)
        relay.load_state_dict(source.optimizer.state_dict("full"))
        states = [
            relay.state_dict("full"),
            source.optimizer.state_dict("rank0"),
            source.optimizer.state_dict(),
        ]
        for state in states if optimizer is adamw else states[:1]:
            twin = Twin(backend, optimizer=optimizer, seed=7)
            twin.facade.load_state_dict(source.facade.state_dict())
            twin.optimizer.load_state_dict(state, from_rank0=state is states[1])
            twin.plain.load_state_dict(source.plain.state_dict())
            twin.plain_optimizer.load_state_dict(copy.deepcopy(source.plain_optimizer.state_dict()))
            twin.train()
            twin.check_optimizer()


@on_ranks(hooks="shards, state_dict")
def test_a_submodule_has_a_facade_of_its_own(backend):
    twin = Twin(backend)
    twin.backward()
    assert anyshard.get_facade(twin.inner) is twin.facade
    part, plain = anyshard.get_facade(twin.inner.blocks[1]), twin.plain.blocks[1]
    assert part.backend == backend
    assert_close(part.state_dict(), plain.state_dict(), "The block's state")
    assert_close(
        part.clip_grad_norm(0.01), nn.utils.clip_grad_norm_(plain.parameters(), 0.01), "norm"
    )
    with part.summon_full_parameters() as block:
        assert_close(
            block(torch.ones_like(plain.norm.weight)),
            plain(torch.ones_like(plain.norm.weight)),
            "out",
        )
    twin.step()
    twin.check()


@on_ranks(applies=communicating)
def test_a_call_on_one_rank_alone_is_an_error_and_no_hang(backend, tmp_path):
    twin = Twin(backend)
    checkpointer = anyshard.Checkpointer(tmp_path, models={"model": twin.model})
    calls = {
        "state_dict": twin.facade.state_dict,
        "summon_full_parameters": lambda: twin.facade.summon_full_parameters().__enter__(),
        "save": lambda: checkpointer.save(1),
        "export": lambda: anyshard.export(twin.model, tmp_path / "out"),
    }
    anyshard.init(timeout=0.1)
    for name, call in calls.items() if twin.world.is_main else ():
        start = time.monotonic()
        with pytest.raises(anyshard.CollectiveError, match=f"{name}.*rank 1"):
            call()
        assert time.monotonic() - start < 5
    torch.distributed.barrier()
    anyshard.init(timeout=60)
    with pytest.raises(anyshard.CollectiveError, match="different collective calls"):
        twin.facade.state_dict("full" if twin.world.is_main else "rank0")
    twin.train(1)


@on_ranks(hooks="check, close")
def test_bad_input_is_refused_and_changes_nothing(backend):
    twin = Twin(backend)
    facade, other = twin.facade, built(Net, seed=3).state_dict()
    stepped = built(Net)
    used = adamw(stepped)
    squared_error(stepped, batch(0)).backward()
    used.step()
    on_last_rank = other | (
        {"gain": torch.ones(2)} if twin.world.rank == twin.world.size - 1 else {}
    )
    config, state = anyshard.ConfigError, anyshard.StateError
    for kind, words, call in (
        (config, "already wrapped", lambda: anyshard.wrap(twin.model, backend)),
        (config, "already wrapped", lambda: anyshard.wrap(twin.inner, backend)),
        (config, "already wrapped", lambda: anyshard.wrap(nn.Sequential(twin.model), backend)),
        (config, "not this model's", lambda: anyshard.prepare_optimizer(sgd(Net()), twin.model)),
        (
            config,
            "already stepped",
            lambda: anyshard.prepare_optimizer(used, anyshard.wrap(stepped, backend)),
        ),
        (config, "max_norm", lambda: facade.clip_grad_norm(-1.0)),
        (config, "matches nothing", lambda: facade.state_dict(include="lora")),
        (config, "scope", lambda: facade.state_dict("whole")),
        (config, "nope", lambda: facade.summon_full_parameters(["nope"]).__enter__()),
        (config, "writeback", lambda: facade.summon_full_parameters(dtype="compute").__enter__()),
        (state, "extra", lambda: facade.load_state_dict(other | {"extra": torch.ones(1)})),
        (state, "no key", lambda: facade.load_state_dict({"x": torch.ones(1)}, strict=False)),
        (
            state,
            "head.bias",
            lambda: facade.load_state_dict(other | {"head.bias": torch.ones(1, 3)}),
        ),
        (state, "gain", lambda: facade.load_state_dict(on_last_rank)),
        (state, "group", lambda: twin.optimizer.load_state_dict(twin.plain_optimizer.state_dict())),
        (anyshard.UnsupportedError, "cast", twin.model.half),
    ):
        with pytest.raises(kind, match=f"(?i){words}"):
            call()
    twin.train(1)

    facade.close()
    facade.close()
    for call in (facade.state_dict, twin.optimizer.step, lambda: twin.model(batch(0))):
        with pytest.raises(anyshard.ModuleFreedError):
            call()
    if not facade.sharded:
        assert_close(twin.inner(batch(0)), twin.plain(batch(0)), "The module after close")
        assert anyshard.get_facade(twin.inner).backend == "single"
        assert_close(
            anyshard.wrap(twin.inner, backend)(batch(0)), twin.plain(batch(0)), "Wrapped again"
        )
