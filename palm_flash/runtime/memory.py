"""Saving memory: logits a chunk at a time, recomputed blocks, and weights that Accelerate keeps elsewhere."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**22}  # enough to fill a GPU; few enough to stay in a CPU's cache


def chunks(hidden: Tensor, vocabulary: int) -> Iterator[slice]:
    """Slices of the rows of `hidden` (N, C)."""
    size = max(CHUNK_LOGITS.get(hidden.device.type, 2**24) // vocabulary, 1)
    size = 1 << size.bit_length() - 1
    return (slice(start, start + size) for start in range(0, max(len(hidden), 1), size))


def in_chunks(work: Callable[[Tensor, Tensor], Any], hidden: Tensor, targets: Tensor, vocabulary: int) -> list[Any]:
    """What `work` gives for each chunk of `hidden` (..., C) and `targets` (...), as a batch of one row.

    A chunk's logits are dropped after use, and made again for the backward pass.
    """
    hidden, targets = hidden.reshape(-1, hidden.shape[-1]), targets.flatten()
    # With the strides of hidden[None, rows], a product would copy the whole output matrix for each chunk.
    pieces = [(hidden[rows][None], targets[None, rows]) for rows in chunks(hidden, 4 * vocabulary)]  # fp32, and copies
    if len(pieces) == 1 or not torch.is_grad_enabled():
        return [work(*piece) for piece in pieces]
    return [checkpoint(work, *piece, use_reentrant=False) for piece in pieces]


def embedding_matrix(layer: Any) -> Tensor:
    """An offloaded matrix shows as meta, and a quantized one is no plain tensor. Looking up every row gives either."""
    weight = layer.weight
    if weight.is_meta or not weight.is_floating_point():
        return layer(torch.arange(layer.num_embeddings, device="cpu" if weight.is_meta else weight.device))
    return weight


def recomputed(run: Callable[..., Tensor], block: nn.Module, *inputs: Any) -> Tensor:
    """`run(*inputs)`, which keeps nothing but its inputs, and is run again in the backward pass."""
    # Accelerate unloads an offloaded weight when its layer returns, which a recomputation that stops early never does.
    offloaded = any(hasattr(module, "_hf_hook") for module in block.children())
    with set_checkpoint_early_stop(False) if offloaded else nullcontext():
        return checkpoint(run, *inputs, use_reentrant=False)
