"""What the ring is made of, in one process: layouts, operators and the merge."""

import itertools
import runpy
from unittest import mock

import pytest
import torch
from support import ROOT, TOLERANCE, relative_error
from torch._subclasses import FakeTensorMode

from palm_flash.attention import attend, layouts, operators, ring_attention, shard_positions, shard_sequence
from palm_flash.attention.ring import merge

CUDA_KERNELS = [("cudnn", torch.bfloat16), ("flash", torch.float16), ("efficient", torch.float32)]


def positions(length, layout, rank, ranks):
    with mock.patch.object(layouts, "place", return_value=(rank, ranks)):
        return shard_positions(length, layout)


@pytest.mark.parametrize(
    ("layout", "second"), [("contiguous", [4, 5, 6, 7]), ("striped", [1, 3, 5, 7]), ("zigzag", [2, 3, 4, 5])]
)
def test_layouts_are_as_drawn(layout, second):
    assert positions(8, layout, 1, 2).tolist() == second


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_blocks_hold_exactly_the_causal_pairs_and_are_even_unless_contiguous(layout):
    for ranks, T in itertools.product((2, 3, 5, 8), (2, 6, 64)):
        held = [positions(ranks * T, layout, rank, ranks) for rank in range(ranks)]
        assert torch.cat(held).sort().values.tolist() == list(range(ranks * T))
        work = torch.zeros(ranks)
        for rank, source in itertools.product(range(ranks), repeat=2):
            pairs = torch.zeros(T, T, dtype=torch.bool)
            if block := layouts.visible_block(layout, True, T, rank, source):
                ones = torch.ones(T - block.first, block.end, dtype=torch.bool)
                pairs[block.first :, : block.end] = ones.tril() if block.causal else ones
            assert torch.equal(pairs, held[rank][:, None] >= held[source])
            work[rank] += pairs.sum()
        assert T < 64 or (work.max() / work.min() < 1.05) == (layout != "contiguous")


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_without_a_process_group_there_is_one_rank(layout):
    q, k, v, mask = torch.randn(2, 3, 7, 8), torch.randn(2, 1, 7, 8), torch.randn(2, 1, 7, 8), torch.rand(2, 7) < 0.7
    assert torch.equal(shard_sequence(q, layout=layout), q)
    assert torch.equal(ring_attention(q, k, v, mask=mask, layout=layout), attend(q, k, v, True, mask))


def test_sharding_tokens_along_the_default_axis_names_the_fix():
    with pytest.raises(ValueError, match="dim=1"):
        shard_sequence(torch.ones(2, 8))


def in_two_blocks(kernel, q, k, v, d_out):
    """Output, dq, dk and dv of causal attention on the last queries, as one full block and one triangle."""
    S, scale = k.shape[2] - q.shape[2], q.shape[3] ** -0.5
    blocks = [(k[:, :, :S], v[:, :, :S], False), (k[:, :, S:], v[:, :, S:], True)]
    parts = [operators.forward(kernel, q, *block, scale) for block in blocks]
    out, lse = merge([part[:2] for part in parts])
    gradients = [
        operators.backward(kernel, d_out, q, k, v, out.to(q.dtype), lse, part[2], causal, scale)
        for (k, v, causal), part in zip(blocks, parts)
    ]
    d_q, d_k, d_v = zip(*gradients)
    return out, sum(d_q), torch.cat(d_k, dim=2), torch.cat(d_v, dim=2)


@pytest.mark.parametrize(
    ("where", "kernel", "dtype"),
    [
        ("cpu", "flash", torch.float64),
        *(pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in CUDA_KERNELS),
    ],
)
def test_each_kernel_gives_the_gradients_of_a_softmax_over_more_keys_than_it_saw(where, kernel, dtype):
    shapes = (3, 75), (1, 200), (1, 200), (3, 75)
    q, k, v, d_out = (torch.randn(2, H, 64, T, device=where, dtype=dtype).mT for H, T in shapes)
    wide = [t.double().requires_grad_() for t in (q, k, v)]
    out = attend(*wide, causal=True, backend="reference")
    exact = out, *torch.autograd.grad(out, wide, d_out.double())
    for found, expected in zip(in_two_blocks(kernel, q, k, v, d_out), exact):
        assert relative_error(found, expected) < TOLERANCE[dtype]


@pytest.mark.skipif(torch.__version__ < "2.11", reason="slicing a fake CUDA tensor needs a driver in PyTorch 2.6")
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of PyTorch, but no GPU")
@pytest.mark.parametrize(("kernel", "dtype"), CUDA_KERNELS)
def test_calls_fit_this_versions_cuda_operators(kernel, dtype):
    with FakeTensorMode():
        shapes = (3, 75), (1, 200), (1, 200), (3, 75)
        q, k, v, d_out = (torch.empty(2, H, T, 64, device="cuda", dtype=dtype) for H, T in shapes)
        assert [t.shape for t in in_two_blocks(kernel, q, k, v, d_out)] == [q.shape, q.shape, k.shape, v.shape]


def test_the_benchmark_computes_what_one_fused_call_does():
    result = runpy.run_path(str(ROOT / "benchmarks/ring.py"))["measure"](length=64, heads=2, head_size=16, repeats=1)
    assert len(result["rank_ms"]) == 4 and max(result["difference"].values()) < TOLERANCE[torch.bfloat16]
