"""Attention kernels on a GPU, forward and backward in bf16, in milliseconds: the grounds for `attention/policy.py`.

python benchmarks/attention.py
"""

import torch
from harness import seconds_per_call

from palm_flash import attend

SHAPES = [
    (64, 8, 128, 64),
    (32, 8, 256, 64),
    (32, 8, 512, 64),
    (16, 8, 1024, 64),
    (16, 8, 2048, 64),
    (8, 16, 2048, 128),
]
BACKENDS = {"causal": ("cudnn", "flash", "efficient", "flash_attn"), "padded": ("varlen", "efficient", "flash_attn")}


def milliseconds(shape: tuple[int, int, int, int], case: str, backend: str) -> float:
    B, H, T, D = shape
    qkv = [torch.randn(B, heads, T, D, device="cuda", dtype=torch.bfloat16, requires_grad=True) for heads in (H, 1, 1)]
    mask = (torch.arange(T) < torch.linspace(T / 8, T, B)[:, None]).cuda() if case == "padded" else None  # 56% real
    upstream = torch.randn_like(qkv[0])

    def both_passes() -> None:
        torch.autograd.grad(attend(*qkv, causal=mask is None, mask=mask, backend=backend), qkv, upstream)

    try:
        both_passes()
    except (ValueError, RuntimeError):  # not installed, or not built for this head size
        return torch.nan
    return seconds_per_call(both_passes, 10) * 1e3


if __name__ == "__main__":
    for case, backends in BACKENDS.items():
        print(f"{case + ', B x H x T x D':26}", *(f"{backend:>10}" for backend in backends))
        for shape in SHAPES:
            print(f"{shape!s:26}", *(f"{milliseconds(shape, case, backend):10.2f}" for backend in backends))
