"""Weights in other programs' layouts: exporting them and loading them."""
