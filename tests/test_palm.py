import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, TOLERANCE, relative_error, small_palm

from palm_flash import PRESETS, PaLM

OPTIONS = [{}, {"qk_rmsnorm": True, "rotary_xpos_scale_base": 64, "embed_scale": 8.0}, {"causal": False}]


@pytest.mark.parametrize(("name", "billions"), [("8b", 8.63), ("62b", 62.50), ("540b", 540.36)])
def test_presets_have_the_papers_sizes(name, billions):
    with torch.device("meta"):
        palm = PaLM.from_preset(name)
    assert round(sum(weight.numel() for weight in palm.parameters()) / 1e9, 2) == billions


def test_heads_fill_the_width_in_every_preset_but_the_papers_540b():
    assert [name for name, config in PRESETS.items() if config.attn_width != config.dim] == ["540b"]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("padded", [False, True])
def test_flash_matches_plain_arithmetic_in_logits_and_gradients(device, options, padded):
    flash = small_palm(**options).to(device)
    plain = PaLM.from_settings(flash.settings() | {"flash_attn": False}).to(device).double()
    plain.load_state_dict(flash.state_dict())
    tokens, upstream = torch.randint(50, (3, 21), device=device), torch.randn(3, 21, 50, device=device)
    mask = torch.rand(3, 21, device=device) > 0.3 if padded else None
    logits = [model(tokens, mask) for model in (flash, plain)]
    sum((each * upstream).sum() for each in logits).backward()
    assert relative_error(*logits) < TOLERANCE[torch.float32]
    for ours, theirs in zip(flash.parameters(), plain.parameters()):
        assert relative_error(ours.grad, theirs.grad) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("options", OPTIONS)
def test_padding_anywhere_leaves_a_row_as_it_is_alone(options):
    palm, text = small_palm(**options), torch.randint(50, (1, 6))
    mask = torch.tensor([[1] * 6 + [0] * 4, [0] * 4 + [1] * 6, [0, 1, 1, 0, 0, 1, 1, 1, 0, 1]]).bool()
    tokens = torch.full((3, 10), 9999).masked_scatter(mask, text.repeat(3, 1))
    assert relative_error(palm(tokens, mask)[mask], palm(text)[0].repeat(3, 1)) < 1e-5


def test_only_a_non_causal_model_sees_later_tokens():
    tokens = torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]])
    assert torch.equal(*small_palm()(tokens)[:, :3])
    assert not torch.allclose(*small_palm(causal=False)(tokens)[:, :3])


def test_a_non_causal_model_takes_negative_ids_as_padding_and_warns_of_its_loss():
    palm = small_palm(causal=False)
    assert relative_error(palm(torch.tensor([[4, 5, -1]]))[:, :2], palm(torch.tensor([[4, 5]]))) < 1e-5
    with pytest.warns(UserWarning, match="sees the tokens"):
        palm(torch.tensor([[4, 5, -1]]), return_loss=True)


def test_the_loss_is_the_mean_over_real_tokens_zero_included():
    palm, rows = small_palm(z_loss=0.01), [torch.tensor([0, 0, 7, 0, 3]), torch.tensor([5, 0])]
    logits, targets = torch.cat([palm(row[None, :-1])[0] for row in rows]), torch.cat([row[1:] for row in rows])
    expected = F.cross_entropy(logits, targets) + 0.01 * logits.logsumexp(-1).square().mean()
    tokens = torch.tensor([[0, 0, 7, 0, 3], [-100, -100, -100, 5, 0]])
    assert relative_error(palm(tokens, return_loss=True), expected) < 1e-6
    assert relative_error(palm(tokens.clamp(min=0), tokens >= 0, return_loss=True), expected) < 1e-6
    assert palm(tokens, torch.zeros_like(tokens), return_loss=True) == 0


def cast_norms(palm, dtype):
    for module in (palm.norm, *(block.norm for block in palm.layers)):
        module.to(dtype)


CASTS = {
    "none": lambda palm: None,
    "fp32 norms": lambda palm: cast_norms(palm, torch.float32),
    "one block in fp32": lambda palm: palm.layers[0].float(),
    "one block in bf16": lambda palm: palm.layers[1].bfloat16(),
    "one matrix in fp16": lambda palm: palm.layers[0].proj_out.half(),
    "fp32 embedding": lambda palm: palm.token_emb.float(),
    "back to fp32": lambda palm: palm.float(),
}


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_mix_of_dtypes_trains_and_generates(device, dtype, autocast):
    large = device.type == "cuda"  # enough for the Triton kernels
    base = small_palm(**{"dim": 128, "dim_head": 32, "heads": 3, "ff_mult": 2} if large else {}).to(device)
    tokens = torch.randint(50, (2, 600 if large else 12), device=device)
    mask = torch.rand(tokens.shape, device=device) > 0.2
    expected = copy.deepcopy(base).double()(tokens, mask)
    for name, cast in CASTS.items():
        palm = copy.deepcopy(base).to(dtype)
        cast(palm)
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            logits, loss = palm(tokens, mask), palm(tokens, mask, return_loss=True)
            assert palm.generate(prompt=tokens[:, :4], max_new_tokens=2).shape == (2, 2)
        loss.backward()
        assert logits.dtype == (autocast or palm.token_emb.weight.dtype), name
        assert relative_error(logits, expected) < TOLERANCE[torch.bfloat16], name
        assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in palm.parameters()), name


@pytest.mark.parametrize("kind", ["attn_dropout", "ff_dropout", "residual_dropout"])
def test_dropout_acts_in_training_alone(device, kind):
    palm, tokens = small_palm(**{kind: 0.5}).to(device), torch.randint(50, (2, 9), device=device)
    assert not torch.equal(palm(tokens), palm(tokens))
    assert torch.equal(palm.eval()(tokens), palm(tokens))


def test_activation_checkpointing_gives_the_same_gradients():
    palm, tokens, gradients = small_palm(ff_dropout=0.2), torch.randint(50, (2, 9)), []
    for palm.activation_checkpointing in (False, True):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(palm(tokens, return_loss=True), palm.token_emb.weight)[0])
    assert torch.equal(*gradients)


def test_embeddings_come_back_and_extra_ones_go_in():
    palm, tokens = small_palm(), torch.tensor([[1, 2, 3]])
    logits, hidden = palm(tokens, return_logits_with_embedding=True)
    assert torch.equal(hidden, palm(tokens, return_only_embedding=True))
    assert torch.equal(logits, hidden @ palm.token_emb.weight.T)
    shift = palm.token_emb(tokens + 1) - palm.token_emb(tokens)
    assert relative_error(palm(tokens, extra_embed=shift), palm(tokens + 1)) < 1e-5
    expected = F.cross_entropy(palm(tokens + 1)[0, :-1], tokens[0, 1:])
    assert relative_error(palm(tokens, extra_embed=shift, return_loss=True), expected) < 1e-5


def test_it_compiles_as_one_graph():
    palm, tokens, mask = small_palm(), torch.randint(50, (2, 9)), torch.rand(2, 9) > 0.3
    compiled = torch.compile(palm, fullgraph=True, backend="eager")
    assert relative_error(compiled(tokens, mask, return_loss=True), palm(tokens, mask, return_loss=True)) < 1e-6


@pytest.mark.parametrize(
    ("tokens", "mask", "cause"),
    [
        ([[1, 50]], None, "token id 50 is out of range"),
        ([[1, -1]], None, "token id -1 is out of range"),
        ([1, 2], None, r"shape \(B, T\)"),
        ([[1.0]], None, "integers"),
        ([[1, 2]], [[True]], "mask must be bool with the shape"),
    ],
)
def test_bad_tokens_are_named(device, tokens, mask, cause):
    with pytest.raises(ValueError, match=cause):
        small_palm().to(device)(torch.tensor(tokens, device=device), mask and torch.tensor(mask))


@pytest.mark.parametrize(
    "bad",
    [
        {"depth": 0},
        {"causal": "no"},
        {"z_loss": None},
        {"embed_scale": 10**400},
        {"dim": 10**12},
        {"dim_head": 7},
        {"heads": 2.5},
        {"ff_dropout": 1.0},
        {"z_loss": float("nan")},
        {"attn_backend": "fast"},
        {"rotary_xpos_scale_base": 512, "causal": False},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        small_palm(**bad)


def test_importing_is_silent_and_light():
    heavy = "{'tyro', 'triton', 'transformers', 'matplotlib', 'torch._dynamo'}"
    check = f"import sys, torch, palm_flash; assert not torch.cuda.is_initialized() and not {heavy} & set(sys.modules)"
    result = subprocess.run([sys.executable, "-c", check], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.gpu
@pytest.mark.parametrize(("causal", "padded"), [(True, False), (True, True), (False, True)])
def test_activation_memory_grows_linearly_with_length(causal, padded):
    palm, peaks = PaLM.from_preset("30m", depth=2, causal=causal).cuda().bfloat16(), []
    for length in (2048, 2048, 32768):
        tokens = torch.randint(256, (1, length), device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        palm(tokens, tokens > 64 if padded else None, return_only_embedding=True).sum().backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[2] < 17 * peaks[1]
