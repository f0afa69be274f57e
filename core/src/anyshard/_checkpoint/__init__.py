"""Checkpoints that any backend resumes, on any number of ranks."""
