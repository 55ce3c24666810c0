"""Convolutions and matmuls as Triton kernels. Only `compiler.py` imports Triton, and only when it runs."""
