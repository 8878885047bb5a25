"""The loss and token log-probabilities in one sweep. They equal `PaLM.cross_entropy` and `logprobs_of`.

With p the softmax of a row of logits, the gradient of log p[target] is onehot(target) - p. That needs nothing but
the row itself, so each chunk's logits are overwritten with their gradient, multiplied out and dropped.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from palm_flash.fast import kernels
from palm_flash.fast.train.update import NO_STEP, StepOptions
from palm_flash.runtime.dtypes import compute_dtype, widen
from palm_flash.runtime.memory import chunks


def token_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float = 1.0, step: StepOptions = NO_STEP
) -> tuple[Tensor, Tensor]:
    """log p(target), and the entropy of p, in fp32, for p = softmax(hidden @ weight.T / temperature).

    `hidden` is (..., C) and `targets` is (...). Both results are 0 where the target is negative. The entropy carries
    no gradient.
    """
    rows = hidden.reshape(-1, hidden.shape[-1]).to(compute_dtype(weight, hidden.device))
    logprobs, entropy = _LogProbs.apply(rows, weight, targets.flatten(), temperature, step)
    return logprobs.view(targets.shape), entropy.view(targets.shape)


def summed_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, z_loss: float = 0.0, step: StepOptions = NO_STEP
) -> Tensor:
    """The sum of -log p(target) + z_loss x log(Z)^2 over targets that are not negative.

    Every token weighs the same in a sum, so the gradients are taken in the same sweep, which saves a matrix product.
    """
    rows = hidden.reshape(-1, hidden.shape[-1]).to(compute_dtype(weight, hidden.device))
    return _SummedLoss.apply(rows, weight, targets.flatten(), z_loss, torch.is_grad_enabled(), step)


def softmax_rows(logits: Tensor, targets: Tensor, slopes: Tensor | None, temperature: float, z_loss: float) -> Tensor:
    """(2, rows): log p(target) - z_loss x log(Z)^2, and the entropy. `kernels.softmax` does the same.

    Given `slopes`, it overwrites each row of `logits` with its slope times the gradient of the first result,
    and leaves the entropy 0.
    """
    real, index = targets >= 0, targets.clamp(min=0)[:, None]
    scores = widen(logits) if temperature == 1 else widen(logits) / temperature
    log_p = scores.log_softmax(dim=1)
    picked = log_p.gather(1, index)[:, 0]
    log_z = scores.gather(1, index)[:, 0] - picked
    if slopes is None:
        entropy = -torch.linalg.vecdot(log_p.exp(), log_p)
    else:
        entropy, slopes = torch.zeros_like(picked), slopes.where(real, 0) / temperature
        gradient = log_p.exp_().mul_((-slopes * (1 + 2 * z_loss * log_z))[:, None])
        logits.copy_(gradient.scatter_add_(1, index, slopes[:, None]))
    return torch.stack((picked - z_loss * log_z**2, entropy)).where(real, 0)


def _sweep(
    step: StepOptions, hidden: Tensor, weight: Tensor, targets: Tensor, slopes: Tensor | None,
    temperature: float = 1.0, z_loss: float = 0.0, weight_learns: bool = False, kept: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    """`softmax_rows` of every token and, given slopes, the gradients of hidden and weight.

    A sweep without slopes leaves its last chunk's logits in `kept`, and one with them takes those from there.
    """
    softmax = softmax_rows
    if kernels.usable(hidden):
        from palm_flash.fast.train.kernels.softmax import softmax_rows as softmax
    results, d_weight = [], None
    d_hidden = None if slopes is None else hidden.new_empty(hidden.shape)
    with torch.autocast(hidden.device.type, enabled=False):
        weight = step.cast(weight, hidden.dtype).to(hidden.device)
        for rows in chunks(hidden, len(weight)):
            is_last = kept is not None and rows.stop >= len(hidden)
            logits = kept.pop() if is_last and kept else hidden[rows] @ weight.T
            if is_last and kept is not None and slopes is None:
                kept.append(logits)
            results.append(
                softmax(logits, targets[rows], None if slopes is None else slopes[rows], temperature, z_loss)
            )
            if d_hidden is not None:
                torch.mm(logits, weight, out=d_hidden[rows])
            if weight_learns:
                d_weight = kernels.wide_product(logits.T, hidden[rows], d_weight)
    return torch.cat(results, dim=1), d_hidden, d_weight


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, step: StepOptions
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.temperature, ctx.step, ctx.kept = temperature, step, []
        logprobs, entropy = map(torch.clone, _sweep(step, hidden, weight, targets, None, temperature, kept=ctx.kept)[0])
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slopes: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        learns = ctx.needs_input_grad[1]
        _, d_hidden, d_weight = _sweep(
            ctx.step, hidden, weight, targets, slopes, ctx.temperature, 0.0, learns, ctx.kept
        )
        return d_hidden, d_weight, None, None, None


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, z_loss: float, training: bool, step: StepOptions
    ) -> Tensor:
        slopes = widen(hidden.new_full(targets.shape, -1.0)) if training else None
        learns = training and weight.requires_grad
        results, *gradients = _sweep(step, hidden, weight, targets, slopes, 1.0, z_loss, learns)
        ctx.save_for_backward(*gradients)
        return -results[0].sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight = ctx.saved_tensors
        # A 1-D slope promotes the product to fp32: a loss scale over the token count need not fit fp16.
        return d_hidden * slope[None], None if d_weight is None else d_weight * slope, None, None, None, None
