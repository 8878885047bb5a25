"""A model that is being tuned, the reference that it started as, and the log-probabilities of a response under each."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from palm_flash.checkpoint.swapped import quantized_layers
from palm_flash.fast import chooser, edits
from palm_flash.layers.sequences import Packing
from palm_flash.palm import PaLM
from palm_flash.reward import merge_default_scope
from palm_flash.tasks.shared.tuning import TuneConfig, seeded
from palm_flash.training.task import Batch

SCOPE = "tuned"


def make_tunable(palm: PaLM, config: TuneConfig) -> PaLM:
    """Set up `palm`, in place, so that all its weights learn or a new default LoRA scope does. It behaves as before."""
    if not palm.config.causal:
        raise ValueError("only a causal model can be tuned to write; this one was built with causal=False")
    if not config.lora and any(quantized_layers(palm)):
        raise ValueError("quantized weights cannot learn; tune with lora, or start from the float model")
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


def packed_size(palm: PaLM, batch: Batch) -> Packing | None:
    """How all of a batch's real tokens fit in one row, if `palm` can take them so."""
    packs = "packed" in batch and chooser.packing_fallback(palm, batch["tokens"].device) is None
    return Packing(len(batch["packed"]), batch.get("shared")) if packs else None


def response_logprobs(
    palm: PaLM, batch: Batch, temperature: float = 1.0, disable_lora: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Log-probabilities and entropies (B, T), which are 0 outside `actions`, and the hidden states (B, T, C)."""
    states, hidden = response_states(palm, batch, disable_lora)
    return *logprobs_from(states, palm, batch, temperature), hidden


def response_states(palm: PaLM, batch: Batch, disable_lora: bool = False) -> tuple[Tensor, Tensor]:
    """What `palm.outputs()` makes its logits from, and the hidden states. Mostly these are the same."""
    return palm.outputs().states_and_hidden(batch["tokens"], disable_lora=disable_lora, **_packing(palm, batch))


def logprobs_from(states: Tensor, palm: PaLM, batch: Batch, temperature: float) -> tuple[Tensor, Tensor]:
    tokens = batch["tokens"]
    targets = tokens.roll(-1, dims=1).where(actions(batch), -1)
    # The output projection is taken at the learned positions alone. Spare slots point past the end, and are dropped.
    count = (targets >= 0).flatten().cumsum(dim=0)
    slots = torch.arange(len(batch["learned"]) if "learned" in batch else max(int(count[-1]), 1), device=count.device)
    places = torch.searchsorted(count, slots, right=True)
    rows = states.flatten(0, 1).index_select(0, places.clamp(max=len(count) - 1))
    results = palm.outputs().logprobs(rows, F.pad(targets.flatten(), (0, 1), value=-1)[places], temperature)
    logprobs, entropy = (r.new_zeros(len(count) + 1).index_add_(0, places, r)[:-1].view_as(tokens) for r in results)
    return logprobs, entropy


def response_loss(palm: PaLM, batch: Batch) -> Tensor:
    """The supervised loss, summed over the responses. A subclass's `cross_entropy` gets the whole batch (B, T) once."""
    if edits.loss_edit(palm) is None:
        return -response_logprobs(palm, batch)[0].sum()
    hidden = palm.outputs().hidden_states(batch["tokens"], **_packing(palm, batch))
    return palm.cross_entropy(hidden, batch["tokens"].roll(-1, dims=1).where(actions(batch), -1))


@torch.no_grad()
def reference_logprobs(reference: PaLM, batch: Batch, temperature: float = 1.0) -> Tensor:
    return response_logprobs(reference, batch, temperature, disable_lora=True)[0]


def _packing(palm: PaLM, batch: Batch) -> dict[str, Any]:
    """Options for `hidden_states`. Without packing, padding on the right needs no mask."""
    size = packed_size(palm, batch)
    return {} if size is None else {"mask": batch["mask"], "packed": size}
