import functools
import json

import peft
import pytest
import torch
from safetensors.torch import load_file

import anyshard
from anyshard.testing.conformance.harness import on_ranks
from anyshard.testing.conformance.twin import Twin, assert_close, built
from backend_names import SHARDED, every_backend
from tiny_transformers import auto_class, language_loss, prompt, tiny, with_lora


def generated(model, count):
    output = model.generate(
        input_ids=prompt(),
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits)


def same_logits(model, expected):
    with torch.no_grad():
        assert_close(
            model.to(prompt().device)(input_ids=prompt(), labels=prompt()).logits,
            expected(input_ids=prompt(), labels=prompt()).logits,
            "logits",
        )


def reloaded(family, folder):
    model, report = auto_class(family).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@every_backend
@on_ranks()
def test_llama_and_gpt2_train_generate_and_export(backend, tmp_path):
    for family in ("llama", "gpt2"):
        twin = Twin(backend, lambda family=family: tiny(family), loss=language_loss)
        twin.train()
        with twin.facade.summon_full_parameters() as plain:
            count = 2 + 5 * twin.world.rank
            assert_close(generated(plain, count), generated(twin.plain, count), "generate")
        twin.train(1)
        anyshard.export(
            twin.model, tmp_path / family, max_shard_size="4KB" if family == "gpt2" else "1GB"
        )
        same_logits(reloaded(family, tmp_path / family), twin.plain)


@every_backend
@on_ranks()
def test_lora_trains_merges_and_exports_what_peft_loads(backend, tmp_path):
    for family, saved in (("llama", ["norm"]), ("gpt2", ["ln_f"])):
        twin = Twin(
            backend,
            lambda f=family, s=saved: with_lora(tiny(f), modules_to_save=s),
            loss=language_loss,
        )
        twin.train(3)
        folder = anyshard.export_adapter(twin.model, tmp_path / family)
        stock = peft.PeftModel.from_pretrained(built(lambda f=family: tiny(f)), folder)
        assert all(p.any() for name, p in stock.named_parameters() if "lora_B" in name)
        same_logits(stock, twin.plain)

        for writeback in (False, True):
            with twin.facade.summon_full_parameters(writeback=writeback) as plain:
                plain.merge_adapter()
                twin.plain.merge_adapter()
                assert_close(dict(twin.facade.full_tensors()), twin.plain.state_dict(), "merged")
                assert_close(generated(plain, 3), generated(twin.plain, 3), "generate")
                plain.unmerge_adapter()
                twin.plain.unmerge_adapter()
            twin.train(1)

        anyshard.load_weights(twin.model, folder)
        same_logits(twin.model, stock)


@pytest.mark.parametrize("backend", SHARDED)
@on_ranks()
def test_other_families_and_their_own_checkpointing(backend, tmp_path):
    def checkpointed(reentrant):
        model = tiny(use_cache=False)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    for family in ("mixtral", "bert", "t5"):
        twin = Twin(backend, lambda family=family: tiny(family), loss=language_loss)
        twin.train(1)
        anyshard.export(twin.model, tmp_path / family)
        same_logits(reloaded(family, tmp_path / family), twin.plain)
    for reentrant in (False, True):
        Twin(backend, lambda r=reentrant: checkpointed(r), loss=language_loss).train()
    twin = Twin(backend, tiny, loss=language_loss, checkpoint_activations=True, methods="generate")
    twin.train()
    assert_close(generated(twin.model.eval(), 3), generated(twin.plain, 3), "generate")
    twin.model.train()
    twin.train(1)
    Twin(backend, lambda: with_lora(tiny().bfloat16()), loss=language_loss, precision="bf16").train(
        tolerance=0.03
    )


@pytest.mark.parametrize("backend", ["ddp", *SHARDED])
@on_ranks()
def test_a_meta_llama_loads_a_hub_folder_with_and_without_lora(backend, tmp_path):
    expected = built(tiny)
    anyshard.export(anyshard.wrap(built(tiny), "ddp"), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [
        "LlamaForCausalLM"
    ]
    for adapt in (lambda model: model, with_lora):
        with torch.device("meta"):
            blank = tiny()
        model = anyshard.wrap(adapt(blank), backend, weights=tmp_path)
        same_logits(model, expected)
    state = anyshard.get_facade(model).state_dict(include="lora_A")
    assert all(value.any() for value in state.values())


@pytest.mark.parametrize("backend", SHARDED)
@on_ranks()
def test_files_that_transformers_converts_as_it_loads(backend, tmp_path):
    # The Hub's files have Mixtral's experts apart, and another name for this model's head.
    for family, changes in (("mixtral", {"num_local_experts": 11}), ("gpt_neox", {})):
        build = functools.partial(tiny, family, **changes)
        expected, folder = built(build), tmp_path / family
        with anyshard.init().main_first():
            if anyshard.init().is_main:
                expected.save_pretrained(folder)
        assert load_file(folder / "model.safetensors").keys() != expected.state_dict().keys()
        with torch.device("meta"):
            blank = build()
        same_logits(anyshard.wrap(blank, backend, weights=folder), expected)
        adapted = with_lora(built(build, seed=1), target_modules=["q_proj", "query_key_value"])
        model = anyshard.wrap(adapted, backend)
        anyshard.load_weights(model, folder)
        same_logits(model, expected)


@on_ranks()
def test_activation_checkpointing_keeps_a_filled_cache():
    def loss(model, x, rank):
        with torch.no_grad():
            cache = model(input_ids=prompt(), use_cache=True).past_key_values
        return model(input_ids=prompt(), labels=prompt(), past_key_values=cache).loss

    Twin("fsdp2", tiny, loss=loss, checkpoint_activations=True).train()


@on_ranks()
@every_backend
def test_trainers_find_the_weights_to_decay(backend):
    from transformers.trainer_pt_utils import get_parameter_names

    def names(model):
        return get_parameter_names(model, [torch.nn.LayerNorm], ["bias", "norm"])

    expected = names(tiny())
    assert len(expected) > 10 and names(anyshard.wrap(tiny(), backend)) == expected
