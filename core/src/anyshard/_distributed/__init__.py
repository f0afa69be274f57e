"""Ranks: how they start, how they are laid out, and the small collectives among them."""
