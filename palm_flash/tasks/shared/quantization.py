"""Quantizing the projections of every block, which hold nearly all of a model's weights.

The embedding and the output matrix stay in floats; so do norms and LoRA adapters.
"""

import logging
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from palm_flash.checkpoint.swapped import is_quantized
from palm_flash.extras import require
from palm_flash.fast.edits import projection_names
from palm_flash.palm import PaLM
from palm_flash.runtime.quantized import Int8Linear, float_matrix
from palm_flash.training.precision import pick_dtype

Method = Literal["int8", "torchao-int8", "torchao-int4", "torchao-fp8", "bnb-int8", "bnb-nf4"]

_logged: set[str] = set()


def quantize(palm: PaLM, method: Method = "int8", device: torch.device | None = None) -> PaLM:
    """Quantize `palm` in place. Given a `device`, it moves there a layer at a time, so the floats never have to fit."""
    if method not in get_args(Method):
        raise ValueError(f"no quantization {method!r}; choose from {', '.join(get_args(Method))}")
    places = _places(palm)
    for block, name in places:
        layer = getattr(block, name, None)
        if type(layer) is not nn.Linear or layer.bias is not None or is_quantized(layer):
            kind = "quantized already" if layer is not None and is_quantized(layer) else "no nn.Linear without a bias"
            raise ValueError(f"the model cannot be quantized: a block's {name} is {kind}; start from the float model")
    for block, name in places:
        weight = getattr(block, name).weight.detach()
        setattr(block, name, _layer(weight.to(device or weight.device), method).train(block.training))
    return palm if device is None else palm.to(device)


def dequantize(palm: PaLM) -> PaLM:
    """Put the floats that they stand for in place of a model's quantized projections. Every weight can then learn."""
    dtype = palm.token_emb.weight.dtype
    for block, name in _places(palm):
        if is_quantized(layer := getattr(block, name, block)):
            setattr(block, name, _linear(float_matrix(layer, dtype).contiguous()).train(block.training))
    return palm


def _places(palm: PaLM) -> list[tuple[nn.Module, str]]:
    return [(block, name) for block in palm.layers.children() for name in projection_names(block)]


def _layer(weight: Tensor, method: str) -> nn.Module:
    library, _, form = method.rpartition("-")
    if library == "torchao":
        return _torchao(weight, form)
    return _bitsandbytes(weight, form) if library == "bnb" else Int8Linear.from_weight(weight)


def _linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    return layer


def _torchao(weight: Tensor, form: str) -> nn.Module:
    ao = require("torchao.quantization", f"--quantize torchao-{form}")
    config: Any = ao.Int8WeightOnlyConfig() if form == "int8" else ao.Float8WeightOnlyConfig()
    if form == "int4":
        if weight.shape[1] % 32:
            raise ValueError("torchao-int4 rounds groups of 32 weights, so needs widths that 32 divides; use bnb-nf4")
        # Its packed kernel is for bf16 on a GPU. Elsewhere the same rounding is held in a byte a weight.
        if weight.is_cuda and pick_dtype("auto", weight.device) == torch.bfloat16:
            weight, config = weight.bfloat16(), ao.Int4WeightOnlyConfig(32, int4_packing_format="tile_packed_to_4d")
        else:
            config = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))  # type: ignore[attr-defined]
    config.set_inductor_config = False  # it would change the compiler's global settings
    ao.quantize_(layer := _linear(weight), config)
    return layer


def _bitsandbytes(weight: Tensor, form: str) -> nn.Module:
    bnb, (outputs, inputs) = require("bitsandbytes", f"--quantize bnb-{form}").nn, weight.shape
    if form == "int8":
        logging.getLogger("bitsandbytes.autograd._functions").addFilter(_first_time)  # it warns of a cast at each call
        layer = bnb.Linear8bitLt(inputs, outputs, bias=False, has_fp16_weights=False, device="meta")
        layer.weight = bnb.Int8Params(weight.cpu(), requires_grad=False, has_fp16_weights=False)
    else:
        layer = bnb.LinearNF4(inputs, outputs, bias=False, device="meta")
        layer.weight = bnb.Params4bit(weight.cpu(), requires_grad=False, quant_type="nf4", module=layer)
        layer.compute_type_is_set = True  # to none, so that it computes in each input's dtype and not in its first's
        layer.support_avx512bf16_for_cpu = False  # one evaluation would repack it for a kernel with no backward pass
    return layer.to(weight.device)  # which quantizes it


def _first_time(record: logging.LogRecord) -> bool:
    is_new = record.getMessage() not in _logged
    _logged.add(record.getMessage())
    return is_new
