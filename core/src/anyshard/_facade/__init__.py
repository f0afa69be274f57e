"""Minimal core: from any module to its backend, and the calls that a trainer makes on it."""
