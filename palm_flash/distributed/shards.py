"""Tensors that FSDP2 has cut by rows, one slice a process. All of this also takes whole tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from palm_flash.distributed import world


def is_sliced(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # importing DTensor would slow the start of every run


def local(tensor: Tensor) -> Tensor:
    """What this process holds of `tensor`, in the same memory."""
    return tensor.to_local() if is_sliced(tensor) else tensor  # type: ignore[attr-defined]


@torch.no_grad()
def norm(tensors: Sequence[Tensor]) -> Tensor:
    """The norm of all `tensors` as one vector."""
    by_dtype = defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.dtype].append(local(tensor))
    norms = [each for alike in by_dtype.values() for each in torch._foreach_norm(alike, 2, dtype=torch.float32)]
    own = torch.linalg.vector_norm(torch.stack(norms))
    return world.total(own.square()).sqrt() if any(map(is_sliced, tensors)) else own


@torch.no_grad()
def fill(tensor: Tensor, pieces: Iterable[Tensor]) -> None:
    """Copy in this process's rows of the tensor that `pieces` make up, reading no others."""
    own = torch.atleast_1d(local(tensor))
    start = world.rank() * -(-len(tensor) // world.size()) if is_sliced(tensor) else 0
    for piece in map(torch.atleast_1d, pieces):
        rows = piece[max(start, 0) : max(start + len(own), 0)]
        own[max(-start, 0) :][: len(rows)] = rows
        start -= len(piece)


def joined_shape(pieces: Sequence[Tensor]) -> torch.Size | None:
    """The shape that `pieces` make up, if they fit together."""
    if len(pieces) == 1:
        return pieces[0].shape
    fit = all(piece.ndim and piece.shape[1:] == pieces[0].shape[1:] for piece in pieces)
    return torch.Size((sum(map(len, pieces)), *pieces[0].shape[1:])) if fit else None


def collect(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The whole tensors, for the first process. They pass through the GPUs one at a time."""
    whole = {}
    for name, tensor in tensors.items():
        full = tensor.full_tensor() if is_sliced(tensor) else tensor  # type: ignore[attr-defined]
        if world.rank() == 0:
            whole[name] = full.cpu() if is_sliced(tensor) else full
    return whole


def share_out(work: Callable[[Tensor], None], stack: Tensor, like: Tensor) -> None:
    """Do in-place `work`, which needs whole matrices, on a stack (N, rows, columns) that is sliced as `like` is.

    Each process works on its share of the N. That takes one exchange for whole matrices and two for slices.
    """
    ranks, rank, (N, held, _) = world.size(), world.rank(), stack.shape
    if ranks == 1:
        return work(stack)
    each, height = -(-N // ranks), -(-len(like) // ranks) if is_sliced(like) else held
    padded = F.pad(stack, (0, 0, 0, height - held, 0, each * ranks - N))  # collectives take equal parts
    if is_sliced(like):
        dist.all_to_all_single(received := torch.empty_like(padded), padded)
        own = rearrange(received, "(ranks n) rows c -> n (ranks rows) c", ranks=ranks)
    else:
        own = padded.chunk(ranks)[rank].clone()
    if rank * each < N:
        work(own[: N - rank * each, : len(like)])
    if is_sliced(like):
        dist.all_to_all_single(padded, rearrange(own, "n (ranks rows) c -> (ranks n) rows c", ranks=ranks).contiguous())
    else:
        dist.all_gather(list(padded.chunk(ranks)), own)
    stack.copy_(padded[:N, :held])


def flat(tensor: Tensor) -> Tensor:
    """This process's part as a plain vector, which the compiler does not trace back to a view: one kernel fits all."""
    return local(tensor).view(-1).data
