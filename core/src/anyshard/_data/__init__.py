"""Datasets and loaders that are split over the data-parallel ranks."""
