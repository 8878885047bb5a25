"""Completions for many prompts, in batches: several samples of each, or the best of them under a reward."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from palm_flash.data import chat
from palm_flash.generation.loop import ENDED
from palm_flash.generation.sampling import Sampling
from palm_flash.generation.text import Texts, as_strings, completion, padded
from palm_flash.palm import PaLM
from palm_flash.tasks.rl.prompts import Prompt, as_records, columns_of, tokens_of
from palm_flash.tasks.rl.samples import Samples
from palm_flash.tasks.rl.scoring import Reward, Scorer

NEW_TOKENS = 256


def complete(
    palm: PaLM, prompts: Iterable[Prompt], *, max_new_tokens: int | None = None, sampling: Sampling | None = None,
    stop: Texts = (), eos_token: int | Sequence[int] | None = None, num_samples: int = 1, logprobs: bool = False,
    best_of: int | None = None, reward: Reward | Sequence[Reward] | Scorer | None = None,
    reward_weights: Sequence[float] = (), reward_messages: bool = False, batch_size: int = 64,
    generator: torch.Generator | None = None,
) -> Iterator[dict[str, Any]]:  # fmt: skip
    """`num_samples` results for each prompt, in order: "prompt", "completion", "ended", and "reward" if one is given.

    With `best_of` they are the best of that many, best first. `logprobs` adds "tokens" and their "logprobs".
    """
    tokenizer, records, stop, drawn = (
        palm.tokenizer,
        as_records(prompts),
        as_strings(stop, "stop"),
        best_of or num_samples,
    )
    if tokenizer is None:
        raise ValueError("text prompts need a tokenizer; set palm.tokenizer")
    if best_of is not None and (reward is None or best_of < num_samples):
        raise ValueError(f"best_of needs a reward to choose by (--reward), and must be at least {num_samples}")
    ends = tokenizer.stop_tokens if eos_token is None else [eos_token] if isinstance(eos_token, int) else eos_token
    scoring: dict[str, Any] = {"weights": reward_weights, "columns": columns_of(records), "messages": reward_messages}
    scoring["model_class"] = palm.architecture()
    scorer = reward if reward is None or isinstance(reward, Scorer) else Scorer(reward, palm, **scoring)
    size = max(batch_size // max(drawn, 1), 1)
    for start in range(0, len(records), size):
        batch = records[start : start + size]
        ids = [tokens_of(record, tokenizer, palm) for record in batch]
        tokens, mask = padded(ids)
        result = palm.generate(
            prompt=tokens, mask=mask, max_new_tokens=max_new_tokens or [default_length(palm, row) for row in ids],
            eos_token=ends, stop=stop, pad_value=ENDED, num_samples=drawn, generator=generator,
            return_logprobs=logprobs, **vars(sampling or Sampling()),
        )  # fmt: skip
        new, scores = (t.tolist() for t in result) if logprobs else (result.tolist(), [])
        rows = [(ids[i // drawn], [token for token in row if token != ENDED]) for i, row in enumerate(new)]
        samples, lines = Samples(rows, tokenizer, [record for record in batch for _ in range(drawn)]), []
        for i, (record, row, (_, whole)) in enumerate(zip(samples.records, rows, samples.texts)):
            text = completion(tokenizer, *row, stop) if stop else whole
            line: dict[str, Any] = {"prompt": chat.as_text(record.question, as_prompt=True), "completion": text}
            line["ended"] = text != whole or row[1][-1] in ends
            lines.append(line | {"tokens": row[1], "logprobs": scores[i][: len(row[1])]} if logprobs else line)
            samples.texts[i] = samples.texts[i][0], text  # a reward sees no stop string either
        if scorer is not None:
            for line, value in zip(lines, scorer.score(samples).tolist()):
                line["reward"] = None if math.isnan(value) else value
        for group in (lines[i : i + drawn] for i in range(0, len(lines), drawn)):
            yield from sorted(group, key=_merit, reverse=True)[:num_samples] if best_of else group


def default_length(palm: PaLM, prompt: list[int]) -> int:
    """Fewer new tokens than usual, where that keeps the text within the trained length."""
    room = palm.metadata.get("trained_length", 0) - len(prompt)
    return room if 0 < room < NEW_TOKENS else NEW_TOKENS


def _merit(line: dict[str, Any]) -> float:
    return -math.inf if line["reward"] is None else line["reward"]
