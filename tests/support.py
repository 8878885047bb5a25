"""What many tests share."""

from pathlib import Path

import pytest
import torch

from palm_flash import PaLM
from palm_flash.training.parallel import FSDP_ON_CPU

ROOT = Path(__file__).parent.parent
# Relative error that rounding alone explains, for one attention call or a model of a few blocks.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Every option that departs from the paper's model, with values at which a path that ignored one would show it.
GROUPED = {"heads": 6, "kv_heads": 2, "norm": "rms", "norm_eps": 0.01, "ff_dim": 128, "tie_embeddings": False}
GROUPED |= {"qk_rmsnorm": True, "rotary_base": 500, "rotary_scaling": (8, 1, 4, 64)}
SERIAL = GROUPED | {"parallel_block": False}


def relative_error(value, reference):
    value, reference = value.detach().cpu().double(), reference.detach().cpu().double()
    return ((value - reference).norm() / reference.norm().clamp(min=1e-30)).item()


def randomized(model):
    """Move every weight off its initial value: a zero matrix or a gain of 1 would hide mistakes."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_gain = weight.ndim == 1 or name.endswith("qk_gain")
            weight.add_(torch.randn_like(weight) * (0.2 if is_gain else 0.5 * max(weight.shape) ** -0.5))
    return model


def small_palm(**options):
    return randomized(PaLM(**{"num_tokens": 50, "dim": 32, "depth": 2, "heads": 2, "dim_head": 16} | options))


def chi_square_excess(tokens, probabilities):
    """How far the counts of `tokens` stray from `probabilities`, as a standard normal (Wilson and Hilferty)."""
    tokens, probabilities = tokens.cpu().flatten(), probabilities.cpu().double()
    assert (probabilities[tokens] > 0).all(), "a token that was filtered out has been drawn"
    counts, expected = tokens.bincount(minlength=len(probabilities)).double(), probabilities * len(tokens)
    common = expected >= 5
    counts, expected = (torch.cat((t[common], t[~common].sum()[None])) for t in (counts, expected))
    statistic, degrees = ((counts - expected) ** 2 / expected.clamp(min=1)).sum().item(), max(len(counts) - 1, 1)
    return ((statistic / degrees) ** (1 / 3) - 1 + 2 / (9 * degrees)) / (2 / (9 * degrees)) ** 0.5


needs_fsdp = pytest.mark.skipif(not FSDP_ON_CPU, reason="this PyTorch cannot run FSDP2 on a CPU")
