"""From logits to a token: repetition penalty, temperature, top-k, top-p (Holtzman et al. 2020), then min-p."""

from dataclasses import dataclass

import torch
from torch import Tensor

from palm_flash.layers.config import check_range


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    """The logits are divided by this before sampling. 0 always takes the likeliest token (greedy decoding)."""
    top_k: int | None = None
    """Sample only from the k likeliest tokens."""
    top_p: float | None = None
    """Sample only from the likeliest tokens whose probabilities add up to p (nucleus sampling). Applied after top_k."""
    min_p: float | None = None
    """Drop tokens whose probability is under this fraction of the likeliest token's. Applied after top_p."""
    repetition_penalty: float = 1.0
    """Values over 1 make tokens that are already in the prompt or the output less likely (Keskar et al. 2019)."""

    def __post_init__(self) -> None:
        check_range(self, "temperature", 0, 1e6)
        check_range(self, "top_k", 1, whole=True)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be over 0 and at most 1, not {self.top_p!r}")
        if self.min_p is not None and not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p must be from 0 to 1, not {self.min_p!r}")
        check_range(self, "repetition_penalty", 1e-3, 1e6)

    @staticmethod
    def penalized(logits: Tensor, seen: Tensor, penalty: float | Tensor) -> Tensor:
        """Logits (B, V) with those of the `seen` tokens moved down."""
        logits = logits.float()
        return torch.where(logits < 0, logits * penalty, logits / penalty).where(seen, logits)


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    """The distribution (B, V) that is sampled. A token that ties with a kept one is kept."""
    logits = logits.float()
    if sampling.top_k is not None and sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    p = ((logits - logits.amax(dim=1, keepdim=True)) / max(sampling.temperature, 1e-20)).softmax(dim=1)
    if sampling.top_p is not None and sampling.top_p < 1:
        ranked = p.sort(descending=True).values
        last = (ranked.cumsum(dim=1)[:, :-1] < sampling.top_p).sum(dim=1, keepdim=True)
        p = p.where(p >= ranked.gather(1, last), 0)
    if sampling.min_p:
        p = p.where(p >= sampling.min_p * p.amax(dim=1, keepdim=True), 0)
    return p / p.sum(dim=1, keepdim=True) if sampling.top_p or sampling.min_p else p


def sample(logits: Tensor, sampling: Sampling, generator: torch.Generator | None) -> Tensor:
    """One token (B, 1) for each row, by inverting the cumulative distribution."""
    if sampling.temperature == 0:
        return logits.argmax(dim=1, keepdim=True)
    cumulative = probabilities(logits, sampling).cumsum(dim=1)
    uniform = torch.rand(len(logits), 1, generator=generator, device=generator.device if generator else logits.device)
    # In (0, total], so the first token to reach it has some probability.
    level = (1 - uniform.to(cumulative)) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, level).clamp(max=logits.shape[1] - 1)
