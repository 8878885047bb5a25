"""The parallel block of PaLM (Chowdhery et al. 2022, section 2).

A usual transformer runs attention and then a feed-forward layer. PaLM runs both on the same input:

    y = x + attention(norm(x)) + feed_forward(norm(x))

So one matrix product makes the inputs of both, and one more mixes their outputs back into the residual stream.

Attention is multi-query (Shazeer 2019): there are H query heads, and all read the same single key head and value head.
That costs little quality, and makes the cache that every sampled token must read H times smaller.
With more `kv_heads`, each of them serves a group of the query heads.
The feed-forward is SwiGLU (Shazeer 2020): one half of its input, gated by the other.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from palm_flash.layers.config import PaLMConfig
from palm_flash.layers.lora import Adapter
from palm_flash.layers.norm import LayerNorm, new_norm, qk_norm
from palm_flash.layers.rotary import rotate
from palm_flash.runtime.dtypes import as_input_of
from palm_flash.runtime.quantized import project  # project(linear, x) is linear(x), also for a quantized one

# (q, k, v) -> softmax(q k^T / sqrt(D)) v, as `attention/reference.py` spells out. Masks and caches are the caller's.
# With `window=N`, each query reads only the latest N keys.
Attention = Callable[..., Tensor]


class ParallelBlock(nn.Module):
    def __init__(self, config: PaLMConfig) -> None:
        super().__init__()
        self.config = config
        self.norm = new_norm(config)
        self.proj_in = nn.Linear(config.dim, sum(config.parts), bias=False)
        self.proj_out = nn.Linear(config.attn_width + config.ff_width, config.dim, bias=False)
        self.qk_gain = nn.Parameter(torch.ones(2, config.dim_head)) if config.qk_rmsnorm else None

    def reset_parameters(self, output_scale: float = 1.0) -> None:
        """Draw the weights above anew. Those that a subclass adds keep the values that it gave them."""
        if isinstance(self.norm, LayerNorm):
            self.norm.reset_parameters()
        for name, weight in self.named_parameters():
            if name == "proj_in.weight":
                nn.init.normal_(weight, std=(3 * weight.shape[1]) ** -0.5)
            elif name == "proj_out.weight":  # smaller in a deeper model, since all blocks add to one stream
                nn.init.normal_(weight, std=output_scale * (3 * weight.shape[1] * self.config.depth) ** -0.5)
            elif name == "qk_gain":
                nn.init.ones_(weight)

    def forward(self, x: Tensor, rotary: Tensor, attention: Attention, adapter: Adapter | None = None) -> Tensor:
        config = self.config
        normed = as_input_of(self.proj_in, self.norm(x))
        q, k, v, value, gate = project(self.proj_in, normed).split(config.parts, dim=-1)
        if adapter is not None:  # LoRA
            q, k, v = q + adapter.q(normed), k + adapter.k(normed), v + adapter.v(normed)

        q, k, v = (rearrange(t, "b t (h d) -> b h t d", d=config.dim_head) for t in (q, k, v))  # k and v have kv_heads
        if self.qk_gain is not None:
            q, k = qk_norm(q, self.qk_gain[0], config.qk_norm_eps), qk_norm(k, self.qk_gain[1], config.qk_norm_eps)
        q, k = rotate(q, k, rotary)
        attended = rearrange(attention(q, k, v), "b h t d -> b t (h d)")

        gated = F.dropout(value * F.silu(gate), config.ff_dropout, self.training)

        out = project(self.proj_out, torch.cat((attended, gated), dim=-1))
        if adapter is not None:
            out = out + adapter.out(attended)
        return x + F.dropout(out, config.residual_dropout, self.training).to(x.dtype)
