"""What `palm_flash.layers.fused` had, and `fast.train.block` has no use for."""

from typing import Any

from torch import Tensor, nn

from palm_flash.fast import edits
from palm_flash.fast.train.block import covers, takes
from palm_flash.layers.norm import LayerNorm


def is_plain(module: Any) -> bool:
    kind = type(module)
    return kind in (nn.Linear, nn.Embedding, LayerNorm) and not edits.leaf_edit(module, kind, module.weight.shape)


def applies(layer: Any, x: Tensor, rotary: Tensor) -> bool:
    fits = takes(x) and covers(layer.config, x.dtype) and rotary.ndim == 3
    return fits and not (edits.block_edit(layer, layer.config) or edits.weights_edit(layer, layer.config))


def embed(layer: nn.Embedding, tokens: Tensor, config: Any) -> Tensor:
    return layer(tokens) * config.embed_scale


def norm(layer: LayerNorm, x: Tensor, config: Any) -> Tensor:
    return layer(x)
