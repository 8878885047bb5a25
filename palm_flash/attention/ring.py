"""Ring attention (Liu et al. 2023): exact attention over a sequence that is split across processes.

Each rank keeps its queries. Keys and values travel round the ring, and while the next shard is on its way a fused
kernel attends to the one at hand. A block's output then counts by its share of the softmax's denominator, which its
log-sum-exp gives. In the backward pass the shards go round again, each followed by the running sum of its gradient.
With one key/value head, a hop carries H times less than in multi-head attention.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from palm_flash.attention import layouts, operators
from palm_flash.attention.dispatch import attend, check_shapes, common_dtype, fold_mask, plan

MERGE_EVERY = 4  # blocks; merging several at once halves the memory traffic, and a limit keeps memory flat


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = True,
    mask: Tensor | None = None,
    layout: str = "zigzag",
    group: "dist.ProcessGroup | None" = None,
    *,
    fixed_shapes: bool = False,
    compare_ranks: bool = True,
) -> Tensor:
    """This rank's shard of `attend`, from its shards of q (B, H, T, D), k, v (B, K, T, D) and the key mask (B, T).

    All ranks of `group` call it together, and so with its backward pass. They first compare their arguments, so that
    a mistake raises on every rank and hangs none. That waits for the GPU: a caller that gives all ranks the same
    shapes and options can pass `compare_ranks=False`. `fixed_shapes` is as in `attend`.
    """
    rank, ranks = layouts.place(group)
    if ranks > 1 and torch.compiler.is_compiling():  # an exchange cannot be traced
        options = {"fixed_shapes": fixed_shapes, "compare_ranks": compare_ranks}
        return torch.compiler.disable(ring_attention)(q, k, v, causal, mask, layout, group, **options)
    if ranks > 1 and compare_ranks:
        _compare(q, k, v, causal, mask, layout, group)
    check_shapes(q, k, v, mask)
    T, D = q.shape[2:]
    if k.shape[2] != T:
        raise ValueError(f"ring attention needs as many keys as queries, not {k.shape[2]} and {T}; shard both")
    if T * ranks % layouts.length_multiple(layout, ranks) and causal:
        raise ValueError(f"a zigzag shard has two equal halves, so its length cannot be {T}; use shard_sequence")
    if ranks == 1 or q.numel() == 0:
        return attend(q, k, v, causal, mask, fixed_shapes=fixed_shapes)

    dtype = common_dtype(q, k, v)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if mask is not None:  # the mask travels inside the keys, and whatever a padded position holds has no effect
        q, k, v = fold_mask(q, k.where(mask[:, None, :, None], 0), v.where(mask[:, None, :, None], 0), mask)
    if q.is_cuda and q.shape[3] % 8:  # GPU kernels load 8 channels at a time
        q, k, v = (F.pad(t, (0, -t.shape[3] % 8)) for t in (q, k, v))
    planned = fixed_shapes and T > 2  # cuDNN refuses a block of one token
    facts = {"fixed_shapes": planned, "odd_length": planned and T % 256 > 0}  # a block may be half a shard
    kernel = plan(q.device, dtype, q.shape[3], "none" if mask is None else "folded", **facts).kernels[0]
    if kernel not in operators.KERNELS:
        raise ValueError(f"ring attention has no kernel for {dtype} on this {q.device.type} device; use fp32")
    ring = Ring(rank, ranks, group, layout, causal, kernel, D**-0.5)
    out = _RingAttention.apply(operators.packed(q), torch.stack((k, v)), ring)
    return out[..., :D] if out.shape[3] > D else out


def _compare(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, layout: str, group: Any) -> None:
    """Raise on all ranks unless their calls are alike. After this, any check fails on all of them or on none."""
    tensors = {"q": q, "k": k, "v": v, "mask": mask}
    call = [
        f"{name}={t if t is None else f'{tuple(t.shape)} {t.dtype} {t.device.type}'}" for name, t in tensors.items()
    ]
    learns = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
    call += [f"causal={causal}", f"layout={layout!r}", f"requires_grad={learns}", f"{common_dtype(q, k, v)} arithmetic"]
    calls: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(calls, call, group)
    for rank, other in enumerate(calls):
        for first, second in zip(calls[0], other):
            if first != second:
                raise ValueError(
                    f"ring attention got {first} on rank 0 but {second} on rank {rank}; "
                    "give all ranks the same options, and equal shards from shard_sequence"
                )


def exchange(tensor: Tensor, group: "dist.ProcessGroup | None") -> Callable[[], Tensor]:
    """Start to send `tensor` to the next rank. The function returned waits for what the previous rank sent."""
    rank, ranks = layouts.place(group)
    members = dist.get_process_group_ranks(group or dist.group.WORLD)
    sent = tensor.contiguous()
    received = torch.empty_like(sent)
    # One batch: on NCCL, ranks that each send before they receive wait for one another for ever.
    transfers = [
        dist.P2POp(dist.isend, sent, members[(rank + 1) % ranks], group),
        dist.P2POp(dist.irecv, received, members[rank - 1], group),
    ]
    requests = dist.batch_isend_irecv(transfers)

    def wait() -> Tensor:
        for request in requests:
            request.wait()  # under the group's time-out
        return transfers[1].tensor

    return wait


@dataclass(frozen=True)
class Ring:
    rank: int
    ranks: int
    group: "dist.ProcessGroup | None"
    layout: str
    causal: bool
    kernel: str
    scale: float

    def circulate(self, kv: Tensor) -> Iterator[tuple[Tensor, layouts.Block | None]]:
        """Each rank's keys and values (2, B, K, T, D), its own first, and the block that this rank computes on them."""
        for hop in range(self.ranks):
            arrival = exchange(kv, self.group) if hop < self.ranks - 1 else None
            source = (self.rank - hop) % self.ranks
            yield kv, layouts.visible_block(self.layout, self.causal, kv.shape[3], self.rank, source)
            if arrival is not None:
                kv = arrival()


def merge(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """One output and log-sum-exp, in fp32 or wider, from several. Parts after the first may lack the first queries."""
    T = parts[0][1].shape[2]
    lses = torch.stack([F.pad(lse, (T - lse.shape[2], 0), value=-torch.inf) for _, lse in parts])
    shares = lses.softmax(dim=0)[..., None]
    total = parts[0][0] * shares[0]
    for (out, _), share in zip(parts[1:], shares[1:]):
        total[:, :, -out.shape[2] :].addcmul_(out, share[:, :, -out.shape[2] :])
    return total, lses.logsumexp(dim=0)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, own: Tensor, ring: Ring) -> Tensor:
        parts: list[tuple[Tensor, Tensor]] = []
        ctx.ring, ctx.receipts = ring, {}
        for kv, block in ring.circulate(own):
            if block is not None:
                parts = [merge(parts)] if len(parts) == MERGE_EVERY else parts
                queries, (k, v) = q[:, :, block.first :], kv[:, :, :, : block.end]
                out, lse, ctx.receipts[block] = operators.forward(ring.kernel, queries, k, v, block.causal, ring.scale)
                parts.append((out, lse))
        out, lse = merge(parts)
        out = operators.packed(out.to(q.dtype))
        # A query with no real key has read padding alone, which scores -2^30 and holds zeros. Its log-sum-exp is too
        # coarse to subtract from those scores, and with 0 in its place they weigh nothing in the backward pass.
        ctx.save_for_backward(q, own, out, lse.where(lse > -(2.0**29) * ring.scale, 0))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        q, own, out, lse = ctx.saved_tensors
        ring, d_out = ctx.ring, operators.packed(d_out)
        d_q = None
        arrival: Callable[[], Tensor] = lambda: torch.zeros_like(own, dtype=lse.dtype)  # noqa: E731
        for kv, block in ring.circulate(own):
            if block is None:
                arrival = exchange(arrival(), ring.group)
                continue
            d_rows, queries, rows, stats = (t[:, :, block.first :] for t in (d_out, q, out, lse))
            k, v = kv[:, :, :, : block.end]
            d_queries, d_k, d_v = operators.backward(
                ring.kernel, d_rows, queries, k, v, rows, stats, ctx.receipts[block], block.causal, ring.scale
            )
            d_kv = arrival()  # what earlier ranks found for these keys, which travelled while the kernel ran
            d_kv[:, :, :, : block.end].add_(torch.stack((d_k, d_v)))
            arrival = exchange(d_kv, ring.group)
            if d_q is None:
                d_q = d_queries.to(lse.dtype)
            else:
                d_q[:, :, block.first :].add_(d_queries)
        assert d_q is not None  # a rank always reads its own keys
        return d_q.to(q.dtype), arrival().to(q.dtype), None  # the last hop brings each sum home
