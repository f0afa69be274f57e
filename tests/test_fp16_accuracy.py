"""What pure fp16 costs beside fp16 with masters. With `-s` it prints the table of the docs."""

import torch
import transformers

import anyshard
from anyshard.testing import run_ranks
from environments import REPOSITORY

STEPS, LENGTH = 100, 32


def train(model, precision, rate, first_step):
    """How far the loss on held-out text falls, and the share of weights that moved."""
    text = torch.tensor(list((REPOSITORY / "LICENSE").read_bytes()))
    rows = text[: len(text) // LENGTH * LENGTH].view(-1, LENGTH)
    held_out, rows = rows[::8], rows[torch.arange(len(rows)) % 8 > 0]
    wrapped = anyshard.wrap(model, "single", precision=precision)
    optimizer = anyshard.prepare_optimizer(torch.optim.AdamW(model.parameters(), rate), wrapped)
    facade = anyshard.get_facade(wrapped)
    start, before = facade.state_dict(), wrapped(held_out, labels=held_out).loss.item()
    for step in range(first_step, first_step + STEPS):
        x = rows[torch.randint(len(rows), (8,), generator=torch.Generator().manual_seed(step))]
        facade.backward(wrapped(x, labels=x).loss)
        optimizer.step()
        optimizer.zero_grad()
    end = facade.state_dict()
    moved = torch.cat([(end[key] != start[key]).flatten() for key in end]).float().mean()
    return before - wrapped(held_out, labels=held_out).loss.item(), moved.item(), end


def llama(state=None):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, vocab_size=128)
    model = transformers.LlamaForCausalLM(config).half().float()
    model.load_state_dict({k: v.half() for k, v in (state or model.state_dict()).items()})
    return model


def table():
    trained = train(llama(), "fp16", 1e-3, 0)[2]
    return {
        rate: [train(llama(trained), p, rate, STEPS)[:2] for p in ("fp16", "16-true")]
        for rate in (1e-3, 1e-4, 1e-5)
    }


def test_small_updates_are_lost_and_large_ones_are_not():
    kept = {}
    for rate, ((mixed, _), (pure, moved)) in run_ranks(table, 1)[0].items():
        kept[rate] = pure / mixed
        print(f"{rate}: the loss falls by {pure:.4f}, not {mixed:.4f}; {moved:.0%} of weights move")
    assert 0.97 < kept[1e-3] < 1.03
    assert 0 < kept[1e-5] < 0.7
