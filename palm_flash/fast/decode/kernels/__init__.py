"""Triton kernels for decoding. Import one only after `fast.kernels.usable` says yes."""
