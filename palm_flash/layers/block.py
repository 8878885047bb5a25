"""The parallel block of PaLM (Chowdhery et al. 2022, section 2).

A usual transformer runs attention and then a feed-forward layer. PaLM runs both on the same input:

    y = x + attention(norm(x)) + feed_forward(norm(x))

So one matrix product makes the inputs of both, and one more mixes their outputs back into the residual stream.
The feed-forward is SwiGLU (Shazeer 2020): one half of its input, gated by the other.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from palm_flash.layers import fused, matvec
from palm_flash.layers.config import PaLMConfig
from palm_flash.layers.lora import Adapter
from palm_flash.layers.norm import LayerNorm, compute_dtype, qk_norm
from palm_flash.layers.rotary import rotate

# (q, k, v) -> output. The mask, the choice of kernel and any cache are the caller's business.
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class ParallelBlock(nn.Module):
    def __init__(self, config: PaLMConfig) -> None:
        super().__init__()
        self.config = config
        self.norm = LayerNorm(config.dim)
        self.proj_in = nn.Linear(config.dim, sum(config.parts), bias=False)
        self.proj_out = nn.Linear(config.attn_width + config.ff_width, config.dim, bias=False)
        self.qk_gain = nn.Parameter(torch.ones(2, config.dim_head)) if config.qk_rmsnorm else None

    def forward(self, x: Tensor, rotary: Tensor, attention: Attention, adapter: Adapter | None = None) -> Tensor:
        config = self.config
        if adapter is None and fused.applies(self, x, rotary):
            return fused.block(self, x, rotary, attention)  # the same arithmetic as below, in Triton kernels

        normed = self.norm(x).to(compute_dtype(self.proj_in.weight, x.device))
        q, k, v, value, gate = _project(self.proj_in, normed).split(config.parts, dim=-1)
        if adapter is not None:
            q, k, v = q + adapter.q(normed), k + adapter.k(normed), v + adapter.v(normed)

        q, k, v = (rearrange(t, "b t (h d) -> b h t d", d=config.dim_head) for t in (q, k, v))
        if self.qk_gain is not None:
            q, k = qk_norm(q, self.qk_gain[0]), qk_norm(k, self.qk_gain[1])
        q, k = rotate(q, k, rotary)
        attended = rearrange(attention(q, k, v), "b h t d -> b t (h d)")

        gated = F.dropout(value * F.silu(gate), config.ff_dropout, self.training)

        out = _project(self.proj_out, torch.cat((attended, gated), dim=-1))
        if adapter is not None:
            out = out + adapter.out(attended)
        return x + F.dropout(out, config.residual_dropout, self.training).to(x.dtype)


def _project(linear: nn.Linear, x: Tensor) -> Tensor:
    """`linear(x)`, whichever dtype the layer has been cast to."""
    x = x.to(compute_dtype(linear.weight, x.device))
    return matvec.product(x, linear.weight) if matvec.suits(x, linear.weight) and fused.is_plain(linear) else linear(x)
