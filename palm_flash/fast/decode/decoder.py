"""Decoding on Triton kernels in a CUDA graph. It equals `PaLM.next_logits` with a cache, and the sampler.

A parallel block is four kernels, and a serial one five or eight. A graph holds addresses, so all that changes between
steps or calls lives in the buffers of a `Decoder`.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from palm_flash.fast import edits, graphs
from palm_flash.layers.cache import KVCache
from palm_flash.layers.config import PaLMConfig
from palm_flash.layers.lora import Adapter
from palm_flash.layers.rotary import rotary_table

if TYPE_CHECKING:
    from palm_flash.palm import PaLM

SLICES = 2  # of the output projection's sum, at batches over 1
GRAPHED_PROMPT_VALUES = 2**23  # tokens x width; with more, the launches hide behind the arithmetic
MAX_PREFILLS = 16
STEPS = 8  # in the longer of a decoder's two graphs


class Layer(NamedTuple):
    gain: Tensor
    proj_in: Tensor
    qk_gain: Tensor | None
    proj_out: Tensor
    in_scale: Tensor | None = None  # of each row of an int8 matrix
    out_scale: Tensor | None = None


class Weights(NamedTuple):
    embedding: Tensor
    layers: list[Layer]  # one for each stage, so two for a serial block
    gain: Tensor
    untied: Tensor | None = None

    @property
    def output(self) -> Tensor:
        return self.embedding if self.untied is None else self.untied


def weights_of(palm: "PaLM") -> Weights:
    layers = []
    for block in palm.layers:
        for norm, *linears in edits.stages(block):
            (proj_in, in_scale), (proj_out, out_scale) = (edits.int8_parts(m) or (m.weight, None) for m in linears)
            layers.append(Layer(norm.weight, proj_in, block.qk_gain, proj_out, in_scale, out_scale))
    untied = None if palm.config.tie_embeddings else palm.output_emb.weight
    return Weights(palm.token_emb.weight, layers, palm.norm.weight, untied)


def readable(weights: Weights, adapters: Sequence[Adapter | None], dtype: torch.dtype, copies: dict) -> Weights:
    """The weights as the kernels read them. A cast or a LoRA merge goes into `copies`, refilled on every call."""
    old = dict(copies)
    copies.clear()

    def ready(place: object, weight: Tensor, scale: Tensor | None, merges: bool) -> tuple[Tensor, Tensor | None]:
        if weight.dtype in (dtype, torch.int8) and weight.is_contiguous() and not merges:
            return weight, scale
        key = (place, weight.shape, weight.device, dtype)
        copies[key] = old[key] if key in old else weight.new_empty(weight.shape, dtype=dtype)
        return copies[key].copy_(weight if scale is None else weight * scale[:, None]), None

    layers, stages = [], len(weights.layers) // len(adapters)
    for i, layer in enumerate(weights.layers):
        adapter = None if i % stages else adapters[i // stages]
        proj_in, in_scale = ready((i, "in"), layer.proj_in, layer.in_scale, adapter is not None)
        proj_out, out_scale = ready((i, "out"), layer.proj_out, layer.out_scale, adapter is not None)
        if adapter is not None:
            adapter.merge_into(proj_in, proj_out)
        layers.append(Layer(layer.gain, proj_in, layer.qk_gain, proj_out, in_scale, out_scale))
    untied = None if weights.untied is None else ready("untied", weights.untied, None, False)[0]
    return Weights(ready("embedding", weights.embedding, None, False)[0], layers, weights.gain, untied)


class Buffers:
    """The buffers of one batch size and capacity that any step needs, and the sampling that ends it."""

    def __init__(self, config: PaLMConfig, batch: int, capacity: int, like: Tensor) -> None:
        self.config = config
        self.store = like.new_zeros(config.depth, 2, batch, capacity, config.kv_width)
        self.x, self.logits = like.new_zeros(batch, config.dim), like.new_zeros(batch, config.num_tokens)
        self.tokens = like.new_zeros(batch, capacity, dtype=torch.int64)
        self.logprobs = like.new_zeros(batch, capacity, dtype=torch.float32)
        self.lengths, self.produced = (like.new_zeros(batch, dtype=torch.int32) for _ in range(2))
        self.settings, self.seed = like.new_zeros(5, dtype=torch.float32), like.new_zeros(1, dtype=torch.int64)
        self.seen = like.new_zeros(batch, config.num_tokens, dtype=torch.bool)
        self.penalize: Callable[..., Tensor] | None = None
        self.notes_logprobs = False

    def read_request(self, step: Callable[..., Tensor], request: Any) -> None:
        batch = {"prompt": request.prompt, "mask": request.mask}
        self.read_prompts(step, request.samples, request.capacity, [batch], request.cache)

    def read_prompts(
        self, step: Callable[..., Tensor], samples: int, span: int, batches: list[dict], history: KVCache | None = None
    ) -> None:
        """Run prompts through the model, into this cache. They go on from a copy of `history`."""
        prompt, mask = batches[0]["prompt"], batches[0].get("mask")
        (prompts, T), rows = prompt.shape, len(prompt) * samples
        cache = KVCache(self.store[:, :, :rows:samples, :span], self.lengths.new_zeros(prompts))
        if history is not None:
            cache.store[:, :, :, : history.used] = history.store[:, :, :, : history.used]
            cache = replace(history, store=cache.store)
        self.logits[:rows] = step(prompt, mask, cache).repeat_interleave(samples, dim=0)
        if samples > 1:
            groups = self.store[:, :, :rows, :T].unflatten(2, (prompts, samples))
            groups[:, :, :, 1:] = groups[:, :, :, :1].clone()
        self.lengths.zero_()[:rows] = cache.lengths.repeat_interleave(samples)
        self.lengths[:rows] -= 1  # drawing counts one token, and the first has not reached the cache yet

    def begin(self, request: Any) -> None:
        """Take the sampling settings of a `Request`."""
        rows, sampling = len(request.prompt) * request.samples, request.sampling
        self.produced.zero_()
        cuts = sampling.top_k or torch.inf, sampling.top_p or 1.0, sampling.min_p or 0.0
        settings = [sampling.temperature, *cuts, sampling.repetition_penalty]
        self.settings.copy_(torch.tensor(settings, dtype=torch.float32, device="cpu"), non_blocking=True)
        source = request.generator.device if request.generator else self.x.device
        self.seed.copy_(torch.randint(2**62, (1,), generator=request.generator, device=source), non_blocking=True)
        self.penalize = None if sampling.repetition_penalty == 1 else type(sampling).penalized
        self.notes_logprobs = request.logprobs is not None
        if self.penalize is not None:
            self.seen[:rows] = request.seen(self.config.num_tokens)

    def draw(self, embedding: Tensor, x: Tensor, scale: float | None = None) -> None:
        """Each row's next token, from `logits`. Its row of `embedding`, scaled as in the model, goes into `x`."""
        from palm_flash.fast.decode.kernels.sample import sample_and_embed

        logits = self.logits if self.penalize is None else self.penalize(self.logits, self.seen, self.settings[4])
        counters = self.tokens, self.produced, self.lengths
        sample_and_embed(logits, self.settings, self.seed, *counters, embedding, scale or self.config.embed_scale, x)
        if self.penalize is not None:
            self.seen.scatter_(1, self.latest(), True)
        if self.notes_logprobs:
            picked = self.logits.float().log_softmax(dim=1).gather(1, self.latest())
            self.logprobs.scatter_(1, self.produced[:, None].long() - 1, picked)

    def latest(self) -> Tensor:
        return self.tokens.gather(1, self.produced[:, None].long() - 1)


class Decoder(Buffers):
    def __init__(self, config: PaLMConfig, batch: int, capacity: int, like: Tensor) -> None:
        from palm_flash.fast.decode.kernels.decode import scratch

        super().__init__(config, batch, capacity, like)
        K = config.kv_heads
        self.between = [(like.new_zeros(batch, a), like.new_zeros(batch, b)) for a, b in edits.stage_widths(config)]
        self.rotary = like.new_zeros(capacity, 3, config.dim_head // 2, dtype=torch.float32)
        self.scratch = scratch(batch * K, capacity, config.heads // K, config.dim_head, like.device)
        self.graphs: dict[tuple, torch.cuda.CUDAGraph] = {}
        self.prefills: dict[tuple, graphs.Graphs] = {}
        self.has_rotary = False

    def start(self, step: Callable[..., Tensor], weights: Weights, request: Any, model: Any = None) -> None:
        """Run the prompts, and draw the first tokens. Given the `model`, short prompts are a CUDA graph too."""
        (prompts, T), (capacity, _, _), config = request.prompt.shape, self.rotary.shape, self.config
        has_xpos = config.rotary_xpos_scale_base is not None  # its scales follow from the length of the request
        width = min(T + -T % max(32, 1 << max(T.bit_length() - 3, 0)), capacity)
        if model is None or has_xpos or request.history or prompts * width * config.dim > GRAPHED_PROMPT_VALUES:
            self.read_request(step, request)
        else:
            self._replay_prompts(step, request, model, width)
        if has_xpos or not self.has_rotary:
            span, self.has_rotary = request.capacity if has_xpos else capacity, True
            self.rotary[:span] = rotary_table(config, torch.arange(span, device=self.x.device), span, self.x.dtype)
        self.begin(request)
        self.draw(weights.embedding, self.x)

    def _replay_prompts(self, step: Any, request: Any, model: Any, width: int) -> None:
        prompt, mask = request.prompt, request.mask
        mask = torch.ones_like(prompt, dtype=torch.bool) if mask is None else mask
        batches = [{name: F.pad(t, (0, width - t.shape[1])) for name, t in (("prompt", prompt), ("mask", mask))}]
        work = partial(self.read_prompts, step, request.samples, width)
        key = request.samples, *getattr(step, "keywords", {}).items(), torch.is_autocast_enabled("cuda")
        recorded = self.prefills.setdefault(key, graphs.Graphs([cast(Any, weakref.proxy(model))], MAX_PREFILLS))
        with torch.inference_mode(False), torch.no_grad():  # a graph's inputs outlive this call
            if recorded.find(batches):
                recorded.replay(batches)
            elif self.has_rotary and recorded.has_room():  # a decoder that is used once is spared the recording
                recorded.record(work, batches, work)
            else:
                work(batches)
        if len(self.prefills) > 4:
            del self.prefills[next(iter(self.prefills))]

    def advance(self, weights: Weights, count: int = 1) -> None:
        """That many more tokens for every row."""
        while count:
            steps = STEPS if count >= STEPS else 1
            key, count = (steps, self.penalize, self.notes_logprobs), count - steps
            if key in self.graphs:
                self.graphs[key].replay()
                continue
            with torch.autocast("cuda", enabled=False), graphs.recording_stream():
                self.step(weights, steps)  # real steps, which also compile the kernels
                self.graphs[key] = graphs.capture(partial(self.step, weights, steps))[0]

    def step(self, weights: Weights, count: int = 1) -> None:
        for _ in range(count):
            self._step_one(weights) if len(self.x) == 1 else self._step_many(weights)
            self.draw(weights.embedding, self.x)

    def _stages(self, weights: Weights) -> Iterator[tuple[Layer, Tensor | None, Tensor, Tensor]]:
        """Each with its cache, which a serial block's feed-forward lacks, and the buffers between its products."""
        for i, layer in enumerate(weights.layers):
            block, stage = divmod(i, len(self.between))
            yield layer, None if stage else self.store[block], *self.between[stage]

    def _step_one(self, weights: Weights) -> None:
        """Attention is all latency, so the weights that follow it are read meanwhile: all, in a parallel block."""
        from palm_flash.fast.decode.kernels.gemv import project_gated, project_normed, project_onto

        x, config, eps, rms = self.x, self.config, self.config.norm_eps, self.config.norm == "rms"
        for layer, store, proj, hidden in self._stages(weights):
            qkv = 0 if store is None else sum(config.parts[:3])
            scales = (None, None) if layer.in_scale is None else (layer.in_scale[:qkv], layer.in_scale[qkv:])
            if store is not None:
                project_normed(x, layer.gain, layer.proj_in[:qkv], proj, eps, scales[0], rms)
                self._attend(layer, store, proj, hidden, gates=False)
            if len(layer.proj_in) > qkv:
                gated = hidden[:, -config.ff_width :]
                project_gated(x, layer.gain, layer.proj_in[qkv:], gated, eps, scales[1], rms, waits=store is None)
            project_onto(hidden, layer.proj_out, x, layer.out_scale)
        project_normed(x, weights.gain, weights.output, self.logits, eps, rms=rms)

    def _step_many(self, weights: Weights) -> None:
        """The output projection is a long sum with few outputs, which leaves most of the GPU idle unless it is cut."""
        from palm_flash.fast.kernels.int8 import project_int8
        from palm_flash.fast.kernels.norm import add_and_norm
        from palm_flash.fast.train.kernels.swiglu import swiglu

        eps, rms = self.config.norm_eps, self.config.norm == "rms"
        pending = None  # the last stage's output, in slices that are yet to be added to x
        for layer, store, proj, hidden in self._stages(weights):
            normed = add_and_norm(self.x, pending, layer.gain, eps, rms)
            if layer.in_scale is None:
                torch.mm(normed, layer.proj_in.T, out=proj)
            else:
                project_int8(normed, layer.proj_in, layer.in_scale, proj[None])
            if store is None:
                hidden = swiglu(proj, proj[:, :0], self.config.ff_width, 0.0, self.seed)
            else:
                self._attend(layer, store, proj, hidden, gates=True)
            if layer.out_scale is None:
                slices = 1 if hidden.shape[1] % SLICES else SLICES
                hidden, weight = (t.unflatten(1, (slices, -1)).transpose(0, 1) for t in (hidden, layer.proj_out))
                pending = torch.bmm(hidden, weight.mT)
            else:
                pending = self.x.new_empty(4 * SLICES, *self.x.shape)
                project_int8(hidden.contiguous(), layer.proj_out, layer.out_scale, pending)
        torch.mm(add_and_norm(self.x, pending, weights.gain, eps, rms), weights.output.T, out=self.logits)

    def _attend(self, layer: Layer, store: Tensor, proj: Tensor, hidden: Tensor, gates: bool) -> None:
        from palm_flash.fast.decode.kernels.decode import attend_and_gate

        cached = store, self.lengths, self.rotary
        attend_and_gate(proj, hidden, *cached, layer.qk_gain, self.config.qk_norm_eps, *self.scratch, gates)
