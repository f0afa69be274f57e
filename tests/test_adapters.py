"""PEFT models beyond plain LoRA: merged, resized, switched, and loaded from a base."""

import copy
import json

import peft
import pytest
import torch
import transformers

import anyshard
from anyshard.testing.conformance.harness import on_ranks
from anyshard.testing.conformance.twin import built
from backend_names import every_backend
from test_cli import run
from test_transformers import reloaded, same_logits
from tiny_transformers import VOCABULARY, tiny, with_lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def adapted():
    return with_lora(tiny(), init_lora_weights=False)


@every_backend
@on_ranks()
def test_a_copy_can_be_merged_and_the_model_itself_cannot(backend, tmp_path):
    model, expected = anyshard.wrap(built(adapted), backend), built(adapted)
    with anyshard.get_facade(model).summon_full_parameters() as plain:
        anyshard.export(copy.deepcopy(plain).merge_and_unload(), tmp_path)
        same_logits(reloaded("llama", tmp_path), expected)
        with pytest.raises(anyshard.StateError, match="has changed at"):
            anyshard.export(plain.merge_and_unload(), tmp_path)


@pytest.mark.parametrize("targets", [["q_proj"], ["embed_tokens", "lm_head"]])
@on_ranks()
def test_resized_embeddings_go_with_the_adapter(targets, tmp_path):
    with anyshard.init().main_first():
        if anyshard.init().is_main:
            tiny(tie_word_embeddings=False).save_pretrained(tmp_path / "base")

    def resized():
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        base.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
        return base

    def build():
        return with_lora(resized(), target_modules=targets, task_type=None)

    anyshard.export_adapter(anyshard.wrap(built(build), "fsdp2"), tmp_path / "out")
    same_logits(peft.PeftModel.from_pretrained(built(resized, 1), tmp_path / "out"), built(build))
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert config["auto_mapping"]["base_model_class"] == "LlamaForCausalLM"


def test_a_checkpoint_knows_its_active_adapter_and_scaling(tmp_path):
    model = adapted()
    model.add_adapter("second", peft.LoraConfig(r=3, target_modules=["q_proj"]))
    checkpointer = anyshard.Checkpointer(tmp_path / "two", {"model": model})
    checkpointer.save(1), model.set_adapter("second")
    run("export", checkpointer.save(2), tmp_path / "out")
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["r"] == 3
    folder = anyshard.Checkpointer(tmp_path / "one", {"model": adapted()}).save(1)
    with pytest.raises(anyshard.CheckpointError, match="lora_alpha"):
        anyshard.load_weights(with_lora(tiny(), lora_alpha=32), folder)


def test_base_weights_reach_a_trained_copy_of_a_tied_head(tmp_path):
    (base := tiny()).save_pretrained(tmp_path)
    anyshard.load_weights(model := with_lora(tiny(), modules_to_save=["lm_head"]), tmp_path)
    assert torch.equal(model.lm_head.modules_to_save["default"].weight, base.lm_head.weight)


@pytest.mark.parametrize("option", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_an_adapter_made_from_other_base_weights_is_refused(option, tmp_path):
    tiny().save_pretrained(tmp_path)
    with pytest.raises(anyshard.CheckpointError, match="Load the base first"):
        anyshard.load_weights(with_lora(tiny(), **option), tmp_path)


@on_ranks()
def test_a_new_head_replaces_the_one_in_the_file(tmp_path):
    source = built(lambda: tiny(tie_word_embeddings=False))
    anyshard.export(source, tmp_path)
    anyshard.init().barrier()
    with torch.device("meta"):
        blank = transformers.LlamaForSequenceClassification(source.config)
    blank.score = torch.nn.Linear(16, 2, bias=False)
    with pytest.warns(UserWarning, match="no use for 'lm_head.weight'"):
        state = anyshard.wrap(blank, "fsdp2", weights=tmp_path).state_dict()
    assert torch.equal(state["model.embed_tokens.weight"], source.model.embed_tokens.weight)
