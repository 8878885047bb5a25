"""Do the training kernels work on this machine? Each is run once on a few tokens, beside the plain code.

A trial has the model's own widths, so it compiles only kernels that training needs anyway. Decoding needs no trial:
it has changed nothing by the time a kernel fails, and so starts again on the plain code.
"""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from palm_flash.attention.reference import reference_attention
from palm_flash.fast import edits, kernels
from palm_flash.fast.train import block, loss
from palm_flash.fast.train.update import StepOptions
from palm_flash.layers.block import ParallelBlock
from palm_flash.layers.config import PaLMConfig
from palm_flash.layers.rotary import rotary_table
from palm_flash.layers.serial_block import SerialBlock

TOLERANCE = 0.06  # of the relative error, which rounding to 16 bits explains
BLOCK_SHAPE = (  # the options that a block's kernels depend on
    *("dim", "heads", "kv_heads", "dim_head", "ff_mult", "ff_dim"),
    *("qk_rmsnorm", "parallel_block", "norm", "norm_eps"),
)

_results: dict[tuple, str | None] = {}


def failure(trial: Callable[..., None], device: torch.device, *case: Any) -> str | None:
    """Why `trial` fails, or None. It runs once in a process, and warns if it fails."""
    if (key := (trial, device, *case)) not in _results:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "the kernels cannot be tried inside a CUDA graph"
        gpus = [torch.cuda.current_device() if device.index is None else device.index] if device.type == "cuda" else []
        try:
            with ThreadPoolExecutor(1) as pool:  # a new thread has none of the caller's autocast or grad mode
                pool.submit(_seeded, partial(trial, device, *case), gpus).result()
            _results[key] = None
        except torch.OutOfMemoryError:  # which says nothing of the kernels
            raise
        except Exception as error:
            _results[key] = f"a kernel failed ({kernels.failure_in_words(error)})"
            warnings.warn(f"palm-flash runs plain PyTorch, since {_results[key]}", stacklevel=2)
    return _results[key]


def block_trial(
    device: torch.device, shape: tuple, dtype: torch.dtype, stored: torch.dtype, backward: bool, graphed: bool
) -> None:
    """A block of this `BLOCK_SHAPE`, which computes in `dtype` and has `stored` weights."""
    config = PaLMConfig(num_tokens=1, depth=1, **dict(zip(BLOCK_SHAPE, shape)))
    with device:
        layer = (ParallelBlock if config.parallel_block else SerialBlock)(config).to(stored)
    for linear in edits.linears(layer):
        nn.init.normal_(linear.weight, std=linear.in_features**-0.5)
    x = torch.randn(2, 16, config.dim, device=device).to(dtype).requires_grad_()
    rotary = rotary_table(config, torch.arange(16, device=device), 16, dtype)
    attention = partial(reference_attention, causal=True, mask=None, dropout=0.0)
    with torch.autocast(device.type, dtype):
        plain = layer(x, rotary, attention) - x
        fused = block.block(layer, x, rotary, attention, step=StepOptions(is_graphed=graphed)) - x
    inputs = (x, *layer.parameters()) if backward else ()
    _check(_with_gradients(fused, inputs), _with_gradients(plain, inputs))


def loss_trial(device: torch.device, num_tokens: int, dtype: torch.dtype) -> None:
    matrix = torch.randn(num_tokens, 8, device=device).to(dtype)
    hidden = torch.randn(1, 8, device=device).to(dtype).requires_grad_()
    fused = loss.token_logprobs(hidden, matrix, torch.zeros(1, dtype=torch.int64, device=device))[0]
    plain = (hidden @ matrix.T).float().log_softmax(dim=1)[:, 0]
    _check(_with_gradients(fused, [hidden]), _with_gradients(plain, [hidden]))


def divergence_trial(device: torch.device, num_tokens: int, dtype: torch.dtype) -> None:
    from palm_flash.fast.train.kernels.divergence import kl_divergence

    logits, reference = (torch.randn(2, num_tokens, device=device).to(dtype) for _ in range(2))
    log_p, log_q = logits.float().log_softmax(dim=1), reference.float().log_softmax(dim=1)
    _check([kl_divergence(logits, reference, 1.0)], [(log_p.exp() * (log_p - log_q)).sum(dim=1)])


def relative_error(value: Tensor, reference: Tensor) -> Tensor:
    return (value.float() - reference.float()).norm() / reference.float().norm().clamp(min=1e-20)


def _seeded(work: Callable[[], None], gpus: list[int]) -> None:
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(0)
        for index in gpus:
            torch.cuda.set_device(index)
            torch.cuda.manual_seed(0)
        work()


def _with_gradients(out: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    upstream = torch.arange(out.numel(), device=out.device, dtype=torch.float32).square().cos().view_as(out).to(out)
    total = (out * upstream).sum()  # given `upstream` as an argument, autograd would take a second to import SymPy
    return [out, *(torch.autograd.grad(total, inputs) if inputs else ())]


def _check(fused: Sequence[Tensor], plain: Sequence[Tensor]) -> None:
    error = torch.stack([relative_error(*pair) for pair in zip(fused, plain, strict=True)]).max().item()
    if not error < TOLERANCE:
        raise ArithmeticError(f"its result is off by {error:.0%}")
