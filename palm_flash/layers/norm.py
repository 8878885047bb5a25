"""Normalisation, and the one rule for dtypes: a layer computes in `compute_dtype` and returns its input's dtype."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYER_NORM_EPS = 1e-5
QK_NORM_EPS = 1e-12


def compute_dtype(weight: Tensor, device: torch.device) -> torch.dtype:
    """Autocast's dtype when it is on, else the weight's. Asked on each call, so no cast of a model goes stale."""
    if weight.dtype != torch.float64 and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return weight.dtype


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class LayerNorm(nn.Module):
    """LayerNorm with a gain and, like all of PaLM, no bias."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        wide = x if x.dtype == self.weight.dtype else widen(x)
        return F.layer_norm(wide, x.shape[-1:], self.weight.to(wide.dtype), eps=LAYER_NORM_EPS).to(x.dtype)


def qk_norm(x: Tensor, gain: Tensor) -> Tensor:
    """RMS normalisation of each head, which bounds the attention scores (Henry et al. 2020)."""
    wide = widen(x)
    return (wide * (wide.square().mean(dim=-1, keepdim=True) + QK_NORM_EPS).rsqrt() * gain).to(x.dtype)
