"""A model that is being tuned, the reference that it started as, and the log-probabilities of a response under each."""

import copy

import torch
from torch import Tensor

from palm_flash.palm import PaLM
from palm_flash.reward import merge_default_scope
from palm_flash.tasks.tuning import TuneConfig, seeded
from palm_flash.training.task import Batch

SCOPE = "tuned"


def make_tunable(palm: PaLM, config: TuneConfig) -> PaLM:
    """Set up `palm`, in place, so that all its weights learn or a new default LoRA scope does. It behaves as before."""
    if not palm.config.causal:
        raise ValueError("only a causal model can be tuned to write; this one was built with causal=False")
    merge_default_scope(palm)
    palm.requires_grad_(not config.lora)
    if config.lora:
        with seeded(config.train.seed):
            palm.add_finetune_params(SCOPE, config.lora_r)
        palm.default_scope = SCOPE
    return palm


def reference_of(palm: PaLM) -> PaLM:
    """The model that, with `disable_lora`, stays as a tunable `palm` is now. Under LoRA that is `palm` itself."""
    return palm if palm.default_scope == SCOPE else copy_of(palm).requires_grad_(False).eval()


def copy_of(palm: PaLM) -> PaLM:
    return copy.deepcopy(palm, {id(palm.tokenizer): palm.tokenizer})


def actions(batch: Batch) -> Tensor:
    """(B, T): True at each position whose next token belongs to the response."""
    return (batch["mask"] & ~batch["prompt_mask"]).roll(-1, dims=1)  # a row starts with its prompt, so False wraps


def response_logprobs(
    palm: PaLM, batch: Batch, temperature: float = 1.0, disable_lora: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Log-probabilities and entropies (B, T), which are 0 outside `actions`, and the hidden states (B, T, C)."""
    tokens = batch["tokens"]
    hidden = palm.hidden_states(tokens, disable_lora=disable_lora)  # padding on the right needs no mask
    return *palm.logprobs(hidden, tokens.roll(-1, dims=1).where(actions(batch), -1), temperature), hidden


@torch.no_grad()
def reference_logprobs(reference: PaLM, batch: Batch, temperature: float = 1.0) -> Tensor:
    return response_logprobs(reference, batch, temperature, disable_lora=True)[0]
