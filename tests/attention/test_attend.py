import itertools

import pytest
import torch
from support import TOLERANCE, relative_error
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from palm_flash import attend
from palm_flash.attention import flash_attn

HALF = (torch.bfloat16, torch.float16)


def inputs(T, S, D=32, B=3, H=4, device="cpu", dtype=torch.float32, K=1):
    shapes = (B, H, T, D), (B, K, S, D), (B, K, S, D)
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def key_mask(kind, S):
    """Three rows. Except with holes, the last row has no real key."""
    if kind == "holes":
        return torch.rand(3, S) > 0.4
    real = torch.arange(S) < torch.tensor([S, S // 2, 0])[:, None]
    return {"none": None, "right": real, "left": real.flip(1)}[kind]


def textbook(q, k, v, causal, mask, window=None):
    """One query at a time, over just the keys it may see."""
    T, S = q.shape[2], k.shape[2]
    out = torch.zeros_like(q)
    for b, t in itertools.product(range(len(q)), range(T)):
        seen = [s for s in range(S) if (mask is None or mask[b, s]) and (not causal or s <= t + S - T)]
        seen = seen[-(window or S) :]
        out[b, :, t] = (q[b, :, t] @ k[b, 0, seen].T / q.shape[3] ** 0.5).softmax(-1) @ v[b, 0, seen]
    return out


def assert_matches_float64(qkv, causal, mask, backend, **options):
    exact = [t.detach().double().requires_grad_() for t in qkv]
    mask = None if mask is None else mask.to(qkv[0].device)
    out, expected = attend(*qkv, causal, mask, backend=backend, **options), attend(*exact, causal, mask, 0, "reference")
    upstream = torch.randn_like(out)
    assert out.dtype == qkv[0].dtype
    assert not out[expected == 0].any()
    ours = out, *torch.autograd.grad(out, qkv, upstream)
    theirs = expected, *torch.autograd.grad(expected, exact, upstream.double())
    for name, value, reference in zip(("out", "dq", "dk", "dv"), ours, theirs):
        assert relative_error(value, reference) < TOLERANCE[out.dtype], (name, causal, qkv[0].shape, qkv[1].shape)


@pytest.mark.parametrize("kind", ["none", "left", "holes"])
@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_is_textbook_attention(causal, kind):
    for T, S in [(6, 6), (3, 8), (8, 3)]:
        qkv, mask = inputs(T, S, dtype=torch.float64), key_mask(kind, S)
        assert relative_error(attend(*qkv, causal, mask, backend="reference"), textbook(*qkv, causal, mask)) < 1e-12


@pytest.mark.parametrize("K", [2, 6])
@pytest.mark.parametrize("backend", ["auto", "math", "reference"])
def test_each_key_head_serves_its_own_group_of_queries(device, backend, K):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    for T, kind, (causal, window) in itertools.product((9, 3, 1), ("none", "holes"), ((0, None), (1, None), (1, 4))):
        (q, k, v), mask = inputs(T, 9, H=6, K=K, device=device, dtype=dtype), key_mask(kind, 9)
        groups = zip(*(t.detach().cpu().double().chunk(K, dim=1) for t in (q, k, v)))
        expected = torch.cat([textbook(*group, causal, mask, window) for group in groups], dim=1)
        out = attend(q, k, v, bool(causal), mask, backend=backend, window=window)
        assert relative_error(out, expected) < TOLERANCE[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cudnn", "flash", "efficient", "varlen"])
def test_each_gpu_kernel_takes_grouped_heads(backend):
    qkv, padded = inputs(256, 256, 64, H=9, K=3, device="cuda", dtype=torch.bfloat16), backend == "varlen"
    assert_matches_float64(qkv, not padded, key_mask("holes" if padded else "none", 256), backend)


@pytest.mark.parametrize("kind", ["none", "right", "left", "holes"])
@pytest.mark.parametrize("dtype", [torch.float32, *HALF])
@pytest.mark.parametrize("backend", ["auto", "math"])
def test_output_and_gradients_match_float64(device, backend, dtype, kind):
    shapes = [(37, 37, 32), (1, 37, 32), (3, 37, 32), (37, 20, 32), (16, 16, 10)]
    if device.type == "cuda":
        shapes += [(600, 600, 64), (1, 600, 64), (130, 130, 256), (40, 40, 320)]
    for causal, (T, S, D) in itertools.product((False, True), shapes):
        assert_matches_float64(inputs(T, S, D, device=device, dtype=dtype), causal, key_mask(kind, S), backend)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize(
    ("backend", "cases"),
    [
        ("cudnn", [(True, "none"), (False, "none")]),
        ("flash", [(True, "none"), (False, "none"), (True, "left"), (True, "holes")]),
        ("efficient", list(itertools.product((True, False), ("none", "left", "holes")))),
        ("varlen", [(False, "right"), (False, "left"), (False, "holes")]),
        ("flash_attn", list(itertools.product((True, False), ("none", "right", "left", "holes")))),
    ],
)
def test_each_gpu_back_end_matches_float64(backend, cases, dtype):
    if backend == "flash_attn" and not flash_attn.installed():
        pytest.skip("flash-attn is not installed")
    for causal, kind in cases:
        assert_matches_float64(inputs(200, 200, device="cuda", dtype=dtype), causal, key_mask(kind, 200), backend)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "causal", "kind", "fixed", "kernel"),
    [
        (torch.bfloat16, True, "none", False, "flash_fwd"),
        (torch.bfloat16, True, "left", True, "flash_fwd"),
        (torch.float16, False, "right", True, "flash_fwd"),
        (torch.float32, True, "none", False, "fmha_cutlass"),
        (torch.bfloat16, True, "none", True, "cudnn"),
    ],
)
def test_a_profile_shows_the_fused_kernel(dtype, causal, kind, fixed, kernel):
    if kernel == "cudnn" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("cuDNN is not the choice on this GPU")
    qkv, mask = inputs(4096, 4096, 64, H=8, device="cuda", dtype=dtype), key_mask(kind, 4096)
    with profile(activities=[ProfilerActivity.CUDA]) as run:
        attend(*qkv, causal, None if mask is None else mask.cuda(), fixed_shapes=fixed)
        torch.cuda.synchronize()
    names = [event.name for event in run.events()]
    assert any(kernel in name for name in names), names


@pytest.mark.parametrize("kind", ["none", "left"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_tensor_grows_with_the_square_of_the_length(device, dtype, causal, kind):
    largest = 0

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            nonlocal largest
            out = func(*args, **(kwargs or {}))
            for tensor in out if isinstance(out, tuple) else [out]:
                if isinstance(tensor, torch.Tensor):
                    largest = max(largest, tensor.untyped_storage().nbytes() // tensor.itemsize)
            return out

    qkv, mask = inputs(1024, 1024, 8, H=2, device=device, dtype=dtype), key_mask(kind, 1024)
    with Watch():
        attend(*qkv, causal, None if mask is None else mask.to(device)).sum().backward()
    assert 0 < largest < 1024 * 1024 / 4


def test_very_low_scores_under_a_mask_give_finite_gradients(device):
    q, k, v = inputs(192, 192, 64, device=device, dtype=torch.bfloat16)
    out = attend(q * 0.01 + 4, k * 0.01 - 4, v, mask=key_mask("right", 192).to(device), fixed_shapes=True)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(out, (q, k, v), torch.randn_like(out)))


def test_what_padding_holds_has_no_effect(device):
    (q, k, v), mask = inputs(9, 9, device=device), key_mask("holes", 9).to(device)
    poisoned = (t.where(mask[:, None, :, None], torch.nan) for t in (k, v))
    assert torch.equal(attend(q, *poisoned, True, mask), attend(q, k, v, True, mask))


@pytest.mark.parametrize("kind", ["none", "holes"])
@pytest.mark.parametrize("causal", [False, True])
def test_dropout_is_random_and_keeps_the_mean(device, causal, kind):
    q, k, v = inputs(64, 64, device=device, dtype=torch.bfloat16)
    mask = None if kind == "none" else key_mask(kind, 64).to(device)
    first, second = (attend(q, k, torch.ones_like(v), causal, mask, 0.5)[:, :, 32:].float() for _ in range(2))
    assert not torch.equal(first, second)
    assert first.mean().item() == pytest.approx(1, abs=0.05)


def test_mixed_dtypes_are_widened_and_autocast_is_followed(device):
    q, k, v = inputs(8, 8, device=device)
    assert attend(q, k, v.bfloat16()).dtype == attend(q.half(), k.bfloat16(), v.half()).dtype == torch.float32
    with torch.autocast(device.type, torch.bfloat16):
        assert attend(q, k, v).dtype == attend(q, k, v, backend="reference").dtype == torch.bfloat16


def test_bf16_values_beyond_the_range_of_fp16_survive(device):
    q, k, v = inputs(8, 8, device=device, dtype=torch.bfloat16)
    assert_matches_float64([q, k, (v * 1e6).detach().requires_grad_()], True, None, "auto")


def test_a_last_stride_other_than_one_is_taken(device):
    qkv = [t.detach().mT.contiguous().mT.requires_grad_() for t in inputs(24, 24, device=device, dtype=torch.bfloat16)]
    assert_matches_float64(qkv, True, None, "flash")


def test_it_compiles_as_one_graph():
    (q, k, v), mask = inputs(12, 12), key_mask("left", 12)
    compiled = torch.compile(attend, fullgraph=True, backend="eager", dynamic=True)
    assert torch.equal(compiled(q, k, v, True, mask), attend(q, k, v, True, mask))


def test_mistakes_are_named():
    q, k, v = inputs(4, 4)
    with pytest.raises(ValueError, match=r"\(B, K, S, D\)"):
        attend(q, q[:, :3], q[:, :3])
    with pytest.raises(ValueError, match="mask must be bool"):
        attend(q, k, v, mask=torch.ones(3, 5, dtype=torch.bool))
    with pytest.raises(ValueError, match="dropout"):
        attend(q, k, v, dropout=1.0)
    with pytest.raises(ValueError, match=r"'cudnn' cannot run here: it does not run on cpu"):
        attend(q, k, v, backend="cudnn")


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("kind", ["none", "holes", "left"])
@pytest.mark.parametrize(("T", "S"), [(9, 9), (1, 9), (4, 9), (9, 6)])
def test_a_window_is_the_latest_real_keys(device, backend, kind, T, S):
    qkv, mask = inputs(T, S), key_mask(kind, S)
    out = attend(*(t.to(device) for t in qkv), True, mask, backend=backend, window=3)
    assert relative_error(out, textbook(*qkv, True, mask, 3)) < TOLERANCE[torch.float32]
