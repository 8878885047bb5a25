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


def orthogonalize(maps: list[Tensor]) -> None:
    """In place, push the singular values of matrices (N, rows, columns) to about 1, by five Newton-Schulz steps.

    A step multiplies X by a polynomial of its Gram matrix. The maps share their shorter side, so the polynomials are
    one batch. A tall matrix ends scaled up, so that its outputs change by as much as a square one's.
    """
    a, b, c = 3.4445, -4.7750, 2.0315
    count, side = len(maps[0]), min(maps[0].shape[1:])
    grams, xs = maps[0].new_empty(len(maps) * count, side, side), maps
    for step in range(5):
        for x, gram in zip(xs, grams.split(count)):
            torch.bmm(*((x.mT, x) if x.shape[1] > side else (x, x.mT)), out=gram)
        if step == 0:  # X must start with norm 1. Its square is the trace, so X itself needs no pass for that.
            traces = grams.diagonal(dim1=1, dim2=2).sum(dim=1).clamp(min=1e-30)[:, None, None]
            grams /= traces
        factors = torch.baddbmm(grams, grams, grams, beta=b, alpha=c)
        factors.diagonal(dim1=1, dim2=2).add_(a)
        if step == 0:
            factors *= traces.rsqrt()
        xs = [
            _times(x, factor, out=original if step == 4 else None)
            for x, factor, original in zip(xs, factors.split(count), maps)
        ]


def _times(x: Tensor, factor: Tensor, out: Tensor | None) -> Tensor:
    rows, columns = x.shape[1:]
    if rows <= columns:
        return torch.bmm(factor, x, out=out)
    return torch.bmm(x, factor if out is None else factor * (rows / columns) ** 0.5, out=out)


def orthogonalize_maps(updates: Tensor, config: PaLMConfig) -> None:
    """Orthogonalise in place each map in a stack (N, rows, columns) of the same matrix of N blocks."""
    if updates.shape[2] == config.dim:  # queries; key and value; the two halves of SwiGLU
        maps = updates.split((config.attn_width, 2 * config.dim_head, config.ff_width, config.ff_width), dim=1)
    else:  # the outputs of attention and of SwiGLU
        maps = updates.split((config.attn_width, config.ff_width), dim=2)
    for side in sorted({min(view.shape[1:]) for view in maps}):
        orthogonalize([view for view in maps if min(view.shape[1:]) == side])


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
