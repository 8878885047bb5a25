"""Which positions each rank of a ring holds. Eight tokens on two ranks:

contiguous   0 0 0 0 1 1 1 1    causal work is uneven: the last rank reads every key, the first only its own
striped      0 1 0 1 0 1 0 1    even, in triangular blocks (Brandon et al. 2023, "Striped Attention")
zigzag       0 0 1 1 1 1 0 0    even, in rectangular blocks, which kernels run best (as in Llama 3)
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

LAYOUTS = ("zigzag", "striped", "contiguous")


class Block(NamedTuple):
    """What one shard's queries read of another shard's keys: queries from `first` on, keys before `end`."""

    first: int
    end: int
    causal: bool  # a causal block is square, so it does not matter to which corner a kernel aligns it


def place(group: "dist.ProcessGroup | None") -> tuple[int, int]:
    """This process's rank in `group` and the group's size. With no process group, it is the only rank."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in the group it was given; pass the group it belongs to")
    return rank, dist.get_world_size(group)


def length_multiple(layout: str, ranks: int) -> int:
    """What a sequence's length must be a multiple of."""
    if layout not in LAYOUTS:
        raise ValueError(f"unknown layout {layout!r}; choose from {', '.join(LAYOUTS)}")
    return 2 * ranks if layout == "zigzag" and ranks > 1 else ranks


def shard_positions(
    length: int, layout: str = "zigzag", group: "dist.ProcessGroup | None" = None, device: torch.device | None = None
) -> Tensor:
    """Where this rank's tokens stand in a sequence of `length`, in rising order: what rotary positions need."""
    rank, ranks = place(group)
    if length % (multiple := length_multiple(layout, ranks)):
        raise ValueError(
            f"the {layout} layout on {ranks} ranks needs a length that is a multiple of {multiple}, not {length}; "
            f"pad to {length + -length % multiple} and mask the padding"
        )
    T = length // ranks
    i = torch.arange(T, device=device)
    if layout == "zigzag":
        return torch.where(i < T // 2, i + rank * T // 2, i + length - T - rank * T // 2)
    return i * ranks + rank if layout == "striped" else i + rank * T


def shard_sequence(x: Tensor, dim: int = 2, layout: str = "zigzag", group: "dist.ProcessGroup | None" = None) -> Tensor:
    """This rank's part of the whole sequence `x`, whose positions run along `dim`. Tokens and masks take `dim=1`."""
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"shape {tuple(x.shape)} has no dim {dim}; pass the axis of the positions, dim=1 for (B, T)")
    return x.index_select(dim, shard_positions(x.shape[dim], layout, group, x.device))


def visible_block(layout: str, causal: bool, T: int, rank: int, source: int) -> Block | None:
    """The block that `rank` computes on the T keys of `source`, or None if they all lie in its future."""
    if not causal or source == rank:
        return Block(0, T, causal)
    if layout == "zigzag":
        return Block(0, T // 2, False) if source < rank else Block(T // 2, T, False)
    if source < rank:
        return Block(0, T, layout == "striped")
    # A later stripe's key i comes just after query i, so the triangle loses its diagonal.
    return Block(1, T - 1, True) if layout == "striped" and T > 1 else None
