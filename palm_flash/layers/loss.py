"""Next-token prediction: which token is each position's target, and how likely the model finds it."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from palm_flash.layers.config import PaLMConfig
from palm_flash.runtime.dtypes import widen
from palm_flash.runtime.inputs import real_first, reorder


class Inputs(NamedTuple):
    tokens: Tensor
    mask: Tensor | None
    extra_embed: Tensor | None


def next_token_pairs(
    config: PaLMConfig, tokens: Tensor, mask: Tensor | None, extra_embed: Tensor | None
) -> tuple[Inputs, Tensor]:
    """All tokens but the last, and as their targets all but the first. A target that does not count is -1."""
    if tokens.shape[1] < 2:
        raise ValueError(f"a next-token loss needs at least 2 tokens in a row, not {tokens.shape[1]}")
    if not config.causal:
        warnings.warn("a non-causal model sees the tokens it is asked to predict", stacklevel=1)
    if extra_embed is not None:
        extra_embed = extra_embed.expand(*tokens.shape, config.dim)
        extra_embed = (extra_embed if mask is None else reorder(extra_embed, real_first(mask)))[:, :-1]
    if mask is not None:  # a token's target is the next real one
        order = real_first(mask)
        tokens, mask = reorder(tokens, order), reorder(mask, order)[:, 1:]
    counts = tokens[:, 1:] != config.cross_entropy_ignore_index
    return Inputs(tokens[:, :-1], mask, extra_embed), tokens[:, 1:].where(counts if mask is None else counts & mask, -1)


def logprobs_of(logits: Tensor, targets: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    """log p(target) and the entropy of p, which carries no gradient. Both are 0 where the target is negative."""
    log_p = (widen(logits) / temperature).log_softmax(dim=-1)
    picked = log_p.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    entropy = torch.special.entr(log_p.detach().exp()).sum(dim=-1)
    return picked.where(targets >= 0, 0), entropy.where(targets >= 0, 0)
