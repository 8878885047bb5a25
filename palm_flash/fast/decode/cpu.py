"""One new token for each row, on a CPU. It equals `PaLM.next_logits` with a cache.

At this size the time goes to calling operators, so it makes as few calls as it can: the rotary table is made once,
queries and key are turned together, and the H heads are H queries of one head.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from palm_flash.layers.cache import KVCache
from palm_flash.layers.lora import Adapter
from palm_flash.layers.norm import qk_norm
from palm_flash.layers.rotary import rotary_table
from palm_flash.runtime.dtypes import compute_dtype

if TYPE_CHECKING:
    from palm_flash.palm import PaLM

Product = Callable[[Tensor, Tensor], Tensor]  # (x, weight) -> x @ weight.T
TIMED_MATRICES, ROUNDS = 16, 4

_batch_is_faster: dict[tuple, bool] = {}


class CpuStep:
    def __init__(self, palm: "PaLM", adapters: Sequence[Adapter | None], capacity: int, rows: int) -> None:
        self.palm, self.adapters, self.config = palm, adapters, palm.config
        self.dtype = compute_dtype(palm.token_emb.weight, torch.device("cpu"))
        cos, sin, scale = rotary_table(self.config, torch.arange(capacity), capacity, self.dtype).unbind(dim=1)
        scales = torch.stack((scale, 1 / scale), dim=1)[:, :, None]  # (capacity, query or key, 1, D/2)
        self.cos, self.sin = (torch.stack(pair, dim=1)[:, None] * scales for pair in ((cos, cos), (-sin, sin)))
        self.is_key = (torch.arange(self.config.heads + 1) == self.config.heads).long()
        matrices = [linear.weight for layer in palm.layers for linear in (layer.proj_in, layer.proj_out)]
        self.linear = choose_product([palm.token_emb.weight, *matrices], rows)

    def __call__(self, token: Tensor, cache: KVCache) -> Tensor:
        """The logits (B, V) after `token` (B, 1)."""
        palm, config, B = self.palm, self.config, len(token)
        H, D, linear = config.heads, config.dim_head, self.linear
        positions = cache.advance(token, None).flatten()
        cos, sin = self.cos[positions][:, self.is_key], self.sin[positions][:, self.is_key]
        mask = None if cache.mask is None else cache.mask[:, None, None]
        x = (palm.token_emb.weight[token[:, 0]] * config.embed_scale).to(self.dtype)
        for layer, adapter, store in zip(palm.layers, self.adapters, cache.store[:, :, :, None, : cache.used]):
            normed = layer.norm.forward(x)
            proj = linear(normed, layer.proj_in.weight)
            if adapter is not None:
                proj[:, : (H + 2) * D] += torch.cat((adapter.q(normed), adapter.k(normed), adapter.v(normed)), dim=1)
            qk, v, value, gate = proj.split_with_sizes(((H + 1) * D, D, config.ff_width, config.ff_width), dim=1)
            if layer.qk_gain is not None:
                qk = qk_norm(qk.view(B, H + 1, D), layer.qk_gain[self.is_key])
            qk = qk.view(B, H + 1, 2, D // 2)
            turned = torch.addcmul(qk * cos, qk.flip(2), sin).to(self.dtype)
            q, k = turned.view(B, 1, H + 1, D).split_with_sizes((H, 1), dim=2)
            store[:, :, 0, -1] = torch.stack((k.view(B, D), v))
            attended = F.scaled_dot_product_attention(q, store[0], store[1], mask).view(B, H * D)
            x = x + linear(torch.cat((attended, value * F.silu(gate)), dim=1), layer.proj_out.weight)
            if adapter is not None:
                x += adapter.out(attended)
        return linear(palm.norm.forward(x), palm.token_emb.weight)


def choose_product(matrices: Sequence[Tensor], rows: int) -> Product:
    """Some BLAS builds multiply a matrix by one vector on one thread. As a batch of smaller products it gets them all.

    On other processors that is slower. So the two are timed, on the model's matrices: one alone would stay in cache.
    """
    threads, matrices = torch.get_num_threads(), matrices[:TIMED_MATRICES]
    if rows > 1 or threads == 1 or torch.is_autocast_enabled("cpu") or not all(suits(m[0], m) for m in matrices):
        return F.linear
    if (key := (threads, *(matrix.shape for matrix in matrices))) not in _batch_is_faster:
        rounds = [[_seconds(way, matrices) for way in (product, F.linear)] for _ in range(ROUNDS)]
        batched, single = map(min, zip(*rounds))
        _batch_is_faster[key] = batched < 0.85 * single
    return product if _batch_is_faster[key] else F.linear


def suits(x: Tensor, weight: Tensor) -> bool:
    return x.is_cpu and x.numel() == x.shape[-1] and weight.dtype == x.dtype == torch.float32


def product(x: Tensor, weight: Tensor) -> Tensor:
    parts = math.gcd(weight.shape[0], 1 << (torch.get_num_threads() - 1).bit_length())
    vectors = x.reshape(1, 1, -1).mT.expand(parts, -1, -1)  # a transposed row: a true column takes a slower kernel
    return torch.bmm(weight.unflatten(0, (parts, -1)), vectors).view(*x.shape[:-1], -1)


def _seconds(way: Product, matrices: Sequence[Tensor]) -> float:
    start = time.perf_counter()
    for matrix in matrices:
        way(matrix[:1], matrix)
    return time.perf_counter() - start
