import pytest
import torch
from support import TOLERANCE, relative_error

from palm_flash.fast.train import loss
from palm_flash.runtime.memory import CHUNK_LOGITS


@pytest.fixture
def case(device, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, device.type, 2 * 37)  # several chunks, the last one short
    hidden, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in [(3, 7, 16), (37, 16)])
    return hidden, weight, torch.randint(-5, 37, (3, 7), device=device)


def assert_same_with_gradients(value, expected, inputs):
    upstream = torch.randn_like(value)
    assert relative_error(value, expected) < 1e-5
    for ours, theirs in zip(*(torch.autograd.grad(each, inputs, upstream) for each in (value, expected))):
        assert relative_error(ours, theirs) < 1e-5


def test_chunked_logprobs_and_entropy_equal_the_full_logits(case):
    hidden, weight, targets = case
    logprobs, entropy = loss.token_logprobs(hidden, weight, targets, temperature=0.7)
    full = torch.distributions.Categorical(logits=hidden @ weight.T / 0.7)
    assert relative_error(entropy, full.entropy() * (targets >= 0)) < 1e-5
    assert_same_with_gradients(logprobs, full.log_prob(targets.clamp(min=0)) * (targets >= 0), (hidden, weight))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_chunks_in_16_bits_add_up_to_an_fp32_gradient(case, dtype):
    hidden, weight, targets = case
    with torch.autocast(hidden.device.type, dtype):
        total = loss.summed_cross_entropy(hidden, weight, targets)
    expected = loss.summed_cross_entropy(hidden, weight, targets)
    ours, theirs = (torch.autograd.grad(each, weight)[0] for each in (total, expected))
    assert relative_error(ours, theirs) < TOLERANCE[dtype]


def test_the_summed_loss_equals_cross_entropy_with_z_loss(case):
    hidden, weight, targets = case
    logits = (hidden @ weight.T)[targets >= 0]
    expected = torch.nn.functional.cross_entropy(logits, targets[targets >= 0], reduction="sum")
    expected = expected + 0.1 * logits.logsumexp(-1).square().sum()
    assert_same_with_gradients(loss.summed_cross_entropy(hidden, weight, targets, 0.1), expected, (hidden, weight))
