"""A reward from one of our reward models."""

import copy
import math
from functools import lru_cache

import torch
from torch import Tensor

from palm_flash.data.examples import encode, reward_layout
from palm_flash.data.records import Record
from palm_flash.data.tokenizer import Tokenizer
from palm_flash.palm import PaLM
from palm_flash.reward import RewardModel
from palm_flash.runtime.modules import evaluating, has_hooks
from palm_flash.tasks.rl.samples import Samples
from palm_flash.tasks.shared.batches import pad
from palm_flash.tasks.shared.policy import packed_size
from palm_flash.tasks.shared.tuning import fingerprint


class ModelReward:
    """Where the policy and the reward model both have a tokenizer, rollouts pass between them as text.

    The reward model then meets a rollout as it met its records: in its own tokens, ended, and within its length.
    """

    reads_text = False  # it can do without
    is_learned = True

    def __init__(self, model: RewardModel, seq_len: int | None, name: str = "reward_model") -> None:
        self.model, self.name, self.layout = model, name, reward_layout(model.metadata)
        self.seq_len = seq_len or model.trained_length

    def check_reads(self, palm: PaLM) -> None:
        ours, theirs = palm.config.num_tokens, self.model.palm.config.num_tokens
        if ours > theirs and not (self.model.tokenizer and palm.tokenizer):
            raise ValueError(
                f"the policy has {ours} tokens and the reward model {theirs}; "
                "give both their tokenizer, or build the reward model on the same vocabulary"
            )

    @torch.no_grad()
    def __call__(self, samples: Samples) -> Tensor:
        model, rows = self.model, samples.rows
        if model.tokenizer and samples.tokenizer:
            records = samples.answered if self.layout else [Record("", *text) for text in samples.texts]
            tokenizer = _primed(model.tokenizer, [record.response or "" for record in records])
            examples = [encode(record, tokenizer, self.seq_len, False, self.layout) for record in records]
            rows, samples.cut[self.name] = (
                [e.rows[0] for e in examples],
                (self.seq_len, [e.truncated for e in examples]),
            )
        batch = pad(rows, model.head.weight.device, pieces=1)
        inputs = batch["tokens"], batch["mask"], batch["prompt_mask"]
        is_changed = any(getattr(type(model), name) is not getattr(RewardModel, name) for name in ("score", "forward"))
        if is_changed or has_hooks(model):
            rewards = model.score(inputs[0], mask=inputs[1], prompt_mask=inputs[2])
        else:
            with evaluating(model):
                rewards = model.expected(model.predict(*inputs, packed=packed_size(model.palm, batch)))
        return rewards.float().nan_to_num(math.inf, math.inf, math.inf)

    def fingerprint(self) -> str:
        return fingerprint(self.model)


def _primed(tokenizer: Tokenizer, responses: list[str]) -> Tokenizer:
    """A copy that has encoded `responses` in one call, on all cores, and that remembers the prompts."""
    known, primed = dict(zip(responses, tokenizer.encode_batch(responses))), copy.copy(tokenizer)
    primed.encode = lambda text: known.get(text) or list(_encoded(tokenizer, text))  # type: ignore[method-assign]
    return primed


@lru_cache(maxsize=2**13)
def _encoded(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text)
