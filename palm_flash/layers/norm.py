"""The normalisations: of the residual stream, and of queries and keys."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from palm_flash.layers.config import QK_NORM_EPS, PaLMConfig
from palm_flash.runtime.dtypes import widen


class LayerNorm(nn.Module):
    """LayerNorm with a gain and, like all of PaLM, no bias."""

    def __init__(self, dim: int, eps: float = PaLMConfig.norm_eps) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(dim)), eps

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        wide = x if x.dtype == self.weight.dtype else widen(x)
        return F.layer_norm(wide, x.shape[-1:], self.weight.to(wide.dtype), eps=self.eps).to(x.dtype)


class RMSNorm(LayerNorm):
    """LayerNorm that does not subtract the mean (Zhang and Sennrich 2019)."""

    def forward(self, x: Tensor) -> Tensor:
        return qk_norm(x, self.weight, self.eps)


def new_norm(config: PaLMConfig) -> LayerNorm:
    return (RMSNorm if config.norm == "rms" else LayerNorm)(config.dim, config.norm_eps)


def qk_norm(x: Tensor, gain: Tensor, eps: float = QK_NORM_EPS) -> Tensor:
    """RMS normalisation of the last axis. On each head, it bounds the attention scores (Henry et al. 2020)."""
    wide = widen(x)
    return (wide * (wide.square().mean(dim=-1, keepdim=True) + eps).rsqrt() * gain).to(x.dtype)
