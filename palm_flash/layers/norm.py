"""The two normalisations: of the residual stream, and of queries and keys."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from palm_flash.runtime.dtypes import widen

LAYER_NORM_EPS = 1e-5
QK_NORM_EPS = 1e-12


class LayerNorm(nn.Module):
    """LayerNorm with a gain and, like all of PaLM, no bias."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        wide = x if x.dtype == self.weight.dtype else widen(x)
        return F.layer_norm(wide, x.shape[-1:], self.weight.to(wide.dtype), eps=LAYER_NORM_EPS).to(x.dtype)


def qk_norm(x: Tensor, gain: Tensor) -> Tensor:
    """RMS normalisation of each head, which bounds the attention scores (Henry et al. 2020)."""
    wide = widen(x)
    return (wide * (wide.square().mean(dim=-1, keepdim=True) + QK_NORM_EPS).rsqrt() * gain).to(x.dtype)
