"""The inspect command: each record of a file as training sees it, through the same code."""

import json
import os
import statistics
import sys
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, Literal

import torch

from palm_flash.cli.flags import parse
from palm_flash.data import chat, examples, v1
from palm_flash.data.examples import Example
from palm_flash.data.records import Record, read_file
from palm_flash.data.records.columns import ANSWERS
from palm_flash.data.tables import field_name
from palm_flash.data.terminal import printable
from palm_flash.data.tokenizer import Tokenizer, load_tokenizer
from palm_flash.generation.text import completion
from palm_flash.layers.config import MAX_SIZE, check_range
from palm_flash.palm import PaLM
from palm_flash.reward import RewardModel
from palm_flash.tasks.shared.loading import load_for_text, saved_header
from palm_flash.tasks.shared.tuning import DEFAULT_LENGTH, default_length, say

GREEN, RED, DIM, PLAIN = "\x1b[32m", "\x1b[31m", "\x1b[2m", "\x1b[0m"


@dataclass(frozen=True, kw_only=True)
class Inspect:
    """Show each record as training sees it: as a JSON line, or on a terminal with the learned tokens in green."""

    data: str | tuple[str, ...]
    """Files, folders, globs or URLs that hold one kind of record, such as chats or preference pairs."""
    columns: tuple[str, ...] = ()
    """Map the file's columns to the expected fields, as FIELD=COLUMN. For example: prompt=title response=body."""
    model: str | None = None
    """Use this model's tokenizer, chat layout and length. Unset: the bytes tokenizer, layout 2 and 1024 tokens."""
    tokenizer: str | None = None
    """The tokenizer to use without --model, or with a model that was saved without one."""
    model_class: str | None = None
    """Your own subclass of PaLM, as MODULE:CLASS."""
    chat_layout: Literal[1, 2] | None = None
    """2 puts the end token after every message, and 1 only after the last. Unset, the model's layout is used."""
    seq_len: int | None = None
    """Show records truncated to this many tokens. Unset, they are shown whole, and those too long are only counted."""
    limit: int | None = None
    """Show only this many records. The statistics still cover all of them."""

    def __post_init__(self) -> None:
        check_range(self, "seq_len", 2, MAX_SIZE, whole=True)
        check_range(self, "limit", 0, whole=True)


@dataclass(frozen=True)
class Reader:
    tokenizer: Tokenizer
    layout: int

    def text(self, ids: list[int], before: list[int] | None = None) -> str:
        """With special tokens spelled out. A token's text can depend on those `before` it."""
        tokenizer, names = self.tokenizer, self.tokenizer.special_tokens
        pieces, context = [], (before or [])[-8:]
        for name, group in groupby(ids, names.get):
            run = list(group)
            pieces.append(name * len(run) if name else completion(tokenizer, context, run))
            context = (context + run)[-8:]
        return "".join(pieces)

    def line(self, record: Record, seq_len: int, cuts: bool) -> tuple[dict[str, Any], list[Example]]:
        """What to print of a record, and its examples as shown."""
        tokenizer, layout, ends = self.tokenizer, self.layout, self.tokenizer.stop_tokens
        whole, cut = (examples.demonstrations(record, tokenizer, n, layout) for n in (sys.maxsize, seq_len))
        sides, cut_sides = (examples.encode(record, tokenizer, n, False, layout) for n in (sys.maxsize, seq_len))
        learned, judged = (cut, cut_sides) if cuts else (whole, sides)
        if cuts and cut and cut[-1].truncated:
            ids = cut[-1].prompt + cut[-1].responses[0]
        elif record.response is None or layout == v1.LAYOUT or (cuts and not cut):
            ids = judged.prompt + (judged.responses[0] if judged.responses else [])
        else:
            ids = chat.encode(examples.shown(record), tokenizer, layout)[0]
        stretches = [
            self.text(
                [token for token in e.responses[0][begin:stop] if token not in ends], e.prompt + e.responses[0][:begin]
            )
            for e in learned
            for begin, stop in examples.stretches(e.marks[0])
        ]
        prompt = examples.encode_prompt(record, tokenizer, seq_len if cuts else sys.maxsize, layout).prompt
        rejected = None if record.rejected is None else judged.responses[1]
        answers = {name: value for name, value in record.row.items() if field_name(name) in ANSWERS}
        return {
            "where": record.where,
            "prompt": "" if prompt == ends[:1] else self.text(prompt),
            "text": self.text(ids),
            "learned": stretches,
            "rejected": rejected and self.text(rejected[: -1 if rejected[-1] in ends else None], judged.prompt),
            "rating": record.rating,
            "columns": record.columns | answers,
            "tokens": max(example.length for example in [sides, *whole]),
            "learned_tokens": sum(sum(example.marks[0]) for example in cut),
            "truncated": any(example.truncated for example in [cut_sides, *cut]),
        }, learned

    def coloured(self, line: dict[str, Any], learned: list[Example]) -> str:
        def paint(colour: str, text: str) -> str:
            return colour + printable(text) + PLAIN

        notes = [f"{line['tokens']} tokens", *["truncated"] * line["truncated"]]
        notes += [f"{name} {line[name]!r:.200}" for name in ("rating", "columns") if line[name] not in (None, {})]
        rows = []
        for example in learned:
            ids, marks = example.prompt + example.responses[0], [False] * len(example.prompt) + example.marks[0]
            edges = [0, *(edge for stretch in examples.stretches(marks) for edge in stretch), len(ids)]
            pieces = (self.text(ids[begin:stop], ids[:begin]) for begin, stop in pairwise(edges))
            rows.append("".join(paint(GREEN if i % 2 else "", piece) for i, piece in enumerate(pieces)))
        rows = rows or [paint("", line["text"])]
        if line["rejected"] is not None:
            rows.append(paint(RED, f"rejected: {line['rejected']}"))
        return "\n".join([paint(DIM, f"--- {line['where']}: {', '.join(notes)}"), *rows, ""])


def run_inspect(args: list[str]) -> None:
    flags = parse(Inspect, args, "inspect")
    reader, seq_len = _open(flags)
    file = read_file(flags.data, flags.columns)
    say(file.describe())
    colours = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    figures = []
    for number, record in enumerate(file.records):
        line, learned = reader.line(record, seq_len, cuts=flags.seq_len is not None)
        figures.append((line["tokens"], line["learned_tokens"], line["truncated"]))
        if flags.limit is None or number < flags.limit:
            print(reader.coloured(line, learned) if colours else json.dumps(line, default=str))
    lengths, learned_tokens, truncated = zip(*figures)
    say(
        f"{len(figures)} records, {sum(lengths):,} tokens: shortest {min(lengths)}, "
        f"median {statistics.median_low(lengths)}, longest {max(lengths)}. {sum(truncated)} would be cut to {seq_len}. "
        f"sft would learn {sum(learned_tokens):,} tokens, from {sum(map(bool, learned_tokens))} records"
    )


def _open(flags: Inspect) -> tuple[Reader, int]:
    if flags.model is None:
        tokenizer = load_tokenizer(flags.tokenizer or "bytes")
        return Reader(tokenizer, flags.chat_layout or chat.LAYOUT), flags.seq_len or DEFAULT_LENGTH
    judges = saved_header(flags.model).get("kind") == "reward"
    kind: Any = RewardModel if judges else PaLM
    model, tokenizer = load_for_text(kind, flags.model, flags.tokenizer, torch.device("meta"), flags.model_class)
    layout = (examples.reward_layout if judges else chat.layout_of)(model.metadata)
    return Reader(tokenizer, flags.chat_layout or layout), flags.seq_len or default_length(flags.model, model)
