import copy
import gc

import pytest
import torch
from support import relative_error, small_palm

from palm_flash.fast.decode import serve as graph

N = 24  # new tokens


@pytest.fixture
def palm(device):
    return small_palm(dim=48, heads=3, finetune_scopes=("a",)).to(device)


def greedy_by_full_passes(palm, prompt, count, **options):
    for _ in range(count):
        prompt = torch.cat((prompt, palm(prompt, **options)[:, -1:].argmax(-1)), dim=1)
    return prompt[:, -count:]


def assert_greedy(palm, prompt, **options):
    generated = palm.generate(prompt=prompt, max_new_tokens=N, temperature=0, **options)
    assert torch.equal(generated, greedy_by_full_passes(palm, prompt, N, **options))


@pytest.mark.parametrize("options", [{}, {"qk_rmsnorm": True}, {"rotary_xpos_scale_base": 16}, {"flash_attn": False}])
@pytest.mark.parametrize("ragged", [False, True])
def test_cached_logits_equal_a_full_pass_in_chunks_of_any_size(device, options, ragged):
    palm = small_palm(finetune_scopes=("a",), **options).to(device)
    tokens, sizes = torch.randint(50, (3, 16), device=device), [5, 1, 3, 1, 6]
    mask = torch.rand(3, 16, device=device) > (0.3 if ragged else -1)
    cache = palm.new_cache(3, 20)
    pieces = zip(tokens.split(sizes, dim=1), mask.split(sizes, dim=1))
    logits = torch.cat([palm(t, m if ragged else None, cache=cache, finetune_scope="a") for t, m in pieces], dim=1)
    assert relative_error(logits[mask], palm(tokens, mask, finetune_scope="a")[mask]) < 2e-5
    with pytest.raises(ValueError, match="room for 4 more"):
        palm(tokens, cache=cache)


def test_prompts_of_unequal_length_continue_as_they_would_alone(palm, device):
    prompt = torch.randint(50, (3, 7), device=device)
    mask = torch.tensor([[1] * 7, [0] * 4 + [1] * 3, [1] * 2 + [0] * 5], device=device).bool()
    generated = palm.generate(prompt=prompt, mask=mask, max_new_tokens=N, temperature=0, num_samples=2)
    expected = torch.cat([greedy_by_full_passes(palm, row[real][None], N) for row, real in zip(prompt, mask)])
    assert torch.equal(generated, expected.repeat_interleave(2, dim=0))


def test_each_row_stops_at_its_own_end_token(palm, device):
    def run(**options):
        prompt, generator = torch.ones(5, 1, dtype=torch.long), torch.Generator(device).manual_seed(3)
        return palm.generate(600, prompt, generator=generator, temperature=20, **options).tolist()

    free, ended = run(), run(eos_token=7, pad_value=-1)
    lengths = [row.index(7) + 1 for row in free]
    assert ended == [row[:length] + [-1] * (max(lengths) - length) for row, length in zip(free, lengths)]


def test_a_seed_repeats_a_sample_and_streaming_gives_the_same(palm):
    def run(seed, method=palm.generate):
        return method(N + 2, torch.tensor([[1, 2]] * 2), top_p=0.95, generator=torch.Generator().manual_seed(seed))

    assert torch.equal(run(1), run(1)) and not torch.equal(run(1), run(2)) and not torch.equal(*run(1))
    first, second = zip(*zip(run(1, palm.stream), run(2, palm.stream)))  # two streams, open at once
    assert torch.equal(torch.cat(first, dim=1), run(1)) and torch.equal(torch.cat(second, dim=1), run(2))


def test_generation_follows_updated_moved_and_cast_weights_and_scopes(palm, device):
    prompt = torch.randint(50, (1, 5), device=device)
    with torch.inference_mode():
        assert_greedy(palm, prompt)
    for scope in ("a", None):
        assert_greedy(palm, prompt, finetune_scope=scope)
        for weight in palm.parameters():
            weight.data.add_(torch.randn_like(weight) * 0.1)
        assert_greedy(palm, prompt, finetune_scope=scope)
    assert palm.bfloat16().generate(N + 5, prompt).shape == (1, N)
    assert_greedy(palm.cpu().float().to(device), prompt)
    assert_greedy(copy.deepcopy(palm), prompt)


def test_lengths_and_shapes(palm):
    assert palm.generate(N).shape == (1, N) and palm.generate(1).shape == (1, 1)
    assert palm.generate(9, torch.tensor([1, 2, 3])).shape == (6,)
    assert palm.generate(prompt=torch.tensor([1, 2, 3]), max_new_tokens=2, num_samples=4).shape == (4, 2)


def test_generating_leaves_training_as_it_was(device):
    palm, prompt = small_palm(ff_dropout=0.5).to(device), torch.tensor([[1, 2]], device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(palm.generate(9, prompt, temperature=0), palm.generate(9, prompt, temperature=0))
        palm(palm.generate(9, prompt), return_loss=True).backward()
    assert palm.training and all(weight.grad is not None for weight in palm.parameters())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"top_p": 1.5}, "top_p"),
        ({"seq_len": 2}, "counts the prompt"),
        ({"seq_len": None}, "either max_new_tokens or seq_len"),
        ({"seq_len": None, "max_new_tokens": 0}, "max_new_tokens"),
        ({"prompt": torch.zeros(1, 0).long()}, "prompt is empty"),
        ({"mask": torch.tensor([[False, False]])}, "prompt is empty"),
        ({"prompt": torch.tensor([[50]])}, "token id 50"),
        ({"eos_token": 50}, "eos_token"),
    ],
)
def test_bad_requests_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        small_palm().generate(**{"seq_len": 8, "prompt": torch.tensor([[1, 2]])} | options)


@pytest.mark.gpu
def test_graphs_are_reused_bounded_and_freed_with_the_model():
    palm = small_palm(dim=48, heads=3).cuda()
    palm.generate(N, num_samples=3)
    (decoder,) = graph._idle[palm].by_shape.values()
    palm.generate(N + 30, num_samples=4)
    assert list(graph._idle[palm].by_shape.values()) == [decoder] and decoder.graphs
    for rows in (2, 8, 16, 32, 64):
        palm.generate(N, num_samples=rows)
    assert len(graph._idle[palm].by_shape) == graph.MAX_DECODERS
    gc.collect()
    count = len(graph._idle)
    del palm
    gc.collect()
    assert len(graph._idle) == count - 1
