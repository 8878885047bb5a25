"""The one rule for dtypes: a layer computes in `compute_dtype`, and returns its input's dtype."""

import torch
from torch import Tensor, nn


def compute_dtype(weight: Tensor, device: torch.device) -> torch.dtype:
    """Autocast's dtype when it is on, else the weight's. Asked on each call, so no cast of a model goes stale."""
    if weight.dtype != torch.float64 and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return weight.dtype


def is_torchao(weight: object) -> bool:
    """The first test spares `torch.compile` the second, which it cannot trace."""
    return hasattr(weight, "__tensor_flatten__") and type(weight).__module__.startswith("torchao.")


def is_packed(weight: Tensor) -> bool:
    """Whether a weight's dtype is only its storage, as in a quantized layer. Some of those claim floats."""
    if hasattr(weight, "quant_state") or is_torchao(weight):
        return True
    return not weight.is_floating_point() or weight.dtype.itemsize == 1


def as_input_of(layer: nn.Module, x: Tensor) -> Tensor:
    """x in the dtype that `layer` computes in. A quantized layer computes in its input's."""
    weight = [*layer.parameters(), x][0]
    return x.to(compute_dtype(x if is_packed(weight) else weight, x.device))


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
