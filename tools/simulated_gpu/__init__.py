"""Simulated CUDA devices and a race checker, for the CPU build of torch. See docs/gpus.md."""
