"""Programmatic dependent launch: from sm90 on, a kernel can start while the one before it still runs.

It may load what that kernel does not write, such as its weights, and must `wait` before it touches anything else.
"""

import functools

import torch
import triton
import triton.language as tl


@triton.jit
def wait(OVERLAP: tl.constexpr) -> None:
    """Until the kernel before has ended."""
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def admit_next(OVERLAP: tl.constexpr) -> None:
    """The next kernel may start once every program of this one has said so."""
    if OVERLAP:
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; // $0", "=r", [], dtype=tl.int32, is_pure=False, pack=1
        )


@functools.cache
def options(device: torch.device, wanted: bool = True) -> dict[str, bool]:
    """The arguments of a launch that overlaps where it can."""
    can = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    if wanted and can and hasattr(tl.extra.cuda, "gdc_wait"):
        return {"OVERLAP": True, "launch_pdl": True}
    return {"OVERLAP": False}
