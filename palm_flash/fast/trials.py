"""A twin against the plain code on random inputs: how an edit to our source, or a kernel that fails, is found.

Each trial builds small modules of its own, with random weights, since a zero matrix would pass anything. It runs in
fp32, where a changed epsilon or a soft cap shows, and on values of many sizes. It raises if the two disagree.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from palm_flash.attention.reference import reference_attention
from palm_flash.fast import block, cpu_step, decoder, kernels, loss, stock
from palm_flash.fast.update import updating
from palm_flash.layers.block import ParallelBlock
from palm_flash.layers.config import PaLMConfig
from palm_flash.layers.lora import Adapter
from palm_flash.layers.loss import logprobs_of
from palm_flash.layers.rotary import rotary_table, xpos_limit

TOLERANCE, TOLERANCE_16_BITS = 2e-4, 0.06
LENGTHS = (64, 256, 1024, 4096)  # of the text in a decoding trial
VOCABULARY = 96
SHIPPED_LOGITS = (-1.4229, -0.0218, 4.4861, -0.6305, 1.4999, 2.1238, -0.4008)  # of the model in `shipped_trial`
EDITED = "its source no longer gives what they compute"


class Disagreement(Exception):
    pass


def run(trial: Callable[..., None], palm: Any, device: torch.device, *case: Any) -> str | None:
    """Why the trial failed, or None. A new thread has none of the caller's autocast, grad mode or checkpointing."""

    gpus = [torch.cuda.current_device() if device.index is None else device.index] if device.type == "cuda" else []

    def isolated() -> None:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            torch.default_generator.manual_seed(0)
            for index in gpus:
                torch.cuda.set_device(index)
                torch.cuda.manual_seed(0)
            trial(palm, device, *case)

    try:
        with updating("none", {}), ThreadPoolExecutor(1) as pool:
            pool.submit(isolated).result()
    except torch.OutOfMemoryError:  # no verdict on the twin
        raise
    except Disagreement:
        return EDITED
    except Exception as error:
        return f"a trial of them failed ({kernels.failure_in_words(error)})"
    return None


def length_for(config: PaLMConfig, span: int) -> int:
    length = next((length for length in LENGTHS if length >= span), LENGTHS[-1])
    base = config.rotary_xpos_scale_base
    return length if base is None else min(length, xpos_limit(base, torch.float16))


def block_trial(
    palm: Any, device: torch.device, dtype: torch.dtype, stored: torch.dtype, backward: bool, graphed: bool
) -> None:
    """A narrow block in fp32, for the arithmetic; then the real shape and dtypes, which compiles the real kernels."""
    narrow = replace(_small(palm.config), dim=128, ff_dropout=0.125, residual_dropout=0.25)
    _compare_blocks(narrow, device, torch.float32, torch.float32, backward, spread=4.0)
    with updating("none", {}, graphed):
        _compare_blocks(palm.config, device, dtype, stored, backward, spread=1.0)


def loss_trial(palm: Any, device: torch.device, dtype: torch.dtype) -> None:
    small = _small_palm(palm, device, depth=1, z_loss=palm.config.z_loss and 0.01)
    hidden = _random(device, 2, 16, small.config.dim) * torch.logspace(-1, 1.5, 16, device=device)[:, None]
    inputs, targets = (hidden.requires_grad_(), small.token_emb.weight), torch.randint(-1, VOCABULARY, (2, 16))
    targets = targets.to(device)
    ours = loss.summed_cross_entropy(hidden, small.head_weight(), targets, small.config.z_loss)
    _agree(_with_gradients(ours, inputs), _with_gradients(small.cross_entropy(hidden, targets), inputs))
    ours, entropy = loss.token_logprobs(hidden, small.head_weight(), targets, 0.8)
    plain, plain_entropy = logprobs_of(small.logits(hidden), targets, 0.8)
    _agree([*_with_gradients(ours, inputs), entropy], [*_with_gradients(plain, inputs), plain_entropy])
    if kernels.usable(hidden) and dtype != torch.float64:  # the kernel for the real vocabulary
        matrix = _random(device, palm.config.num_tokens, 8).to(dtype)
        loss.token_logprobs(matrix[:1].requires_grad_(), matrix, targets.new_zeros(1))[0].backward()


@torch.no_grad()
def decode_trial(palm: Any, device: torch.device, rows: int, length: int) -> None:
    """The logits after a prompt and one decoded token, against a full pass."""
    small = _small_palm(palm, device, finetune=True)
    prompt = torch.randint(VOCABULARY, (rows, length - 4)).to(device)
    if device.type == "cpu":
        small.next_logits(prompt, None, cache := small.new_cache(rows, length))
        token = prompt[:, :1]
        logits = cpu_step.CpuStep(small, small.adapters(), length, rows)(token, cache)
    else:
        token, logits = decoder.first_step(small, prompt, LENGTHS[-1])
    _agree([logits], [small(torch.cat((prompt, token), dim=1))[:, -1]])


@torch.no_grad()
def shipped_trial(palm: Any, device: torch.device) -> None:
    """The twins share the norms and the rotary table with the plain code. An edit there shows only against numbers."""
    with device:
        small = stock.stock_class(palm)(num_tokens=7, dim=16, depth=2, heads=2, dim_head=16).float().eval()
        for i, weight in enumerate(small.parameters()):
            weight.copy_((torch.arange(weight.numel()) + i).square().remainder(101).sub(45).view_as(weight) / 40)
        small.token_emb.weight /= 100  # small enough for the norms' epsilon to count
        for layer in small.layers:
            layer.proj_out.weight /= 1000
        _agree([100 * small(torch.arange(64)[None].square() % 11 % 7)[0, -1]], [torch.tensor(SHIPPED_LOGITS)])


def sampling_trial(palm: Any, device: torch.device, kind: Any) -> None:
    """The frequencies of the kernel's draws against those of `kind`, the class of the plain sampler."""
    logits = (-0.4 * torch.arange(VOCABULARY, device=device, dtype=torch.float32)).repeat(2**14, 1)
    for sampling in kind(temperature=2.0, top_k=6), kind(temperature=0.7, top_p=0.8), kind(min_p=0.25):
        draws = decoder.kernel_draws(logits, sampling), sampling.draw(logits, None)
        ours, plain = (F.one_hot(tokens.flatten(), VOCABULARY).float().mean(dim=0) for tokens in draws)
        if not (ours - plain).abs().max() < 0.03:
            raise Disagreement


@torch.no_grad()
def packing_trial(palm: Any, device: torch.device) -> None:
    small = _small_palm(palm, device)
    tokens = torch.randint(VOCABULARY, (3, 16)).to(device)
    mask = torch.arange(16, device=device) < torch.tensor([[16], [3], [9]], device=device)
    _agree([small.hidden_states(tokens, mask, packed=32)[mask]], [small.hidden_states(tokens, mask)[mask]])


def relative_error(value: Tensor, reference: Tensor) -> Tensor:
    return (value.float() - reference.float()).norm() / reference.float().norm().clamp(min=1e-20)


def tolerance(device: torch.device, dtype: torch.dtype) -> float:
    """What rounding explains. The user may have let fp32 products run in fewer bits, so that is measured."""
    if dtype.itemsize == 2:
        return TOLERANCE_16_BITS
    matrix = torch.arange(128.0 * 128, dtype=torch.float32, device="cpu").view(128, 128).square().sin()
    error = relative_error((matrix.to(device) @ matrix.to(device)).cpu(), matrix.double() @ matrix.double())
    return max(TOLERANCE, 30 * error.item())


class _DropoutNoted(TorchFunctionMode):
    """Skips dropout, whose draws a twin does not share, and notes each call's rate and width."""

    def __init__(self) -> None:
        self.calls: list[tuple[float, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.dropout:
            return func(*args, **kwargs or {})
        if kwargs["p"] and kwargs["training"]:
            self.calls.append((kwargs["p"], args[0].shape[-1]))
        return args[0]


def _compare_blocks(
    config: PaLMConfig, device: torch.device, dtype: torch.dtype, stored: torch.dtype, backward: bool, spread: float
) -> None:
    with device:
        layer, adapter = _randomized(ParallelBlock(config), spread).to(stored), _randomized(Adapter(config, 8))
    x = (_random(device, 2, 16, config.dim) * torch.logspace(-3, 1, 16, device=device)[:, None]).to(dtype)
    inputs = (x.requires_grad_(), *layer.parameters(), *adapter.parameters()) if backward else ()
    rotary = rotary_table(config, torch.arange(16, device=device), 16, dtype)
    sharpness = 1 if config.qk_rmsnorm else spread**-2

    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return reference_attention(q * sharpness, k, v, True, None, 0.0)

    autocast = partial(torch.autocast, device.type, dtype, enabled=dtype != torch.float32)
    with autocast(), _DropoutNoted() as dropout:
        plain = layer(x, rotary, attention, adapter) - x
    rates = (config.ff_dropout, config.ff_width), (config.residual_dropout, config.dim)
    if sorted(dropout.calls) != sorted(rate for rate in rates if rate[0]):
        raise Disagreement
    with autocast():
        ours = block.block(layer.eval(), x, rotary, attention, adapter) - x
    _agree(_with_gradients(ours, inputs), _with_gradients(plain, inputs), dtype)


def _small(config: PaLMConfig, **changes: Any) -> PaLMConfig:
    """As deep as the model, since an edit may depend on a block's place."""
    config = PaLMConfig(**{field.name: getattr(config, field.name) for field in fields(PaLMConfig)})
    return replace(config, num_tokens=VOCABULARY, dim=64, heads=2, flash_attn=True, attn_backend="auto", **changes)


def _small_palm(palm: Any, device: torch.device, finetune: bool = False, **changes: Any) -> Any:
    with device:
        small = stock.stock_class(palm).from_config(_small(palm.config, causal=True, **changes))
        if finetune:
            small.add_finetune_params("trial", 2)
            small.default_scope = "trial"
    small.use_twins = False
    return _randomized(small.float()).eval()


def _randomized(model: Any, spread: float = 1.0) -> Any:
    for name, weight in model.float().named_parameters():
        if weight.ndim < 2 or name.endswith("qk_gain"):
            nn.init.normal_(weight, mean=1.0, std=0.2)
        else:
            nn.init.normal_(weight, std=spread * max(weight.shape[-1], 16) ** -0.5 * (0.3 if name[-2:] == ".A" else 1))
    return model


def _random(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.float32)


def _with_gradients(out: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    upstream = torch.arange(out.numel(), device=out.device, dtype=torch.float32).square().cos().view_as(out).to(out)
    return [out, *(torch.autograd.grad(out, inputs, upstream, materialize_grads=True) if inputs else ())]


def _agree(ours: Sequence[Tensor], plain: Sequence[Tensor], dtype: torch.dtype = torch.float32) -> None:
    errors = torch.stack([relative_error(*pair) for pair in zip(ours, plain, strict=True)])
    if not errors.max() < tolerance(errors.device, dtype):
        raise Disagreement
