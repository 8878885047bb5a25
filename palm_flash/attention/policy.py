"""Which kernel runs. A pure function of the case, so that every GPU is tested as a table, with none at hand."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from packaging.version import Version

SDPA_KERNELS = ("cudnn", "flash", "efficient", "math")
BACKENDS = ("auto", "sdpa", *SDPA_KERNELS, "varlen", "flash_attn", "reference")
OLDEST_TORCH = (2, 6)
SOUND_CUDNN = 9_15_01  # the first whose backward pass is right at lengths that 128 does not divide
VARLEN_FROM = 2**34  # B x H x T x S x D; below it, packing costs more than it saves (benchmarks/attention.py)

# "folded": a key mask that travels in an extra channel of q and k, so the kernel sees none.
# "keys": a (B, S) mask. "pairs": a (T, S) mask, for causal queries at the end of a longer cache.
Mask = Literal["none", "folded", "keys", "pairs"]


@dataclass(frozen=True)
class Case:
    torch_version: str
    device: str
    capability: tuple[int, int]  # (0, 0) on anything but CUDA
    dtype: torch.dtype
    head_size: int
    mask: Mask = "none"
    dropout: bool = False
    fixed_shapes: bool = False
    large: bool = True  # at least VARLEN_FROM
    flash_attn_installed: bool = False
    odd_dropout: bool = False  # the rate is no multiple of 1/16
    odd_length: bool = False  # of the queries or keys, no multiple of 128
    flash_built: bool = True  # PyTorch for Windows comes without the kernel
    cudnn_version: int = SOUND_CUDNN  # 0 for none
    rocm: bool = False  # an AMD GPU, which PyTorch also calls cuda. Its capability is not on NVIDIA's scale

    @property
    def release(self) -> tuple[int, ...]:
        return Version(self.torch_version).release[:2]


class Choice(NamedTuple):
    kernels: tuple[str, ...]  # best first; PyTorch moves down the list if it refuses one
    reason: str


@functools.cache
def choose(case: Case, backend: str = "auto") -> Choice:
    """The kernels for `case`. `auto` and `sdpa` always find one; any other name is granted or raises."""
    if backend not in BACKENDS:
        raise ValueError(f"unknown attention backend {backend!r}; choose from {', '.join(BACKENDS)}")
    if backend == "reference":
        return Choice(("reference",), "asked for by name")
    if case.release < OLDEST_TORCH:
        raise ValueError(f"flash attention needs PyTorch 2.6 or later, not {case.torch_version}: pip install -U torch")
    if backend not in ("auto", "sdpa"):
        if cause := unsupported(backend, case):
            raise ValueError(f"attention backend {backend!r} cannot run here: {cause}; use 'auto'")
        return Choice((backend,), "asked for by name")

    wanted = list(SDPA_KERNELS) if case.device == "cuda" else ["flash", "math"]
    if case.device == "cuda" and case.mask == "keys" and backend == "auto":
        wanted.insert(0, "varlen")
    causes = {kernel: unsupported(kernel, case) or _drawback(kernel, case) for kernel in wanted}
    kernels = tuple(kernel for kernel in wanted if not causes[kernel])
    passed_over = [f"not {kernel}: {causes[kernel]}" for kernel in wanted[: wanted.index(kernels[0])]]
    return Choice(kernels, "; ".join(passed_over) or "the fastest kernel for this case")


def unsupported(kernel: str, case: Case) -> str | None:
    """Why `kernel` cannot run `case`, or None if it can."""
    if kernel == "math":
        return None
    if kernel == "flash" and case.device == "cpu":
        return "the CPU kernel has no dropout" if case.dropout else None
    if case.device != "cuda":
        return f"it does not run on {case.device}"
    if case.rocm and kernel in ("cudnn", "varlen"):
        return "it needs an NVIDIA GPU" if kernel == "cudnn" else "it is not used on ROCm"
    if case.rocm and case.head_size > 256:
        return "its largest head size on ROCm is 256"
    if kernel in ("flash", "varlen") and not case.flash_built:
        return "this PyTorch was built without it"
    if kernel == "efficient":
        if case.dtype == torch.bfloat16 and case.capability < (8, 0) and not case.rocm:
            return "bf16 needs compute capability 8.0"
        return "it has no fp64" if case.dtype == torch.float64 else None

    if case.dtype not in (torch.float16, torch.bfloat16):
        return f"it takes fp16 or bf16, not {str(case.dtype).removeprefix('torch.')}"
    if not case.rocm and (cause := _unsupported_on_nvidia(kernel, case)):
        return cause
    if kernel == "cudnn":
        return _unsupported_by_cudnn(case)
    if kernel == "flash":
        return None if case.mask in ("none", "folded") else "it takes no mask"
    if case.mask == "pairs":
        return "it is not used with a window, or for causal queries against a longer cache"
    if kernel == "flash_attn":
        return None if case.flash_attn_installed else "flash-attn 2 is not installed (pip install flash-attn)"
    if case.release < (2, 11):
        return "it needs PyTorch 2.11"
    if case.dropout:
        return "it has no dropout"
    return None if case.mask == "keys" else "it serves non-causal attention with a key mask"


def _unsupported_on_nvidia(kernel: str, case: Case) -> str | None:
    if case.capability < (8, 0):
        return "it needs compute capability 8.0"
    if case.capability > (9, 0) and case.release < (2, 7):
        return "this GPU needs PyTorch 2.7"
    # Above 192, the backward pass needs the shared memory that only data-centre GPUs have.
    widest = 128 if kernel == "cudnn" else 256 if case.capability in ((8, 0), (9, 0), (10, 0)) else 192
    return f"its largest head size on this GPU is {widest}" if case.head_size > widest else None


def _unsupported_by_cudnn(case: Case) -> str | None:
    if case.cudnn_version < 9_00_00:
        return "it needs cuDNN 9"
    if case.mask != "none":
        return "its gradients under a mask can be NaN"
    if case.odd_dropout:
        return "it would round the dropout rate to a multiple of 1/16"
    if case.dropout and 9_11_00 < case.cudnn_version < 9_14_00:
        return "cuDNN 9.11 to 9.13 has no dropout"
    if case.odd_length and case.cudnn_version < SOUND_CUDNN:
        return "before cuDNN 9.15.1 it has a fault at lengths that 128 does not divide"
    return None


def _drawback(kernel: str, case: Case) -> str | None:
    """Why `auto` passes over a kernel that could run."""
    if kernel == "varlen" and not case.large:
        return "packing does not pay on so small a batch"
    if kernel == "cudnn" and (case.capability[0] not in (9, 10) or case.release < (2, 9)):
        return "it leads only on Hopper and data-centre Blackwell, from PyTorch 2.9"
    if kernel == "cudnn" and not case.fixed_shapes:
        return "it plans anew for every shape, and shapes may vary"
    return None
