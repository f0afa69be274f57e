"""Hugging Face architectures, built tiny from their configs."""

import peft
import torch
import transformers

import anyshard

VOCABULARY = 37
_DECODER = {
    "hidden_size": 16,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
FAMILIES = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "gpt2": {
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 2,
        "n_positions": 32,
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
    },
    "mixtral": _DECODER
    | {"intermediate_size": 24, "num_local_experts": 4, "num_experts_per_tok": 1},
    "qwen3": _DECODER | {"head_dim": 4},
    "gpt_neox": _DECODER | {"num_attention_heads": 2},
    "bert": _DECODER | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
    "t5": {
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 22,
        "num_layers": 2,
        "num_heads": 2,
        "dropout_rate": 0,
        "decoder_start_token_id": 0,
    },
}
_HEADS = {"bert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}


def auto_class(family):
    return getattr(transformers, _HEADS.get(family, "AutoModelForCausalLM"))


def tiny(family="llama", **changes):
    special = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **special | FAMILIES[family] | changes)
    return auto_class(family).from_config(config).train()


def with_lora(model, **options):
    options = {"r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(
        model, peft.LoraConfig(fan_in_fan_out=model.config.model_type == "gpt2", **options)
    )


def tokens_of(x):
    return (torch.cat([x, x.flip(1) * 3], dim=1).abs() * 97).long() % (VOCABULARY - 1) + 1


def language_loss(model, x, rank):
    return model(input_ids=tokens_of(x), labels=tokens_of(x)).loss


def prompt():
    return torch.tensor([[5, 9, 2]], device=anyshard.init().device)
