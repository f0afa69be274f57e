"""Context parallelism: each rank runs a part of the sequence, and attention stays exact."""
