"""Adapters that `add_adapter` put into a model, against the loaders of its own library."""

import copy
import inspect
import json
import warnings

import diffusers
import peft
import pytest
import safetensors.torch
import torch
import transformers
from diffusers.utils import convert_state_dict_to_diffusers

import anyshard
import architectures
from anyshard.testing.conformance.harness import on_ranks
from anyshard.testing.conformance.twin import Twin, assert_close, built
from backend_names import SHARDED, every_backend
from test_cli import run
from tiny_transformers import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

FILE = "pytorch_lora_weights.safetensors"
ATTENTION = ["to_q", "to_v", "to_out.0"]
UNET, SD3, FLUX = "UNet2DConditionModel", "SD3Transformer2DModel", "FluxTransformer2DModel"
PIPELINES = {UNET: "StableDiffusion", SD3: "StableDiffusion3", FLUX: "Flux"}
TARGETS = {"clip": ["q_proj", "out_proj"], "llama": ["q_proj", "v_proj"]}


def base(family):
    torch.manual_seed(0)
    if family == "llama":
        return tiny()
    if family == "clip":
        sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
        tokens = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 1}
        config = transformers.CLIPTextConfig(num_hidden_layers=2, **sizes, **tokens)
        return transformers.CLIPTextModel(config)
    return architectures.built(f"diffusers:{family}")[0]


def adapted(family, seed=1, name="default", config=None, **options):
    """With values such as training leaves, so that a lost tensor or scale shows."""
    model, targets = base(family), TARGETS.get(family, ATTENTION)
    options = {"r": 2, "lora_alpha": 7, "target_modules": targets} | options
    torch.manual_seed(seed)
    model.add_adapter(config or peft.LoraConfig(**options), name)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 10
    return model


def output(model, family, seed=0):
    torch.manual_seed(seed)
    if family in TARGETS:
        inputs = {"input_ids": torch.randint(2, 20, (2, 5))}
    else:
        inputs = architectures.DIFFUSERS[family][1]()
    device = next(model.parameters()).device
    return model(**{name: value.to(device) for name, value in inputs.items()})[0]


@torch.no_grad()
def assert_same_outputs(model, expected, family):
    assert_close(output(model.eval(), family), output(expected.eval(), family), "The output")


def pipeline(family, **components):
    kind = getattr(diffusers, f"{PIPELINES[family]}Pipeline")
    given = dict.fromkeys(inspect.signature(kind).parameters)
    given |= {"unet" if family == UNET else "transformer": base(family)} | components
    return kind(**given)


def by_pipeline(family, folder):
    (stock := pipeline(family)).load_lora_weights(folder)
    return stock.unet if family == UNET else stock.transformer


def by_model(family, folder):
    stock, prefix = base(family), {"prefix": "unet"} if family == UNET else {}
    stock.load_lora_adapter(folder, use_safetensors=True, **prefix)
    return stock


def twin_of(backend, family, seed=1, **settings):
    def loss(model, x, rank):
        return output(model, family, seed=int(x.abs().sum() * 1000)).square().mean()

    def sgd(model):
        return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)

    return Twin(backend, lambda: adapted(family, seed), sgd, loss=loss, **settings)


def exported(model, folder, **options):
    anyshard.export_adapter(model, folder, **options)
    anyshard.init().barrier()
    return folder


@every_backend
@on_ranks()
def test_stock_diffusers_gives_the_trained_outputs_and_training_goes_on(backend, tmp_path):
    for family in (UNET, SD3):
        twin = twin_of(backend, family)
        twin.backward(), twin.step()
        folder = exported(twin.model, tmp_path / family)
        assert [path.name for path in folder.iterdir()] == [FILE]
        for load in (by_pipeline, by_model):
            assert_same_outputs(load(family, folder), twin.plain, family)

        again = twin_of(backend, family, seed=2)
        assert anyshard.load_weights(again.model, folder) == ([], [])
        again.plain.load_state_dict(twin.plain.state_dict())
        again.backward(), again.step(), again.check()


OPTIONS = {
    "patterns": {"rank_pattern": {"to_v": 3}, "alpha_pattern": {"to_q": 1, "attn2.to_v": 20}},
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True},
    "bias": {"lora_bias": True, "target_modules": ["to_out.0"]},
    "convolutions": {"target_modules": ["conv1", "conv_shortcut", "proj_in"], "use_dora": True},
    "regex": {"target_modules": r"mid_block.*\.to_[kq]"},
    "named": {"name": "style"},
}


@pytest.mark.parametrize("case", OPTIONS)
def test_every_option_is_kept(case, tmp_path):
    anyshard.export_adapter(model := adapted(UNET, **OPTIONS[case]), tmp_path)
    for load in (by_pipeline, by_model):
        assert_same_outputs(load(UNET, tmp_path), model, UNET)
    anyshard.load_weights(again := adapted(UNET, 2, **OPTIONS[case] | {"name": "new"}), tmp_path)
    assert_same_outputs(again, model, UNET)


def test_lokr_is_for_diffusers_and_other_kinds_are_for_peft(tmp_path):
    def with_kind(kind, seed=1):
        return adapted(SD3, seed, config=kind(r=2, alpha=7, target_modules=ATTENTION))

    def by_peft(family, folder):
        return peft.PeftModel.from_pretrained(base(family), folder)

    for kind, load in ((peft.LoKrConfig, by_model), (peft.LoHaConfig, by_peft)):
        folder = anyshard.export_adapter(model := with_kind(kind), tmp_path / kind.__name__)
        assert_same_outputs(load(SD3, folder), model, SD3)
        anyshard.load_weights(again := with_kind(kind, 2), folder)
        assert_same_outputs(again, model, SD3)
        with pytest.raises(anyshard.CheckpointError, match="alpha=7"):
            anyshard.load_weights(adapted(SD3, config=kind(r=2, target_modules=ATTENTION)), folder)
    with pytest.raises(anyshard.UnsupportedError, match="only LoRA and LoKr"):
        anyshard.export_adapter({"transformer": model}, tmp_path)


def test_of_several_adapters_the_active_one_is_written(tmp_path):
    model = adapted(FLUX)
    second = peft.LoraConfig(r=3, lora_alpha=1, target_modules=["to_k"], init_lora_weights=False)
    model.add_adapter(second, "second")
    checkpointer = anyshard.Checkpointer(tmp_path / "run", {"model": model}, trainable_only=True)
    for step, name in enumerate(("second", "default")):
        model.set_adapter(name)
        folder = anyshard.export_adapter(model, tmp_path / name)
        assert_same_outputs(by_pipeline(FLUX, folder), model, FLUX)
        run("export", checkpointer.save(step), tmp_path / "offline")
        assert (tmp_path / "offline" / FILE).read_bytes() == (folder / FILE).read_bytes()
    model.set_adapters("second", 0.5)
    with pytest.warns(UserWarning, match="given a weight"):
        anyshard.export_adapter(model, tmp_path / "weighted")
    model.set_adapter(["default", "second"])
    with pytest.raises(anyshard.UnsupportedError, match="set_adapter"):
        anyshard.export_adapter(model, tmp_path / "both")


@pytest.mark.parametrize("options", [{"bias": "lora_only"}, {"modules_to_save": ["conv_out"]}, {}])
def test_whatever_else_trains_is_kept_with_a_warning(options, tmp_path):
    model = adapted(UNET, **options)
    model.conv_norm_out.weight.requires_grad_().data += 1
    with pytest.warns(UserWarning, match="load_lora_weights refuses or ignores"):
        anyshard.export_adapter(model, tmp_path)
    assert_same_outputs(by_model(UNET, tmp_path), model, UNET)
    anyshard.load_weights(again := adapted(UNET, 2, **options), tmp_path)
    assert_same_outputs(again, model, UNET)


@pytest.mark.parametrize("backend", SHARDED)
@on_ranks()
def test_a_pipeline_s_components_share_one_file(backend, tmp_path):
    expected = {"unet": adapted(UNET), "text_encoder": adapted("clip", lora_alpha=3)}
    for text_backend in ("ddp", "single"):
        models = {
            "unet": anyshard.wrap(adapted(UNET), backend),
            "text_encoder": anyshard.wrap(adapted("clip", lora_alpha=3), text_backend),
        }
        folder = exported(models, tmp_path / text_backend)
        (stock := pipeline(UNET, text_encoder=base("clip"))).load_lora_weights(folder)
        assert_same_outputs(stock.unet, expected["unet"], UNET)
        assert_same_outputs(stock.text_encoder, expected["text_encoder"], "clip")
    again = anyshard.wrap(adapted("clip", 2, lora_alpha=3), backend)
    assert anyshard.load_weights(again, folder) == ([], [])
    assert_same_outputs(again, expected["text_encoder"], "clip")


@pytest.mark.parametrize("option", ["use_dora", "use_rslora"])
def test_a_text_encoder_s_options_are_kept(option, tmp_path):
    options = {option: True, "alpha_pattern": {"q_proj": 1}, "rank_pattern": {"out_proj": 3}}
    anyshard.export_adapter({"text_encoder": (model := adapted("clip", **options))}, tmp_path)
    (stock := pipeline(UNET, text_encoder=base("clip"))).load_lora_weights(tmp_path)
    anyshard.load_weights(again := adapted("clip", 2, **options), tmp_path)
    for loaded in (stock.text_encoder, again):
        assert_same_outputs(loaded, model, "clip")


def test_components_that_look_alike_must_be_named(tmp_path):
    models = {"transformer": adapted(SD3), "transformer_2": adapted(SD3, 2)}
    anyshard.export_adapter(models, tmp_path)
    with pytest.raises(anyshard.CheckpointError, match="component='transformer'"):
        anyshard.load_weights(again := adapted(SD3, 3), tmp_path)
    for name, model in models.items():
        anyshard.load_weights(again, tmp_path, component=name)
        assert_same_outputs(again, model, SD3)
    with pytest.raises(anyshard.CheckpointError, match="no component 'unet'"):
        anyshard.load_weights(again, tmp_path, component="unet")
    with pytest.raises(anyshard.CheckpointError, match="add_adapter"):
        anyshard.load_weights(base(SD3), tmp_path)
    with pytest.warns(UserWarning, match="has adapters for 'transformer_2'"):
        anyshard.export_adapter(again, tmp_path)


@on_ranks()
def test_compiled_checkpointed_averaged_and_cast(tmp_path):
    twin = twin_of("fsdp2", SD3, checkpoint_activations=True)
    ema, start = anyshard.EMA(twin.model, 0.5), copy.deepcopy(twin.plain)
    twin.backward(), twin.step(), ema.update()
    for average, now in zip(start.parameters(), twin.plain.parameters(), strict=True):
        average.data.lerp_(now.data, 0.5)
    with ema.swapped():
        folder = exported(torch.compile(twin.model), tmp_path / "average")
    assert_same_outputs(by_pipeline(SD3, folder), start, SD3)

    model = adapted(SD3)
    model.transformer_blocks[0] = torch.compile(model.transformer_blocks[0])
    model = anyshard.wrap(model, "fsdp1", precision="bf16")
    expected = peft.get_peft_model_state_dict(adapted(SD3))
    for dtype in (None, torch.bfloat16):
        saved = safetensors.torch.load_file(
            exported(model, tmp_path / f"{dtype}", dtype=dtype) / FILE
        )
        assert_close(saved, {f"transformer.{k}": v.to(dtype) for k, v in expected.items()}, "It", 0)
    anyshard.load_weights(model, folder)


def stock_files(folder, **options):
    """As diffusers' training scripts write them, with configs or without, and as a model does."""
    unet, text = adapted(UNET, **options), adapted("clip", **options)
    layers, configs = {}, {}
    for name, model in (("unet", unet), ("text_encoder", text)):
        state = peft.get_peft_model_state_dict(model)
        layers[f"{name}_lora_layers"] = convert_state_dict_to_diffusers(state)
        configs[f"{name}_lora_adapter_metadata"] = model.peft_config["default"].to_dict()
    save = diffusers.StableDiffusionPipeline.save_lora_weights
    save(folder / "configs", **layers, **configs)
    save(folder / "bare", **layers, weight_name="my style.safetensors")
    save(folder / "bin", **layers, safe_serialization=False)
    unet.save_lora_adapter(folder / "model")
    return {UNET: unet, "clip": text}


@on_ranks()
def test_files_that_diffusers_wrote_load_into_shards(tmp_path):
    world = anyshard.init()
    with world.main_first():
        expected = stock_files(tmp_path / str(world.rank), lora_alpha=2)
    for name in ("configs", "bare", "bin", "model"):
        for family in (UNET,) if name == "model" else expected:
            model = anyshard.wrap(adapted(family, 2, lora_alpha=2), "fsdp2")
            assert anyshard.load_weights(model, tmp_path / "0" / name) == ([], [])
            assert_same_outputs(model, expected[family], family)


def test_another_scale_is_refused_and_the_same_in_other_words_is_not(tmp_path):
    model = stock_files(tmp_path)[UNET]
    checkpoint = anyshard.Checkpointer(tmp_path / "run", {"model": model}).save(1)
    for path in (tmp_path / "configs", tmp_path / "model", checkpoint):
        for change in ({"lora_alpha": 8}, {"use_rslora": True}, {"alpha_pattern": {"to_q": 1}}):
            with pytest.raises(anyshard.CheckpointError, match=f"saved with {next(iter(change))}"):
                anyshard.load_weights(adapted(UNET, 2, **change), path, strict=False)
        again = adapted(UNET, 2, lora_alpha=1, alpha_pattern=dict.fromkeys(ATTENTION, 7))
        anyshard.load_weights(again, path)
        assert_same_outputs(again, model, UNET)
    with pytest.raises(anyshard.CheckpointError, match="each alpha to equal its rank"):
        anyshard.load_weights(adapted(UNET, 2), tmp_path / "bare")
    with pytest.raises(anyshard.CheckpointError, match="has shape"):
        anyshard.load_weights(adapted(UNET, 2, r=3), tmp_path / "configs")
    state = safetensors.torch.load_file(tmp_path / "model" / FILE)
    state[next(iter(state)).replace("lora_A.weight", "alpha")] = torch.tensor(7.0)
    safetensors.torch.save_file(state, file := tmp_path / "alphas.safetensors")
    with pytest.raises(anyshard.CheckpointError, match="alphas as tensors"):
        anyshard.load_weights(adapted(UNET, 2, lora_alpha=2), file, strict=False)


def test_an_export_replaces_the_last_and_names_its_rivals(tmp_path):
    anyshard.export_adapter(adapted(SD3, r=3), tmp_path)
    with warnings.catch_warnings(action="error"):
        anyshard.export_adapter(model := adapted(SD3, 2), tmp_path)
    assert_same_outputs(by_pipeline(SD3, tmp_path), model, SD3)
    model.save_lora_adapter(tmp_path, safe_serialization=False)
    with pytest.warns(UserWarning, match="also has the adapter 'pytorch_lora_weights.bin'"):
        anyshard.export_adapter(model, tmp_path)


def test_include_still_gives_the_model_s_own_keys(tmp_path):
    with pytest.warns(UserWarning, match="no rank or alpha"):
        anyshard.export_adapter(model := adapted(SD3), tmp_path, include="lora_")
    saved = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    assert saved.keys() == {key for key in model.state_dict() if "lora_" in key}
    anyshard.load_weights(again := adapted(SD3, 2), tmp_path)
    assert_same_outputs(again, model, SD3)


def test_get_peft_model_and_add_adapter_read_each_other_s_files(tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=7, target_modules=ATTENTION)
    around, model = peft.get_peft_model(base(SD3), config), adapted(SD3)
    anyshard.load_weights(around, anyshard.export_adapter(model, tmp_path / "added"))
    folder = anyshard.export_adapter({"transformer": around}, tmp_path / "pipeline")
    assert_same_outputs(by_pipeline(SD3, folder), model, SD3)
    folder = anyshard.export_adapter(around, tmp_path / "peft")
    anyshard.load_weights(again := adapted(SD3, 2), folder)
    assert_same_outputs(again, model, SD3)


@pytest.mark.parametrize("backend", SHARDED)
@on_ranks()
def test_a_transformers_model_gets_peft_s_files(backend, tmp_path):
    options = {"modules_to_save": ["norm"], "name": "mine"}
    expected = adapted("llama", **options)
    folder = exported(anyshard.wrap(adapted("llama", **options), backend), tmp_path)
    assert json.loads((folder / "adapter_config.json").read_text())["lora_alpha"] == 7
    (stock := base("llama")).load_adapter(str(folder))
    again = anyshard.wrap(adapted("llama", 2, **options), backend)
    assert anyshard.load_weights(again, folder) == ([], [])
    for model in (stock, peft.PeftModel.from_pretrained(base("llama"), folder), again):
        assert_same_outputs(model, expected, "llama")
    with pytest.raises(anyshard.CheckpointError, match="lora_alpha"):
        anyshard.load_weights(adapted("llama", lora_alpha=8, **options), folder)


@pytest.mark.parametrize("family", [UNET, "llama"])
@on_ranks()
def test_merging_and_loading_the_base_under_an_adapter(family, tmp_path):
    model, kind = anyshard.wrap(adapted(family), "zero3"), type(base(family))
    anyshard.export(model, tmp_path / "merged", merge=True)
    anyshard.export(anyshard.wrap(built(lambda: base(family)), "ddp"), tmp_path / "base")
    folder = exported(model, tmp_path / "adapter")
    assert_same_outputs(kind.from_pretrained(tmp_path / "merged"), adapted(family), family)

    with torch.device("meta"):
        blank = adapted(family)
    again = anyshard.wrap(blank, "fsdp2", weights=tmp_path / "base")
    assert_same_outputs(again, base(family), family)
    anyshard.load_weights(again, folder)
    assert_same_outputs(again, adapted(family), family)
