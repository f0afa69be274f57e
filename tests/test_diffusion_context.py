"""Context parallelism on diffusers' transformers, against one process."""

import copy
import functools
import os

import diffusers
import peft
import pytest
import torch

import anyshard
import tiny_diffusers
from anyshard.testing.conformance.harness import on_ranks
from anyshard.testing.conformance.twin import Twin, assert_close, batch, built
from backend_names import ENGINES
from tiny_diffusers import MODELS, denoising_loss, inputs, padding_mask, tiny, twin_arguments

SWEEP = bool(os.environ.get("ANYSHARD_SWEEP"))
# Not called `backend`, so that all cases share their ranks, which import diffusers once.
each_engine = pytest.mark.parametrize("engine", ENGINES)
each_family = pytest.mark.parametrize("family", list(MODELS))


def engines_for(family):
    """One that shards and one that does not, in turn; in a sweep, all."""
    turn = list(MODELS).index(family) % 3
    pair = [("ddp", "zero3"), ("zero1", "fsdp1"), ("zero2", "fsdp2")][turn]
    return ENGINES if SWEEP else pair


def tokens_seen(model):
    """A list that gets the number of image tokens in each call of the last block."""
    seen = []
    blocks = model.blocks if hasattr(model, "blocks") else model.transformer_blocks

    def note(module, args, kwargs):
        seen.append((args[0] if args else kwargs["hidden_states"]).shape[1])

    blocks[-1].register_forward_pre_hook(note, with_kwargs=True)
    return seen


def assert_trains_alike(twin, tokens=15):
    """The loss, each gradient, the norm and the weights; and that the sequence was split."""
    seen, context = tokens_seen(twin.inner), twin.world.context
    assert twin.backward() < 1e-5
    assert seen[0] == len(range(context.rank, tokens, context.size))
    twin.share_gradients()
    twin.clip()
    twin.step()
    twin.check()


def changed_inputs(family, change, **shape):
    def loss(model, x, rank):
        given = inputs(family, tiny_diffusers.seed_of(x), **shape)
        generator = torch.Generator().manual_seed(1)
        given |= change(lambda *size: torch.randn(size, generator=generator))
        return tiny_diffusers.error_of(model(**given)[0])

    return loss


@each_engine
@on_ranks()
def test_each_family_equals_one_process(engine):
    anyshard.init(context=2)
    for family in MODELS:
        twin = Twin(engine, **twin_arguments(family))
        assert_trains_alike(twin)
        twin.train(1)
        with torch.no_grad():
            given = (
                inputs(family, text=8, grid=(2, 2, 4)) if family != "cogvideox" else inputs(family)
            )
            assert_close(twin.model(**given).sample, twin.plain(**given).sample, family)


@each_engine
@on_ranks(4)
def test_with_data_parallelism_too(engine):
    assert anyshard.init(context=2).data.size == 2
    for family in MODELS:
        assert_trains_alike(Twin(engine, **twin_arguments(family)))


@on_ranks(4)
def test_more_ranks_than_heads_and_a_text_too_short_to_split():
    anyshard.init(context=4)
    for family in MODELS:
        assert_trains_alike(Twin("fsdp2", **twin_arguments(family)))


def checkpointing_itself(family):
    model = tiny(family)
    model.enable_gradient_checkpointing()
    return model


def two_lengths(family, model, x, rank):
    text = 7 if family == "cogvideox" else 4
    loss = denoising_loss(family, model, x)
    loss = loss + denoising_loss(family, model, -2 * x, grid=(2, 2, 2), text=text)
    with torch.no_grad():
        denoising_loss(family, model, x, grid=(1, 3, 3))
    return loss


@each_family
@on_ranks()
def test_recomputation_after_forwards_of_other_lengths(family):
    anyshard.init(context=2)
    arguments = twin_arguments(family) | {"loss": functools.partial(two_lengths, family)}
    for engine in engines_for(family):
        assert_trains_alike(Twin(engine, **arguments, checkpoint_activations=True))
        own = arguments | {"build": functools.partial(checkpointing_itself, family)}
        assert_trains_alike(Twin(engine, **own))


def lora(**settings):
    targets = ["to_q", "to_k", "to_v", "proj_out"]
    return peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **settings)


def with_adapter(family):
    model = checkpointing_itself(family)
    model.add_adapter(lora())
    return model


@each_family
@on_ranks()
def test_lora_on_a_frozen_base_and_inside_a_peft_model(family):
    anyshard.init(context=2)
    arguments = twin_arguments(family)
    around = {"build": lambda: peft.get_peft_model(tiny(family), lora())}
    if "context_plan" in arguments:
        plan = arguments["context_plan"]
        around["context_plan"] = {
            role: {f"base_model.model.{point}": dim for point, dim in points.items()}
            for role, points in (("split", plan.split), ("gather", plan.gather))
        }
    for engine in engines_for(family):
        assert_trains_alike(Twin(engine, **arguments | {"build": lambda: with_adapter(family)}))
        assert_trains_alike(Twin(engine, **arguments | around, checkpoint_activations=True))


@each_family
@on_ranks()
def test_bf16_is_as_close_to_fp32_as_without_the_split(family):
    anyshard.init(context=2)
    for engine in engines_for(family):
        errors = []
        for plan in ({}, {"context_plan": False}):
            build = {"build": lambda: checkpointing_itself(family)}
            twin = Twin(engine, **twin_arguments(family) | build | plan, precision="bf16")
            twin.backward()
            gradients = twin.whole_gradients()
            squares = (
                (gradients[name] - parameter.grad).square().sum()
                for name, parameter in twin.plain.named_parameters()
                if parameter.grad is not None
            )
            errors.append(sum(squares).sqrt())
        assert errors[0] < 1.5 * errors[1]


def joint_mask(kind, noise):
    keys = torch.cat([padding_mask(2, 7), torch.ones(2, 15, dtype=torch.bool)], dim=1)
    mask = {"keys": keys, "bool": noise(22, 22) > -0.5, "additive": noise(2, 2, 22, 22)}[kind]
    return {"joint_attention_kwargs": {"attention_mask": mask}}


CALLS = {
    "text as long as every part": ("wan", {}, lambda _: {}, {"grid": (2, 2, 4), "text": 8}),
    "text as long as the image": ("wan", {}, lambda _: {}, {"text": 15}),
    "two split sequences of one length": ("flux", {}, lambda _: {}, {"text": 15}),
    "a timestep for each token of Wan": ("wan", {}, lambda noise: {"timestep": noise(2, 15)}, {}),
    "a timestep for each token of LTX": ("ltx", {}, lambda noise: {"timestep": noise(2, 15)}, {}),
    "an image beside the text": (
        "wan",
        {"image_dim": 3, "added_kv_proj_dim": 24},
        lambda noise: {"encoder_hidden_states_image": noise(2, 8, 3)},
        {"text": 512},
    ),
    "a ControlNet's whole residuals": (
        "flux",
        {},
        lambda noise: {"controlnet_block_samples": [noise(2, 15, 24)]},
        {},
    ),
    "a whole bias for split text": (
        "ltx",
        {},
        lambda noise: {"encoder_attention_mask": noise(2, 1, 7)},
        {},
    ),
    "a joint mask with whole text": (
        "cogvideox_rotary",
        {},
        lambda noise: {"attention_kwargs": {"attention_mask": noise(2, 22, 22)}},
        {},
    ),
    "three heads": ("flux", {"num_attention_heads": 3}, lambda _: {}, {}),
    "three heads and a mask for each": (
        "ltx",
        {"num_attention_heads": 3, "cross_attention_dim": 36},
        lambda _: {},
        {},
    ),
    **{
        f"a joint mask: {kind}": ("flux", {}, functools.partial(joint_mask, kind), {})
        for kind in ("keys", "bool", "additive")
    },
}


@pytest.mark.parametrize("call", list(CALLS))
@on_ranks()
def test_other_calls(call):
    anyshard.init(context=2)
    family, config, change, shape = CALLS[call]
    loss = changed_inputs(family, change, **shape)
    twin = Twin("fsdp2", **twin_arguments(family, **config) | {"loss": loss})
    assert_trains_alike(twin, tokens=16 if "grid" in shape else 15)


@pytest.mark.parametrize("family", ["wan", "flux", "cogvideox"])
@on_ranks()
def test_only_a_call_through_the_engine_is_split(family):
    world = anyshard.init(context=2)
    own = {"build": functools.partial(checkpointing_itself, family)}
    twin = Twin("fsdp2", **twin_arguments(family) | own)
    seen, given = tokens_seen(twin.inner), inputs(family)
    expected = twin.plain(**given).sample
    with torch.no_grad():
        assert_close(twin.inner(**given).sample, expected, "A pipeline's call")
    with twin.facade.summon_full_parameters() as whole:
        if world.rank:
            with torch.no_grad():
                assert_close(whole(**given).sample, expected, "One rank's sample")
            tiny_diffusers.error_of(output := copy.deepcopy(whole)(**given).sample).backward()
            assert_close(output, expected, "A copy's output")
    assert seen[:2] == [[8], [7, 15]][world.rank]
    assert_trains_alike(twin)


@on_ranks()
def test_a_declaring_model_that_is_recomputed_as_a_whole():
    anyshard.init(context=2)
    arguments = twin_arguments("flux") | {
        "build": lambda: peft.get_peft_model(tiny("flux"), lora())
    }
    whole = diffusers.FluxTransformer2DModel
    assert_trains_alike(Twin("ddp", **arguments, checkpoint_activations=whole))


@on_ranks()
def test_a_part_of_the_model_runs_whole_and_so_does_one_that_opts_out():
    anyshard.init(context=2)
    twin, x = Twin("fsdp2", **twin_arguments("ltx")), torch.ones(2, 15, 24)
    assert_close(twin.model.proj_out(x), twin.plain.proj_out(x), "A part's output")
    twin = Twin("fsdp2", **twin_arguments("ltx"), context_plan=False)
    seen = tokens_seen(twin.inner)
    twin.train(1)
    assert set(seen) == {15}


@pytest.mark.parametrize("family", ["wan", "flux", "cogvideox"])
@on_ranks()
def test_inputs_get_their_whole_gradients(family):
    anyshard.init(context=2)
    gradients = []
    for model in Twin("fsdp2", **twin_arguments(family)):
        given = inputs(family)
        wanted = [
            given[name].requires_grad_() for name in ("hidden_states", "encoder_hidden_states")
        ]
        (100 * tiny_diffusers.error_of(model(**given).sample)).backward()
        gradients.append([tensor.grad for tensor in wanted])
    assert_close(*gradients, "The inputs' gradients")


@on_ranks()
def test_the_ranks_draw_the_same_noise_after_dropout_on_uneven_parts():
    world = anyshard.init(context=2, seed=0)
    for family in ("wan", "cogvideox"):
        base, draws = tiny(family), []
        base.add_adapter(lora(lora_dropout=0.5))
        model = anyshard.wrap(base, "ddp", **tiny_diffusers.settings(family))
        for step in range(2):
            denoising_loss(family, model, batch(step)).backward()
            draws.append(torch.rand(1).item())
        drawn = [None] * world.size
        torch.distributed.all_gather_object(drawn, draws)
        assert drawn[0] == drawn[1] and draws[0] != draws[1]


@on_ranks()
def test_ranks_with_different_noise_are_refused():
    world = anyshard.init(context=2)
    model = anyshard.wrap(tiny("wan"), "ddp")
    with pytest.raises(anyshard.ConfigError, match=r"differs between.*context_plan=False"):
        model(**inputs("wan", seed=world.rank))


@on_ranks()
def test_other_attention_backends_and_diffusers_own_split_are_refused():
    anyshard.init(context=2)
    model = anyshard.wrap(inner := tiny("wan"), "ddp")
    inner.blocks[1].attn1.set_attention_backend("flex")
    with pytest.raises(anyshard.UnsupportedError, match=r"'blocks.1.attn1' has .* 'flex'"):
        model(**inputs("wan"))
    amplifying = tiny_diffusers.OTHERS["helios"][0](is_amplify_history=True)
    with pytest.warns(UserWarning, match="not split.*history"):
        anyshard.wrap(amplifying, "ddp")

    def split_by_diffusers():
        model = built(lambda: tiny("wan"))
        model.blocks[0].attn1.processor._parallel_config = diffusers.ParallelConfig()
        return model

    with pytest.warns(UserWarning, match="not split.*enable_parallelism"):
        anyshard.wrap(split_by_diffusers(), "ddp")
    plan = {"split": {"blocks.0:hidden_states": 1}}
    with pytest.raises(anyshard.UnsupportedError, match="enable_parallelism"):
        anyshard.wrap(split_by_diffusers(), "ddp", context_plan=plan)


@on_ranks()
def test_plans_that_cannot_be_right_are_refused_on_every_rank():
    anyshard.init(context=2)
    gather = {"proj_out:output": 1}
    for family, split, shape, words in (
        # The text is then sliced off each part. Seven tokens are all that the second rank has.
        ("cogvideox", {"patch_embed:output": 1}, {"grid": (2, 2, 2)}, "slices"),
        ("cogvideox", {"patch_embed:output": 1}, {}, "slices"),
        (
            "flux",
            {"hidden_states": 1, "encoder_hidden_states": 1, "pos_embed:output": 0},
            {"grid": (2, 2, 2), "text": 6},
            "6 split . 8 split, and 14 split",
        ),
        ("ltx", {"transformer_blocks.*:hidden_states": 1}, {}, "Split each tensor once"),
    ):
        model = anyshard.wrap(tiny(family), "ddp", context_plan={"split": split, "gather": gather})
        with pytest.raises(anyshard.AnyshardError, match=words):
            model(**inputs(family, **shape))


def other_twin(family, config=None, change=lambda noise: {}, **settings):
    build, call = tiny_diffusers.OTHERS[family]

    def loss(model, x, rank):
        generator = torch.Generator().manual_seed(tiny_diffusers.seed_of(x))

        def noise(*size):
            return torch.randn(size, generator=generator)

        return sum(map(tiny_diffusers.error_of, model(**call(noise) | change(noise)).to_tuple()))

    def recomputing():
        model = tiny_diffusers.randomized(build(**config or {}))
        model.enable_gradient_checkpointing()
        return model

    return Twin("fsdp2", recomputing, loss=loss, **settings)


def assert_split_and_alike(twin):
    lengths = set()
    for module in twin.inner.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, args: lengths.add(args[0].shape[-2]))
    assert twin.backward() < 1e-5
    twin.share_gradients()
    assert 8 - twin.world.rank in lengths


@pytest.mark.parametrize("family", list(tiny_diffusers.OTHERS))
@on_ranks()
def test_the_other_families_that_declare_a_plan(family):
    anyshard.init(context=2)
    assert_split_and_alike(other_twin(family))


@on_ranks()
def test_a_prompt_too_short_to_split_with_a_mask_that_the_model_makes():
    def short(noise):
        mask = torch.tensor([[True, False, False], [True, True, True]])
        return {"encoder_hidden_states": noise(2, 3, 6), "encoder_hidden_states_mask": mask}

    anyshard.init(context=2)
    assert_split_and_alike(other_twin("qwenimage", change=short))


@on_ranks()
def test_a_declared_plan_that_does_not_fit_says_so_and_can_be_replaced():
    anyshard.init(context=2)
    config = {"rope_type": "split"}
    with pytest.raises(RuntimeError, match="context_plan=False"):
        other_twin("ltx2", config).backward()
    plan = {"split": {"hidden_states": 1, "rope:output": 2, "cross_attn_rope:output": 2}}
    plan["gather"] = {"proj_out:output": 1}
    assert_split_and_alike(other_twin("ltx2", config, context_plan=plan))
