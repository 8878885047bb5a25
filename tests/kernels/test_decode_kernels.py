import pytest
import torch
from support import GROUPED, SERIAL, TOLERANCE, chi_square_excess, relative_error, small_palm

from palm_flash import attend, fast
from palm_flash.fast.decode import serve as graph
from palm_flash.fast.decode.own_decoder import StaticCache
from palm_flash.generation.loop import Request
from palm_flash.generation.sampling import Sampling, probabilities
from palm_flash.tasks.shared.quantization import quantize

CASES = [  # rows, the prompt's length, the cache's capacity, and options
    (1, 5, 256, {"embed_scale": 8.0}),
    (1, 300, 1024, {"finetune_scopes": ("a",)}),
    (1, 9, 256, {"int8": True}),
    (3, 9, 256, {"int8": True}),
    (3, 140, 512, {"qk_rmsnorm": True, "rotary_xpos_scale_base": 512}),
]
ABLATED_CASES = [
    (1, 300, 512, SERIAL | {"finetune_scopes": ("a",)}),
    (2, 9, 256, SERIAL),
    (2, 270, 512, GROUPED | {"ff_dim": 2304, "depth": 1}),
    *((rows, 9, 256, SERIAL | {"int8": True, "depth": 1}) for rows in (1, 2)),
]


@pytest.mark.parametrize(
    ("half", "rows", "length", "capacity", "options"),
    [*((False, *case) for case in CASES), *((True, *case) for case in CASES + ABLATED_CASES)],
)
def test_decoded_logits_equal_a_full_pass(device, kernel_dtype, half, rows, length, capacity, options, monkeypatch):
    dtype = kernel_dtype if half else torch.float32
    if device.type == "cpu":  # the interpreter takes its time for each program
        monkeypatch.setattr("palm_flash.fast.decode.kernels.gemv.tile", lambda K, size, kind: (32, 64, 1))
    palm = small_palm(**{"dim": 48, "heads": 3} | {k: v for k, v in options.items() if k != "int8"})
    palm = palm.to(device, dtype).requires_grad_(False)
    palm = quantize(palm) if "int8" in options else palm
    palm.default_scope = next(iter(palm.finetune_modules), None)
    prompt, mask = torch.randint(50, (rows, length), device=device), torch.rand(rows, length, device=device) > 0.2
    weights = graph.Decoders().prepare(palm.decode_weights(), palm.adapters(), dtype)
    decoder = graph.Decoder(palm.config, rows, capacity, weights.embedding)
    decoder.start(palm.next_logits, weights, Request(prompt, mask, 4, 1, Sampling(), None, 1))
    for _ in range(3):
        decoder.advance(weights) if device.type == "cuda" else decoder.step(weights)
    tokens = torch.cat((prompt, decoder.tokens[:, :3]), dim=1)
    expected = palm.double()(tokens, torch.nn.functional.pad(mask, (0, 3), value=True))[:, -1]
    assert relative_error(decoder.logits, expected) < TOLERANCE[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "length", "dim_head"), [(1, 5000, 128), (16, 1500, 128), (16, 200, 256)])
def test_wide_models_and_long_caches_decode_the_logits_of_a_full_pass(rows, length, dim_head, dtype):
    palm = small_palm(dim=4 * dim_head, heads=4, dim_head=dim_head).to("cuda", dtype).requires_grad_(False)
    prompt = torch.randint(50, (rows, length), device="cuda")
    new = palm.generate(prompt=prompt, max_new_tokens=20)
    (decoder,) = graph._idle[palm].by_shape.values()
    expected = palm.float()(torch.cat((prompt, new[:, :-1]), dim=1))[:, -1]
    assert relative_error(decoder.logits, expected) < TOLERANCE[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "dim", "kv_heads", "ff_dim"), [(1, 576, 3, 1536), (1, 2048, 8, 8192), (64, 576, 3, 1536)]
)
def test_public_shapes_decode_the_logits_of_a_full_pass(rows, dim, kv_heads, ff_dim):
    shape = {"dim": dim, "heads": dim // 64, "kv_heads": kv_heads, "dim_head": 64, "ff_dim": ff_dim}
    with torch.device("cuda"):
        palm = small_palm(**shape, parallel_block=False, norm="rms").bfloat16().requires_grad_(False)
        prompt = torch.randint(50, (rows, 600))
    assert "own code" not in str(fast.describe(palm, prompt.device, torch.bfloat16, decoding=True))
    new = palm.generate(prompt=prompt, max_new_tokens=40)
    (decoder,) = graph._idle[palm].by_shape.values()
    expected = palm.float()(torch.cat((prompt, new[:, :-1]), dim=1))[:, -1]
    assert relative_error(decoder.logits, expected) < TOLERANCE[torch.bfloat16]


def draw(logits, rows, sampling):
    from palm_flash.fast.decode.kernels.sample import sample_and_embed

    device, V = logits.device, len(logits)
    settings = torch.tensor(
        [sampling.temperature, sampling.top_k or V, sampling.top_p or 1.0, sampling.min_p or 0.0]
    ).to(device)
    tokens, embedding = torch.full((rows, 1), -1, device=device), torch.randn(V, 4, device=device)
    x, counters = torch.empty(rows, 4, device=device), torch.zeros(2, rows, dtype=torch.int32, device=device)
    seed = torch.tensor([2**40 + 7], device=device)
    sample_and_embed(logits.repeat(rows, 1), settings, seed, tokens, counters[0], counters[1], embedding, 2.0, x)
    assert torch.equal(x, 2 * embedding[tokens[:, 0]])
    assert (counters == 1).all()
    return tokens[:, 0]


@pytest.mark.parametrize("V", [50, 20_001])
@pytest.mark.parametrize(
    "sampling", [Sampling(0.8), Sampling(1.5, top_k=5), Sampling(top_p=0.7), Sampling(2.0, 9, 0.8)]
)
def test_sampled_frequencies_match_the_plain_sampler(device, kernel_dtype, sampling, V):
    logits = torch.randn(V) - 10
    logits[torch.randperm(V)[:12]] = torch.randn(12) + 3
    for dtype in (torch.float32, kernel_dtype) if device.type == "cuda" else (kernel_dtype,):
        rounded = logits.to(device, dtype)
        tokens = draw(rounded, 20_000 if device.type == "cuda" else 30, sampling)
        assert chi_square_excess(tokens, probabilities(rounded[None], sampling)[0]) < 4


@pytest.mark.parametrize(
    ("sampling", "drawn"), [(Sampling(0.05), 1), (Sampling(50.0), 4), (Sampling(50.0, min_p=0.95), 3)]
)
def test_temperature_and_min_p_decide_how_many_tokens_are_drawn(device, kernel_dtype, sampling, drawn):
    assert draw(torch.tensor([3.0, 2.0, 1.0, -2.0], device=device), 32, sampling).unique().tolist() == [*range(drawn)]


@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(1e-9), Sampling(top_k=1), Sampling(top_p=1e-9)])
def test_the_sharpest_settings_are_greedy(device, kernel_dtype, sampling):
    logits = torch.randn(20_001, device=device) * 30
    assert (draw(logits, 2, sampling) == logits.argmax()).all()


@pytest.mark.parametrize(("window", "K"), [(None, 1), (1, 1), (4, 1), (4, 2)])
def test_an_edited_models_step_attends_as_the_plain_cache_does(device, kernel_dtype, window, K):
    store, lengths = torch.randn(1, 2, 2, 16, K * 32, device=device), torch.tensor([9, 2], device=device).int()
    q, k, v = (torch.randn(2, heads, 1, 32, device=device) for heads in (3 * K, K, K))
    out = StaticCache(store, lengths).with_history(None, 0)(q, k, v, window=window)
    real = torch.arange(16, device=device) <= lengths[:, None]
    k, v = store[0].unflatten(3, (K, 32)).transpose(2, 3)
    assert relative_error(out, attend(q, k, v, True, real, backend="reference", window=window)) < 1e-5
