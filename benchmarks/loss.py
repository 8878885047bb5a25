"""The output projection with cross-entropy and z-loss, forward and backward in bf16, on the 55m shape's tokens.

python benchmarks/loss.py        (pip install liger-kernel for its row)
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from harness import seconds_per_call, take_turns
from torch import Tensor

from palm_flash.fast.train.loss import summed_cross_entropy

TOKENS, WIDTH, VOCABULARY, Z_LOSS = 32_768, 512, 20_000, 1e-4


def plain(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    logits = F.linear(hidden, weight).float()
    return F.cross_entropy(logits, targets, reduction="sum") + Z_LOSS * logits.logsumexp(dim=1).square().sum()


def loss_function(name: str) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    if name == "liger-kernel":
        from liger_kernel.transformers.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyLoss

        fused = LigerFusedLinearCrossEntropyLoss(lse_square_scale=Z_LOSS, reduction="sum")
        return lambda hidden, weight, targets: fused(weight, hidden, targets)
    return partial(summed_cross_entropy, z_loss=Z_LOSS) if name == "ours" else torch.compile(plain)


def contender(name: str) -> Iterator[dict[str, float] | None]:
    hidden = torch.randn(TOKENS, WIDTH, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = (torch.randn(VOCABULARY, WIDTH, device="cuda") * 0.02).requires_grad_()
    targets, function = torch.randint(VOCABULARY, (TOKENS,), device="cuda"), loss_function(name)

    def both_passes() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = function(hidden, weight, targets)
        torch.autograd.grad(loss, (hidden, weight))

    both_passes()
    yield None
    torch.cuda.reset_peak_memory_stats()
    yield {"ms": seconds_per_call(both_passes, 5) * 1e3, "peak_gib": torch.cuda.max_memory_allocated() / 2**30}


def main() -> None:
    take_turns({name: partial(contender, name) for name in ("ours", "torch.compile", "liger-kernel")})


if __name__ == "__main__":
    main()
