"""Minimal core: what a plugin declares, how it is found, and how its hooks are called."""
