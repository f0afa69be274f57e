"""Plain torch habits as transformers, PEFT and diffusers have them."""

import copy

import diffusers
import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyshard
from anyshard.testing.conformance import test_forward as cases
from anyshard.testing.conformance.harness import on_ranks, right_or_refused, two_and_three
from anyshard.testing.conformance.twin import Net, Twin, assert_close, batch
from backend_names import every_backend
from tiny_transformers import auto_class, language_loss, prompt, tiny, tokens_of, with_lora


def logits(model):
    with torch.no_grad():
        return model(input_ids=prompt()).logits


@every_backend
@two_and_three
@on_ranks()
def test_save_pretrained_writes_the_masters(backend, ranks, tmp_path):
    twin = Twin(backend, tiny, precision="bf16")
    assert twin.model.num_parameters() == twin.plain.num_parameters()
    twin.model.save_pretrained(tmp_path / "all")
    dist.barrier()
    saved = auto_class("llama").from_pretrained(tmp_path / "all")
    assert_close(saved.state_dict(), twin.plain.state_dict(), "The saved weights", 0)
    anyshard.init(timeout=0.2)
    if twin.world.is_main:
        with right_or_refused(anyshard.CollectiveError):
            twin.model.save_pretrained(tmp_path / "alone")
            saved = auto_class("llama").from_pretrained(tmp_path / "alone")
            assert_close(saved.state_dict(), twin.plain.state_dict(), "The saved weights", 0)
    dist.barrier()


@every_backend
@on_ranks()
def test_resizing_the_vocabulary_is_refused(backend):
    twin = Twin(backend, tiny, loss=language_loss)
    with pytest.raises(anyshard.UnsupportedError, match="before wrap"):
        twin.model.resize_token_embeddings(41)
    twin.train(1)


def chunked_loss(model, x, rank):
    tokens = tokens_of(x)
    hidden = model.model(input_ids=tokens).last_hidden_state
    pairs = zip(hidden.flatten(0, 1).chunk(4), tokens.flatten().chunk(4), strict=True)
    weight = model.lm_head.weight
    return sum(nn.functional.cross_entropy(h @ weight.T, labels) for h, labels in pairs)


@every_backend
@two_and_three
@on_ranks()
def test_a_chunked_loss_reads_the_tied_head(backend, ranks):
    twin = Twin(backend, tiny, loss=chunked_loss)
    for _ in range(2):
        with torch.no_grad():
            assert_close(*(chunked_loss(model, batch(0), 0) for model in twin), "The loss")
        logits(twin.model)
        twin.train(1)


@every_backend
@two_and_three
@on_ranks()
def test_the_routers_loss_may_be_taken_alone(backend, ranks):
    def loss(model, x, rank):
        return model(input_ids=tokens_of(x), output_router_logits=True).aux_loss

    Twin(backend, lambda: tiny("mixtral"), loss=loss).train()


@every_backend
@two_and_three
@on_ranks()
def test_a_side_output_may_be_the_whole_loss(backend, ranks):
    for loss in (cases.attribute_alone, cases.seen_by_a_hook):
        Twin(backend, cases.Mixture, loss=loss).train()


def two_adapters():
    model = with_lora(tiny(), init_lora_weights=False, lora_alpha=0.2)
    model.add_adapter("ref", copy.deepcopy(model.peft_config["default"]))
    return model


@every_backend
@two_and_three
@on_ranks()
def test_adapters_may_be_switched_and_merged_at_any_time(backend, ranks):
    twin = Twin(backend, two_adapters, loss=language_loss)
    for adapter in ("ref", "default"):
        for model in twin:
            model.set_adapter(adapter)
        assert_close(*map(logits, twin), f"The logits of {adapter}")
    twin.train(1)
    with twin.facade.summon_full_parameters(writeback=False) as plain:
        plain.merge_adapter()
    assert_close(*map(logits, twin), "The logits after a discarded merge")
    twin.model.merge_adapter()
    assert_close(*map(logits, twin), "The merged logits")
    twin.plain.merge_adapter()
    for model in twin:
        model.unmerge_adapter()
    twin.train(1)


@every_backend
@two_and_three
@on_ranks()
def test_lora_on_fused_experts(backend, ranks):
    def build():
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets)
        return peft.get_peft_model(tiny("mixtral"), config)

    Twin(backend, build, loss=language_loss).train()


@every_backend
@two_and_three
@on_ranks()
def test_diffusers_ema(backend, ranks):
    twin = Twin(backend, precision="bf16")
    averages = [diffusers.EMAModel(model.parameters(), decay=0.9) for model in twin]
    for model, average in zip(twin, averages, strict=True):
        for _ in range(3):
            for parameter in model.parameters():
                parameter.data.mul_(1.001)
            average.step(model.parameters())
        average.store(model.parameters())
        average.copy_to(model.parameters())
    twin.check(1e-7)
    for model, average in zip(twin, averages, strict=True):
        average.restore(model.parameters())
    twin.check(1e-7)


@every_backend
@on_ranks()
def test_a_model_in_evaluation_mode_recomputes_and_still_fills_its_cache(backend):
    twin, runs = (
        Twin(backend, lambda: tiny().eval(), loss=language_loss, checkpoint_activations=True),
        [],
    )
    for layer in twin.inner.model.layers:
        layer.self_attn.register_forward_pre_hook(lambda module, _: runs.append(module.layer_idx))
    twin.backward()
    assert runs == [0, 1, 1, 0]
    twin.train(1)
    caches = [model(input_ids=prompt()).past_key_values for model in twin]
    assert_close(*(cache.layers[1].keys for cache in caches), "The cache")


@every_backend
@on_ranks()
def test_compiled_blocks_are_compiled_under_recomputation(backend):
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    twin = Twin(backend, tiny, loss=language_loss, checkpoint_activations=True)
    for layer in twin.inner.model.layers:
        layer.compile(backend=compiler)
    twin.train()
    code = "".join(
        part.code for graph in graphs for part in graph.modules() if hasattr(part, "code")
    )
    assert "tag_activation_checkpoint" in code and "scaled_dot_product_attention" in code


class Looped(Net):
    def features(self, x):
        x = self.stem(x)
        for block in (self.blocks[0], self.blocks[1], self.blocks[0]):
            x = checkpoint(block, x, use_reentrant=True)
        return x


@every_backend
@two_and_three
@on_ranks()
def test_a_block_may_run_twice_under_reentrant_checkpointing(backend, ranks):
    Twin(backend, Looped).train(3)
