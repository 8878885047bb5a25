"""Sampling, and the two decode loops: plain PyTorch, and a CUDA graph of Triton kernels."""
