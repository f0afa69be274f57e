"""What goes into an export's folder besides weights, and what it finds there."""

import base64
import importlib
import json
import textwrap

import diffusers
import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import anyshard
import architectures
from anyshard._checkpoint import contents as checkpoint_contents
from anyshard._checkpoint import objects
from anyshard._shards import quantized
from anyshard._storage.disk import Disk
from anyshard._weights import descriptions
from anyshard._weights.generation_settings import adopt_generation_settings
from anyshard.testing.conformance.harness import on_ranks
from anyshard.testing.conformance.twin import assert_close, built
from test_cli import run
from test_export_architectures import assert_same_folder, contents, saved
from test_transformers import reloaded, same_logits
from tiny_transformers import tiny, with_lora


def offline(model, folder, *options, code=0):
    checkpoint = anyshard.Checkpointer(folder / "run", {"model": model}).save(1)
    output = run("export", checkpoint, folder / "offline", *options, code=code)
    return output if code else folder / "offline"


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=words, unk_token="?")
    made.chat_template = {"default": "{{ messages }}", "tools": "{{ tools }}"}
    return made


def processor():
    return transformers.WhisperProcessor(
        transformers.WhisperFeatureExtractor(), transformers.WhisperTokenizer()
    )


@pytest.mark.parametrize("make", [tokenizer, processor])
@on_ranks()
def test_a_tokenizer_or_a_processor_goes_along(make, tmp_path):
    theirs = saved(built(tiny), tmp_path / f"rank {anyshard.init().rank}")
    make().save_pretrained(theirs)
    model = anyshard.wrap(built(tiny), "fsdp2")
    for _ in range(2):
        assert_same_folder(anyshard.export(model, tmp_path / "ours", tokenizer=make()), theirs)
    with pytest.raises(anyshard.ConfigError, match="tokenizer must be"):
        anyshard.export(model, tmp_path / "other", tokenizer="gpt2")


@on_ranks()
def test_a_part_of_a_model_is_exported_as_its_own_class(tmp_path):
    def build():
        return nn.ModuleDict({"vae": architectures.built("diffusers:VQModel")[0], "text": tiny()})

    model, plain = anyshard.wrap(built(build), "fsdp1"), built(build)
    for path in ("vae", "text", "text.model"):
        theirs = saved(plain.get_submodule(path), tmp_path / f"{anyshard.init().rank}" / path)
        assert_same_folder(anyshard.export(model.get_submodule(path), tmp_path / path), theirs)


def test_the_model_is_left_as_it_is(tmp_path):
    model = tiny("mixtral")
    before = model.config.to_dict(), model.generation_config.to_dict(), set(vars(model))
    anyshard.export(model, tmp_path, dtype="bf16")
    assert before == (model.config.to_dict(), model.generation_config.to_dict(), set(vars(model)))


def test_names_are_those_of_the_files_that_the_model_came_from(tmp_path):
    model = tiny("bert")
    state = {
        k.replace("LayerNorm.weight", "LayerNorm.gamma"): t for k, t in model.state_dict().items()
    }
    model.save_pretrained(tmp_path / "old", state_dict={k: t.clone() for k, t in state.items()})
    model = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "old")
    theirs = saved(model, tmp_path / "theirs")
    assert any(key.endswith(".gamma") for key in load_file(theirs / "model.safetensors"))
    assert_same_folder(anyshard.export(model, tmp_path / "ours"), theirs)
    assert_same_folder(offline(model, tmp_path), theirs)


def test_include_picks_by_the_models_own_keys(tmp_path):
    model, pattern = tiny("mixtral"), r"layers\.1\.mlp\.experts\.gate_up|lm_head"
    whole = load_file(saved(model, tmp_path / "theirs") / "model.safetensors")
    ours = anyshard.export(model, tmp_path / "ours", include=pattern, dtype="fp16")
    experts = "model.layers.1.block_sparse_moe.experts"
    keys = ["lm_head.weight", *(f"{experts}.{n}.w{w}.weight" for n in range(4) for w in (1, 3))]
    expected = {key: whole[key].half() for key in keys}
    assert_close(load_file(ours / "model.safetensors"), expected, "The part", tolerance=0)
    assert_same_folder(offline(model, tmp_path, "--include", pattern, "--dtype", "fp16"), ours)


def test_keys_that_are_ignored_on_save_stay_out(tmp_path):
    model = tiny()
    model._keys_to_ignore_on_save = {"model.norm.weight"}
    theirs = saved(model, tmp_path / "theirs")
    assert "model.norm.weight" not in load_file(theirs / "model.safetensors")
    assert_same_folder(anyshard.export(model, tmp_path / "ours"), theirs)
    assert_same_folder(offline(model, tmp_path), theirs)


def test_a_tie_that_the_config_denies_is_written_twice(world, tmp_path):
    model = tiny(tie_word_embeddings=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    same_logits(reloaded("llama", anyshard.export(model, tmp_path)), model)


def test_settings_that_the_library_refuses_to_save_cost_no_weights(world, tmp_path):
    model = tiny()
    model.generation_config.temperature = 0.5
    with pytest.raises(ValueError, match="temperature"):
        saved(model, tmp_path / "theirs")
    with pytest.warns(UserWarning, match="configs are written as they are"):
        again = reloaded("llama", anyshard.export(model, tmp_path / "ours"))
    same_logits(again, model)
    assert again.generation_config.temperature == 0.5
    assert_same_folder(offline(model, tmp_path), tmp_path / "ours")


CUSTOM = {
    "__init__.py": "",
    "settings.py": """
        import transformers

        class OwnConfig(transformers.PretrainedConfig):
            model_type = "own"
    """,
    "layers.py": """
        import torch, transformers
        from .settings import OwnConfig

        class Own(transformers.PreTrainedModel):
            config_class = OwnConfig

            def __init__(self, config):
                super().__init__(config)
                self.layer = torch.nn.Linear(4, 4)
                self.post_init()

            def save_pretrained(self, folder, **options):
                super().save_pretrained(folder, **options)
                with open(f"{folder}/notes.txt", "w") as file:
                    file.write(str(self.layer.weight.shape))

        OwnConfig.register_for_auto_class()
        Own.register_for_auto_class("AutoModel")
    """,
}


@on_ranks()
def test_custom_code_goes_along(tmp_path):
    mine = tmp_path / f"rank {anyshard.init().rank}"
    (mine / "own_model").mkdir(parents=True)
    for name, text in CUSTOM.items():
        (mine / "own_model" / name).write_text(textwrap.dedent(text))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(mine)
        layers = importlib.import_module("own_model.layers")
    model = built(lambda: layers.Own(layers.OwnConfig()))
    theirs = saved(model, mine / "theirs")
    assert {"layers.py", "settings.py", "notes.txt"} < contents(theirs).keys()
    assert_same_folder(anyshard.export(anyshard.wrap(model, "fsdp2"), tmp_path / "ours"), theirs)


@pytest.mark.parametrize("before, after", [("1GB", "9KB"), ("9KB", "1GB"), ("9KB", "20KB")])
def test_over_its_old_folder_a_diffusers_model_loads_as_trained(before, after, tmp_path):
    model, _ = architectures.built("diffusers:AutoencoderKL")
    model.save_pretrained(tmp_path, max_shard_size=before)
    model.save_pretrained(tmp_path, variant="fp16")
    model.save_pretrained(tmp_path, safe_serialization=False)
    (tmp_path / "README.md").write_text("Mine")
    others = {
        n: c for n, c in contents(tmp_path).items() if n.endswith((".bin", ".md", "16.safetensors"))
    }
    anyshard.export(nn.Linear(2, 2), tmp_path / "earlier")
    (tmp_path / "earlier" / "model.safetensors").rename(tmp_path / "model.safetensors")
    for parameter in model.parameters():
        parameter.data += 1
    with pytest.warns(UserWarning, match="also has the weights .*bin.*fp16"):
        anyshard.export(model, tmp_path, max_shard_size=after)
    again = diffusers.AutoencoderKL.from_pretrained(tmp_path)
    assert_close(again.state_dict(), model.state_dict(), "The model", tolerance=0)
    assert len(others) == 3 and others.items() <= contents(tmp_path).items()
    assert not (tmp_path / "model.safetensors").exists()


class Stateful(nn.Linear):
    def __init__(self, state):
        super().__init__(4, 4)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


STATES = [torch.tensor([1 / 3, 2.0]), {"calls": 7, "scale": torch.ones(2)}, None]


def stateful():
    return nn.Sequential(*map(Stateful, STATES), nn.Linear(4, 4))


def extra_state(file):
    with safe_open(file, "pt") as opened:
        text = opened.metadata().get("anyshard.extra_state")
    return text and objects.decode(base64.b64decode(text))


def require_states(folder, prefix=""):
    first, *others = sorted(folder.glob("*.safetensors"))
    tensors = {key: t for file in (first, *others) for key, t in load_file(file).items()}
    assert torch.equal(tensors[f"{prefix}0._extra_state"], STATES[0])
    found = extra_state(first)
    assert torch.equal(found[f"{prefix}1._extra_state"].pop("scale"), torch.ones(2))
    assert found == {f"{prefix}1._extra_state": {"calls": 7}, f"{prefix}2._extra_state": None}
    assert not any(map(extra_state, others))


@on_ranks()
def test_extra_state_is_kept(tmp_path):
    model, mine = anyshard.wrap(built(stateful), "fsdp2"), tmp_path / f"{anyshard.init().rank}"
    require_states(anyshard.export(model, tmp_path / "out", dtype="bf16", max_shard_size=50))
    checkpoint = anyshard.Checkpointer(tmp_path / "run", {"model": model}).save(1)
    run("export", checkpoint, mine, "--dtype", "bf16", "--max-shard-size", 50)
    assert_same_folder(mine, tmp_path / "out")
    fresh = nn.Sequential(*(Stateful("unset") for _ in STATES), nn.Linear(4, 4))
    anyshard.load_weights(fresh, tmp_path / "out")
    assert torch.equal(fresh[0].state, STATES[0])
    assert (fresh[1].state["calls"], fresh[2].state) == (7, None)
    require_states(anyshard.export_adapter(model, tmp_path / "part", include="^[012]"))

    model.get_submodule("1").state = object()
    with pytest.raises(anyshard.CheckpointError, match=r"1._extra_state.* only pickle"):
        anyshard.export(model, tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


def test_extra_state_goes_with_an_adapter_and_into_a_merge(tmp_path):
    model = peft.get_peft_model(stateful(), peft.LoraConfig(r=2, target_modules=["3"]))
    require_states(anyshard.export_adapter(model, tmp_path / "adapter"), "base_model.model.")
    assert_same_folder(offline(model, tmp_path), tmp_path / "adapter")
    model.base_model.model[1].state = None
    anyshard.load_weights(model, tmp_path / "adapter")
    assert model.base_model.model[1].state["calls"] == 7
    config = peft.LoraConfig(r=2, target_modules=["1"], modules_to_save=["0"])
    model = peft.get_peft_model(stateful(), config)
    require_states(anyshard.export(model, tmp_path / "merged", merge=True))

    model.base_model.model[0].modules_to_save["default"].state = torch.tensor([5.0, 6.0])
    folder = anyshard.export_adapter(model, tmp_path / "saved")
    stock = peft.PeftModel.from_pretrained(stateful(), folder)
    assert stock.base_model.model[0].modules_to_save["default"].state.tolist() == [5, 6]
    assert_same_folder(offline(model, tmp_path / "second"), folder)


def stage_of(model, index):
    del model.model.layers[1 - index]
    model.model.layers = nn.ModuleDict({str(index): model.model.layers[0]})
    if index:
        model.model.embed_tokens = None
    else:
        model.model.norm = model.lm_head = None
    return model


@on_ranks(4)
def test_pipeline_stages_make_one_folder(tmp_path):
    world = anyshard.init(pipeline=2)
    theirs = saved(built(lambda: tiny("mixtral")), tmp_path / f"{world.rank}", max_shard_size="9KB")
    model = anyshard.wrap(stage_of(built(lambda: tiny("mixtral")), world.pipeline.rank), "fsdp2")
    assert_same_folder(anyshard.export(model, tmp_path / "ours", max_shard_size="9KB"), theirs)
    part = anyshard.export_adapter(model, tmp_path / "part", include="lm_head")
    assert list(load_file(part / "adapter_model.safetensors")) == ["lm_head.weight"]
    with pytest.raises(anyshard.UnsupportedError, match="a pipeline stage has only some"):
        anyshard.export(model, tmp_path / "merged", merge=True)

    checkpoint = anyshard.Checkpointer(tmp_path / "run", {"model": model}).save(1)
    run("export", checkpoint, mine := tmp_path / f"offline {world.rank}")
    same_logits(reloaded("mixtral", mine), built(lambda: tiny("mixtral")))


def test_a_quantized_base_keeps_its_parts_bit_for_bit(world, tmp_path):
    from torchao import quantization

    model = tiny()
    quantization.quantize_(model.model.layers, quantization.Int8WeightOnlyConfig())
    parts = quantized.flattened(model.model.layers[0].mlp.up_proj.weight)
    model = anyshard.wrap(model, "ddp")
    half = load_file(anyshard.export(model, tmp_path / "half", dtype="bf16") / "model.safetensors")
    for part, tensor in parts.items():
        assert torch.equal(half[f"model.layers.0.mlp.up_proj.weight{part}"], tensor)
    assert ".scale" in parts and half["model.norm.weight"].dtype == torch.bfloat16
    assert_same_folder(offline(model, tmp_path, "--dtype", "bf16"), tmp_path / "half")


def describing(monkeypatch, change):
    def described(view):
        change(entry := descriptions.describe_exports(view))
        return entry

    monkeypatch.setattr(checkpoint_contents, "describe_exports", described)


def test_a_checkpoints_text_chooses_no_operation_and_no_path(tmp_path, monkeypatch):
    def other_operation(entry):
        ((key, text),) = entry["recipes"].items()
        entry["recipes"][key] = text.replace("split.Tensor", "from_file.default")

    describing(monkeypatch, other_operation)
    assert "from_file.default" in offline(tiny("mixtral"), tmp_path / "first", code=1)
    assert not (tmp_path / "first" / "offline").exists()
    describing(monkeypatch, lambda entry: entry.update(stem="../up", files={"../up.py": ""}))
    assert list(contents(offline(tiny(), tmp_path / "second"))) == ["model.safetensors"]
    assert sorted(path.name for path in (tmp_path / "second").iterdir()) == ["offline", "run"]


def test_a_released_checkpoint_of_a_diffusers_model_exports_as_one(tmp_path, monkeypatch):
    model, _ = architectures.built("diffusers:AutoencoderKL")

    def as_released(entry):
        keys = entry["keys"]
        entry.clear()
        entry.update(stem="model", keys=keys, files={"config.json": json.dumps(model.config)})

    describing(monkeypatch, as_released)
    again = diffusers.AutoencoderKL.from_pretrained(offline(model, tmp_path))
    assert_close(again.state_dict(), model.state_dict(), "The model", tolerance=0)


def test_rules_that_fail_cost_neither_a_save_nor_an_export(world, tmp_path):
    model = tiny("mixtral")
    model._weight_conversions = [None]
    with pytest.warns(UserWarning, match="as they are in memory"):
        same_logits(reloaded("mixtral", anyshard.export(model, tmp_path / "ours")), model)
    with pytest.warns(UserWarning, match="as they were in memory"):
        assert_same_folder(offline(model, tmp_path), tmp_path / "ours")


def published(folder):
    model = tiny(eos_token_id=2)
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=[2, 7], pad_token_id=4, do_sample=True, temperature=0.6, top_p=0.9
    )
    return saved(model, folder)


def blank(folder, **changes):
    config = transformers.AutoConfig.from_pretrained(folder, **changes)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def test_generation_settings_that_the_user_set_stay(tmp_path):
    model = with_lora(blank(published(tmp_path), pad_token_id=9))
    model.generation_config.temperature = 1.5
    adopt_generation_settings(model, Disk(tmp_path))
    settings = model.get_base_model().generation_config
    assert (settings.temperature, settings.pad_token_id) == (1.5, 9)
    assert (settings.eos_token_id, settings.top_p) == ([2, 7], 0.9)


def test_a_default_of_the_configs_class_is_not_the_users_setting(tmp_path):
    config = json.loads((published(tmp_path) / "config.json").read_text())
    del config["eos_token_id"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    adopt_generation_settings(model := blank(tmp_path), Disk(tmp_path))
    assert (model.config.eos_token_id, model.generation_config.eos_token_id) == (2, [2, 7])


def test_a_checkpoint_has_generation_settings_too(tmp_path):
    first = reloaded("llama", published(tmp_path / "base"))
    anyshard.Checkpointer(tmp_path / "run", {"model": first}).save(1)
    adopt_generation_settings(model := blank(tmp_path / "base"), Disk(tmp_path / "run"))
    assert model.generation_config == first.generation_config


@pytest.mark.filterwarnings("ignore:.* is passed over")
@pytest.mark.parametrize("text", [None, "{"])
def test_an_older_folder_has_generation_settings_in_its_config(text, tmp_path):
    file = published(tmp_path) / "generation_config.json"
    file.write_text(text) if text else file.unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_beams": 3}))
    adopt_generation_settings(model := blank(tmp_path), Disk(tmp_path))
    assert model.generation_config == reloaded("llama", tmp_path).generation_config
    assert model.generation_config.num_beams == 3


@on_ranks()
def test_a_meta_model_keeps_its_folders_generation_settings(tmp_path):
    if anyshard.init().is_main:
        published(tmp_path / "base")
    anyshard.init().barrier()
    model = anyshard.wrap(blank(tmp_path / "base"), "fsdp2", weights=tmp_path / "base")
    theirs = saved(reloaded("llama", tmp_path / "base"), tmp_path / f"{anyshard.init().rank}")
    assert_same_folder(anyshard.export(model, tmp_path / "ours"), theirs)
    assert reloaded("llama", tmp_path / "ours").generation_config.eos_token_id == [2, 7]
