"""The usual transformer block, which the PaLM paper compares with its own. `parallel_block=False` picks it.

    h = x + attention(norm(x))
    y = h + feed_forward(ff_norm(h))

The feed-forward sees what attention found, at the price of two more matrix products and a second norm.
With RMS norm and grouped key/value heads, this is the block of Llama (Touvron et al. 2023). Read `block.py` first.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from palm_flash.layers.block import Attention
from palm_flash.layers.config import PaLMConfig
from palm_flash.layers.lora import Adapter
from palm_flash.layers.norm import new_norm, qk_norm
from palm_flash.layers.rotary import rotate
from palm_flash.runtime.dtypes import as_input_of
from palm_flash.runtime.quantized import project


class SerialBlock(nn.Module):
    def __init__(self, config: PaLMConfig) -> None:
        super().__init__()
        self.config = config
        self.norm = new_norm(config)
        self.proj_in = nn.Linear(config.dim, config.attn_width + 2 * config.kv_width, bias=False)
        self.proj_out = nn.Linear(config.attn_width, config.dim, bias=False)
        self.qk_gain = nn.Parameter(torch.ones(2, config.dim_head)) if config.qk_rmsnorm else None
        self.ff_norm = new_norm(config)
        self.ff_in = nn.Linear(config.dim, 2 * config.ff_width, bias=False)
        self.ff_out = nn.Linear(config.ff_width, config.dim, bias=False)

    def reset_parameters(self, output_scale: float = 1.0) -> None:
        """Draw the weights above anew. Those that a subclass adds keep the values that it gave them."""
        for name, weight in self.named_parameters():
            if name in ("proj_in.weight", "ff_in.weight"):
                nn.init.normal_(weight, std=(3 * weight.shape[1]) ** -0.5)
            elif name in ("proj_out.weight", "ff_out.weight"):  # each block adds to the stream twice
                nn.init.normal_(weight, std=output_scale * (3 * weight.shape[1] * 2 * self.config.depth) ** -0.5)
            elif name in ("norm.weight", "ff_norm.weight", "qk_gain"):
                nn.init.ones_(weight)

    def forward(self, x: Tensor, rotary: Tensor, attention: Attention, adapter: Adapter | None = None) -> Tensor:
        dropout = self.config.residual_dropout
        x = x + F.dropout(self.attend(self.norm(x), rotary, attention, adapter), dropout, self.training).to(x.dtype)
        return x + F.dropout(self.feed_forward(self.ff_norm(x)), dropout, self.training).to(x.dtype)

    def attend(self, normed: Tensor, rotary: Tensor, attention: Attention, adapter: Adapter | None) -> Tensor:
        config, normed = self.config, as_input_of(self.proj_in, normed)
        q, k, v = project(self.proj_in, normed).split(config.parts[:3], dim=-1)
        if adapter is not None:  # LoRA
            q, k, v = q + adapter.q(normed), k + adapter.k(normed), v + adapter.v(normed)

        q, k, v = (rearrange(t, "b t (h d) -> b h t d", d=config.dim_head) for t in (q, k, v))
        if self.qk_gain is not None:
            q, k = qk_norm(q, self.qk_gain[0], config.qk_norm_eps), qk_norm(k, self.qk_gain[1], config.qk_norm_eps)
        attended = rearrange(attention(*rotate(q, k, rotary), v), "b h t d -> b t (h d)")

        out = project(self.proj_out, attended)
        return out if adapter is None else out + adapter.out(attended)

    def feed_forward(self, normed: Tensor) -> Tensor:
        value, gate = project(self.ff_in, normed).chunk(2, dim=-1)
        return project(self.ff_out, F.dropout(value * F.silu(gate), self.config.ff_dropout, self.training))
