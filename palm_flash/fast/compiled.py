"""A block's own `forward` under `torch.compile`: how an edited block, or a shape that no kernel covers, stays fast."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from palm_flash.fast import kernels
from palm_flash.runtime.modules import first_hook

# For decoding one row. The first turns each matrix product into a sum, which fuses with the work around it. The
# second launches independent small kernels as one. A block like ours is then five kernels, down from eight.
ONE_ROW_OPTIONS: dict[str, Any] = {"coordinate_descent_tuning": True, "combo_kernels": True}

_failed: set[type] = set()


def _for_training(layer: Any, *inputs: Any) -> Tensor:
    return type(layer).forward(layer, *inputs)


def _for_decoding(layer: Any, *inputs: Any) -> Tensor:
    return type(layer).forward(layer, *inputs)


@functools.cache
def _compiled(decoding: bool, one_row: bool) -> Callable[..., Tensor]:
    """All blocks share the code. PyTorch counts compilations for each function, and stops at a few."""
    if decoding:
        return torch.compile(_for_decoding, dynamic=False, options=ONE_ROW_OPTIONS if one_row else None)
    from palm_flash.fast.wide_cats import WideCats

    return torch.compile(_for_training, options={"post_grad_custom_post_pass": WideCats()})  # type: ignore[dict-item]


def can_compile(layer: Any) -> bool:
    """Compiled code does not notice a hook that comes or goes."""
    return type(layer) not in _failed and not first_hook(layer)


def forward(layer: Any, *inputs: Any, decoding: bool = False) -> Tensor:
    compiled = _compiled(decoding, decoding and len(inputs[0]) == 1)
    try:
        return compiled(layer, *inputs)
    except torch._dynamo.exc.TorchDynamoException as error:
        out = type(layer).forward(layer, *inputs)  # a fault in the block itself is raised here, with its own traceback
        _failed.add(type(layer))
        cause = kernels.failure_in_words(error)
        warnings.warn(f"palm-flash runs {type(layer).__name__} as written: it did not compile ({cause})", stacklevel=1)
        return out
