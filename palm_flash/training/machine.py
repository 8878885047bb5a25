"""What this machine has, and which kernels a model gets on it: for summary.json and `palm-flash doctor`."""

import importlib.metadata
import os
import platform
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import nn

from palm_flash import fast
from palm_flash.attention.dispatch import cudnn_version, is_odd_rate, plan
from palm_flash.fast import kernels
from palm_flash.layers.config import PaLMConfig
from palm_flash.palm import PaLM
from palm_flash.training import precision

PACKAGES = ("palm-flash", "triton", "flash-attn", "torchao")
CASES: dict[str, dict] = {
    "pretraining (causal, fixed shapes)": {"fixed_shapes": True},
    "the same, with attention dropout 0.1": {"fixed_shapes": True, "dropout": True, "odd_dropout": True},
    "the same, at a length of 1,000": {"fixed_shapes": True, "odd_length": True},
    "causal, any length or padding": {},
    "causal with attention dropout": {"dropout": True},
    "non-causal, padded, large": {"mask": "keys"},
    "non-causal, padded, small": {"mask": "keys", "large": False},
    "several tokens against a cache": {"mask": "pairs"},
}


def versions(device: torch.device) -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    if device.type != "cuda":
        return found | {"device": device.type}
    if torch.version.hip:
        return found | {"rocm": torch.version.hip, "device": torch.cuda.get_device_name(device)}
    (major, minor), cudnn = torch.cuda.get_device_capability(device), cudnn_version()
    return found | {
        "cuda": str(torch.version.cuda),
        "cudnn": f"{cudnn // 10_000}.{cudnn // 100 % 100}.{cudnn % 100}" if cudnn else "none that works",
        "device": f"{torch.cuda.get_device_name(device)} (sm{major}{minor})",
    }


def memory_of(device: torch.device) -> float:
    """In bytes. Windows has no `sysconf`, so there a CPU's is taken to be enough for anything under a petabyte."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2.0**50


def check_fits(config: PaLMConfig, device: torch.device, shards: int = 1) -> None:
    """Refuse a model whose fp32 weights, gradients and momentum alone exceed the memory, before building it."""
    if (needed := 12 * config.matrix_weights / shards) > (memory := memory_of(device)):
        raise ValueError(
            f"training {config.matrix_weights / 1e9:,.2f} billion parameters takes at least {needed / 2**30:,.0f} GiB "
            f"and {device} has {memory / 2**30:.0f}; choose a smaller model, or shard it over more GPUs"
        )


def check_batch_fits(
    config: PaLMConfig, device: torch.device, rows: int, length: int, advice: str, training: bool = True
) -> None:
    """Refuse a pass whose activations cannot fit, in 16 bits and with checkpointing. `advice` names the flags."""
    width = sum(config.parts) + config.ff_width + config.dim * (2 + config.depth * training)
    if (needed := 2 * rows * length * width) > (memory := memory_of(device)):
        raise ValueError(
            f"a pass over {rows:,} x {length:,} tokens takes at least {needed / 2**30:,.0f} GiB "
            f"and {device} has {memory / 2**30:.0f}; {advice}"
        )


def attention_backend(model: nn.Module, dtype: torch.dtype, length: int = 0) -> str:
    """The kernel that the training passes of the PaLM inside `model` run on, at that sequence length."""
    palm = next(module for module in model.modules() if isinstance(module, PaLM))
    config, device = palm.config, palm.token_emb.weight.device
    mask = "none" if config.causal else "keys"
    backend = config.attn_backend if config.flash_attn else "reference"
    case = mask, config.attn_dropout > 0, palm.fixed_shapes, True, backend
    return plan(device, dtype, config.dim_head, *case, is_odd_rate(config.attn_dropout), length % 128 > 0).kernels[0]


def paths(model: nn.Module, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """The code that the blocks and the loss of the PaLM inside `model` train on: fused kernels, or its own and why."""
    return fast.describe(next(module for module in model.modules() if isinstance(module, PaLM)), device, dtype)


def diagnosis(device: torch.device, head_size: int, palm: PaLM | None = None) -> Iterator[str]:
    """The lines of `palm-flash doctor`. Kernels are really built and tried, on `palm` if there is one."""
    for name, version in versions(device).items():
        yield f"{name:12}{version}"
    reason = kernels.unavailable(device)
    yield f"\nTriton kernels for blocks, loss and decoding: {'on' if reason is None else 'off, since ' + reason}"
    if palm is not None:
        dtype, shape = precision.pick_dtype("auto", device), f"width {palm.config.dim}, depth {palm.config.depth}"
        yield f"\n{palm.architecture() or 'PaLM'} ({shape}) in {str(dtype).removeprefix('torch.')}"
        for part, path in fast.describe(palm, device, dtype, decoding=palm.config.causal).items():
            yield f"  {part:10}{path}"
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        yield f"\nAttention on {device.type} in {str(dtype).removeprefix('torch.')}, head size {head_size}"
        for case, facts in CASES.items():
            choice = plan(device, dtype, head_size, **facts)
            yield f"  {case:38}{choice.kernels[0]:11}{choice.reason}"
