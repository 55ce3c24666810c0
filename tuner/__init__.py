"""Tuned convolutions and matmuls on NVIDIA GPUs."""
