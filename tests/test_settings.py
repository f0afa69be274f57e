"""Validation of `wrap`, the choice of units, and options that belong to one engine."""

import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyshard
from anyshard import ConfigError, SizePolicy, UnsupportedError, WrapConfig
from anyshard._distributed.mesh import AXES
from anyshard._facade.session import unwrap
from anyshard._plan import planning
from anyshard._plan.units import arrange
from anyshard._plugins.discovery import find_backend
from anyshard.backend import ModelMap
from anyshard.testing import run_ranks
from anyshard.testing.conformance.harness import on_ranks
from anyshard.testing.conformance.test_models import Odd
from anyshard.testing.conformance.test_precision import train_between_plain_layers, with_adapters
from anyshard.testing.conformance.twin import (
    Block,
    Net,
    Tied,
    Twin,
    assert_close,
    batch,
)
from backend_names import every_backend, every_engine
from tiny_transformers import tiny

BAD = [
    ("fsdp3", {}, anyshard.BackendNotFoundError, "ddp, fsdp1, fsdp2, single, zero1, zero2, zero3"),
    ("ddp", {"precison": "bf16"}, ConfigError, "'precison'.*precision, units"),
    ("ddp", {"precision": "bfloat"}, ConfigError, "'fp32', 'bf16', 'fp16'"),
    ("ddp", {"bucket_mb": 0}, ConfigError, "positive"),
    ("ddp", {"dynamic": "no"}, ConfigError, "True or False"),
    ("ddp", {"methods": ["encode"]}, ConfigError, "no method 'encode'"),
    ("ddp", {"ignore": [nn.Linear(1, 1)]}, ConfigError, "not part of this model"),
    ("ddp", {"options": {"static_graph": True}}, ConfigError, "static_graph"),
    ("ddp", {"options": {"bucket": 1}}, ConfigError, "gradient_as_bucket_view"),
    ("fsdp2", {"units": nn.Conv1d}, ConfigError, "matches no module"),
    ("fsdp2", {"units": [3]}, ConfigError, "classes"),
    ("fsdp2", {"options": {"mp_policy": None}}, ConfigError, "mp_policy.*use precision"),
    ("fsdp1", {"options": {"auto_wrap_policy": None}}, ConfigError, "auto_wrap_policy.*use units"),
    ("fsdp1", {"cpu_offload": True}, UnsupportedError, "needs a GPU"),
    ("zero2", {"options": {"gradient_clipping": 1.0}}, ConfigError, "gradient_clipping"),
    (
        "zero2",
        {"options": {"zero_optimization": {"round_robin_gradients": True}}},
        ConfigError,
        "round_robin",
    ),
    ("zero2", {"options": {"zero_optimization": {"stage": 3}}}, ConfigError, "stage=3"),
]


def bad_settings():
    model = Net().bfloat16()
    before = repr(model), anyshard.get_facade(model).state_dict()
    for backend, settings, kind, words in BAD:
        with pytest.raises(kind, match=words):
            anyshard.wrap(model, backend, **{"precision": "bf16"} | settings)
    assert repr(model) == before[0]
    assert_close(model.state_dict(), before[1], "The model", tolerance=0)
    with pytest.warns(UserWarning, match="'units', 'cpu_offload': no effect") as caught:
        anyshard.wrap(model, "ddp", units=Block, cpu_offload=True)
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(ConfigError, match=r"weight is \(\(1, 2\).* on rank 0 and \(\(2, 2\)"):
        anyshard.wrap(nn.Linear(2, 1 + anyshard.init().rank), "fsdp2")
    with pytest.raises(UnsupportedError, match="sparse=False"):
        anyshard.wrap(nn.Embedding(3, 3, sparse=True), "ddp")
    inner = Net()
    anyshard.wrap(inner, "ddp")
    with pytest.raises(anyshard.ModuleFreedError, match=r"model = anyshard\.wrap"):
        inner(batch(0))


def test_bad_settings_are_refused_before_the_model_changes():
    run_ranks(bad_settings, 2)


def test_each_error_is_also_the_builtin_that_fits():
    fits = {
        "ConfigError": ValueError,
        "BackendNotFoundError": LookupError,
        "UnsupportedError": NotImplementedError,
    }
    fits |= {
        "ModuleFreedError": ReferenceError,
        "StateError": RuntimeError,
        "CheckpointError": OSError,
        "CollectiveError": RuntimeError,
    }
    for name, builtin in fits.items():
        assert issubclass(getattr(anyshard, name), builtin)
        assert issubclass(getattr(anyshard, name), anyshard.AnyshardError)


def marked():
    model = Net()
    assert anyshard.mark_unit(model.blocks[0]) is model.blocks[0]
    anyshard.mark_unit(model.blocks[1], min_params=10_000)
    return model


@pytest.mark.parametrize(
    ("build", "settings", "expected"),
    [
        (Net, {}, ["blocks.0", "blocks.1"]),
        (tiny, {}, ["model.layers.0", "model.layers.1"]),
        (Net, {"dynamic": True}, []),
        (Net, {"units": SizePolicy(85)}, ["blocks.0.up", "blocks.1.up", "blocks.0", "blocks.1"]),
        (Net, {"units": SizePolicy(85, leaves=Block, exclude=Block)}, ["blocks"]),
        (
            marked,
            {"units": nn.Linear},
            ["blocks.1.up", "blocks.1.down", "blocks.0", "stem", "head"],
        ),
        (Tied, {"units": [nn.Embedding, Block]}, ["blocks.0", "blocks.1"]),
    ],
)
def test_units(build, settings, expected):
    model, config = ModelMap(build(), unwrap), WrapConfig.parse(settings)
    plan = planning.plan_model(model, find_backend("fsdp2"), config, dict.fromkeys(AXES, 1))
    *units, root = arrange(model, config, plan.unit_paths, model.slots, lambda name: None)
    assert sorted(unit.path for unit in units) == sorted(expected)
    assert sorted(name for unit in (*units, root) for name in unit.names) == sorted(model.slots)


def test_planning_needs_no_ranks_and_keeps_nothing_of_the_model():
    module = Net()
    config = WrapConfig.parse({"precision": "bf16", "checkpoint_activations": True})
    axes = dict.fromkeys(AXES, 1) | {"replicate": 16, "shard": 64}
    plan = planning.plan_model(ModelMap(module, unwrap), find_backend("zero3"), config, axes)
    assert not torch.distributed.is_initialized()
    assert list(plan.mesh_axes) == ["replicate", "shard"]
    assert plan.recomputed_paths == ("blocks.0", "blocks.1")
    assert set(plan.compute_dtypes.values()) == {torch.bfloat16}
    pickled = pickle.dumps(plan)
    assert pickle.loads(pickled) == plan and b"Block" not in pickled and b"Tensor" not in pickled


@on_ranks()
def test_engine_options_are_passed_on():
    flat = {"options": {"use_orig_params": False}}
    for build in (Odd, Tied, with_adapters):
        twin = Twin("fsdp1", build, after_wrap=id, **flat)
        twin.train(1)
        with twin.facade.summon_full_parameters() as plain:
            assert_close(plain.state_dict(), twin.plain.state_dict(), "Summoned")
        twin.train(1)
    wrappers = twin.model._anyshard_engine._anyshard_accumulator.wrappers
    assert len(wrappers) > 1 and not any(wrapper._use_orig_params for wrapper in wrappers)
    Twin("fsdp1", precision="bf16", **flat).train(tolerance=0.02)
    Twin("ddp", options={"gradient_as_bucket_view": False}).train()
    tuned = {"reduce_bucket_size": 50, "overlap_comm": True, "offload_optimizer": {"device": "cpu"}}
    Twin("zero2", options={"zero_optimization": tuned}).train()
    tuned = {
        "stage3_param_persistence_threshold": 20,
        "stage3_max_reuse_distance": 10**9,
        "sub_group_size": 50,
    }
    Twin("zero3", options={"zero_optimization": tuned}).train(4)


class Reentrant(Net):
    def features(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return x


@on_ranks()
@every_backend
def test_fp16_unscales_once_under_a_model_s_own_reentrant_checkpoints(backend):
    """Not asked of other backends: DDP's `find_unused_parameters` cannot do it."""
    train_between_plain_layers(backend, Reentrant, reentrant=True)


@every_engine
def test_a_run_prints_nothing(backend, capsys):
    run_ranks(quiet_run, 2, backend)
    run_ranks(quiet_run, 1, backend)
    assert capsys.readouterr().out == ""


def quiet_run(backend):
    warnings.simplefilter("default")
    for precision in (None, "bf16"):
        twin = Twin(backend, Tied, precision=precision)
        twin.train(3, tolerance=0.02)
        with twin.facade.summon_full_parameters():
            pass
        twin.facade.close()


def half_wrapped():
    models = {"body": anyshard.wrap(Net(), "ddp"), "head": nn.Linear(3, 1)}
    parameters = [p for model in models.values() for p in model.parameters()]
    with pytest.warns(UserWarning, match="its own copy") as caught:
        anyshard.prepare_optimizer(torch.optim.SGD(parameters), models)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_plain_module_in_a_joint_optimizer_is_warned_of():
    run_ranks(half_wrapped, 2)


def closes_after_a_step():
    twin = Twin("fsdp1", options={"use_orig_params": False})
    twin.train(1)
    twin.facade.close()
    assert not any(p is not None and p.grad_fn for p in twin.inner.stem._parameters.values())


def test_fsdp1_with_flat_parameters_closes_after_a_step():
    run_ranks(closes_after_a_step, 2)
