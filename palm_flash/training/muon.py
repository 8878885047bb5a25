"""Muon (Jordan et al. 2024): Nesterov momentum, with each matrix's update replaced by the nearest orthogonal one.

A block's fused matrices hold six maps, and each is orthogonalised by itself. The same map of every block
goes through the iteration in one batch, which several processes share out among them.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from palm_flash.distributed import shards, world
from palm_flash.fast import kernels
from palm_flash.fast.graphs import Branch
from palm_flash.fast.train import orthogonal
from palm_flash.layers.config import PaLMConfig

COEFFICIENTS = 3.4445, -4.7750, 2.0315
BATCH_ELEMENTS = 2**29  # bounds the memory of one batch


def orthogonalize(maps: list[Tensor]) -> None:
    """In place, push the singular values of matrices (N, rows, columns) to about 1, by five Newton-Schulz steps.

    A step multiplies X by a polynomial of its Gram matrix. The maps share their shorter side, so the polynomials are
    one batch. A tall matrix ends scaled up, so that its outputs change by as much as a square one's.
    """
    a, b, c = COEFFICIENTS
    count, side = len(maps[0]), min(maps[0].shape[1:])
    grams, xs = maps[0].new_empty(len(maps) * count, side, side), maps
    for step in range(5):
        for x, gram in zip(xs, grams.split(count)):
            _product(x.mT, x, gram) if x.shape[1] > side else _product(x, x.mT, gram)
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
        return _product(factor, x, out)
    return _product(x, factor if out is None else factor * (rows / columns) ** 0.5, out)


def _product(a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
    """Only CUDA and the CPU are trusted to write a product into a view: MPS has ignored its strides."""
    return torch.bmm(a, b, out=out) if out is None or out.is_cuda or out.is_cpu else out.copy_(torch.bmm(a, b))


def orthogonalize_maps(updates: Tensor, config: PaLMConfig, graphed: bool = False) -> None:
    """Orthogonalise in place each map in a stack (N, rows, columns) of the same matrix of N blocks."""
    maps: Sequence[Tensor] = [updates]  # a matrix of the user's own is one map
    query, key, value, *halves = config.parts
    attention = [query, key + value]
    for rows in [attention + halves] if config.parallel_block else [halves, attention]:
        if updates.shape[1:] == (sum(rows), config.dim):
            maps = updates.split(rows, dim=1)
    if config.parallel_block and updates.shape[1:] == (config.dim, query + config.ff_width):
        maps = updates.split((query, config.ff_width), dim=2)  # the outputs of attention and SwiGLU
    if graphed and config.flash_attn and kernels.usable(updates) and all(map(orthogonal.covers, maps)):
        branches = [Branch(f"map {i} of {len(maps)}", on=True) for i in range(len(maps))]  # none fills the GPU alone
        for branch, view in zip(branches, maps):
            branch.fork(partial(orthogonal.orthogonalize, view, COEFFICIENTS))
        for branch in branches:
            branch.join()
        return
    for side in sorted({min(view.shape[1:]) for view in maps}):
        orthogonalize([view for view in maps if min(view.shape[1:]) == side])


def equalize(updates: Tensor) -> None:
    """In place, give each neuron of matrices (N, rows, columns) the mean size of an orthogonal update's.

    An orthogonal matrix has equal norms along its shorter side only, so some neurons, on the longer, hardly learn.
    """
    _, rows, columns = updates.shape
    norms = torch.linalg.vector_norm(updates, dim=2 if rows >= columns else 1, keepdim=True, dtype=torch.float32)
    updates.mul_(min(rows / columns, 1) ** 0.5 / norms.clamp(min=1e-6))


def advance_momentum(gradient: Tensor, momentum: Tensor, update: Tensor, divisor: Tensor, beta: Tensor) -> None:
    """Fold in the gradient over `divisor`, unless that is not finite, and write the Nesterov step."""
    gradient = torch.where(divisor.isfinite(), gradient.float() / divisor, momentum)
    moved = gradient + beta * (momentum - gradient)
    momentum.copy_(moved)
    update.copy_(gradient + beta * (moved - gradient))


def apply_update(weight: Tensor, update: Tensor, lr: Tensor, decay: Tensor, cast: Tensor | None = None) -> None:
    weight.sub_(lr * (update + decay * weight))
    if cast is not None:
        cast.copy_(weight)


class Muon:
    def __init__(
        self, weights: dict[Tensor, PaLMConfig], weight_decay: float, dtype: torch.dtype, compiled: bool,
        casts: dict[Tensor, Tensor] | None = None, graphed: bool = False, equalizes: bool = False,
    ) -> None:  # fmt: skip
        """`weights` are blocks' matrices, each with its model's config. `dtype` is the iteration's.

        With `compiled`, Triton kernels stand in for `advance_momentum` and `apply_update`.
        """
        self.momenta = {weight: torch.zeros_like(weight) for weight in weights}
        self.dtype, self.casts, self.graphed, self.equalizes = dtype, casts or {}, graphed, equalizes
        self.decay = torch.tensor(weight_decay, device=next(iter(weights)).device)
        self.advance_momentum, self.apply_update = advance_momentum, apply_update
        if compiled and kernels.usable(self.decay):
            from palm_flash.fast.train.kernels import elementwise

            self.advance_momentum, self.apply_update = elementwise.advance_momentum, elementwise.apply_update
        alike = defaultdict(list)
        for weight, config in weights.items():
            alike[id(config), weight.shape].append(weight)  # a user's config need not be hashable
        self.batches = []
        for same in alike.values():
            count = max(BATCH_ELEMENTS // (same[0].numel() * world.size()), 1) * world.size()
            self.batches += [(weights[same[0]], same[start : start + count]) for start in range(0, len(same), count)]

    def compile_kernels(self) -> None:
        """Orthogonalize a scratch matrix of each shape, as a step in a CUDA graph will. Any thread may call this."""
        for config, (weight, *_) in self.batches if self.graphed else ():
            if weight.ndim == 2:
                with torch.cuda.device(self.decay.device):
                    orthogonalize_maps(self.decay.new_ones(1, *weight.shape, dtype=self.dtype), config, graphed=True)

    def step(self, divisor: Tensor, lr: Tensor, beta: Tensor, gradients: dict[Tensor, Tensor] | None = None) -> None:
        """`gradients` stand in for those weights' own."""
        branches = [Branch(f"muon {i}", self.graphed and world.size() == 1) for i in range(2)]
        for i, batch in enumerate(self.batches):
            branches[i % 2].fork(partial(self._step, *batch, divisor, lr, beta, gradients or {}))
        for branch in branches:
            branch.join()

    def _step(
        self, config: PaLMConfig, weights: list[Tensor], divisor: Tensor, lr: Tensor, beta: Tensor, gradients: dict
    ) -> None:
        given: dict = {weight: gradients.get(weight, weight.grad) for weight in weights}
        weights = [weight for weight in weights if given[weight] is not None]  # an edit may skip one
        if not weights:
            return
        held = shards.local(weights[0])
        updates = held.new_empty(len(weights), *held.shape, dtype=self.dtype)
        for weight, update in zip(weights, updates):
            tensors = map(shards.flat, (given[weight], self.momenta[weight], update))
            self.advance_momentum(*tensors, divisor, beta)  # type: ignore[call-arg]
        if held.ndim == 2:
            shards.share_out(partial(self._shape, config), updates, like=weights[0])
        elif len(held):  # stacks of experts, of which each process holds whole ones
            self._shape(None, updates.flatten(0, 1))
        for weight, update in zip(weights, updates):
            cast = shards.flat(self.casts[weight]) if weight in self.casts else None
            self.apply_update(shards.flat(weight), shards.flat(update), lr, self.decay, cast)

    def _shape(self, config: PaLMConfig | None, updates: Tensor) -> None:
        if config is None:
            orthogonalize([updates])
        else:
            orthogonalize_maps(updates, config, self.graphed)
        if self.equalizes:
            equalize(updates)
