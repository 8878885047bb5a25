"""The one chooser, for training, prefill and decoding. The plain model is the specification.

A twin stands in only where it can run, the modules are the stock ones (`stock`), and it has given the plain code's
results on a random input (`trials`). Each `*_obstacle` says why not, or returns None.
"""

import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from palm_flash.attention.packed import has_packed_kernel
from palm_flash.fast import block, compiled, kernels, loss, stock, trials, update
from palm_flash.layers.cache import KVCache
from palm_flash.layers.dtypes import compute_dtype, is_packed
from palm_flash.layers.loss import in_chunks, logprobs_of
from palm_flash.layers.norm import LayerNorm
from palm_flash.layers.offload import recomputed

MIN_TOKENS = 1024  # a smaller training batch of no fixed shape is spared the compilation
DECODED_HEAD_SIZES = (16, 32, 64, 128, 256)

_verdicts: weakref.WeakKeyDictionary[nn.Module, dict[tuple, str | None]] = weakref.WeakKeyDictionary()
_warned: set[str] = set()


def choose(palm: Any, tokens: Tensor, cache: KVCache | None = None, packed: bool = False) -> Callable[..., Tensor]:
    """`run`, such that `run(layer, *inputs)` is `layer(*inputs)` for the layers of `palm`."""
    fused, compiles = False, "none"
    if not torch.compiler.is_compiling():
        compiles = "decoding" if getattr(cache, "compiles", False) else update.current.compiles
        pays = tokens.numel() >= MIN_TOKENS or palm.fixed_shapes or packed
        pays = pays if cache is None else tokens.shape[1] > 1
        fused = pays and blocks_obstacle(palm, tokens.device, dtype_of(palm, tokens.device)) is None
    call = partial(_block, palm.config, fused and compiles != "all", compiles) if fused or compiles != "none" else _call
    recomputes = palm.activation_checkpointing and torch.is_grad_enabled() and cache is None

    def run(layer: nn.Module, *inputs: Any) -> Tensor:
        if layer is palm.token_emb or layer is palm.norm:
            return _outer_layer(palm, fused, compiles in ("all", "own"), layer, *inputs)
        return recomputed(call, layer, layer, *inputs) if recomputes else call(layer, *inputs)

    return run


def cross_entropy(palm: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    """`palm.cross_entropy(hidden, targets)`, without holding all the logits."""
    if loss_obstacle(palm, hidden.device) is None:
        return loss.summed_cross_entropy(hidden, palm.head_weight(), targets, palm.config.z_loss)
    return torch.stack(in_chunks(palm.cross_entropy, hidden, targets, palm.config.num_tokens)).sum()


def logprobs(palm: Any, hidden: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """`logprobs_of(palm.logits(hidden), targets)`, without holding all the logits."""
    if loss_obstacle(palm, hidden.device) is None:
        return loss.token_logprobs(hidden, palm.head_weight(), targets, temperature)
    parts = in_chunks(lambda h, t: logprobs_of(palm.logits(h), t, temperature), hidden, targets, palm.config.num_tokens)
    picked, entropy = (torch.cat(column, dim=1).view(targets.shape) for column in zip(*parts))
    return picked, entropy


def blocks_obstacle(palm: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why no block can run on the fused kernels. One that was edited is passed over by itself, when it is reached."""
    if cause := _switched_off(palm) or kernels.obstacle(device):
        return cause
    if not block.covers(palm.config, dtype):
        return "the kernels take 16 bits, a width that 128 divides, and heads of 32, 64, 128 or 256"
    if all(stock.block_edit(layer, palm.config) for layer in palm.layers):
        return stock.block_edit(palm.layers[0], palm.config) if len(palm.layers) else "there are no blocks"
    stored = next(palm.token_emb.parameters()).dtype
    learns = torch.is_grad_enabled()  # a model that only samples is spared the backward kernels
    return _tried(palm, trials.block_trial, device, dtype, stored, learns, block.gates_in_products(palm.config))


def loss_obstacle(palm: Any, device: torch.device) -> str | None:
    if torch.compiler.is_compiling():
        return "it is being compiled"
    cause = _switched_off(palm) or stock.head_edit(palm)
    return cause or _tried(palm, trials.loss_trial, device, dtype_of(palm, device))


def decoding_obstacle(palm: Any, device: torch.device, rows: int, span: int) -> str | None:
    """Why the decode step's twin, on Triton kernels or for a CPU, cannot stand in for the whole model."""
    config = palm.config
    if cause := _switched_off(palm) or stock.model_edit(palm, int8=device.type != "cpu"):
        return cause
    if config.attn_backend != "auto":
        return f"attn_backend={config.attn_backend!r} was asked for"
    if any(map(stock.is_sharded, palm.layers)) or {weight.device for weight in palm.parameters()} != {device}:
        return "its weights are not all on one device"
    layers = [palm.token_emb, *(linear for layer in palm.layers for linear in (layer.proj_in, layer.proj_out))]
    if len({compute_dtype(w, device) for layer in layers for w in layer.parameters() if not is_packed(w)}) > 1:
        return "its layers compute in several dtypes"
    if device.type != "cpu":
        if cause := kernels.obstacle(device):
            return cause
        if config.dim_head not in DECODED_HEAD_SIZES or dtype_of(palm, device) == torch.float64:
            return "the kernels take 16 or 32 bits, and heads of 16, 32, 64, 128 or 256"
    return _tried(palm, trials.decode_trial, device, min(rows, 2), trials.length_for(config, span))


def sampling_obstacle(palm: Any, sampling: Any) -> str | None:
    """Why tokens cannot be drawn by our kernel, with which every graphed step ends."""
    device = next(palm.parameters()).device
    return (
        _switched_off(palm) or kernels.obstacle(device) or _tried(palm, trials.sampling_trial, device, type(sampling))
    )


def graph_obstacle(model: nn.Module) -> str | None:
    """Why the model's own code cannot be replayed as a CUDA graph, as far as can be told without running it."""
    if len({weight.device for weight in model.parameters()}) > 1 or any(map(stock.is_sharded, model.modules())):
        return "its weights are not all on one device"
    return stock.hooked(model)  # a hook is Python that must run every time


def packing_obstacle(palm: Any, device: torch.device) -> str | None:
    """Why texts cannot share a row. Edited code may carry something from token to token, and so from text to text."""
    config, dtype = palm.config, dtype_of(palm, device)
    if not config.causal or config.attn_backend != "auto" or not has_packed_kernel(device, dtype, config.dim_head):
        return "no attention kernel takes this case packed"
    cause = stock.model_edit(palm) or blocks_obstacle(palm, device, dtype)
    return cause or _tried(palm, trials.packing_trial, device)


def source_edit(palm: Any) -> str | None:
    """Why `palm` is not the architecture that we ship, by any change to its modules or to our source."""
    if edit := stock.model_edit(palm, int8=True):
        return edit
    cpu, length = torch.device("cpu"), trials.length_for(palm.config, 256)
    failure = trials.run(trials.decode_trial, palm, cpu, 2, length) or trials.run(trials.shipped_trial, palm, cpu)
    return failure and "the model's source was edited"


def describe(palm: Any, device: torch.device, dtype: torch.dtype, decoding: bool = False) -> dict[str, str]:
    """The path that each part of `palm` takes when it computes in `dtype`, and why."""
    edit = stock.blocks_edit(palm)
    with torch.autocast(device.type, dtype, enabled=dtype.itemsize == 2):
        parts = {
            "blocks": ("fused kernels", blocks_obstacle(palm, device, dtype) or edit),
            "loss": ("one sweep", loss_obstacle(palm, device)),
        }
        if decoding:
            twin = "lean CPU step" if device.type == "cpu" else "kernels in a CUDA graph"
            parts["decoding"] = twin, decoding_obstacle(palm, device, 1, 256)
    return {part: f"the model's own code ({cause})" if cause else twin for part, (twin, cause) in parts.items()}


def dtype_of(palm: Any, device: torch.device) -> torch.dtype:
    """That of the residual stream."""
    return compute_dtype(next(palm.token_emb.parameters()), device)


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=2)


def _switched_off(palm: Any) -> str | None:
    if not palm.config.flash_attn or not palm.use_twins:
        return "use_twins is False" if palm.config.flash_attn else "flash_attn=False"
    return None if stock.stock_class(palm) else "it is no PaLM"


def _tried(palm: Any, trial: Callable[..., None], device: torch.device, *case: Any) -> str | None:
    """The verdict of `trial`, which is run on first use and again whenever the plain code is replaced."""
    verdicts, key = _verdicts.setdefault(palm, {}), (trial, device, *case, repr(palm.config), stock.source_identity())
    if key not in verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "a trial cannot run inside a CUDA graph"
        verdicts[key] = failure = trials.run(trial, palm, device, *case)
        if failure:
            warn_once(f"palm-flash runs the model's own code in place of faster twins of it, since {failure}")
    return verdicts[key]


def _call(layer: nn.Module, *inputs: Any) -> Tensor:
    return layer(*inputs)


def _outer_layer(palm: Any, fused: bool, compiles: bool, layer: nn.Module, x: Tensor) -> Tensor:
    """The embedding or the last norm. The norm's twin is tried as part of a block's."""
    config = palm.config
    if layer is palm.token_emb:
        pays = fused or (compiles and not _switched_off(palm))
        is_stock = pays and not stock.leaf_edit(layer, nn.Embedding, (config.num_tokens, config.dim))
        return block.embed(layer, x) if is_stock else layer(x)
    if fused and block.takes(x) and not stock.leaf_edit(layer, LayerNorm, (config.dim,)):
        return block.norm(layer, x)
    return compiled.forward(layer, x) if compiles and compiled.can_compile(layer) else layer(x)


def _block(config: Any, fused: bool, compiles: str, layer: Any, *inputs: Any) -> Tensor:
    fused = fused and not stock.block_edit(layer, config)
    compiles = compiles if compiles != "none" and compiled.can_compile(layer) else "none"
    if not (fused or compiles != "none") or layer._compiled_call_impl is not None:
        return layer(*inputs)
    if not stock.is_sharded(layer):
        return _whole_block(fused, compiles, layer, *inputs)
    layer.forward = partial(_whole_block, fused, compiles, layer)  # inside the call, which gathers the weights
    try:
        return layer(*inputs)
    finally:
        del layer.forward


def _whole_block(fused: bool, compiles: str, layer: Any, *inputs: Any) -> Tensor:
    if fused and _fits(layer, *inputs):
        return block.block(layer, *inputs)
    if compiles != "none":
        return compiled.forward(layer, *inputs, decoding=compiles == "decoding")
    return type(layer).forward(layer, *inputs)


def _fits(layer: Any, x: Tensor, rotary: Tensor, attention: Any, adapter: Any = None) -> bool:
    int8 = not torch.is_grad_enabled()  # for a backward pass the twin would keep each matrix in floats
    return (
        block.takes(x)
        and rotary.ndim == 3  # all rows share their positions
        and not (stock.weights_edit(layer, layer.config, int8) or stock.adapter_edit(adapter))
        and all(
            is_packed(w) or compute_dtype(w, x.device) == x.dtype for w in (layer.proj_in.weight, layer.proj_out.weight)
        )
    )
