"""Can Triton kernels run here? This folder also holds those that training and decoding share.

Each kernel names in its docstring the plain code that it stands for, and is tested against.
This module does not import Triton. Import a kernel's module only after `usable` says yes.
"""

import functools
import importlib.util
import warnings

import torch
from packaging.version import Version
from torch import Tensor

from palm_flash.waiting import waiting_for

_TORCH = Version(torch.__version__).release


@functools.cache
def unavailable(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can."""
    if device.type != "cuda" or torch.version.hip:
        return "the kernels need an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need compute capability 8.0"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    try:  # Triton builds its launcher with the machine's C compiler and Python's headers, and either may be missing
        with torch.cuda.device(device), waiting_for("Triton to start and build a first kernel"):
            importlib.import_module("palm_flash.fast.kernels.probe").probe(device)
    except Exception as error:
        cause = f"Triton could not build a kernel ({failure_in_words(error)}); it needs a C compiler and Python.h"
        warnings.warn(f"palm-flash runs plain PyTorch, since {cause}", stacklevel=2)
        return cause
    return None


def failure_in_words(error: Exception) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1][:200]}"


def usable(x: Tensor) -> bool:
    """Whether a kernel can take `x` now. Under `torch.compile` the plain code runs, for the compiler to fuse."""
    if torch.compiler.is_compiling() or not x.is_cuda or x.dtype == torch.float64 or x.numel() == 0:
        return False
    # Triton launches on the current device, wherever its arguments are.
    return x.device.index == torch.cuda.current_device() and unavailable(x.device) is None


def cdiv(size: int, tile: int) -> int:
    """Triton's own two take microseconds a call, which an eager training step would feel."""
    return -(-size // tile)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def has_tma(x: Tensor) -> bool:
    """Whether kernels that move their tiles by the copy engine can take `x`. They were tuned on sm90."""
    return x.is_cuda and x.dtype.itemsize == 2 and _is_hopper(x.device)


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0) and _TORCH >= (2, 9)


def wide_product(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """a @ b in fp32 or wider, added to `total` if given. On a GPU the product's own fp32 sums are kept unrounded."""
    if a.dtype in (torch.float32, torch.float64):
        return a @ b if total is None else total.addmm_(a, b)
    direct = a.is_cuda and has_wide_products(a.device, a.dtype)
    if total is not None and direct and _TORCH >= (2, 11):
        return torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
    product = torch.mm(a, b, out_dtype=torch.float32) if direct else (a @ b).float()
    return product if total is None else total.add_(product)


@functools.cache
def has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `torch.mm` takes `out_dtype` here. For bf16 it raises on a GPU before sm80."""
    if _TORCH < (2, 9) or torch.version.hip:
        return False
    return dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)
