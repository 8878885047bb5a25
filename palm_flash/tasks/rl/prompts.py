"""Prompts that are given in Python, as text, chats, rows or token ids."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from palm_flash.data import chat
from palm_flash.data.examples import Example
from palm_flash.data.records import Record, prompt_record
from palm_flash.data.tokenizer import Tokenizer
from palm_flash.palm import PaLM
from palm_flash.runtime.inputs import check_tokens
from palm_flash.tasks.shared.batches import pad

# Text, a list of role and content, or a row that holds either under "prompt", beside columns for the rewards.
Prompt = str | list[dict[str, Any]] | Mapping[str, Any] | Record


def as_records(prompts: Iterable[Prompt]) -> list[Record]:
    if isinstance(prompts, str | Mapping):
        raise ValueError("prompts must be a list; put a single prompt in one")
    return [one if isinstance(one, Record) else _record(one, f"prompt {index}") for index, one in enumerate(prompts)]


def _record(prompt: Any, where: str) -> Record:
    row = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
    if "prompt" not in row:
        raise ValueError(f"{where} has no 'prompt', only {', '.join(map(repr, row))}; rename that column")
    return replace(prompt_record(row["prompt"], where), row=row)


def columns_of(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record.row))


def tokens_of(record: Record, tokenizer: Tokenizer, palm: PaLM) -> list[int]:
    return chat.prompt_ids(record.question, tokenizer, chat.layout_of(palm.metadata)) or [tokenizer.eos_token]


def as_examples(
    palm: PaLM, ids: Any, mask: Tensor | None, prompts: Any, tokenizer: Tokenizer | Callable | None
) -> list[Example]:
    """Each prompt's real tokens, checked once. Of `ids` and `prompts`, one is None."""
    records = [] if prompts is None else as_records(prompts)
    if (ids is None) == (prompts is None) or (ids is None and not records):
        raise ValueError("give either prompt_token_ids or prompts, with at least one prompt")
    if records:
        if tokenizer is None:
            raise ValueError("prompts are text and the model has no tokenizer; give tokenizer, or prompt_token_ids")
        if isinstance(tokenizer, Tokenizer):
            ids = [tokens_of(record, tokenizer, palm) for record in records]
        else:
            ids = tokenizer([chat.as_text(record.question, as_prompt=True) for record in records])
    if not isinstance(ids, Tensor):
        batch = pad([([int(token) for token in row], []) for row in ids], torch.device("cpu"), multiple=1)
        ids, mask = batch["tokens"], batch["mask"]
    ids, mask = check_tokens(ids.cpu(), mask, palm.config.num_tokens)
    rows = ids.tolist() if mask is None else [row[real].tolist() for row, real in zip(ids, mask)]
    if not all(rows):
        raise ValueError(f"prompt {rows.index([])} is empty; give every prompt at least one real token")
    return [Example(record, row, [], False) for record, row in zip(records or [Record("")] * len(rows), rows)]
