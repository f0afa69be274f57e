"""A small byte-level transformer and its data. Nothing here knows of anyshard."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

CONTEXT = 64


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class TinyLM(nn.Module):
    def __init__(self, width=96, heads=4, depth=3):
        super().__init__()
        self.embed, self.position = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, tokens):
        """The loss of predicting each byte from those before it."""
        x = self.embed(tokens[:, :-1]) + self.position.weight[: tokens.shape[1] - 1]
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def load_text(path=None, at_least=1):
    """Windows of a file's bytes; by default, of the language reference that ships with Python."""
    if path and not Path(path).is_file():
        raise SystemExit(f"{path} is not a file.")
    data = Path(path).read_bytes() if path else "\n".join(topics.values()).encode()
    if len(data) < (needed := at_least * CONTEXT + 1):
        raise SystemExit(f"{path} has {len(data)} bytes; one step needs {needed}.")
    return TensorDataset(
        torch.frombuffer(bytearray(data), dtype=torch.uint8).long().unfold(0, CONTEXT + 1, CONTEXT)
    )
