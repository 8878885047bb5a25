import copy
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from support import GROUPED, SERIAL, TOLERANCE, relative_error, small_palm

from palm_flash import attend
from palm_flash.fast import chooser, kernels, trials
from palm_flash.fast.train import block as fused
from palm_flash.fast.train import orthogonal
from palm_flash.fast.train.loss import softmax_rows
from palm_flash.fast.train.update import StepOptions
from palm_flash.layers.rotary import rotary_table
from palm_flash.tasks.objectives import kl_divergence
from palm_flash.tasks.rl.episode import compare
from palm_flash.tasks.rl.grpo import GRPOConfig
from palm_flash.tasks.shared.batches import pad
from palm_flash.tasks.shared.quantization import quantize
from palm_flash.training import muon, optimizer

SHAPE = {"dim": 128, "heads": 3, "dim_head": 32, "ff_mult": 2}


@pytest.mark.parametrize(
    ("options", "autocast"),
    [
        ({}, True),
        ({}, False),
        ({"finetune_scopes": ("a",)}, True),
        ({"qk_rmsnorm": True, "rotary_xpos_scale_base": 64, "z_loss": 0.01}, True),
        (SERIAL | {"dim": 192, "finetune_scopes": ("a",), "depth": 1}, True),
        (GROUPED | {"norm": "layer", "depth": 1}, True),
        pytest.param(
            {"dim": 640, "dim_head": 256, "qk_rmsnorm": True, "embed_scale": 8.0}, True, marks=pytest.mark.gpu
        ),
    ],
)
def test_the_fused_model_matches_plain_float64(device, kernel_dtype, options, autocast, monkeypatch):
    palm = small_palm(**SHAPE | options).to(device, torch.float32 if autocast else kernel_dtype)
    palm.default_scope = next(iter(palm.finetune_modules), None)
    exact = copy.deepcopy(palm).double()
    palm.activation_checkpointing = not autocast
    tokens = torch.randint(50, (3, 47 if device.type == "cpu" else 431), device=device)
    calls, block = [], fused.block
    monkeypatch.setattr(fused, "block", lambda layer, *args, **step: calls.append(layer) or block(layer, *args, **step))
    if device.type == "cpu" and options:  # one case pays for the trial in the interpreter
        monkeypatch.setattr(trials, "failure", lambda *_: None)
    with torch.autocast(device.type, kernel_dtype, enabled=autocast):
        loss = palm.summed_loss(tokens)[0]
    expected = exact.summed_loss(tokens)[0]
    assert calls[-len(palm.layers) :] == list(palm.layers)
    (loss + expected).backward()
    assert relative_error(loss, expected) < TOLERANCE[kernel_dtype] / 10
    for (name, weight), reference in zip(palm.named_parameters(), exact.parameters()):
        assert weight.grad.dtype == weight.dtype
        assert relative_error(weight.grad, reference.grad) < TOLERANCE[kernel_dtype], name


@pytest.mark.parametrize("options", [{"ff_mult": 1}, {"ff_mult": 3, "heads": 1, "dim_head": 64}, SERIAL])
def test_the_trial_passes_a_block_of_any_shape_that_the_kernels_cover(device, kernel_dtype, options):
    palm = small_palm(**SHAPE | options).to(device)
    with torch.no_grad():
        assert chooser.blocks_fallback(palm, palm.norm.weight.device, kernel_dtype) is None


@pytest.mark.parametrize("options", [{}, SERIAL])
def test_int8_layers_are_fused_where_no_gradient_is_taken(device, kernel_dtype, options, monkeypatch):
    palm = quantize(small_palm(**SHAPE | options, depth=1).to(device, kernel_dtype), "int8")
    tokens, calls, block = torch.randint(50, (2, 8), device=device), [], fused.block
    monkeypatch.setattr(fused, "block", lambda layer, *args, **step: calls.append(layer) or block(layer, *args, **step))
    plain = palm(tokens)
    with torch.no_grad():
        assert relative_error(palm(tokens), plain) < TOLERANCE[kernel_dtype]
    assert calls.count(palm.layers[0]) == 1


def test_swiglu_dropout_is_even_and_the_backward_pass_drops_the_same(device, kernel_dtype):
    from palm_flash.fast.train.kernels.swiglu import swiglu, swiglu_backward

    start, attended, d_hidden = (torch.randn(300, width).to(device, kernel_dtype) for width in (96 + 512, 32, 32 + 256))
    start[:5, 96 + 256 :] = 0  # gates of exactly 0 still pass a gradient
    start[:5, 96 : 96 + 256] = 1
    proj, seed = start.clone(), torch.tensor([12345], device=device)
    hidden = swiglu(proj, attended, 256, 0.25, seed)
    d_proj, d_attended = swiglu_backward(d_hidden, proj, 256, 0.25, seed)
    assert torch.equal(hidden[:, :32], attended) and torch.equal(d_attended, d_hidden[:, :32])
    kept, other = hidden[:, 32:] != 0, swiglu(start.clone(), attended, 256, 0.25, seed + 1)[:, 32:] != 0
    for together in (kept[1:] & kept[:-1], kept[:, 1:] & kept[:, :-1], kept & other):
        assert together.float().mean().item() == pytest.approx(0.75**2, abs=0.01)

    halves = start[:, 96:].double().requires_grad_()
    gated = halves[:, :256] * torch.nn.functional.silu(halves[:, 256:]) * kept / 0.75
    gated.backward(d_hidden[:, 32:].double())
    for value, reference in [(hidden[:, 32:], gated), (d_proj[:, 96:], halves.grad)]:
        assert relative_error(value, reference) < TOLERANCE[kernel_dtype]


@pytest.mark.parametrize("options", [{}, SERIAL | {"depth": 1}])
def test_residual_dropout_drops_what_the_plain_block_drops(device, kernel_dtype, options, monkeypatch):
    palm = small_palm(**SHAPE | options, residual_dropout=0.3).to(device, kernel_dtype)
    tokens, gradients = torch.randint(50, (2, 32)), []
    for least in (1, 10**9):
        monkeypatch.setattr(chooser, "MIN_TOKENS", least)
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(palm.summed_loss(tokens.to(device))[0], palm.token_emb.weight)[0])
    assert relative_error(*gradients) < TOLERANCE[kernel_dtype]


@pytest.mark.parametrize("V", [50, 20_001])
def test_the_softmax_kernel_matches_its_twin(device, kernel_dtype, V):
    from palm_flash.fast.train.kernels import softmax

    logits, slopes = (torch.randn(5, V) * 4).to(device, kernel_dtype), torch.randn(5, device=device)
    targets = torch.tensor([0, V - 1, -1, 7, 3], device=device)
    for given in (None, slopes):
        ours, theirs = logits.clone(), logits.double()
        results = softmax.softmax_rows(ours, targets, given, 0.7, 0.01)
        expected = softmax_rows(theirs, targets, None if given is None else given.double(), 0.7, 0.01)
        assert relative_error(results, expected) < 1e-5
        assert relative_error(ours, theirs) < TOLERANCE[kernel_dtype]


@pytest.mark.parametrize("V", [50, 20_001])
@pytest.mark.parametrize("distance", [3.0, 0.1])
def test_the_divergence_kernel_matches_its_twin(device, kernel_dtype, V, distance):
    from palm_flash.fast.train.kernels import divergence

    logits = torch.randn(5, V) * 4
    logits[1, : V // 2] = -torch.inf  # tokens that neither model may write
    p, q = (each.to(device, kernel_dtype) for each in (logits, logits + distance * torch.randn(5, V)))
    expected = kl_divergence(p.double() / 0.7, q.double() / 0.7)
    torch.testing.assert_close(divergence.kl_divergence(p, q, 0.7).double(), expected, rtol=1e-5, atol=1e-5)
    assert divergence.kl_divergence(p, p, 0.7).abs().max() < 1e-6


@pytest.mark.parametrize("is_broken", [False, True])
def test_rollouts_get_the_exact_kl_whether_or_not_its_kernel_works(device, kernel_dtype, is_broken, monkeypatch):
    from palm_flash.fast.train.kernels import divergence

    kernel = Mock(side_effect=lambda *inputs, real=divergence.kl_divergence: real(*inputs) + is_broken)
    monkeypatch.setattr(divergence, "kl_divergence", kernel)
    monkeypatch.setattr(trials, "_results", {})
    policy, reference = (small_palm().to(device) for _ in range(2))
    batch = pad([([1, 2, 3], [4, 5]), ([1], [6])], device)
    with torch.no_grad(), pytest.warns(match="a kernel failed") if is_broken else nullcontext():
        policy.token_emb.weight.mul_(8)
        kl = compare(policy, reference, batch, GRPOConfig(temperature=0.7), exact=True)[0]["kl"]
        each = kl_divergence(*(model(batch["tokens"][:1, :4])[0] / 0.7 for model in (policy, reference)))
    assert relative_error(kl, torch.stack((each[2:].sum(), each[0]))) < 1e-3
    assert kernel.call_count == (1 if is_broken else 2)  # its trial, and then the rollouts


@pytest.mark.gpu
def test_new_lengths_and_batch_sizes_compile_nothing_new(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    palm = small_palm(num_tokens=51, dim=256, heads=5, dim_head=64).cuda().bfloat16()  # a shape no other test compiles
    compiled = []
    for shape in [(4, 513), (3, 400), (1, 1999), (1100, 2), (7, 256)]:
        palm(torch.randint(51, shape, device="cuda"), return_loss=True).backward()
        compiled.append(len(list(tmp_path.rglob("*.cubin"))))
    assert compiled[0] == compiled[-1] > 0


@pytest.mark.parametrize("decay", [0, 1, 3])
@pytest.mark.parametrize("shape", [(512, 256), (64, 192)])
def test_muon_on_symmetric_products_is_close_to_exact_arithmetic(device, kernel_dtype, shape, decay):
    side = min(shape)
    u, v = (torch.linalg.qr(torch.randn(1, rows, side))[0] for rows in shape)
    stack = torch.zeros(2, shape[0], shape[1] + 64, device=device, dtype=kernel_dtype)
    ours = stack[:, :, 64:].copy_(0.5 * u * torch.arange(1.0, side + 1) ** -decay @ v.mT)[: 1 + (device.type == "cuda")]
    exact = ours.double()
    muon.orthogonalize([exact])
    orthogonal.orthogonalize(ours, muon.COEFFICIENTS)
    assert relative_error(ours, exact) < 0.05 and not stack[:, :, :64].any()


@pytest.mark.parametrize(("dropout", "options"), [(0.0, {}), (0.25, {}), (0.25, SERIAL | {"dim": 192})])
def test_swiglu_inside_the_products_equals_swiglu_between_them(device, kernel_dtype, dropout, options, monkeypatch):
    if device.type == "cuda" and not kernels.has_tma(torch.ones(1, device=device, dtype=kernel_dtype)):
        pytest.skip("needs sm90")
    pytest.importorskip("triton.tools.tensor_descriptor")
    layer = small_palm(**SHAPE | options, ff_dropout=dropout).to(device, kernel_dtype).layers[0]
    x, upstream = (torch.randn(2, 70, layer.config.dim).to(device, kernel_dtype).requires_grad_() for _ in range(2))
    rotary, results = rotary_table(layer.config, torch.arange(70, device=device), 70, kernel_dtype), []
    for inside in (True, False):
        monkeypatch.setattr(kernels, "has_tma", lambda x, inside=inside: inside)
        torch.manual_seed(1)
        out = fused.block(layer, x, rotary, attend, step=StepOptions(is_graphed=True)) - x
        results.append((out, *torch.autograd.grad(out, (x, *layer.parameters()), upstream)))
    assert 0 < max(map(relative_error, *results)) < TOLERANCE[kernel_dtype]


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("size", [0, 2048, 2501])
def test_the_optimizer_kernels_match_the_plain_steps_and_skip_an_overflow(device, kernel_dtype, narrow, size):
    from palm_flash.fast.train.kernels import elementwise

    dtype, start = kernel_dtype if narrow else torch.float32, torch.randn(4, size, device=device)
    lr, decay, beta = (torch.tensor(value, device=device) for value in (0.1, 0.5, 0.9))

    def run(adamw_update, steps):
        weights, (mean, square, momentum) = [start[0].clone() for _ in range(2)], start.new_zeros(3, size)
        casts, update = [w.to(dtype) if narrow else None for w in weights], start.new_empty(size, dtype=dtype)
        for gradient, count, divisor in zip(start[1:], (1.0, 1.0, 2.0), (3.0, torch.inf, 0.5)):
            count, divisor = (torch.tensor(value, device=device) for value in (count, divisor))
            gradient = (gradient * divisor).to(dtype)
            adamw_update(weights[0], gradient, mean, square, count, lr, decay, divisor, casts[0])
            steps.advance_momentum(gradient, momentum, update, divisor, beta)
            steps.apply_update(weights[1], update, lr * divisor.isfinite(), decay, casts[1])
        assert not narrow or all(torch.equal(cast, weight.to(dtype)) for cast, weight in zip(casts, weights))
        return weights[0] - start[0], mean, square, momentum, weights[1] - start[0]

    ours = run(partial(elementwise.adamw_update, betas=optimizer.BETAS, eps=optimizer.EPS), elementwise)
    errors = list(map(relative_error, ours, run(optimizer.adamw_update, muon)))
    assert all(error < 1e-4 for error in errors[:-1]) and errors[-1] < TOLERANCE[dtype]
