"""`palm_flash.generation.graph`, which is now `fast.decode`."""

from typing import Any

from palm_flash.fast import chooser
from palm_flash.fast.decode.decoder import SLICES, Decoder, Layer, Weights
from palm_flash.fast.decode.serve import MAX_DECODERS, MAX_MEMORY_SHARE, Decoders, graph_decode, release

__all__ = [
    "MAX_DECODERS",
    "MAX_MEMORY_SHARE",
    "SLICES",
    "Decoder",
    "Decoders",
    "Layer",
    "Weights",
    "graph_decode",
    "release",
]
MIN_NEW_TOKENS = 1


def applies(model: Any, config: Any, request: Any) -> bool:
    prompt = request.prompt
    return prompt.is_cuda and not chooser.decoding_fallback(model, prompt.device)
