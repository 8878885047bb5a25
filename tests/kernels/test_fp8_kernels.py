import pytest
import torch
from support import SERIAL, TOLERANCE, relative_error, small_palm

from palm_flash.fast import edits
from palm_flash.fast.train.fp8 import Fp8Linear

float8 = pytest.importorskip("torchao.float8")


def exactly_held(*shape):
    """Whole numbers down to -7, which both types hold once scaled. Triton's interpreter rounds to fp8 wrongly."""
    values = torch.randint(-6, 7, shape).float()
    values[-1, -1] = -7
    return values


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("magnitude", [0.0, 2.0**-10, 256.0])
def test_both_layouts_hold_the_scaled_values(device, kernel_dtype, dtype, magnitude):
    from palm_flash.fast.train.kernels.fp8 import quantize

    for source in (kernel_dtype, torch.float32):
        x = torch.full((131, 640), 60_000.0, device=device, dtype=source)[:, 32:-48]
        x.copy_(exactly_held(*x.shape) * magnitude)
        matrix, transposed, scale = quantize(x, dtype)
        assert relative_error(scale, float8.float8_utils.tensor_to_scale(x, dtype)) < 1e-6
        assert torch.equal(matrix.float(), x.float() * scale)
        assert torch.equal(transposed.float(), torch.nn.functional.pad(matrix.float().T, (0, 13)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.float16])
def test_every_byte_of_both_layouts_is_rounded_as_pytorch_rounds(source, dtype):
    from palm_flash.fast.train.kernels.fp8 import quantize

    for shape in [(1, 16), (1001, 80), (2048, 2048), (18_688, 2048), (4099, 18_688)]:
        x = torch.randn(shape, device="cuda", dtype=source)
        matrix, transposed, scale = quantize(x, dtype)
        expected = (x.float() * scale).to(dtype).view(torch.uint8)
        assert torch.equal(matrix.view(torch.uint8), expected)
        assert torch.equal(transposed.view(torch.uint8)[:, : len(x)], expected.T)


@pytest.mark.parametrize(("checkpointing", "serial"), [(False, False), (True, False), (False, True)])
def test_the_fused_block_notes_the_true_peaks(device, kernel_dtype, checkpointing, serial, monkeypatch):
    from palm_flash.fast.train.kernels import fp8

    options = SERIAL if serial else {"heads": 3, "ff_mult": 2}
    palm = small_palm(dim=128, dim_head=32, ff_dropout=0.1, **options).to(device, kernel_dtype)
    palm.activation_checkpointing = checkpointing
    for linear in (linear for block in palm.layers for linear in edits.linears(block)):
        linear.__class__ = type("Fp8", (torch.nn.Linear,), {"trains_in_fp8": True})
    calls, quantize = [], fp8.quantize

    def checked(x, dtype, peak=None):
        if peak is not None:
            calls.append(dtype)
            assert peak == x.abs().max()
        return quantize(x, dtype, peak)

    monkeypatch.setattr(fp8, "quantize", checked)
    palm(torch.randint(50, (2, 20), device=device), return_loss=True).backward()
    assert calls.count(torch.float8_e5m2) == 2 + 2 * serial
    assert calls.count(torch.float8_e4m3fn) == 2 + 2 * checkpointing


@pytest.mark.parametrize("learns", [True, False])
def test_the_three_products_match_float64(device, kernel_dtype, learns):
    x = (exactly_held(37, 64) / 4).to(device, kernel_dtype).requires_grad_()
    weight = (exactly_held(48, 64) / 64).to(device).requires_grad_(learns)
    d_out = exactly_held(37, 48).to(device, kernel_dtype)
    out = Fp8Linear.apply(x, weight, None, None)
    out.backward(d_out)
    assert relative_error(out, x.double() @ weight.double().T) < TOLERANCE[kernel_dtype]
    assert relative_error(x.grad, d_out.double() @ weight.double()) < TOLERANCE[kernel_dtype]
    assert relative_error(weight.grad, d_out.double().T @ x.double()) < 1e-3 if learns else weight.grad is None


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounded_products_match_torchao(dtype):
    linear = torch.nn.Linear(640, 2080, bias=False, device="cuda")
    twin = float8.float8_linear.Float8Linear.from_float(linear, float8.Float8LinearConfig(pad_inner_dim=True))
    x = torch.randn(9001, 640, device="cuda", dtype=dtype, requires_grad=True)
    d_out = torch.randn(9001, 2080, device="cuda", dtype=dtype)
    ours, theirs = (
        (out, *torch.autograd.grad(out, (x, twin.weight), d_out))
        for out in (Fp8Linear.apply(x, twin.weight, None, None), twin(x))
    )
    for value, reference in zip(ours, theirs):
        assert relative_error(value, reference) < 0.004  # 16-bit rounding; fp8's own error is ten times this


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_an_overflow_stays_visible_to_the_optimizer(bad):
    x, weight, d_out = torch.randn(3, 64, 64, device="cuda", dtype=torch.float16).unbind()
    d_out[5, 7] = bad
    out = Fp8Linear.apply(x.requires_grad_(), weight.requires_grad_(), None, None)
    gradients = torch.autograd.grad(out, (x, weight), d_out)
    assert not any(gradient.isfinite().all() for gradient in gradients)
