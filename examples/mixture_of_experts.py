"""A mixture of experts (Shazeer et al. 2017) in each block, beside the dense feed-forward layer that all tokens share.

    palm-flash pretrain --preset tiny --model-class examples.mixture_of_experts:MixturePaLM --experts 4 --out runs/moe

Every expert runs on every token, and the router gives all but the chosen ones a weight of 0. That saves no arithmetic,
but no token is ever dropped, and no shape depends on the data, so a step can be replayed as a CUDA graph.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from palm_flash import LatestValue, PaLM, PaLMConfig, ParallelBlock


@dataclass(frozen=True)
class MixtureConfig(PaLMConfig):
    experts: int = 8
    """Experts in each block. Each is a SwiGLU layer of half the model's width."""
    chosen_experts: int = 2
    """How many of them each token uses."""
    balance_weight: float = 0.01
    """Weight of the loss that spreads the tokens over the experts."""


class MixtureBlock(ParallelBlock):
    def __init__(self, config):
        super().__init__(config)
        width = config.experts * (config.dim // 2)  # of all experts, side by side
        self.router = nn.Linear(config.dim, config.experts, bias=False)
        self.experts_in = nn.Linear(config.dim, 2 * width, bias=False)
        self.experts_out = nn.Linear(width, config.dim, bias=False)
        self.imbalance = LatestValue()

    def forward(self, x, rotary, attention, adapter=None):
        config, normed = self.config, self.norm(x)
        shares = self.router(normed).float().softmax(dim=-1)
        chosen = torch.zeros_like(shares).scatter(-1, shares.topk(config.chosen_experts).indices, 1.0)
        value, gate = self.experts_in(normed).unflatten(-1, (2, config.experts, -1)).unbind(-3)
        hidden = value * F.silu(gate) * (shares * chosen).to(value.dtype)[..., None]

        # The balancing loss of Fedus et al. 2021, over all positions, padding included. An even load makes it 1.
        load = chosen.mean(dim=(0, 1)) / config.chosen_experts
        self.imbalance.value = config.experts * (load * shares.mean(dim=(0, 1))).sum()
        return super().forward(x, rotary, attention, adapter) + self.experts_out(hidden.flatten(-2)).to(x.dtype)


class MixturePaLM(PaLM):
    config_class = MixtureConfig
    block_class = MixtureBlock

    def auxiliary_loss(self):
        return self.config.balance_weight * torch.stack([block.imbalance.value for block in self.layers]).mean()
