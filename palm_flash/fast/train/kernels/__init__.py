"""Triton kernels for training. Import one only after `fast.kernels.usable` says yes."""
