"""Rotary positions (Su et al. 2021, "RoFormer"), with optional xpos decay (Sun et al. 2022).

Channels j and j + D/2 of a query or key form a plane, which is turned by an angle proportional to the position.
A score then depends on the distance between two tokens alone. The table is computed on each call and is no buffer,
so casting the model cannot round it.
"""

import math

import torch
from torch import Tensor

from palm_flash.layers.config import PaLMConfig


def rotary_table(config: PaLMConfig, positions: Tensor, span: int, dtype: torch.dtype) -> Tensor:
    """Cosine, sine and xpos scale (..., T, 3, D/2), for positions (..., T) under `span` and `dtype` activations."""
    wide = torch.promote_types(dtype, torch.float32)
    pairs = torch.arange(0, config.dim_head, 2, device=positions.device, dtype=wide) / config.dim_head
    positions = positions[..., None].to(wide)
    angles = positions * scaled_frequencies(config.rotary_base**-pairs, config.rotary_scaling)
    if (base := config.rotary_xpos_scale_base) is None:
        scales = torch.ones_like(angles)
    else:
        if span > (limit := xpos_limit(base, dtype)):
            raise ValueError(
                f"xpos with scale base {base:g} overflows {dtype} past {limit} tokens, and this call has {span}; "
                "use fewer tokens, a larger rotary_xpos_scale_base, or bf16 in place of fp16"
            )
        # The origin cancels between query and key. Putting it in the middle halves the exponents.
        scales = ((pairs + 0.4) / 1.4) ** ((positions - span // 2) / base)
    return torch.stack((angles.cos(), angles.sin(), scales), dim=-2)


def scaled_frequencies(frequencies: Tensor, scaling: tuple[float, ...] | None) -> Tensor:
    """Linear scaling slows every plane by a factor. Llama 3 spares those that turn often in its original length."""
    if scaling is None or len(scaling) == 1:
        return frequencies if scaling is None else frequencies / scaling[0]
    factor, low, high, length = scaling
    turns = frequencies * length / (2 * math.pi)
    return torch.lerp(frequencies / factor, frequencies, ((turns - low) / (high - low)).clamp(0, 1))


def xpos_limit(base: float, dtype: torch.dtype) -> int:
    """The longest sequence whose scaled queries, keys and not yet masked scores stay well inside their range."""
    largest_scale = 2.0**8 if dtype == torch.float16 else 2.0**48
    return int(2 * base * math.log(largest_scale) / math.log(1.4 / 0.4))


def rotate(q: Tensor, k: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Turn q (B, H, T, D) and k (B, K, T, D), in the table's precision."""
    cos, sin, scale = table.unsqueeze(-4).unbind(-2)

    def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b = x.chunk(2, dim=-1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1).to(x.dtype)

    return turn(q, cos * scale, sin * scale), turn(k, cos / scale, sin / scale)
