"""The loss of a user's own training loop as a CUDA graph. It equals `palm(tokens, mask, return_loss=True)`.

One graph holds the forward and the backward pass, so the gradients are known as soon as the loss is. The user's
`backward` only scales them and hands them to autograd, which accumulates them as it does any others.
"""

import warnings
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from palm_flash.fast import chooser, graphs
from palm_flash.fast.train.update import updating
from palm_flash.waiting import waiting_for

if TYPE_CHECKING:
    from palm_flash.palm import PaLM

MAX_SHAPES = 8  # the graph of each holds a copy of the gradients

_recorded: weakref.WeakKeyDictionary[nn.Module, graphs.Graphs] = weakref.WeakKeyDictionary()


def graphed_loss(
    palm: "PaLM", tokens: Tensor, mask: Tensor | None = None, *, finetune_scope: str | None = None
) -> Tensor:
    """`palm(tokens, mask, return_loss=True)`, with its backward pass, in one launch on a GPU.

    Without a GPU or without gradients, it is that call. So it is where no graph can serve, with a warning.
    """
    options = {"return_loss": True} | ({} if finetune_scope is None else {"finetune_scope": finetune_scope})
    batch = {"tokens": tokens} | ({} if mask is None else {"mask": mask.to(tokens.device)})
    weights = {name: weight for name, weight in palm.named_parameters() if weight.requires_grad}
    if not (_has_graphs(tokens) and torch.is_grad_enabled() and weights):
        return palm(*batch.values(), **options)

    recorded = _recorded.setdefault(palm, graphs.Graphs([cast(Any, weakref.proxy(palm))], MAX_SHAPES))
    dtype = chooser.dtype_of(palm, tokens.device)
    is_recorded = recorded.find([batch], (dtype, torch.is_autocast_enabled(tokens.device.type), finetune_scope))
    cause = recorded.fallback or chooser.graph_fallback(palm)
    if dtype == torch.float16:
        cause = "fp16 needs its loss scaled before the backward pass"
    elif not (cause or is_recorded or recorded.has_room()):
        cause = f"the batches have more than {MAX_SHAPES} shapes; pad them to a few lengths"
    if cause:
        warnings.warn(f"graphed_loss runs without a CUDA graph, since {cause}", stacklevel=2)
        return palm(*batch.values(), **options)

    palm.checked(tokens, mask, for_loss=True)  # a replay would not name a bad token id
    batch["tokens"] = tokens.long()
    if is_recorded:
        loss, gradients = recorded.replay([batch])
    else:
        work = partial(_loss_and_gradients, palm, weights, options)
        with waiting_for("the kernels and the CUDA graph of the loss"):
            loss, gradients = recorded.record(work, [batch], work)
    return _KnownGradients.apply(loss, gradients, *weights.values())


def _has_graphs(tokens: Tensor) -> bool:
    return tokens.is_cuda and tokens.device.index == torch.cuda.current_device()


def _loss_and_gradients(
    palm: "PaLM", weights: dict[str, Any], options: dict[str, Any], batches: graphs.Batches
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    # New leaves on the same memory: autograd may have tied the weights themselves to a stream that cannot be recorded.
    leaves: dict[str, Tensor] = {name: nn.Parameter(weight.detach()) for name, weight in weights.items()}
    promised, palm.fixed_shapes = palm.fixed_shapes, True
    try:
        with updating([palm], "none", {}, is_graphed=True):
            loss = torch.func.functional_call(palm, leaves, tuple(batches[0].values()), options)
            with torch.autocast(loss.device.type, enabled=False):
                return loss.detach(), torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
    finally:
        palm.fixed_shapes = promised


class _KnownGradients(torch.autograd.Function):
    """A loss as a function of the weights. It takes copies, since the next replay may come before its backward pass."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: tuple[Tensor | None, ...], *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*(None if gradient is None else gradient.clone() for gradient in gradients))
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if gradient is None else gradient * slope for gradient in ctx.saved_tensors)
