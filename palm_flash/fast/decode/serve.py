"""Serving one `generate` call: the fastest way that gives what the model's own `forward` would.

From the fastest down: our decode step; the model's own step in a CUDA graph; that step in the plain loop;
and, for a model that carries something from token to token outside its cache, a full pass for every token.
"""

import warnings
import weakref
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from palm_flash.fast import chooser, graphs, kernels, trials
from palm_flash.fast.decode.cpu import CpuStep
from palm_flash.fast.decode.decoder import Buffers, Decoder, Weights, readable, weights_of
from palm_flash.fast.decode.own_decoder import OwnDecoder, StaticCache
from palm_flash.layers.cache import KVCache
from palm_flash.layers.config import PaLMConfig
from palm_flash.layers.lora import Adapter
from palm_flash.runtime.dtypes import compute_dtype, is_packed
from palm_flash.runtime.modules import hooks_lifted, is_sharded
from palm_flash.waiting import waiting_for

if TYPE_CHECKING:
    from palm_flash.palm import PaLM

Step = Callable[..., Tensor]  # (tokens, mask, cache) -> logits
Chunks = Generator[Tensor, None, None]
MAX_DECODERS = 4  # for each model
MAX_MEMORY_SHARE = 0.1  # of the GPU, for the idle decoders' caches
MAX_CHECKED = 16_384  # tokens of the text on which an edited model's cache is checked
COMPILE_AFTER = 512  # an edited model's step is compiled once it has been asked for this many

_idle: weakref.WeakKeyDictionary[nn.Module, "Decoders"] = weakref.WeakKeyDictionary()


class Decoders:
    """What is kept for one model between calls: decoders by rounded batch size and length, and copies of weights."""

    def __init__(self) -> None:
        self.copies: dict[tuple, Tensor] = {}
        self.addresses: tuple = ()
        self.by_shape: dict[tuple[int, int], Decoder] = {}
        self.own_steps, self.failure = 0, ""
        self.checked_model: tuple = ()  # the fingerprint for which `checked` holds
        self.checked: dict[bool, tuple[int, bool]] = {}  # for each kind of cache: up to which length, and the answer
        self.has_warned = False

    def prepare(self, weights: Weights, adapters: Sequence[Adapter | None], dtype: torch.dtype) -> Weights:
        """`readable` weights. The decoders are dropped if one has moved."""
        weights = readable(weights, adapters, dtype, self.copies)
        tensors = [weights.embedding, weights.untied, weights.gain, *(t for layer in weights.layers for t in layer)]
        addresses = tuple((t.data_ptr(), t.dtype) for t in tensors if t is not None)
        if addresses != self.addresses:
            self.addresses, self.by_shape = addresses, {}
        return weights

    def keep(self, shape: tuple[int, int], decoder: Decoder) -> None:
        """Add a decoder, and drop the least recently used while there are too many or they are too large."""
        self.by_shape[shape] = decoder
        room = MAX_MEMORY_SHARE * torch.cuda.get_device_properties(decoder.x.device).total_memory
        while len(self.by_shape) > MAX_DECODERS or sum(d.store.nbytes for d in self.by_shape.values()) > room:
            del self.by_shape[next(iter(self.by_shape))]


def decode(palm: "PaLM", adapters: Sequence[Adapter | None], step: Step, request: Any, plain: Callable) -> Chunks:
    """The new tokens of a `Request`. `plain(step, cached)` is the plain loop, with a cache or with full passes."""
    device, rows = request.prompt.device, len(request.prompt) * request.samples
    kept = _idle.setdefault(palm, Decoders())
    is_unedited = not kept.failure and chooser.decoding_fallback(palm, device) is None
    if is_unedited and device.type == "cpu":
        lean = CpuStep(palm, adapters, request.capacity, rows)
        yield from plain(lambda t, mask, cache: lean(t, cache) if _is_step(t, mask, cache) else step(t, mask, cache))
        return
    graphed = _can_copy_cache(request) and not kept.failure and not chooser.sampling_fallback(palm)
    if graphed and is_unedited:
        chunks = graph_decode(palm, palm.config, weights_of(palm), adapters, step, request)
    elif graphed and not chooser.graph_fallback(palm) and _cache_is_enough(palm, step, request, static=True):
        chunks = _own_decode(palm, step, request, kept)
    else:
        yield from plain(step, is_unedited or _cache_is_enough(palm, step, request, static=False))
        return
    try:
        with waiting_for("the first tokens, for which kernels are compiled and a CUDA graph is captured"):
            first = next(chunks)
    except (ValueError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        kept.failure = kernels.failure_in_words(error)
        _idle[palm] = kept
        warnings.warn(f"palm-flash decodes with plain PyTorch, since a kernel failed ({kept.failure})", stacklevel=1)
        yield from plain(step)
        return
    try:
        yield first
        yield from chunks
    finally:
        chunks.close()


def graph_decode(
    model: nn.Module, config: PaLMConfig, weights: Weights, adapters: Sequence[Adapter | None], step: Step, request: Any
) -> Chunks:
    shape = _shape(config, request)
    # Taken out while in use: a second stream from the same model, open at the same time, gets buffers of its own.
    decoders = _idle.pop(model, None) or Decoders()
    with torch.inference_mode(False), torch.no_grad():  # buffers made in inference mode could not be reused outside it
        weights = decoders.prepare(weights, adapters, compute_dtype(weights.embedding, request.prompt.device))
        decoder = decoders.by_shape.pop(shape, None)
        if decoder is None or decoder.config != config:
            decoder = Decoder(config, *shape, like=weights.embedding)
    try:
        decoder.start(step, weights, request, model)
        yield from _chunks(decoder, partial(decoder.advance, weights), request)
    finally:
        decoders.keep(shape, decoder)
        _idle[model] = decoders


def release(model: nn.Module) -> None:
    """Free the graphs, caches and weight copies kept for `model`."""
    _idle.pop(model, None)


def _own_decode(palm: "PaLM", step: Step, request: Any, kept: Decoders) -> Chunks:
    device = request.prompt.device
    like = torch.empty(0, device=device, dtype=chooser.dtype_of(palm, device))
    decoder = OwnDecoder(palm.config, *_shape(palm.config, request), like)
    if request.cache is None:  # a chat asks for far more tokens than it takes, and should not wait for the compiler
        kept.own_steps += request.new_tokens
    decoder.start(palm, step, request, compiles=kept.own_steps >= COMPILE_AFTER)
    yield from _chunks(decoder, decoder.advance, request)


def _chunks(decoder: Buffers, advance: Callable[[int], None], request: Any) -> Chunks:
    rows, done = len(request.prompt) * request.samples, 1
    cache, prompt_end = request.cache, request.history + request.prompt.shape[1]
    for start in range(0, request.new_tokens, request.chunk):
        stop = min(start + request.chunk, request.new_tokens)
        goal = max(stop, min(2, request.new_tokens))  # a step comes before the first token leaves, in case it fails
        advance(max(goal - done, 0))
        done = max(goal, done)
        if request.logprobs is not None:
            request.logprobs.append(decoder.logprobs[:rows, start:stop].clone())
        if cache is not None:  # as in the plain loop, it holds all but the last token that has left
            new = slice(cache.used, prompt_end + stop - 1)
            cache.store[:, :, :, new] = decoder.store[:, :, :rows, new]
            cache.used, cache.lengths = new.stop, torch.full_like(cache.lengths, new.stop)
        yield decoder.tokens[:rows, start:stop].clone()


def _can_copy_cache(request: Any) -> bool:
    """Whether a decoder can stand in for the caller's cache. Its rows have no gaps, and it never checks for room."""
    if (cache := request.cache) is None:
        return True
    fits = len(cache.lengths) == len(request.prompt) and cache.used + request.span <= cache.capacity
    return fits and type(cache) is KVCache and cache.mask is None and request.mask is None


def _cache_is_enough(palm: "PaLM", step: Step, request: Any, static: bool) -> bool:
    """Whether a step on a cache gives the logits of a full pass. Hooks are taken to treat each token by itself."""
    if any(map(is_sharded, palm.layers)):  # every process would have to make the same passes
        return True
    length = min(max(request.span + request.history, 8), MAX_CHECKED)
    kept, fingerprint = _idle.setdefault(palm, Decoders()), graphs.fingerprint(palm)
    if fingerprint != kept.checked_model:
        kept.checked_model, kept.checked = fingerprint, {}
    longest, agrees = kept.checked.get(static, (0, True))
    if length <= longest or not agrees:
        return agrees
    with hooks_lifted(palm):
        agrees = _steps_agree(palm, step, request.prompt.device, length, static)
    if not (agrees or static or kept.has_warned):
        kept.has_warned = True
        warnings.warn(
            "this model carries something from token to token that its key/value cache does not hold, "
            "so generation makes a full pass for every token",
            stacklevel=1,
        )
    # A zero matrix would hide a difference, until it has learned.
    if all(weight.is_meta or weight.any() for weight in palm.palm_parameters() if type(weight) is nn.Parameter):
        kept.checked[static] = length, agrees
    return agrees


def _steps_agree(palm: "PaLM", step: Step, device: torch.device, length: int, static: bool) -> bool:
    tokens = (torch.arange(length, device=device)[None] ** 2 * 7919 + 13) % 10_007 % palm.config.num_tokens
    cache, full = palm.new_cache(1, length), step(tokens, None, None)
    try:
        for piece in tokens[:, :-1].tensor_split(2, dim=1):  # in the second, a token's index is not its position
            step(piece, None, cache)
        cached = step(tokens[:, -1:], None, StaticCache(cache.store, cache.lengths, span=length) if static else cache)
    except torch.OutOfMemoryError:
        raise
    except (ValueError, RuntimeError):  # for example, more key/value heads than the cache holds
        return False
    if any(is_packed(weight) or type(weight) is not nn.Parameter for weight in palm.parameters()):
        limit = 0.25  # quantized activations are rounded by what stands beside them
    else:
        dtype = min((compute_dtype(weight, device) for weight in palm.parameters()), key=lambda dtype: dtype.itemsize)
        with torch.autocast(device.type, enabled=False):
            limit = _tolerance(device, dtype)
    return bool(trials.relative_error(cached, full) < limit or not full.isfinite().all())


def _tolerance(device: torch.device, dtype: torch.dtype) -> float:
    """What rounding explains. The user may have let fp32 products run in fewer bits, so that is measured."""
    if dtype.itemsize == 2:
        return trials.TOLERANCE
    matrix = torch.arange(128.0 * 128, dtype=torch.float32, device="cpu").view(128, 128).square().sin()
    error = trials.relative_error((matrix.to(device) @ matrix.to(device)).cpu(), matrix.double() @ matrix.double())
    return max(1e-3, 30 * error.item())


def _is_step(tokens: Tensor, mask: Tensor | None, cache: KVCache) -> bool:
    return tokens.shape[1] == 1 and mask is None and cache.has_history


def _shape(config: PaLMConfig, request: Any) -> tuple[int, int]:
    """Room for this call, and not for all of the caller's cache: each step is slower in a larger decoder."""
    has_xpos = config.rotary_xpos_scale_base is not None  # its scales follow from the cache's capacity
    length = request.capacity if has_xpos else request.history + request.span
    return _round_up(len(request.prompt) * request.samples, 64), max(_round_up(length, 4096), 256)


def _round_up(size: int, largest_step: int) -> int:
    """To a power of two, or past `largest_step` to a multiple of it."""
    return 1 << (size - 1).bit_length() if size <= largest_step else -(-size // largest_step) * largest_step
