"""The ring on real processes. Each size of ring is launched once, and the tests read what its ranks measured."""

import functools
import itertools
from datetime import timedelta
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from processes import run_ranks
from support import TOLERANCE, relative_error

from palm_flash.attention import attend, operators, ring, ring_attention, shard_positions, shard_sequence
from palm_flash.attention.layouts import LAYOUTS
from palm_flash.layers.config import PaLMConfig
from palm_flash.layers.rotary import rotary_table, rotate

pytestmark = pytest.mark.distributed
each_ring = pytest.mark.parametrize("ranks", [2, 3, 4])


class Case(NamedTuple):
    layout: str = "zigzag"
    causal: bool = True
    masked: bool = False
    dtype: torch.dtype = torch.float32
    twist: str = ""
    length: int = 48
    head_size: int = 16


def grid(**options):
    return [Case(*case, **options) for case in itertools.product(LAYOUTS, (True, False), (False, True))]


SHORTEST = {ranks: [Case(name, length=ranks * (1 + (name == "zigzag"))) for name in LAYOUTS] for ranks in (2, 3, 4)}
FP32, HALF = grid(), grid(dtype=torch.bfloat16) + grid(dtype=torch.float16)
FAR_APART, STRIDED = grid(twist="far apart"), [Case(twist="strided")]


def inputs(case, device="cpu"):
    """The same on every rank: q, k, v, the gradient of the output, and the mask."""
    generator = torch.Generator().manual_seed(1)
    T, D = case.length, case.head_size
    q, k, v, d_out = (torch.randn(4, heads, T, D, generator=generator) for heads in (3, 1, 1, 3))
    if case.twist == "far apart":  # one key scores 100 above the rest, and exp overflows fp32 at 89
        q[..., 0], k[..., 0] = 20, 0
        k[:, :, [T // 2 + 1, T // 2 + 2], 0] = 5 * D**0.5
    mask = None
    if case.masked:  # holes, whole shards of padding on either side, and a row with no key at all
        i = torch.arange(T)
        mask = torch.stack((torch.rand(T, generator=generator) < 0.6, i >= T * 0.7, i < T * 0.2, i < 0))
        k, v = (t.where(mask[:, None, :, None], torch.nan) for t in (k, v))
        mask = mask.to(device)
    return *(t.to(device, case.dtype) for t in (q, k, v, d_out)), mask


def differentiate(attention, q, k, v, d_out):
    q, k, v = (t.detach().requires_grad_() for t in (q, k, v))
    out = attention(q, k, v)
    return out.detach(), *torch.autograd.grad(out, (q, k, v), d_out)


def on_ring(case, device="cpu", group=None, attention=ring_attention):
    """The positions of this rank, and its shards of the output, dq, dk and dv."""
    *tensors, mask = inputs(case, device)
    tensors = [shard_sequence(t, 2, case.layout, group) for t in tensors]
    if case.twist == "strided":
        tensors = [t.mT.contiguous().mT for t in tensors]
    mask = None if mask is None else shard_sequence(mask, 1, case.layout, group)
    options = {"causal": case.causal, "mask": mask, "layout": case.layout, "group": group}
    results = differentiate(functools.partial(attention, **options, fixed_shapes=case.twist == "fixed"), *tensors)
    return shard_positions(case.length, case.layout, group), [t.cpu() for t in results]


@functools.cache
def in_float64(case):
    *tensors, mask = inputs(case)
    exact = functools.partial(attend, causal=case.causal, mask=mask, backend="reference")
    return differentiate(exact, *(t.double() for t in tensors))


def errors(case, results):
    assert all(t.dtype == case.dtype for t in results)
    return torch.tensor(list(map(relative_error, results, in_float64(case._replace(layout="")))))


def joined(shards):
    order = torch.cat([positions for positions, _ in shards]).argsort()
    return [torch.cat(parts, dim=2)[:, :, order] for parts in zip(*(results for _, results in shards))]


def assert_exact(case, shards, device="cpu"):
    """Within 1e-5 of float64 in fp32; in 16 bits, within twice the error of one fused call."""
    limit = 1e-5
    if case.dtype != torch.float32:
        *tensors, mask = inputs(case, device)
        fused = functools.partial(attend, causal=case.causal, mask=mask)
        limit = 2 * errors(case, differentiate(fused, *tensors))
    found = errors(case, joined(shards))
    assert (found <= limit).all(), f"{case}: out, dq, dk and dv are off by {found}, over {limit}"


def refusals():
    """What each mistake raises on this rank. Most are made by the last rank alone."""
    odd = dist.get_rank() == dist.get_world_size() - 1
    q, k, mask = torch.ones(1, 2, 4, 8), torch.ones(1, 1, 4, 8), torch.ones(1, 4, dtype=torch.bool)
    T = 2 if odd else 4
    mistakes = {
        "but q=(1, 2, 2, 8)": lambda: ring_attention(q[:, :, :T], k[:, :, :T], k[:, :, :T]),
        "but k=(1, 2, 4, 8)": lambda: ring_attention(q, q if odd else k, k),
        "torch.float64": lambda: ring_attention(q.double() if odd else q, k, k),
        "mask=None on rank 0": lambda: ring_attention(q, k, k, mask=mask if odd else None),
        "but causal=False": lambda: ring_attention(q, k, k, causal=not odd),
        "but layout='spiral'": lambda: ring_attention(q, k, k, layout="spiral" if odd else "zigzag"),
        "but requires_grad=True": lambda: ring_attention(q.clone().requires_grad_(odd), k, k),
        "unknown layout": lambda: ring_attention(q, k, k, layout="spiral"),
        "two equal halves": lambda: ring_attention(q[:, :, :3], k[:, :, :3], k[:, :, :3]),
        "as many keys as queries": lambda: ring_attention(q[:, :, :2], k, k),
        "mask must be bool": lambda: ring_attention(q, k, k, mask=mask.repeat(1, 2)),
        "pad to 48": lambda: shard_sequence(torch.ones(1, 47), dim=1),
    }
    messages = {}
    with mock.patch.object(ring, "exchange", side_effect=AssertionError("an exchange began")):
        for cause, mistake in mistakes.items():
            with pytest.raises(ValueError) as error:
                mistake()
            messages[cause] = str(error.value)
    return messages


def events():
    """The order in which one forward and backward pass sends, computes and waits, and what it sends."""
    log, sent, exchange = [], [], ring.exchange

    def logged(name, function):
        return lambda *args: log.append(name) or function(*args)

    def batch(transfers, send=dist.batch_isend_irecv):
        sent.append([(t.op.__name__, tuple(t.tensor.shape), t.tensor.is_contiguous()) for t in transfers])
        return send(transfers)

    with (
        mock.patch.object(ring, "exchange", logged("send", lambda *args: logged("wait", exchange(*args)))),
        mock.patch.object(operators, "forward", logged("compute", operators.forward)),
        mock.patch.object(operators, "backward", logged("compute", operators.backward)),
        mock.patch.object(dist, "batch_isend_irecv", batch),
        mock.patch.object(dist, "all_gather_object", logged("compare", dist.all_gather_object)),
    ):
        on_ring(STRIDED[0], attention=functools.partial(ring_attention, compare_ranks=False))
    return log, sent


def rotated(q, k, positions):
    return rotate(q, k, rotary_table(PaLMConfig(8, 16, 1, dim_head=16), positions, 48, q.dtype))


def with_rotary(q, k, v, *, layout, **options):
    return ring_attention(*rotated(q, k, shard_positions(48, layout)), v, layout=layout, **options)


def under_autocast(*args, **options):
    with torch.autocast("cpu", torch.bfloat16):
        return ring_attention(*args, **options)


def recomputed(*args, **options):
    return torch.utils.checkpoint.checkpoint(ring_attention, *args, **options, use_reentrant=False)


def abandoned():
    """Whether rank 0 gives up when its neighbour never comes."""
    group = dist.new_group(timeout=timedelta(seconds=2))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError) as error:
            on_ring(Case(), group=group, attention=functools.partial(ring_attention, compare_ranks=False))
    dist.barrier()
    return str(error.value) if dist.get_rank() == 0 else None


def measure():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    found = {"refusals": refusals(), "events": events()}
    found |= {str(case): on_ring(case) for case in FP32 + HALF + FAR_APART + STRIDED + SHORTEST[ranks]}
    found |= {layout: on_ring(Case(layout), attention=with_rotary) for layout in LAYOUTS}
    found["autocast"] = on_ring(Case(), attention=under_autocast)
    if ranks == 2:
        found["recomputed"] = on_ring(Case(), attention=recomputed)
        compiled = torch.compile(lambda q, *args, **kw: ring_attention(q * 1, *args, **kw) * 1, backend="eager")
        found["compiled"] = on_ring(Case(), attention=compiled)
        found["abandoned"] = abandoned()
    if ranks == 4:
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        found["subgroup"] = on_ring(Case(LAYOUTS[rank % 2]), group=groups[rank % 2])
        with pytest.raises(ValueError, match="not in the group"):
            shard_positions(48, group=groups[1 - rank % 2])
        with mock.patch.object(ring, "MERGE_EVERY", 2):
            found["early merge"] = on_ring(Case(masked=True))
    return found


@pytest.fixture(scope="module")
def measured():
    launches = {ranks: run_ranks(measure, ranks) for ranks in (2, 3, 4)}
    return lambda ranks, key: [found[str(key)] for found in launches[ranks]]


@each_ring
@pytest.mark.parametrize("masked", [False, True])
def test_output_and_all_three_gradients_match_float64(measured, ranks, masked):
    for case in FP32:
        if case.masked == masked:
            assert_exact(case, measured(ranks, case))


@each_ring
def test_error_in_16_bits_is_at_most_twice_that_of_one_fused_call(measured, ranks):
    for case in HALF:
        assert_exact(case, measured(ranks, case))


@each_ring
def test_blocks_whose_log_sum_exp_differ_by_100_do_not_overflow(measured, ranks):
    for case in FAR_APART:
        *tensors, mask = inputs(case)  # scores this large cost any fp32 kernel digits, so one fused call sets the limit
        fused = errors(case, differentiate(functools.partial(attend, causal=case.causal, mask=mask), *tensors))
        assert (errors(case, joined(measured(ranks, case))) <= (2 * fused).clamp(min=1e-5)).all(), case


@each_ring
def test_a_query_with_no_key_gives_zeros_and_padding_gets_no_gradient(measured, ranks):
    for case in (case for case in FP32 + HALF if case.masked):
        (out, d_q, d_k, d_v), mask = joined(measured(ranks, case)), inputs(case)[-1]
        blind = mask.cumsum(1) == 0 if case.causal else ~mask.any(1, keepdim=True).expand_as(mask)
        assert not out.transpose(1, 2)[blind].any() and not d_q.transpose(1, 2)[blind].any()
        assert not d_k[:, 0][~mask].any() and not d_v[:, 0][~mask].any()


@each_ring
def test_the_shortest_shards_and_any_strides_work(measured, ranks):
    for case in SHORTEST[ranks] + STRIDED:
        assert_exact(case, measured(ranks, case))


@each_ring
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rotary_on_a_shard_uses_global_positions(measured, ranks, layout):
    def whole(q, k, v):
        return attend(*rotated(q, k, torch.arange(48)), v, causal=True, backend="reference")

    exact = differentiate(whole, *(t.double() for t in inputs(Case())[:4]))
    assert max(map(relative_error, joined(measured(ranks, layout)), exact)) < 1e-5


@each_ring
def test_a_mistake_on_one_rank_raises_on_all_before_any_exchange(measured, ranks):
    first, *others = measured(ranks, "refusals")
    assert all(other == first for other in others)
    for cause, message in first.items():
        assert cause in message and "\n" not in message


@each_ring
def test_each_hop_is_one_batch_of_one_contiguous_head(measured, ranks):
    shape = (2, 4, 1, 48 // ranks, 16)
    for _, sent in measured(ranks, "events"):
        assert sent == [[("isend", shape, True), ("irecv", shape, True)]] * (3 * ranks - 2)


def test_transfers_overlap_the_kernels_and_comparing_ranks_can_be_skipped(measured):
    forward = "send compute wait send compute wait compute"
    backward = "send compute send wait send compute wait send wait compute wait send wait"
    assert all(" ".join(log) == f"{forward} {backward}" for log, _ in measured(3, "events"))


def test_a_rank_that_never_comes_is_a_time_out(measured):
    assert "timed out" in measured(2, "abandoned")[0].lower()


def test_autocast_sets_the_dtype(measured):
    out, *gradients = joined(measured(2, "autocast"))
    assert out.dtype == torch.bfloat16
    assert errors(Case(), [out.float(), *gradients]).max() < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("wrapper", ["recomputed", "compiled"])
def test_it_runs_inside_a_checkpointed_or_compiled_block(measured, wrapper):
    assert_exact(Case(), measured(2, wrapper))


def test_two_rings_run_side_by_side_in_subgroups(measured):
    for first in (0, 1):
        assert_exact(Case(LAYOUTS[first]), measured(4, "subgroup")[first::2])


def test_a_long_ring_merges_on_the_way(measured):
    assert_exact(Case(masked=True), measured(4, "early merge"))


ON_GPU = [
    *grid(length=300, head_size=64),
    *grid(dtype=torch.bfloat16, length=300, head_size=128),
    *grid(dtype=torch.float16, length=300, head_size=20),
    *(Case(layout, dtype=torch.bfloat16, twist="fixed", length=512, head_size=128) for layout in LAYOUTS),
]


def measure_on_gpu():
    def through_host(tensor, group, exchange=ring.exchange):  # NCCL cannot put two ranks on one GPU
        arrival = exchange(tensor.cpu(), group)
        return lambda: arrival().to(tensor.device)

    with mock.patch.object(ring, "exchange", through_host):
        return [on_ring(case, "cuda") for case in ON_GPU]


@pytest.mark.gpu
def test_two_processes_that_share_a_gpu_match_float64():
    failures = []
    for case, *shards in zip(ON_GPU, *run_ranks(measure_on_gpu, 2)):
        try:
            assert_exact(case, shards, "cuda")
        except AssertionError as error:
            failures.append(str(error))
    assert not failures, "\n".join(failures)
