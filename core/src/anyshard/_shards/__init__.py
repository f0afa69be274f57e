"""Shard views: which piece of each tensor a rank holds, and how pieces become whole tensors."""
