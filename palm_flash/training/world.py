"""The processes that train together. With one process, all of this does nothing."""

from collections.abc import Sequence
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def total(tensor: Tensor) -> Tensor:
    """The sum over all processes."""
    if size() > 1:
        tensor = tensor.clone()
        dist.all_reduce(tensor)
    return tensor


def share(items: Sequence[Item], parts: int = 1) -> list[Sequence[Item]]:
    """This process's share of `items`, cut into `parts` runs whose sizes differ by at most one."""
    pieces, first = size() * parts, rank() * parts
    return [items[i * len(items) // pieces : (i + 1) * len(items) // pieces] for i in range(first, first + parts)]
