"""Where a run computes, and in which number format."""

import importlib.metadata
import os
import warnings

import torch
from packaging.specifiers import SpecifierSet
from torch import Tensor, nn

from palm_flash.extras import require
from palm_flash.fast import edits, kernels
from palm_flash.fast.train.fp8 import Fp8Linear
from palm_flash.layers.block import ParallelBlock
from palm_flash.layers.serial_block import SerialBlock

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TORCHAO = ">=0.17,<0.19"  # `fast.train.fp8` calls a private function that these releases of torchao have
# Dense 16-bit TFLOP/s with fp32 sums, from the makers' data sheets. The whole name counts: a laptop's chip or a
# slice of a GPU has a longer one and another speed.
PEAK_TFLOPS = {
    **dict.fromkeys(("Tesla V100-SXM2-16GB", "Tesla V100-SXM2-32GB"), 125),
    **dict.fromkeys(("Tesla V100-PCIE-16GB", "Tesla V100-PCIE-32GB"), 112),
    "Tesla T4": 65,
    **dict.fromkeys(("NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB"), 312),
    **dict.fromkeys(("NVIDIA A100-PCIE-40GB", "NVIDIA A100 80GB PCIe"), 312),
    "NVIDIA A10": 125,
    "NVIDIA L4": 121,
    "NVIDIA L40": 181,
    "NVIDIA L40S": 362,
    "NVIDIA GeForce RTX 3090": 71,
    "NVIDIA GeForce RTX 4090": 165,
    "NVIDIA H100 PCIe": 756,
    **dict.fromkeys(("NVIDIA H100 NVL", "NVIDIA H200 NVL"), 835),
    **dict.fromkeys(("NVIDIA H100 80GB HBM3", "NVIDIA H200"), 989),
    "NVIDIA B200": 2250,
}


def pick_device(name: str = "auto") -> torch.device:
    """`auto` is a CUDA or ROCm GPU, or else Apple's, or else the CPU. Processes under torchrun cannot share Apple's."""
    if name == "auto":
        has_mps = torch.backends.mps.is_available() and "LOCAL_RANK" not in os.environ
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"device must be auto, cpu, cuda, cuda:N or mps, not {name!r}") from error
    if device.type == "cuda":
        if device.index is None and "LOCAL_RANK" in os.environ:  # under torchrun, each process has its own
            device = torch.device(name := f"cuda:{os.environ['LOCAL_RANK']}")
        if (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"device {name!r} is not there: PyTorch sees {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(torch.cuda.current_device() if device.index is None else device.index)
        return torch.device("cuda", torch.cuda.current_device())
    if device.type != "cpu" and not (device.type == "mps" and torch.backends.mps.is_available()):
        raise ValueError(f"device {name!r} is not available here; use auto or cpu")
    return device


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    has_bf16 = device.type != "cuda" or bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)
    if precision == "auto":
        return torch.float32 if device.type != "cuda" else torch.bfloat16 if has_bf16 else torch.float16
    if precision == "bf16" and not has_bf16:
        raise ValueError("this GPU has no bf16; use --precision fp16 or auto")
    return DTYPES[precision]


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype, cache_enabled=False)  # a cached cast would outlive an update


def peak_flops(device: torch.device) -> float | None:
    """None for a device that is not in the table: no MFU is better than a wrong one."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return PEAK_TFLOPS[name] * 1e12 if name in PEAK_TFLOPS else None


def convert_to_fp8(model: nn.Module, device: torch.device | None = None) -> None:
    """Train each block's projections in fp8. Attention and the output matrix stay as they are, and so do the keys."""
    device = device or next(model.parameters()).device
    least = (9, 4) if torch.version.hip else (8, 9)  # an MI300, or Ada
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < least:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        raise ValueError(f"fp8 needs a GPU of compute capability 8.9 or later, such as an H100, not {name}")
    float8 = require("torchao.float8", "fp8 training")
    options = float8.Float8LinearConfig(pad_inner_dim=True)  # the weight gradient sums over any number of tokens
    base, version = float8.float8_linear.Float8Linear, importlib.metadata.version("torchao")
    if not (known := SpecifierSet(TORCHAO).contains(version, prereleases=True)):
        advice = f"pip install 'torchao{TORCHAO}'"
        warnings.warn(f"torchao {version} runs fp8 on its own slower casts; for full speed, {advice}", stacklevel=2)

    class TrainsInFp8(base):  # type: ignore[misc, valid-type]
        trains_in_fp8 = known  # lets the fused block stand in

        def forward(self, x: Tensor) -> Tensor:
            return self.product(x)  # a decorated `forward` would look like the user's own to `fast.edits`

        @torch.compiler.disable  # compiled casts are slower, and open to the fault that `kernels.fp8` avoids
        def product(self, x: Tensor) -> Tensor:
            if not torch.is_grad_enabled():  # evaluation and sampling see the model as it will be saved
                return nn.functional.linear(x, self.weight)
            if not (known and kernels.usable(x)):
                return super().forward(x)
            return Fp8Linear.apply(x.flatten(0, -2), self.weight, None, None).unflatten(0, x.shape[:-1])

    for block in model.modules():
        if isinstance(block, ParallelBlock | SerialBlock):
            if block.config.dim % 16 or block.config.dim_head % 16 or block.config.ff_width % 16:
                raise ValueError("fp8 needs dim, dim_head and ff_dim to be multiples of 16")
            for name in edits.projection_names(block):
                setattr(block, name, TrainsInFp8.from_float(getattr(block, name), options))
