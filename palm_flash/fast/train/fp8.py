"""A projection in fp8 (Micikevicius et al. 2022), by torchao's recipe and on its matrix product.

Inputs and weights are e4m3; gradients are e5m2, which gives up a bit of precision for range. Every matrix is scaled by
its own largest magnitude. torchao's `Float8Linear` computes the same, and runs where there is no Triton.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from palm_flash.fast.graphs import Branch


class Fp8Linear(torch.autograd.Function):
    """x @ weight.T. It saves one byte an element for the backward pass, where an fp32 weight gets an fp32 gradient.

    `peak` may give the largest magnitude in x, and `d_peak` the place where that of the gradient will stand.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, peak: Tensor | None, d_peak: Tensor | None, branch: Branch | None = None
    ) -> Tensor:
        from torchao.float8.float8_ops import addmm_float8_unwrapped as product

        from palm_flash.fast.train.kernels.fp8 import quantize

        x8, weight8 = quantize(x, torch.float8_e4m3fn, peak), quantize(weight, torch.float8_e4m3fn)
        ctx.save_for_backward(x8.transposed, x8.scale, weight8.transposed, weight8.scale)
        ctx.weight_dtype, ctx.d_peak, ctx.branch = weight.dtype, d_peak, branch or Branch("weights", on=False)
        return product(x8.matrix, x8.scale, weight8.matrix.T, weight8.scale, x.dtype, use_fast_accum=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        from torchao.float8.float8_ops import addmm_float8_unwrapped as product

        from palm_flash.fast.train.kernels.fp8 import quantize

        x_transposed, x_scale, weight_transposed, weight_scale = ctx.saved_tensors
        d8, d_weight = quantize(d_out, torch.float8_e5m2, ctx.d_peak), None
        d_x = product(d8.matrix, d8.scale, weight_transposed.T, weight_scale, d_out.dtype)
        if ctx.needs_input_grad[1]:
            d_weight = ctx.branch.fork(
                partial(product, d8.transposed, d8.scale, x_transposed.T, x_scale, ctx.weight_dtype)
            )
        return d_x, d_weight, None, None, None
