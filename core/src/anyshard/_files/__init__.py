"""Checkpoints, export and loading of weights, written once on shard views."""
