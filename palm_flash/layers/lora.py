"""LoRA (Hu et al. 2021): tune a frozen matrix W by learning a low-rank change, x -> W x + x A B."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from palm_flash.layers.config import MAX_SIZE, PaLMConfig
from palm_flash.runtime.dtypes import compute_dtype, is_packed


class LoRA(nn.Module):
    def __init__(self, dim_in: int, dim_out: int, rank: int) -> None:
        super().__init__()
        self.A = nn.Parameter(torch.empty(dim_in, rank))
        self.B = nn.Parameter(torch.empty(rank, dim_out))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.A, std=self.A.shape[0] ** -0.5)
        nn.init.zeros_(self.B)  # a new adapter changes nothing

    def forward(self, x: Tensor) -> Tensor:
        return (x.to(compute_dtype(self.A, x.device)) @ self.A @ self.B).to(x.dtype)


class Adapter(nn.Module):
    """One block's LoRA, on the four projections of attention."""

    def __init__(self, config: PaLMConfig, rank: int) -> None:
        super().__init__()
        self.q = LoRA(config.dim, config.attn_width, rank)
        self.k = LoRA(config.dim, config.kv_width, rank)
        self.v = LoRA(config.dim, config.kv_width, rank)
        self.out = LoRA(config.attn_width, config.dim, rank)

    @torch.no_grad()
    def merge_into(self, proj_in: Tensor, proj_out: Tensor) -> None:
        """Add the changes to a block's two matrices, in place."""
        with torch.autocast(proj_in.device.type, enabled=False):
            qkv = torch.cat([(lora.A @ lora.B).T for lora in (self.q, self.k, self.v)])
            proj_in[: len(qkv)] += qkv
            proj_out[:, : len(self.out.A)] += (self.out.A @ self.out.B).T


def new_adapters(config: PaLMConfig, blocks: nn.ModuleList, rank: int) -> nn.ModuleList:
    """One for each block, with the dtype and device of that block's largest weight in plain floats."""
    if not isinstance(rank, int) or not 1 <= rank <= MAX_SIZE:
        raise ValueError(f"lora_r must be a whole number from 1 to {MAX_SIZE}, not {rank!r}")
    largest = (max((w for w in block.parameters() if not is_packed(w)), key=Tensor.numel) for block in blocks)
    return nn.ModuleList(Adapter(config, rank).to(weight) for weight in largest)


def merge_adapters(adapters: Any, blocks: Any) -> None:
    """Add each adapter's changes to its block's weights, or raise and change nothing."""
    for block, name in itertools.product(blocks, ("proj_in", "proj_out")):
        if (linear := getattr(block, name, None)) is None:
            raise ValueError(f"LoRA cannot be merged into a {type(block).__name__}, which has no {name}")
        if type(weight := getattr(linear, "weight", None)) is not nn.Parameter or is_packed(weight):
            raise ValueError(
                f"LoRA cannot be merged into a {type(linear).__name__} whose weight is quantized or computed; "
                "keep the scope, merge it before that change, or for int8 let `palm-flash quantize` merge it"
            )
    for block, adapter in zip(blocks, adapters):
        adapter.merge_into(block.proj_in.weight, block.proj_out.weight)
