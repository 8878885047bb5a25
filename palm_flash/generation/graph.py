"""Decoding as a CUDA graph: a whole step, sampling included, replays with one launch and no wait for the host.

A layer is three kernels at batch 1, and four at larger batches, where cuBLAS does the products. A graph holds
addresses, so all that changes between steps or calls lives in the buffers of a `Decoder`. Decoders are kept for each
model, by rounded batch size and length, and dropped when a weight moves.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from palm_flash import kernels
from palm_flash.generation.loop import Chunks, Request, Step
from palm_flash.layers import fused
from palm_flash.layers.cache import KVCache
from palm_flash.layers.config import PaLMConfig
from palm_flash.layers.lora import Adapter
from palm_flash.layers.norm import LAYER_NORM_EPS, QK_NORM_EPS, compute_dtype
from palm_flash.layers.rotary import rotary_table

MIN_NEW_TOKENS = 17  # fewer take less time in the plain loop than compiling the kernels would
SLICES = 2  # of the output projection's sum, at batches over 1
MAX_DECODERS = 4  # for each model
MAX_MEMORY_SHARE = 0.1  # of the GPU, for the idle decoders' caches

_idle: weakref.WeakKeyDictionary[nn.Module, "Decoders"] = weakref.WeakKeyDictionary()


class Layer(NamedTuple):
    gain: Tensor
    proj_in: Tensor
    qk_gain: Tensor | None
    proj_out: Tensor


class Weights(NamedTuple):
    embedding: Tensor
    layers: list[Layer]
    gain: Tensor


def applies(model: nn.Module, config: PaLMConfig, request: Request) -> bool:
    device = request.prompt.device
    leaves = [module for module in model.modules() if hasattr(module, "weight")]
    return (
        config.flash_attn
        and config.attn_backend == "auto"
        and config.dim_head in (16, 32, 64, 128, 256)
        and config.ff_width % SLICES == 0
        and request.new_tokens >= MIN_NEW_TOKENS
        and all(fused.is_plain(module) and kernels.usable(module.weight) for module in leaves)  # type: ignore[arg-type]
        and len({compute_dtype(leaf.weight, device) for leaf in leaves if leaf.weight.ndim == 2}) == 1  # type: ignore
    )


class Decoder:
    """The buffers of one batch size and capacity, and the graph that steps them."""

    def __init__(self, config: PaLMConfig, batch: int, capacity: int, like: Tensor) -> None:
        from palm_flash.kernels.decode import scratch

        self.config = config
        self.store = like.new_zeros(config.depth, 2, batch, capacity, config.dim_head)
        self.x, self.proj = like.new_zeros(batch, config.dim), like.new_zeros(batch, sum(config.parts))
        self.hidden = like.new_zeros(batch, config.attn_width + config.ff_width)
        self.logits = like.new_zeros(batch, config.num_tokens)
        self.rotary = like.new_zeros(capacity, 3, config.dim_head // 2, dtype=torch.float32)
        self.tokens = like.new_zeros(batch, capacity, dtype=torch.int64)
        self.lengths, self.produced = (like.new_zeros(batch, dtype=torch.int32) for _ in range(2))
        self.settings, self.seed = like.new_zeros(3, dtype=torch.float32), like.new_zeros(1, dtype=torch.int64)
        self.scratch = scratch(batch, capacity, config.heads, config.dim_head, like.device)
        self.graph: torch.cuda.CUDAGraph | None = None

    def start(self, step: Step, weights: Weights, request: Request) -> None:
        """Run the prompts through the model, into this cache, and draw the first tokens."""
        (prompts, T), samples, sampling = request.prompt.shape, request.samples, request.sampling
        rows, device = prompts * samples, self.x.device
        cache = KVCache(self.store[:, :, :rows:samples, : request.span], self.lengths.new_zeros(prompts))
        self.logits[:rows] = step(request.prompt, request.mask, cache).repeat_interleave(samples, dim=0)
        if samples > 1:
            groups = self.store[:, :, :rows, :T].unflatten(2, (prompts, samples))
            groups[:, :, :, 1:] = groups[:, :, :, :1].clone()
        self.lengths.zero_()[:rows] = cache.lengths.repeat_interleave(samples)
        self.lengths[:rows] -= 1  # drawing counts one token, and the first has not reached the cache yet
        self.produced.zero_()
        positions = torch.arange(request.span, device=device)
        self.rotary[: request.span] = rotary_table(self.config, positions, request.span, self.x.dtype)
        self.settings.copy_(torch.tensor([sampling.temperature, sampling.top_k or torch.inf, sampling.top_p or 1.0]))
        source = request.generator.device if request.generator else device
        self.seed.copy_(torch.randint(2**62, (1,), generator=request.generator, device=source))
        self._draw(weights)

    def advance(self, weights: Weights) -> None:
        """One more token for every row."""
        if self.graph is not None:
            self.graph.replay()
            return
        with torch.autocast("cuda", enabled=False):
            self.step(weights)  # a real step, which also compiles the kernels
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self.step(weights)
        self.graph = graph

    def step(self, weights: Weights) -> None:
        from palm_flash.kernels.decode import attend_and_gate
        from palm_flash.kernels.gemv import project_onto

        pending = None  # the last block's output, in slices that are yet to be added to x
        for layer, store in zip(weights.layers, self.store):
            self._project_normed(pending, layer.gain, layer.proj_in, self.proj)
            cached = store, self.lengths, self.rotary
            attend_and_gate(self.proj, self.hidden, *cached, layer.qk_gain, QK_NORM_EPS, *self.scratch)
            if len(self.x) == 1:
                project_onto(self.hidden, layer.proj_out, self.x)
            else:  # a long sum with few outputs leaves most of the GPU idle, unless it is cut into slices
                hidden, weight = (t.unflatten(1, (SLICES, -1)).transpose(0, 1) for t in (self.hidden, layer.proj_out))
                pending = torch.bmm(hidden, weight.mT)
        self._project_normed(pending, weights.gain, weights.embedding, self.logits)
        self._draw(weights)

    def _project_normed(self, pending: Tensor | None, gain: Tensor, weight: Tensor, out: Tensor) -> None:
        from palm_flash.kernels.gemv import project_normed
        from palm_flash.kernels.norm import add_and_norm

        if len(self.x) == 1:
            project_normed(self.x, gain, weight, out, LAYER_NORM_EPS)
        else:
            torch.mm(add_and_norm(self.x, pending, gain, LAYER_NORM_EPS), weight.T, out=out)

    def _draw(self, weights: Weights) -> None:
        from palm_flash.kernels.sample import sample_and_embed

        counters = self.tokens, self.produced, self.lengths
        sample_and_embed(
            self.logits, self.settings, self.seed, *counters, weights.embedding, self.config.embed_scale, self.x
        )


class Decoders:
    """One model's decoders, and the copies of its weights that a cast or a LoRA merge calls for."""

    def __init__(self) -> None:
        self.copies: dict[tuple, Tensor] = {}
        self.addresses: tuple = ()
        self.by_shape: dict[tuple[int, int], Decoder] = {}

    def prepare(self, weights: Weights, adapters: Sequence[Adapter | None], dtype: torch.dtype) -> Weights:
        """The weights as the kernels read them. Copies are refilled on every call, so none can be stale."""
        old, self.copies = self.copies, {}

        def ready(place: str, weight: Tensor, changes: bool) -> Tensor:
            if weight.dtype == dtype and weight.is_contiguous() and not changes:
                return weight
            key = (place, weight.shape, weight.device, dtype)
            self.copies[key] = old[key] if key in old else weight.new_empty(weight.shape, dtype=dtype)
            return self.copies[key].copy_(weight)

        layers = []
        for i, (layer, adapter) in enumerate(zip(weights.layers, adapters)):
            proj_in = ready(f"in {i}", layer.proj_in, adapter is not None)
            proj_out = ready(f"out {i}", layer.proj_out, adapter is not None)
            if adapter is not None:
                adapter.merge_into(proj_in, proj_out)
            layers.append(layer._replace(proj_in=proj_in, proj_out=proj_out))
        weights = Weights(ready("embedding", weights.embedding, False), layers, weights.gain)
        tensors = [weights.embedding, weights.gain, *(t for layer in layers for t in layer if t is not None)]
        addresses = tuple((t.data_ptr(), t.dtype) for t in tensors)
        if addresses != self.addresses:
            self.addresses, self.by_shape = addresses, {}
        return weights

    def keep(self, shape: tuple[int, int], decoder: Decoder) -> None:
        """Add a decoder, and drop the least recently used while there are too many or they are too large."""
        self.by_shape[shape] = decoder
        room = MAX_MEMORY_SHARE * torch.cuda.get_device_properties(decoder.x.device).total_memory
        while len(self.by_shape) > MAX_DECODERS or sum(d.store.nbytes for d in self.by_shape.values()) > room:
            del self.by_shape[next(iter(self.by_shape))]


def graph_decode(
    model: nn.Module,
    config: PaLMConfig,
    weights: Weights,
    adapters: Sequence[Adapter | None],
    step: Step,
    request: Request,
) -> Chunks:
    rows = len(request.prompt) * request.samples
    shape = _round_up(rows, 64), max(_round_up(request.span, 4096), 256)
    # Taken out while in use: a second stream from the same model, open at the same time, gets buffers of its own.
    decoders = _idle.pop(model, None) or Decoders()
    with torch.inference_mode(False), torch.no_grad():  # buffers made in inference mode could not be reused outside it
        weights = decoders.prepare(weights, adapters, compute_dtype(weights.embedding, request.prompt.device))
        decoder = decoders.by_shape.pop(shape, None) or Decoder(config, *shape, like=weights.embedding)
    try:
        decoder.start(step, weights, request)
        for start in range(0, request.new_tokens, request.chunk):
            stop = min(start + request.chunk, request.new_tokens)
            for _ in range(max(start, 1), stop):
                decoder.advance(weights)
            yield decoder.tokens[:rows, start:stop].clone()
    finally:
        decoders.keep(shape, decoder)
        _idle[model] = decoders


def release(model: nn.Module) -> None:
    """Free the graphs, caches and weight copies kept for `model`."""
    _idle.pop(model, None)


def _round_up(size: int, largest_step: int) -> int:
    """To a power of two, or past `largest_step` to a multiple of it."""
    return 1 << (size - 1).bit_length() if size <= largest_step else -(-size // largest_step) * largest_step
