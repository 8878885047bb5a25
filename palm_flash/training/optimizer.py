"""One update from summed gradients. All its decisions are made on the device, so it can be part of a CUDA graph.

The gradients are never rescaled in a pass of their own. The token count, the fp16 loss scale and clipping make up
one divisor, which the update kernels apply as they read. A gradient that is not finite skips the update.
"""

import re
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from palm_flash.distributed import shards, world
from palm_flash.fast import kernels
from palm_flash.fast.graphs import Branch
from palm_flash.layers.config import PaLMConfig
from palm_flash.palm import PaLM
from palm_flash.training.config import TrainConfig
from palm_flash.training.muon import Muon
from palm_flash.training.own_optimizer import OwnOptimizer

BETAS, EPS = (0.9, 0.95), 1e-8
LARGE = 2**20  # elements of a weight that gets a kernel of its own
MOMENTUM_WARMUP = 200  # steps in which Muon's momentum rises from 0.85 to 0.95
NO_MATRIX = re.compile(r"router|(bias|gain)\w*$")  # in a parameter's name


def sort_weights(model: nn.Module) -> tuple[dict[Tensor, PaLMConfig], list[Tensor]]:
    """The blocks' matrices, each with its model's config, and the embeddings. All else gets AdamW with no decay.

    A matrix may be a stack (experts, rows, columns). One that is thinner than an attention head does not count: it is
    a router, a convolution, or a few rows of gains, whose directions should not be forced to one size.
    """
    matrices: dict[Tensor, PaLMConfig] = {}
    embeddings: list[Tensor] = []
    for palm in (module for module in model.modules() if isinstance(module, PaLM)):
        config = palm.config
        tables = {w for module in palm.modules() if isinstance(module, nn.Embedding) for w in module.parameters()}
        embeddings += [*tables, *palm.token_emb.parameters()]
        for name, weight in palm.layers.named_parameters():
            is_wide = weight.ndim in (2, 3) and min(weight.shape[-2:]) >= min(config.dim_head, config.dim)
            if is_wide and weight.requires_grad and weight not in tables and not NO_MATRIX.search(name):
                matrices[weight] = config
    return matrices, embeddings


def adamw_update(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    step: Tensor,
    lr: Tensor,
    decay: Tensor,
    divisor: Tensor,
    cast: Tensor | None = None,
) -> None:
    """What our AdamW kernel computes. PyTorch's writes each divided gradient back, and so moves more bytes."""
    finite, gradient = divisor.isfinite(), gradient.float() / divisor
    new_mean, new_square = gradient.lerp(mean, BETAS[0]), gradient.square().lerp(square, BETAS[1])
    direction = new_mean / (1 - BETAS[0] ** step) / ((new_square / (1 - BETAS[1] ** step)).sqrt() + EPS)
    for tensor, value in (weight, weight - lr * (direction + decay * weight)), (mean, new_mean), (square, new_square):
        tensor.copy_(value.where(finite, tensor))
    if cast is not None:
        cast.copy_(weight)


class Optimizer:
    def __init__(
        self, model: nn.Module, config: TrainConfig, dtype: torch.dtype, compiled: bool, graphed: bool
    ) -> None:
        self.config, self.scales_loss, self.graphed = config, dtype == torch.float16, graphed
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if not self.weights:
            raise ValueError("there is nothing to train: every parameter is frozen")
        device = next(iter(self.weights.values())).device
        self.own = OwnOptimizer(model, config) if "optimizer" in config.own_functions() else None
        self.matrices, embeddings = sort_weights(model)
        self.decays = dict.fromkeys(embeddings, config.embedding_decay)
        self.decays |= dict.fromkeys(self.matrices, config.weight_decay or 0.0)
        self.lr, self.muon_lr, self.momentum = (torch.zeros((), device=device) for _ in range(3))
        self.adamw_update = None
        if compiled and graphed and kernels.usable(self.lr):  # a launch for each weight is free in a graph alone
            from palm_flash.fast.train.kernels import elementwise

            self.adamw_update = partial(elementwise.adamw_update, betas=BETAS, eps=EPS)
        # Such an update also writes the 16-bit copy that the next pass reads, which spares that pass the fp32 weight.
        self.casts: dict[Tensor, Tensor] = {}
        # Where nothing is added to a matrix's gradient, it goes to that copy and stays in bf16, as autocast makes it.
        narrow = dtype == torch.bfloat16 and config.accumulate == 1 and not world.joined()
        if self.adamw_update is not None and dtype != torch.float32 and (narrow or not config.fp8):
            large = (w for w in self.weights.values() if w.numel() >= LARGE and not shards.is_sliced(w))
            self.casts = {
                w: torch.empty_like(w, dtype=dtype, requires_grad=narrow and w in self.matrices) for w in large
            }
        self._cast_versions: list[tuple[int, int]] = []
        self.muon = None
        if config.optimizer == "muon" and self.matrices:
            iteration = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
            decay = config.weight_decay or 0.0
            self.muon = Muon(self.matrices, decay, iteration, compiled, self.casts, graphed, config.muon_equalize)
        self.moments: dict[Tensor, tuple[Tensor, ...]] = {
            weight: (torch.zeros_like(weight), torch.zeros_like(weight), torch.zeros((), device=device))
            for weight in self.weights.values()
            if self.own is None and (self.muon is None or weight not in self.matrices)
        }
        # The loss is a sum over tokens, whose gradients are of order 1 and need no scaling up at first.
        self.loss_scale = torch.ones((), device=device)

    @torch.no_grad()
    def refresh_casts(self) -> None:
        """Copy again if something other than this optimizer has written to the weights, as a resume does."""
        if (versions := [(weight._version, weight.data_ptr()) for weight in self.casts]) != self._cast_versions:
            self._cast_versions = versions
            for weight, cast in self.casts.items():
                cast.copy_(weight)

    def set_rates(self, step: int, share: float) -> None:
        self.lr.fill_(self.config.lr * share)
        if self.own is not None:
            self.own.set_rates(share)
        if self.muon is not None:
            self.muon_lr.fill_(self.config.muon_lr * share)
            self.momentum.fill_(0.85 + 0.1 * min(step / MOMENTUM_WARMUP, 1))

    @torch.no_grad()
    def step(self, terms: Tensor) -> Tensor:
        """Update from gradients summed over `terms` things, and drop them. Returns the mean gradient's norm."""
        gradients = self._take_gradients()
        divisor = terms.clamp(min=1) * self.loss_scale
        if world.size() > 1:  # DDP and FSDP2 have divided the sum by this
            divisor = divisor / world.size()
        norm = shards.norm(list(gradients.values())) / divisor
        finite = norm.isfinite()
        if self.config.clip:
            divisor = divisor * (norm / self.config.clip).clamp(min=1)
        divisor = divisor.where(finite, torch.inf)
        updates = []
        for decay in sorted({0.0, *self.decays.values()}, reverse=True):
            group = {w: g for w, g in gradients.items() if w in self.moments and self.decays.get(w, 0.0) == decay}
            updates += self._adamw(group, decay, divisor, finite)
        branches = [Branch(f"adamw {i}", self.graphed) for i in range(3)]  # which hides the small kernels' latency
        for i, update in enumerate(reversed(updates)):
            branches[i % 3].fork(update)
        if self.muon is not None:
            self.muon.step(divisor, self.muon_lr * finite, self.momentum, gradients)
        for branch in branches:
            branch.join()
        if self.own is not None:
            self.own.step(gradients, divisor)
        if self.scales_loss:  # halve on overflow, and double over 500 updates without one
            self.loss_scale.mul_(torch.where(finite, 2 ** (1 / 500), 0.5))
        return norm

    def _take_gradients(self) -> dict[Tensor, Tensor]:
        taken: dict[Tensor, Tensor] = {}
        for weight in self.weights.values():
            holders = (weight, self.casts[weight]) if weight in self.casts else (weight,)
            if found := [holder.grad for holder in holders if holder.grad is not None]:
                taken[weight] = sum(found[1:], found[0])
            for holder in holders:
                holder.grad = None
        adapters = [weight for name, weight in self.weights.items() if "finetune_modules." in name]
        if adapters and not self.matrices and taken.keys().isdisjoint(adapters):
            raise ValueError("LoRA has no effect: the blocks do not use their adapter; use it, or tune without lora")
        if not taken:
            raise ValueError("there is nothing to train: the loss depends on no parameter that is not frozen")
        return taken

    def _adamw(self, group: dict[Tensor, Tensor], decay: float, divisor: Tensor, finite: Tensor) -> list[partial]:
        """Updates that do not depend on each other: one for each large weight, and one for the rest."""
        large = {w: g for w, g in group.items() if w.numel() >= LARGE and self.adamw_update is not None}
        small = {w: g for w, g in group.items() if w not in large}
        settings = (torch.full_like(divisor, decay), divisor, finite) if large else ()
        updates = [partial(self._adamw_kernel, weight, gradient, *settings) for weight, gradient in large.items()]
        return updates + [partial(self._adamw_fused, small, decay, divisor, finite)] * bool(small)

    def _adamw_kernel(self, weight: Tensor, gradient: Tensor, decay: Tensor, divisor: Tensor, finite: Tensor) -> None:
        assert self.adamw_update is not None
        *moments, step = self.moments[weight]
        flat, gradient, mean, square = map(shards.flat, (weight, gradient, *moments))
        cast = shards.flat(self.casts[weight]) if weight in self.casts else None
        self.adamw_update(flat, gradient, mean, square, step.add_(finite), self.lr, decay, divisor, cast)

    def _adamw_fused(self, group: dict[Tensor, Tensor], decay: float, divisor: Tensor, finite: Tensor) -> None:
        weights = list(group)
        gradients = [shards.local(group[weight]) for weight in weights]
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
        return state if self.own is None else state | self.own.state()
