"""Held-out accuracy, with its interval and beside what a trivial rule scores on the same records."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from palm_flash.data.examples import Example

Z = 1.96  # for 95%


def wilson_interval(share: float, count: int) -> list[float]:
    """The 95% interval of a share of `count` trials (Wilson 1927). It stays sound near 0 and 1."""
    centre = share * count + Z**2 / 2
    spread = Z * math.sqrt(share * (1 - share) * count + Z**2 / 4)
    return [max((centre - spread) / (count + Z**2), 0.0), min((centre + spread) / (count + Z**2), 1.0)]


def accuracy(hits: Tensor, baseline: str, baseline_accuracy: float) -> dict[str, Any]:
    share = hits.double().mean().item()
    return {
        "valid_accuracy": share,
        "valid_interval": wilson_interval(share, len(hits)),
        "baseline_accuracy": baseline_accuracy,
        "baseline": baseline,
    }


def pair_accuracy(margins: Tensor, examples: Sequence[Example]) -> dict[str, Any]:
    """How often the chosen side is ahead. A tie counts half, for the model and for the baseline."""
    longer = torch.tensor([len(e.record.response or "") - len(e.record.rejected or "") for e in examples])
    hits, baseline = ((ahead.sign() + 1) / 2 for ahead in (margins, longer))
    return accuracy(hits, "longer reply", baseline.mean().item())


def class_accuracy(predicted: Tensor, actual: Tensor, baseline: str) -> dict[str, Any]:
    return accuracy(predicted == actual, baseline, actual.unique(return_counts=True)[1].max().item() / len(actual))


def in_words(figures: dict[str, Any]) -> str:
    low, high = figures["valid_interval"]
    chance = 0.5 if figures["baseline"] == "longer reply" else 0.0  # on pairs, that rule can be worse than a coin
    verdict = "" if low > max(figures["baseline_accuracy"], chance) else ", so the model is not shown to be better"
    return (
        f"accuracy {figures['valid_accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}); "
        f"the {figures['baseline']} scores {figures['baseline_accuracy']:.1%}{verdict}"
    )
