"""Muon (Jordan et al. 2024): Nesterov momentum, with each matrix's update replaced by the nearest orthogonal one.

A block's two fused matrices hold six maps, and each is orthogonalised by itself. The same map of every block
goes through the iteration in one batch, which several processes share out among them.
"""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from palm_flash.layers.config import PaLMConfig
from palm_flash.training import shards, world

BATCH_ELEMENTS = 2**29  # bounds the memory of one batch


def orthogonalize(x: Tensor) -> Tensor:
    """Push the singular values of matrices (N, rows, columns) to about 1, by five Newton-Schulz steps.

    A tall matrix is then scaled up, so that its outputs change by as much as a square one's.
    """
    a, b, c = 3.4445, -4.7750, 2.0315
    tall = x.shape[1] > x.shape[2]
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-20)
    for last in (False, False, False, False, True):
        gram = x.mT @ x if tall else x @ x.mT  # the smaller of the two
        step = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        step.diagonal(dim1=1, dim2=2).add_(a)
        if tall and last:
            step *= (x.shape[1] / x.shape[2]) ** 0.5
        x = x @ step if tall else step @ x
    return x


def orthogonalize_maps(updates: Tensor, config: PaLMConfig) -> None:
    """Orthogonalise in place each map in a stack (N, rows, columns) of the same matrix of N blocks."""
    if updates.shape[2] == config.dim:  # queries; key and value; the two halves of SwiGLU
        maps = updates.split((config.attn_width, 2 * config.dim_head, config.ff_width, config.ff_width), dim=1)
    else:  # the outputs of attention and of SwiGLU
        maps = updates.split((config.attn_width, config.ff_width), dim=2)
    for view in maps:
        view.copy_(orthogonalize(view))


def advance_momentum(gradient: Tensor, momentum: Tensor, update: Tensor, divisor: Tensor, beta: Tensor) -> None:
    """Fold in the gradient over `divisor`, unless that is not finite, and write the Nesterov step."""
    gradient = torch.where(divisor.isfinite(), gradient / divisor, momentum)
    moved = gradient + beta * (momentum - gradient)
    momentum.copy_(moved)
    update.copy_(gradient + beta * (moved - gradient))


def apply_update(weight: Tensor, update: Tensor, lr: Tensor, decay: Tensor) -> None:
    weight.sub_(lr * (update + decay * weight))


class Muon:
    def __init__(
        self, weights: dict[Tensor, PaLMConfig], weight_decay: float, dtype: torch.dtype, compiled: bool
    ) -> None:
        """`weights` are blocks' matrices, each with its model's config. `dtype` is the iteration's."""
        self.momenta = {weight: torch.zeros_like(weight) for weight in weights}
        self.dtype = dtype
        self.decay = torch.tensor(weight_decay, device=next(iter(weights)).device)
        self.advance_momentum = torch.compile(advance_momentum, dynamic=True) if compiled else advance_momentum
        self.apply_update = torch.compile(apply_update, dynamic=True) if compiled else apply_update
        alike = defaultdict(list)
        for weight, config in weights.items():
            alike[config, weight.shape].append(weight)
        self.batches = [
            (config, same[start : start + count])
            for (config, shape), same in alike.items()
            for count in [max(BATCH_ELEMENTS // (shape.numel() * world.size()), 1) * world.size()]
            for start in range(0, len(same), count)
        ]

    def step(self, divisor: Tensor, lr: Tensor, beta: Tensor) -> None:
        for config, weights in self.batches:
            held = shards.local(weights[0])
            updates = held.new_empty(len(weights), *held.shape, dtype=self.dtype)
            for weight, update in zip(weights, updates):
                assert weight.grad is not None
                self.advance_momentum(
                    shards.flat(weight.grad), shards.flat(self.momenta[weight]), shards.flat(update), divisor, beta
                )
            shards.share_out(partial(orthogonalize_maps, config=config), updates, like=weights[0])
            for weight, update in zip(weights, updates):
                self.apply_update(shards.flat(weight), shards.flat(update), lr, self.decay)
