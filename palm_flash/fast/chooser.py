"""The one chooser, for training, prefill and decoding. The plain model is the specification.

A fast path runs only if its part of the model is unedited (`edits`) and its kernels work on this machine (`trials`).
Each `*_fallback` says why the model's own code runs instead, or returns None.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from palm_flash.attention.packed import has_packed_kernel
from palm_flash.fast import compiled, edits, kernels, source, trials
from palm_flash.fast.train import block, loss
from palm_flash.layers.cache import KVCache
from palm_flash.layers.loss import logprobs_of
from palm_flash.runtime.dtypes import compute_dtype, is_packed
from palm_flash.runtime.memory import in_chunks, recomputed
from palm_flash.runtime.modules import first_hook, is_sharded

if TYPE_CHECKING:
    from palm_flash.palm import PaLM

MIN_TOKENS = 1024  # a smaller training batch of no fixed shape is spared the compilation
DECODED_HEAD_SIZES = (16, 32, 64, 128, 256)


def choose(palm: "PaLM", tokens: Tensor, cache: KVCache | None = None, packed: bool = False) -> Callable[..., Tensor]:
    """`run`, such that `run(layer, *inputs)` is `layer(*inputs)` for the layers of `palm`."""
    fused, compiles = False, "none"
    if not torch.compiler.is_compiling():
        compiles = "decoding" if getattr(cache, "compiles", False) else palm.step_options.compiles
        pays = tokens.numel() >= MIN_TOKENS or palm.fixed_shapes or packed
        pays = pays if cache is None else tokens.shape[1] > 1
        fused = pays and blocks_fallback(palm, tokens.device, dtype_of(palm, tokens.device)) is None
    call = partial(_block, palm, fused and compiles != "all", compiles) if fused or compiles != "none" else _call
    recomputes = palm.activation_checkpointing and torch.is_grad_enabled() and cache is None

    def run(layer: Any, *inputs: Any) -> Tensor:
        if not isinstance(layer, nn.Module):  # the rotary table, of which a graphed decoding step keeps all rows
            looks_up = getattr(cache, "rotary_rows", None)
            return (looks_up if looks_up and not source.edit("the hidden states") else layer)(*inputs)
        if layer is palm.token_emb or layer is palm.norm:
            return _outer_layer(palm, fused, compiles in ("all", "own"), layer, *inputs)
        return recomputed(call, layer, layer, *inputs) if recomputes else call(layer, *inputs)

    return run


def cross_entropy(palm: "PaLM", hidden: Tensor, targets: Tensor) -> Tensor:
    """`palm.cross_entropy(hidden, targets)`, which unless it is edited never holds all the logits."""
    is_edited = _has_own_loss(type(palm)) if torch.compiler.is_compiling() else edits.loss_edit(palm)
    if is_edited:  # it may weigh positions or rows, so it gets the whole batch at once
        return palm.cross_entropy(hidden, targets)
    if head_fallback(palm, hidden.device) is None:
        return loss.summed_cross_entropy(hidden, palm.head_weight(), targets, palm.config.z_loss, palm.step_options)
    return torch.stack(in_chunks(palm.cross_entropy, hidden, targets, palm.config.num_tokens)).sum()


def logprobs(palm: "PaLM", hidden: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """`logprobs_of(palm.logits(hidden), targets)`, without holding all the logits."""
    if not (head_fallback(palm, hidden.device) or source.edit("the log-probabilities")):
        return loss.token_logprobs(hidden, palm.head_weight(), targets, temperature, palm.step_options)
    parts = in_chunks(lambda h, t: logprobs_of(palm.logits(h), t, temperature), hidden, targets, palm.config.num_tokens)
    picked, entropy = (torch.cat(column, dim=1).view(targets.shape) for column in zip(*parts))
    return picked, entropy


def blocks_fallback(palm: "PaLM", device: torch.device, dtype: torch.dtype) -> str | None:
    """Why no block can run on the fused kernels. One that was edited is passed over by itself, when it is reached."""
    config = palm.config
    if cause := _switched_off(palm) or kernels.unavailable(device):
        return cause
    if not block.covers(config, dtype):
        widths = f"a dim that {128 if config.parallel_block else 64} divides, a feed-forward width that 128 divides"
        return f"the kernels take 16 bits, {widths}, and heads of 32, 64, 128 or 256"
    if all(edits.block_edit(layer, config) for layer in palm.layers):
        return edits.block_edit(palm.layers[0], config) if len(palm.layers) else "there are no blocks"
    shape, stored = tuple(getattr(config, name) for name in trials.BLOCK_SHAPE), next(palm.token_emb.parameters()).dtype
    learns = torch.is_grad_enabled()  # a model that only samples is spared the backward kernels
    case = shape, dtype, stored, learns, block.gates_in_products(config, palm.step_options)
    return edits.block_code_edit(config) or trials.failure(trials.block_trial, device, *case)


def head_fallback(palm: "PaLM", device: torch.device) -> str | None:
    """Why the logits cannot be made, used and dropped in one sweep."""
    if torch.compiler.is_compiling():
        return "it is being compiled"
    if cause := _switched_off(palm) or edits.head_edit(palm):
        return cause
    if kernels.unavailable(device):  # the sweep then runs on PyTorch's operators
        return None
    return trials.failure(trials.loss_trial, device, palm.config.num_tokens, dtype_of(palm, device))


def divergence_fallback(palm: "PaLM", logits: Tensor) -> str | None:
    """Why the KL divergence of `logits` (rows, V) from another model's cannot be summed by our kernel."""
    if not kernels.usable(logits):
        return "no kernel takes these logits"
    return _switched_off(palm) or trials.failure(trials.divergence_trial, logits.device, logits.shape[1], logits.dtype)


def decoding_fallback(palm: "PaLM", device: torch.device) -> str | None:
    """Why our decode step, on Triton kernels or for a CPU, cannot stand in for the whole model."""
    config = palm.config
    if cause := _switched_off(palm) or edits.model_edit(palm, int8=device.type != "cpu"):
        return cause
    if config.attn_backend != "auto":
        return f"attn_backend={config.attn_backend!r} was asked for"
    if any(map(is_sharded, palm.layers)) or {weight.device for weight in palm.parameters()} != {device}:
        return "its weights are not all on one device"
    layers = [
        palm.token_emb,
        palm.output_layer(),
        *(each for layer in palm.layers for each in edits.linears(layer)),
    ]
    if len({compute_dtype(w, device) for layer in layers for w in layer.parameters() if not is_packed(w)}) > 1:
        return "its layers compute in several dtypes"
    if device.type != "cpu":
        if cause := kernels.unavailable(device):
            return cause
        if config.dim_head not in DECODED_HEAD_SIZES or dtype_of(palm, device) == torch.float64:
            return "the kernels take 16 or 32 bits, and heads of 16, 32, 64, 128 or 256"
    return None


def sampling_fallback(palm: "PaLM") -> str | None:
    """Why tokens cannot be drawn by our kernel, with which every graphed step ends."""
    return _switched_off(palm) or kernels.unavailable(next(palm.parameters()).device) or source.edit("sampling")


def graph_fallback(model: nn.Module) -> str | None:
    """Why the model's own code cannot be replayed as a CUDA graph, as far as can be told without running it."""
    if len({weight.device for weight in model.parameters()}) > 1 or any(map(is_sharded, model.modules())):
        return "its weights are not all on one device"
    return first_hook(model)  # a hook is Python that must run every time


def packing_fallback(palm: "PaLM", device: torch.device) -> str | None:
    """Why texts cannot share a row. Edited code may carry something from token to token, and so from text to text."""
    config, dtype = palm.config, dtype_of(palm, device)
    if not config.causal or config.attn_backend != "auto" or not has_packed_kernel(device, dtype, config.dim_head):
        return "no attention kernel takes this case packed"
    return edits.model_edit(palm) or blocks_fallback(palm, device, dtype)


def describe(palm: "PaLM", device: torch.device, dtype: torch.dtype, decoding: bool = False) -> dict[str, str]:
    """The path that each part of `palm` takes when it computes in `dtype`, and why."""
    with torch.autocast(device.type, dtype, enabled=dtype.itemsize == 2):
        parts = {
            "blocks": ("fused kernels", blocks_fallback(palm, device, dtype) or edits.blocks_edit(palm)),
            "loss": ("one sweep", edits.loss_edit(palm) or head_fallback(palm, device)),
        }
        if decoding:
            path = "lean CPU step" if device.type == "cpu" else "kernels in a CUDA graph"
            parts["decoding"] = path, decoding_fallback(palm, device)
    return {part: f"the model's own code ({cause})" if cause else path for part, (path, cause) in parts.items()}


def dtype_of(palm: "PaLM", device: torch.device) -> torch.dtype:
    """That of the residual stream."""
    return compute_dtype(next(palm.token_emb.parameters()), device)


def _switched_off(palm: "PaLM") -> str | None:
    if not palm.config.flash_attn:
        return "flash_attn=False"
    if not palm.use_twins:
        return "use_twins is False"
    return None if palm.use_fast_paths else "use_fast_paths is False"


def _has_own_loss(kind: Any) -> bool:
    """`edits.loss_edit` for `torch.compile`, which can pass a class, but no module, to what it does not trace."""
    return kind.cross_entropy.__module__ != "palm_flash.palm" or source.edit("the loss") is not None


_has_own_loss._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _call(layer: nn.Module, *inputs: Any) -> Tensor:
    return layer(*inputs)


def _outer_layer(palm: "PaLM", fused: bool, compiles: bool, layer: nn.Module, x: Tensor) -> Tensor:
    """The embedding or the last norm. The norm's kernel is tried as part of a block's."""
    config = palm.config
    if layer is palm.token_emb:
        pays = fused or (compiles and not _switched_off(palm))
        is_unedited = pays and not edits.leaf_edit(layer, nn.Embedding, (config.num_tokens, config.dim))
        return block.embed(layer, x) if is_unedited else layer(x)
    if fused and block.takes(x) and not edits.norm_edit(layer, config):
        return block.norm(layer, x)
    return compiled.forward(layer, x) if compiles and compiled.can_compile(layer) else layer(x)


def _block(palm: "PaLM", fused: bool, compiles: str, layer: Any, *inputs: Any) -> Tensor:
    fused = fused and not edits.block_edit(layer, palm.config)
    compiles = compiles if compiles != "none" and compiled.can_compile(layer) else "none"
    if not (fused or compiles != "none") or layer._compiled_call_impl is not None:
        return layer(*inputs)
    if not is_sharded(layer):
        return _whole_block(palm, fused, compiles, layer, *inputs)
    layer.forward = partial(_whole_block, palm, fused, compiles, layer)  # inside the call, which gathers the weights
    try:
        return layer(*inputs)
    finally:
        del layer.forward


def _whole_block(palm: "PaLM", fused: bool, compiles: str, layer: Any, *inputs: Any) -> Tensor:
    if fused and _fits(layer, *inputs):
        return block.block(layer, *inputs, step=palm.step_options)
    if compiles != "none":
        return compiled.forward(layer, *inputs, decoding=compiles == "decoding")
    return type(layer).forward(layer, *inputs)


def _fits(layer: Any, x: Tensor, rotary: Tensor, attention: Any, adapter: Any = None) -> bool:
    int8 = not torch.is_grad_enabled()  # for a backward pass the fused block would keep each matrix in floats
    return (
        block.takes(x)
        and rotary.ndim == 3  # all rows share their positions
        and not (edits.weights_edit(layer, layer.config, int8) or edits.adapter_edit(adapter))
        and all(is_packed(m.weight) or compute_dtype(m.weight, x.device) == x.dtype for m in edits.linears(layer))
    )
