"""Settings as YAML, JSON and command lines give them."""

import json
from datetime import timedelta

import attrs
import numpy as np
import pytest
import torch
import yaml
from torch import nn
from torch.distributed.fsdp import BackwardPrefetch

import anyshard
from anyshard import ConfigError, ContextPlan, Precision, SizePolicy, WrapConfig
from anyshard._distributed.mesh import AXES
from anyshard._facade.session import unwrap
from anyshard._plan.planning import plan_model
from anyshard._plugins.discovery import find_backend
from anyshard.backend import ModelMap
from anyshard.testing import run_ranks
from anyshard.testing.conformance.harness import on_ranks
from anyshard.testing.conformance.twin import Block, Net, Twin, assert_close, batch

EVERY_SETTING = """
precision: {compute: bfloat16, reduce: torch.float32, keep_fp32: [LayerNorm, head]}
units: {min_params: 1e7, leaves: Block, exclude: [stem]}
reshard_after_forward: no
cpu_offload: true
bucket_mb: 2e1
checkpoint_activations: blocks.*, head
mesh: [[0, 1], [2, 3]]
methods: features
ignore: [head.bias]
dynamic: off
weights: base
options: {zero_optimization: {reduce_bucket_size: 5e8}}
context_plan: {split: {x: 1}, gather: {output: 1}}
tensor_plan: {blocks.*.up: colwise}
sync_batchnorm: yes
"""


def test_every_setting_has_a_plain_spelling():
    plain = yaml.safe_load(EVERY_SETTING)
    assert list(plain) == list(attrs.fields_dict(WrapConfig))
    expected = WrapConfig(
        precision=Precision(torch.bfloat16, keep_fp32=("LayerNorm", "head")),
        units=SizePolicy(10_000_000, leaves=["Block"], exclude=["stem"]),
        reshard_after_forward=False,
        cpu_offload=True,
        bucket_mb=20,
        checkpoint_activations=["blocks.*", "head"],
        mesh=((0, 1), (2, 3)),
        methods=["features"],
        ignore=["head.bias"],
        weights="base",
        options={"zero_optimization": {"reduce_bucket_size": 500_000_000}},
        context_plan=ContextPlan({"x": 1}, {"output": 1}),
        tensor_plan={"blocks.*.up": "colwise"},
        sync_batchnorm=True,
    )
    assert WrapConfig.parse(plain) == WrapConfig.parse(json.loads(json.dumps(plain))) == expected


@pytest.mark.parametrize(
    ("spellings", "meaning"),
    [
        (
            ["bfloat16", "bf16-mixed", "BF16", "torch.bfloat16", {"compute": "bf16"}],
            Precision("bf16"),
        ),
        (["float16", "16-mixed", 16, "half", torch.float16], Precision("fp16")),
        (["float32", "32-true", 32, "32"], Precision("fp32")),
        (["16-true", "fp16-true"], Precision("fp16", master="fp16")),
        (["bf16-true"], Precision("bf16", master="bf16")),
        (["no", "None", False], WrapConfig().precision),
    ],
)
def test_precision_as_other_libraries_spell_it(spellings, meaning):
    assert {WrapConfig(precision=spelling).precision for spelling in spellings} == {meaning}


def planned(model, **settings):
    config, axes = WrapConfig.parse(settings), dict.fromkeys(AXES, 1)
    return plan_model(ModelMap(model, unwrap), find_backend("fsdp2"), config, axes)


def test_names_choose_what_classes_and_objects_do():
    model = Net()
    for names in ("Block", [f"{Block.__module__}.Block"], "blocks.*", "blocks.0, blocks.1"):
        assert planned(model, units=names) == planned(model, units=Block)
        assert planned(model, checkpoint_activations=names).recomputed_paths == (
            "blocks.0",
            "blocks.1",
        )
    assert planned(model, units="up").unit_paths == ("blocks.0.up", "blocks.1.up")
    assert planned(model, units="nn.Linear") == planned(model, units=nn.Linear)
    by_name, by_class = ({"min_params": 85, "leaves": kind} for kind in ("Block", Block))
    assert planned(model, units=by_name) == planned(model, units=SizePolicy(**by_class))
    assert planned(model, ignore=["head", "stem.bias"]) == planned(
        model, ignore=[model.head, model.stem.bias]
    )
    assert (
        planned(model, ignore="Block")
        == planned(model, ignore=Block)
        == planned(model, ignore=model.blocks)
    )
    dtypes = planned(model, precision={"compute": "bf16", "keep_fp32": "head"}).compute_dtypes
    assert [name for name in dtypes if dtypes[name] == torch.float32] == [
        "head.weight",
        "head.bias",
    ]
    nested = nn.Sequential(nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 1)))
    assert planned(nested, ignore="0").ignored == {"0.weight", "0.bias"}


def test_a_module_kept_in_fp32_by_name_runs_in_fp32(world):
    model = anyshard.wrap(Net(), "fsdp2", precision={"compute": "bf16", "keep_fp32": "head"})
    assert model(batch(0)).dtype == torch.float32
    assert anyshard.wrap(Net(), "fsdp2", precision="bf16")(batch(0)).dtype == torch.bfloat16


MISTYPED = [
    ("fdsp2", {}, "fsdp2"),
    ("ddp", {"cpu-offload": True}, "cpu_offload"),
    ("ddp", {"precision": "bf16_mixed"}, "bf16-mixed"),
    ("ddp", {"precision": {"comptue": "bf16"}}, "compute"),
    ("ddp", {"precision": {"compute": "bflot16"}}, "bfloat16"),
    ("ddp", {"precision": {"compute": "bf16", "keep_fp32": "haed"}}, "head"),
    ("ddp", {"ignore": "head.bais"}, "head.bias"),
    ("ddp", {"methods": "feature"}, "features"),
    ("ddp", {"context_plan": {"spilt": {"x": 1}}}, "split"),
    ("ddp", {"options": {"gradient_as_bucket": True}}, "gradient_as_bucket_view"),
    ("fsdp2", {"units": "block"}, "Block"),
    ("fsdp2", {"units": {"min_param": 5}}, "min_params"),
    ("fsdp1", {"options": {"backward_prefetch": "backward-post"}}, "BACKWARD_POST"),
    ("zero2", {"options": {"zero_optimization": {"overlap_com": True}}}, "overlap_comm"),
]


@on_ranks()
def test_a_mistyped_key_or_value_is_refused_with_the_nearest_right_one():
    model = Net()
    for backend, settings, meant in MISTYPED:
        with pytest.raises(anyshard.AnyshardError, match=f"Did you mean '{meant}'"):
            anyshard.wrap(model, backend, **settings)
    with pytest.raises(ConfigError, match="needs the key 'min_params'"):
        anyshard.wrap(model, "fsdp2", units={"leaves": "Block"})
    with pytest.raises(ConfigError, match="the last is 1"):
        anyshard.wrap(model, "fsdp2", mesh=[0, 1, 2])
    with pytest.raises(ConfigError, match="Did you mean 'rank0'"):
        anyshard.get_facade(model).state_dict("rank_0")
    twin = Twin("fsdp1", options={"backward_prefetch": "backward_post"})
    twin.train(1)
    assert twin.model._anyshard_engine.backward_prefetch is BackwardPrefetch.BACKWARD_POST


def tensor_styles():
    anyshard.init(tensor=2)
    torch.manual_seed(0)
    plain, model = Net(), Net()
    model.load_state_dict(plain.state_dict())
    with pytest.raises(ConfigError, match="Did you mean 'colwise'"):
        anyshard.wrap(model, "fsdp2", tensor_plan={"blocks.*.up": "colwize"})
    joined = {"style": "colwise", "output_layouts": "replicate"}
    plain, model = (nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))) for _ in range(2))
    model.load_state_dict(plain.state_dict())
    model = anyshard.wrap(model, "fsdp2", tensor_plan={"0": "colwise", "1": "rowwise", "2": joined})
    x = torch.randn(3, 4)
    assert_close({"y": model(x)}, {"y": plain(x)}, "The output")
    return anyshard.get_facade(model).state_dict("sharded")["1.weight"]["data"].shape


def test_tensor_styles_by_name():
    assert run_ranks(tensor_styles, 2, init=False) == [(4, 2)] * 2


def meshes_of_ranks():
    rank = anyshard.init().rank
    held = []
    for mesh in ([1, 2, 3], [[0, 1], [2, 3]], "0,1,2,3"):
        if rank == 0 and mesh == [1, 2, 3]:
            continue
        model = anyshard.wrap(nn.Linear(1, 12, bias=False), "fsdp2", mesh=mesh)
        model(torch.full((1, 1), float(rank))).sum().backward()
        piece = anyshard.get_facade(model).state_dict("sharded")["weight"]["data"]
        held.append((piece.numel(), model.weight.grad.mean().item()))
    return held


def test_a_mesh_from_lists_of_ranks():
    first, *others = run_ranks(meshes_of_ranks, 4)
    assert first == [(6, 1.5), (3, 1.5)]
    assert others == [[(4, 2.0), *first]] * 3


def test_numpy_integers_and_a_timedelta(tmp_path):
    two = np.int64(2)
    with anyshard.init(replicate=np.int32(1), seed=two, timeout=timedelta(minutes=2)) as world:
        assert world.timeout == 120
        assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(2))
        model = anyshard.wrap(Net(), "fsdp2", units=SizePolicy(np.int64(85)))
        checkpointer = anyshard.Checkpointer(tmp_path, {"model": model}, every=two, keep=two)
        for step in np.arange(1, 8):
            checkpointer.save(step)
        assert checkpointer.load(np.int64(4)) == 4
        assert len(list(tmp_path.glob("step*"))) == 2
        with anyshard.Tracker(directory=tmp_path) as tracker:
            tracker.log({"loss": 1.0}, step=two)
        assert json.loads((tmp_path / "run/metrics.jsonl").read_text())["step"] == 2


def test_text_that_says_false_is_not_taken_for_true(world, tmp_path):
    model = anyshard.wrap(Net(), "ddp")
    facade, models = anyshard.get_facade(model), {"model": model}
    calls = [
        lambda: facade.no_sync(enabled="false").__enter__(),
        lambda: facade.summon_full_parameters(writeback="False").__enter__(),
        lambda: facade.load_state_dict({}, strict="no"),
        lambda: anyshard.Checkpointer(tmp_path, models, enabled="false"),
        lambda: anyshard.Checkpointer(tmp_path, models, trainable_only="0"),
        lambda: anyshard.Checkpointer(tmp_path, models).save(1, blocking="off"),
        lambda: anyshard.prepare_dataloader(torch.utils.data.DataLoader([1]), split="false"),
        lambda: anyshard.wrap(Net(), "ddp", options={"gradient_as_bucket_view": "false"}),
    ]
    for call in calls:
        with pytest.raises(ConfigError, match="True or False, without quotes"):
            call()
    assert anyshard.Checkpointer(tmp_path, models, enabled=0).save(1) is None


def test_a_clip_to_zero_is_warned_of(world):
    model = anyshard.wrap(Net(), "ddp")
    model(batch(0)).sum().backward()
    with pytest.warns(UserWarning, match="For no clipping, pass None"):
        anyshard.get_facade(model).clip_grad_norm(0)
