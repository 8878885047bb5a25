import pytest
import torch
from support import chi_square_excess

from palm_flash.generation.sampling import Sampling, probabilities, sample


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(top_p=0.9), [15, 50, 0, 30]),
        (Sampling(top_p=0.79), [0, 50, 0, 30]),
        (Sampling(top_p=0.01), [0, 1, 0, 0]),
        (Sampling(top_p=1.0, top_k=99), [15, 50, 5, 30]),
        (Sampling(top_k=2), [0, 50, 0, 30]),
        (Sampling(top_k=2, top_p=0.6), [0, 1, 0, 0]),
        (Sampling(temperature=0.5), [225, 2500, 25, 900]),
    ],
)
def test_the_distribution_is_what_the_settings_say(sampling, weights):
    logits, weights = torch.tensor([[0.15, 0.5, 0.05, 0.3]]).log(), torch.tensor([weights])
    assert torch.allclose(probabilities(logits, sampling), weights / weights.sum())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.7, 20, 0.9)])
def test_frequencies_pass_a_chi_square_test(device, sampling, dtype):
    logits = torch.linspace(-2, 2, 50)[None].to(device, dtype)
    tokens = sample(logits.expand(20_000, -1), sampling, None)
    assert chi_square_excess(tokens, probabilities(logits, sampling)[0]) < 4
    assert chi_square_excess(tokens, probabilities(logits * 1.3, sampling)[0].clamp(min=1e-9)) > 4  # it can fail
