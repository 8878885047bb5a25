"""One update from summed gradients. All its decisions are made on the device, so it can be part of a CUDA graph.

The gradients are never rescaled in a pass of their own. The token count, the fp16 loss scale and clipping make up
one divisor, which the update kernels apply as they read. A gradient that is not finite skips the update.
"""

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from palm_flash.layers.block import ParallelBlock
from palm_flash.layers.config import PaLMConfig
from palm_flash.training import shards, world
from palm_flash.training.config import TrainConfig
from palm_flash.training.muon import Muon

BETAS, EPS = (0.9, 0.95), 1e-8
LARGE = 2**20  # elements of a weight that gets a kernel of its own
MOMENTUM_WARMUP = 200  # steps in which Muon's momentum rises from 0.85 to 0.95


def adamw_update(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    step: Tensor,
    lr: Tensor,
    decay: Tensor,
    divisor: Tensor,
) -> None:
    """PyTorch's fused AdamW writes each divided gradient back. Compiled, this moves an eighth fewer bytes."""
    finite, gradient = divisor.isfinite(), gradient / divisor
    new_mean, new_square = gradient.lerp(mean, BETAS[0]), gradient.square().lerp(square, BETAS[1])
    direction = new_mean / (1 - BETAS[0] ** step) / ((new_square / (1 - BETAS[1] ** step)).sqrt() + EPS)
    for tensor, value in (weight, weight - lr * (direction + decay * weight)), (mean, new_mean), (square, new_square):
        tensor.copy_(value.where(finite, tensor))


class Optimizer:
    def __init__(
        self, model: nn.Module, config: TrainConfig, dtype: torch.dtype, compiled: bool, graphed: bool
    ) -> None:
        self.config, self.scales_loss = config, dtype == torch.float16
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if not self.weights:
            raise ValueError("there is nothing to train: every parameter is frozen")
        device = next(iter(self.weights.values())).device
        self.matrices: dict[Tensor, PaLMConfig] = {
            linear.weight: block.config
            for block in model.modules()
            if isinstance(block, ParallelBlock)
            for linear in (block.proj_in, block.proj_out)
            if linear.weight.requires_grad
        }
        self.muon = None
        if config.optimizer == "muon" and self.matrices:
            iteration = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
            self.muon = Muon(self.matrices, config.weight_decay or 0.0, iteration, compiled)
        self.moments: dict[Tensor, tuple[Tensor, ...]] = {
            weight: (torch.zeros_like(weight), torch.zeros_like(weight), torch.zeros((), device=device))
            for weight in self.weights.values()
            if self.muon is None or weight not in self.matrices
        }
        # It takes a launch for each weight, which is free in a graph alone.
        self.adamw_update = torch.compile(adamw_update, dynamic=True) if compiled and graphed else None
        self.lr, self.muon_lr, self.momentum = (torch.zeros((), device=device) for _ in range(3))
        # The loss is a sum over tokens, whose gradients are of order 1 and need no scaling up at first.
        self.loss_scale = torch.ones((), device=device)

    def set_rates(self, step: int, share: float) -> None:
        self.lr.fill_(self.config.lr * share)
        if self.muon is not None:
            self.muon_lr.fill_(self.config.muon_lr * share)
            self.momentum.fill_(0.85 + 0.1 * min(step / MOMENTUM_WARMUP, 1))

    @torch.no_grad()
    def step(self, terms: Tensor) -> Tensor:
        """Update from gradients summed over `terms` things, and drop them. Returns the mean gradient's norm."""
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        divisor = terms.clamp(min=1) * self.loss_scale
        if world.size() > 1:  # DDP and FSDP2 have divided the sum by this
            divisor = divisor / world.size()
        norm = shards.norm(gradients) / divisor
        finite = norm.isfinite()
        if self.config.clip:
            divisor = divisor * (norm / self.config.clip).clamp(min=1)
        divisor = divisor.where(finite, torch.inf)
        if self.muon is not None:
            self.muon.step(divisor, self.muon_lr * finite, self.momentum)
        learning = [weight for weight in self.moments if weight.grad is not None]
        self._adamw([w for w in learning if w in self.matrices], self.config.weight_decay or 0.0, divisor, finite)
        self._adamw([w for w in learning if w not in self.matrices], 0.0, divisor, finite)
        if self.scales_loss:  # halve on overflow, and double over 500 updates without one
            self.loss_scale.mul_(torch.where(finite, 2 ** (1 / 500), 0.5))
        for weight in self.weights.values():
            weight.grad = None
        return norm

    def _adamw(self, weights: list[Tensor], decay: float, divisor: Tensor, finite: Tensor) -> None:
        if self.adamw_update is not None:
            decay_tensor = torch.full_like(divisor, decay)
            for weight in (weight for weight in weights if weight.numel() >= LARGE):
                *moments, step = self.moments[weight]
                assert weight.grad is not None
                flat, gradient, mean, square = map(shards.flat, (weight, weight.grad, *moments))
                self.adamw_update(flat, gradient, mean, square, step.add_(finite), self.lr, decay_tensor, divisor)
            weights = [weight for weight in weights if weight.numel() < LARGE]
        if not weights:
            return
        gradients = [shards.local(weight.grad) for weight in weights if weight.grad is not None]
        rows = (map(shards.local, (weight, *self.moments[weight])) for weight in weights)
        weights, means, squares, steps = (list(column) for column in zip(*rows))
        options: dict = {"lr": self.lr, "grad_scale": divisor, "found_inf": (~finite).float(), "fused": True}
        if not divisor.is_cuda:  # only CUDA's kernel takes all of these from the device
            if not finite:
                return
            gradients = [gradient.div_(divisor) for gradient in gradients]
            options = {"lr": self.lr.item(), "fused": True}
        options |= {"beta1": BETAS[0], "beta2": BETAS[1], "eps": EPS, "amsgrad": False, "maximize": False}
        adamw(weights, gradients, means, squares, [], steps, weight_decay=decay, **options)

    def state(self) -> dict[str, Tensor]:
        """The live tensors that an exact resume needs, the trained weights among them, by name."""
        state = {"loss_scale": self.loss_scale}
        for name, weight in self.weights.items():
            state[f"weight/{name}"] = weight.detach()
            if weight in self.moments:
                state |= {f"{key}/{name}": t for key, t in zip(("mean", "square", "step"), self.moments[weight])}
            elif self.muon is not None:
                state[f"momentum/{name}"] = self.muon.momenta[weight]
        return state
