"""Each further axis, beside sharding, on 4 ranks."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleavedZeroBubble,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel
from torch.nn.attention import SDPBackend, sdpa_kernel

import anyshard
from anyshard.testing import RankError, run_ranks
from anyshard.testing.conformance import test_penalties, test_step_on
from anyshard.testing.conformance.twin import (
    Block,
    Net,
    Twin,
    assert_close,
    batch,
    built,
    squared_error,
)
from runs import Run
from tiny_transformers import language_loss, prompt, tiny, tokens_of

CONTEXT_PLAN = anyshard.ContextPlan(
    split={"model.layers.0:hidden_states": 1, "model.rotary_emb:output": 1},
    gather={"lm_head:output": 1},
)
TENSOR_PLAN = {
    "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
    "model.layers.*.self_attn.o_proj": RowwiseParallel(),
    "model.layers.*.mlp.gate_proj": ColwiseParallel(),
    "model.layers.*.mlp.up_proj": ColwiseParallel(),
    "model.layers.*.mlp.down_proj": RowwiseParallel(),
}
LLAMA = {"build": tiny, "loss": language_loss}
PLANS = {
    "replicate": {},
    "context": {"context_plan": CONTEXT_PLAN},
    "tensor": {"tensor_plan": TENSOR_PLAN},
}


def train_and_save(axis, backend, directory):
    world = anyshard.init(**{axis: 2})
    run, plain = Run(backend, directory, settings=PLANS[axis], **LLAMA), Run(None, None, **LLAMA)
    x = batch(0, size=12)
    loss = world.mean(language_loss(run.model, x.chunk(world.data.size)[world.data.rank], 0))
    assert_close(loss, language_loss(plain.model, x, 0), "The loss")
    run.train(range(2)).assert_equals(plain.train(range(2)))
    assert_close(torch.stack(run.norms), torch.stack(plain.norms), "The norms")
    run.checkpointer.save(2)
    with run.facade.summon_full_parameters() as whole, torch.no_grad():
        assert_close(whole.state_dict(), plain.model.state_dict(), "Summoned")
        for _ in range(world.rank):
            assert_close(whole(prompt()).logits, plain.model(prompt()).logits, "Logits in summon")
    anyshard.load_weights(exported := tiny(), anyshard.export(run.model, directory / "export"))
    assert_close(exported.state_dict(), plain.model.state_dict(), "The export")

    with torch.device("meta"):
        blank = tiny()
    model = anyshard.wrap(blank, backend, weights=directory / "export", **PLANS[axis])
    assert_close(anyshard.get_facade(model).state_dict(), plain.model.state_dict(), "From meta")
    run.train([2]).checkpointer.load()
    run.train([2]).assert_equals(plain.train([2]))


def resume_on_zero3(directory, model):
    run = Run("zero3", directory, seed=3, **model)
    assert run.checkpointer.load() == 2
    run.train(range(2, 4)).assert_equals(Run(None, None, **model).train(range(4)))


@pytest.mark.parametrize(
    ("axis", "backend"),
    [
        *(("replicate", backend) for backend in ("fsdp1", "fsdp2", "zero2", "zero3")),
        *(("context", backend) for backend in ("ddp", "fsdp1", "fsdp2", "zero3")),
        ("tensor", "fsdp2"),
    ],
)
def test_an_axis_equals_one_process_and_resumes_on_zero3(axis, backend, tmp_path):
    run_ranks(train_and_save, 4, axis, backend, tmp_path)
    run_ranks(resume_on_zero3, 2, tmp_path, LLAMA)


def whole_steps_on_tensor_ranks():
    anyshard.init(tensor=2)
    for optimizer, step_on in ((test_step_on.muon, "auto"), (test_step_on.Coupled, "model")):
        test_step_on.train(
            Twin("fsdp2", optimizer=optimizer, step_on=step_on, tensor_plan=TENSOR_PLAN, **LLAMA)
        )
    frozen = LLAMA | {"build": lambda: tiny().requires_grad_(False)}
    twin = Twin("fsdp2", tensor_plan=TENSOR_PLAN, **frozen)
    for model in twin:
        model.requires_grad_()
    twin.train()


def test_whole_parameters_are_stepped_and_thawed_under_tensor_parallelism():
    run_ranks(whole_steps_on_tensor_ranks, 4)


def norms_on_split_heads():
    anyshard.init(tensor=2)
    qwen = {"build": lambda: tiny("qwen3"), "loss": language_loss}
    with pytest.raises(anyshard.UnsupportedError, match=r"different gradients for .*_norm.weight"):
        Run("fsdp2", "unused", settings={"tensor_plan": TENSOR_PLAN}, **qwen).train([0])
    style = SequenceParallel(sequence_dim=2, use_local_output=True)
    plan = TENSOR_PLAN | {"model.layers.*.self_attn.[qk]_norm": style}
    twin = Twin("fsdp2", tensor_plan=plan, **qwen)
    twin.train(3)


def test_copies_that_would_drift_apart_on_tensor_ranks_are_refused():
    run_ranks(norms_on_split_heads, 4)


def deferred_hybrid(backend):
    anyshard.init(replicate=2)
    mesh = init_device_mesh("cpu", (2, 2))
    for settings in ({}, {"mesh": mesh}):
        twin = Twin(backend, **settings)
        twin.backward(sync=False)
        twin.clip()
        twin.train(1)


@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2", "zero1"])
def test_hybrid_sharding_finishes_a_deferred_reduction(backend):
    run_ranks(deferred_hybrid, 4, backend)


def padded_loss(model, x, rank):
    tokens = tokens_of(x)[:, :7]
    mask = torch.ones_like(tokens)
    mask[0, :3] = mask[1, -2:] = 0
    return model(
        input_ids=tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100)
    ).loss


def hard_attention():
    anyshard.init(context=2)

    def checkpointed():
        model = tiny(use_cache=False)
        model.gradient_checkpointing_enable()
        return model

    for build, settings in (
        (lambda: tiny(num_key_value_heads=1), {}),
        (lambda: tiny(hidden_size=24, num_attention_heads=6, num_key_value_heads=3), {}),
        (tiny, {"checkpoint_activations": True}),
        (checkpointed, {}),
    ):
        Twin("fsdp2", build, loss=padded_loss, context_plan=CONTEXT_PLAN, **settings).train(1)

    eager = anyshard.wrap(tiny(attn_implementation="eager"), "ddp", context_plan=CONTEXT_PLAN)
    with pytest.raises((anyshard.UnsupportedError, RuntimeError)):
        language_loss(eager, batch(0), 0)
    unattended = anyshard.wrap(
        Net(), "ddp", context_plan=anyshard.ContextPlan({"x": 0}, {"output": 0})
    )
    with pytest.raises(
        anyshard.UnsupportedError, match="never called scaled_dot_product_attention"
    ):
        unattended(batch(0))
    with pytest.raises(anyshard.ConfigError, match="names no module"):
        anyshard.wrap(Net(), "ddp", context_plan=CONTEXT_PLAN)


def test_context_parallelism_with_masks_uneven_parts_grouped_heads_and_recomputation():
    run_ranks(hard_attention, 2)


class Staged(nn.Module):
    """A stage keeps the whole model's names, and drops the parts that are not its own."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(5, 7), nn.Linear(7, 3)
        self.blocks = nn.ModuleDict({str(index): Block() for index in range(2)})

    def keep(self, stage):
        del self.blocks[str(1 - stage)]
        setattr(self, ["head", "stem"][stage], nn.Identity())
        return self

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks.values():
            x = block(x)
        return self.head(x)


def pipeline(backend, schedule_class, directory):
    world = anyshard.init(pipeline=2)
    index, losses = world.pipeline.rank, []
    run = Run(backend, directory, build=lambda: Staged().keep(index))
    plain = Run(None, None, build=Staged)
    stage = PipelineStage(
        run.model, index, 2, world.device, group=world.mesh("pipeline").get_group()
    )
    schedule = schedule_class(
        stage, 3, loss_fn=lambda output, target: (output - target).square().mean()
    )
    for step in range(2):
        x = batch(step, size=12).chunk(2)[world.data.rank]
        if index:
            schedule.step(target=torch.full((6, 3), 0.5), losses=losses)
            assert_close(
                world.mean(sum(losses) / 3),
                squared_error(plain.model, batch(step, size=12)),
                "loss",
            )
        else:
            schedule.step(x)
        assert_close(run.facade.clip_grad_norm(0.5), plain.train([step]).norms[0], "The norm")
        run.optimizer.step()
        run.optimizer.zero_grad()
        run.scheduler.step()
    run.checkpointer.save(2)
    assert run.checkpointer.load() == 2
    mine = run.facade.state_dict()
    assert_close(mine, {key: plain.model.state_dict()[key] for key in mine}, "The stage")
    anyshard.load_weights(whole := Staged(), anyshard.export(run.model, directory / "export"))
    assert_close(whole.state_dict(), plain.model.state_dict(), "The export")
    anyshard.load_weights(run.model, directory / "export")

    with pytest.raises(anyshard.UnsupportedError, match="a pipeline stage has only some"):
        anyshard.prepare_optimizer(torch.optim.LBFGS(run.model.parameters()), run.model)

    renumbered = anyshard.wrap(built(lambda: nn.Sequential(Block())), backend)
    with pytest.raises(anyshard.CheckpointError, match="keep the whole model's names"):
        anyshard.Checkpointer(directory / "clash", {"model": renumbered}).save(1)
    for refused in ("fsdp1", "zero3"):
        with pytest.raises(anyshard.UnsupportedError, match="lacks pipeline"):
            anyshard.wrap(Net(), refused)


@pytest.mark.parametrize(
    ("backend", "schedule"),
    [("fsdp2", ScheduleGPipe), ("fsdp2", Schedule1F1B), ("ddp", Schedule1F1B)],
)
def test_pipeline_stages_equal_one_process_and_resume_on_zero3(backend, schedule, tmp_path):
    run_ranks(pipeline, 4, backend, schedule, tmp_path)
    run_ranks(resume_on_zero3, 2, tmp_path, {"build": Staged})


def zero_bubble(backend):
    world = anyshard.init(pipeline=2)
    plain, parts = (built(lambda: nn.Sequential(*(Block() for _ in range(4)))) for _ in range(2))
    models = {i: anyshard.wrap(parts[i], backend) for i in range(world.pipeline.rank, 4, 2)}
    optimizer = anyshard.prepare_optimizer(
        torch.optim.SGD([p for model in models.values() for p in model.parameters()], lr=0.1),
        {str(index): model for index, model in models.items()},
    )
    group = world.mesh("pipeline").get_group()
    stages = [PipelineStage(m, i, 4, world.device, group=group) for i, m in models.items()]
    schedule = ScheduleInterleavedZeroBubble(stages, 4, loss_fn=nn.functional.mse_loss)
    for x in torch.randn(2, 16, 7):
        if world.pipeline.rank:
            schedule.step(target=torch.zeros(8, 7))
        else:
            schedule.step(x.chunk(2)[world.data.rank])
        plain(x).square().mean().backward()
        for each in (optimizer, torch.optim.SGD(plain.parameters(), lr=0.1)):
            each.step()
            each.zero_grad()
    for index, model in models.items():
        assert_close(model.state_dict(), plain[index].state_dict(), f"Stage {index}")


def test_a_zero_bubble_schedule_is_right_on_ddp_and_refused_on_fsdp2():
    run_ranks(zero_bubble, 4, "ddp")
    with pytest.raises(RankError, match="use ddp for a zero-bubble schedule"):
        run_ranks(zero_bubble, 4, "fsdp2")


def tensor_refusals():
    anyshard.init(tensor=2)
    for backend, plan, kind, words in (
        ("zero3", TENSOR_PLAN, anyshard.UnsupportedError, "lacks tensor_plan"),
        ("fsdp2", {"nope": ColwiseParallel()}, anyshard.ConfigError, "matches no module"),
        ("fsdp2", {"lm_head": ColwiseParallel()}, anyshard.UnsupportedError, "tied"),
    ):
        with pytest.raises(kind, match=words):
            anyshard.wrap(tiny(), backend, tensor_plan=plan)
    Twin("zero3").train(1)
    Twin("fsdp2", tiny, loss=language_loss, tensor_plan=TENSOR_PLAN).train(1)


def test_tensor_plans_that_cannot_work_are_refused_at_wrap():
    run_ranks(tensor_refusals, 2)


def penalty_under_a_tensor_plan():
    with anyshard.init(tensor=2, seed=0):
        model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2))
        model = anyshard.wrap(model, "fsdp2", tensor_plan={"0": "colwise", "2": "rowwise"})
        x = torch.ones(2, 5, requires_grad=True)
        with pytest.raises(anyshard.UnsupportedError, match="without a tensor_plan"):
            torch.autograd.grad(model(x).sum(), x, create_graph=True)


def test_a_gradient_penalty_is_refused_under_tensor_parallelism():
    run_ranks(penalty_under_a_tensor_plan, 2)


class Attending(Net):
    def forward(self, x):
        heads = self.blocks(self.stem(x))[None, None].expand(1, 2, -1, -1) * self.gain
        with sdpa_kernel(SDPBackend.MATH):  # The others have no second derivative.
            return self.head(nn.functional.scaled_dot_product_attention(heads, heads, heads))


def penalty_on_a_split_sequence():
    plan = anyshard.ContextPlan(split={"x": 0}, gather={"head:output": 2})
    with anyshard.init(context=2, seed=0):
        for backend in ("ddp", "fsdp1", "fsdp2", "zero3"):
            Twin(backend, Attending, loss=test_penalties.r1, context_plan=plan).train()


def test_a_gradient_penalty_under_context_parallelism():
    run_ranks(penalty_on_a_split_sequence, 2)
