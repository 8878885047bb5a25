"""A matrix times one vector on a CPU, which is all that sampling a single text does.

Some BLAS builds run that product on one thread. As a batch of smaller products, it gets them all.
"""

import math

import torch
from torch import Tensor


def suits(x: Tensor, weight: Tensor) -> bool:
    if x.device.type != "cpu" or x.numel() != x.shape[-1] or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return weight.device.type == "cpu" and weight.dtype == x.dtype == torch.float32


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T."""
    parts = math.gcd(len(weight), 1 << (torch.get_num_threads() - 1).bit_length())
    vectors = x.reshape(1, 1, -1).mT.expand(parts, -1, -1)  # a transposed row: a true column takes a slower kernel
    return torch.bmm(weight.unflatten(0, (parts, -1)), vectors).view(*x.shape[:-1], -1)
