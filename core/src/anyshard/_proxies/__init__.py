"""Tensors with the true shape that stand for an engine's pieces, so that user code is right."""
