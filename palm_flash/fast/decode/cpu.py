"""One new token for each row, on a CPU. It equals `PaLM.next_logits` with a cache.

At this size the time goes to calling operators, so it makes as few calls as it can: the rotary table is made once,
queries and keys are turned together, and the heads of a group are queries of one head.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from palm_flash.fast.edits import linears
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
        self.is_key = (torch.arange(self.config.heads + self.config.kv_heads) >= self.config.heads).long()
        matrices = [linear.weight for layer in palm.layers for linear in linears(layer)]
        self.linear = choose_product([palm.output_layer().weight, *matrices], rows)

    def __call__(self, token: Tensor, cache: KVCache) -> Tensor:
        """The logits (B, V) after `token` (B, 1)."""
        palm, config, B = self.palm, self.config, len(token)
        H, K, D, linear = config.heads, config.kv_heads, config.dim_head, self.linear
        widths = (H + K) * D, K * D, 2 * config.ff_width * config.parallel_block
        positions = cache.advance(token, None).flatten()
        cos, sin = self.cos[positions][:, self.is_key], self.sin[positions][:, self.is_key]
        mask = None if cache.mask is None else cache.mask[:, None, None]
        x = (palm.token_emb.weight[token[:, 0]] * config.embed_scale).to(self.dtype)
        stores = cache.store[:, :, :, : cache.used].unflatten(4, (K, D)).transpose(3, 4)
        for layer, adapter, store in zip(palm.layers, self.adapters, stores):
            normed = layer.norm.forward(x)
            proj = linear(normed, layer.proj_in.weight)
            if adapter is not None:
                proj[:, : (H + 2 * K) * D] += torch.cat((adapter.q(normed), adapter.k(normed), adapter.v(normed)), 1)
            qk, v, both = proj.split_with_sizes(widths, dim=1)
            if layer.qk_gain is not None:
                qk = qk_norm(qk.view(B, H + K, D), layer.qk_gain[self.is_key], config.qk_norm_eps)
            qk = qk.view(B, H + K, 2, D // 2)
            turned = torch.addcmul(qk * cos, qk.flip(2), sin).to(self.dtype)
            q, k = turned.view(B, H + K, D).split_with_sizes((H, K), dim=1)
            store[:, :, :, -1] = torch.stack((k, v.view(B, K, D)))
            attended = F.scaled_dot_product_attention(q.view(B, K, -1, D), store[0], store[1], mask).reshape(B, H * D)
            hidden = torch.cat((attended, _swiglu(both)), dim=1) if config.parallel_block else attended
            x = x + linear(hidden, layer.proj_out.weight)
            if adapter is not None:
                x += adapter.out(attended)
            if not config.parallel_block:
                x += linear(_swiglu(linear(layer.ff_norm.forward(x), layer.ff_in.weight)), layer.ff_out.weight)
        return linear(palm.norm.forward(x), palm.output_layer().weight)


def _swiglu(both: Tensor) -> Tensor:
    value, gate = both.chunk(2, dim=1)
    return value * F.silu(gate)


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
