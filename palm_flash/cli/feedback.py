"""The commands that compare responses: judge, which asks a model or a function, and label, which asks a person."""

import json
import random
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from palm_flash.cli.flags import parse
from palm_flash.cli.model_flags import SamplingFlags
from palm_flash.data import chat
from palm_flash.data.examples import Row
from palm_flash.data.records import Record, read_file
from palm_flash.data.terminal import printable
from palm_flash.layers.config import MAX_SIZE, check_range
from palm_flash.palm import PaLM
from palm_flash.tasks import evidence
from palm_flash.tasks.complete import complete
from palm_flash.tasks.labels import Labels
from palm_flash.tasks.rl.prompts import columns_of
from palm_flash.tasks.rl.scoring import Scorer
from palm_flash.tasks.shared.loading import saved_class
from palm_flash.tasks.shared.tuning import check_uses_template, say

ATTEMPTS = 4  # to sample two different responses
QUESTION = "Which is better? a, b, t (tie), s (skip) or q (quit): "


@dataclass(frozen=True, kw_only=True)
class Comparing(SamplingFlags):
    prompts: str | tuple[str, ...]
    """A file of prompts: one a line, or records."""
    columns: tuple[str, ...] = ()
    """Map the file's columns to the expected fields, as FIELD=COLUMN. For example: prompt=title."""
    max_new_tokens: int | None = None
    """The maximum tokens in a response. Unset: 256, or fewer to stay within the length the model was trained at."""

    def records(self) -> list[Record]:
        file = read_file(self.prompts, self.columns, replies=False)
        say(file.describe(("response",)))
        return file.records

    def open(self, model: str, records: list[Record]) -> tuple[PaLM, torch.autocast]:
        palm, _, autocast = replace(self, model=model, model_class=saved_class(model) and self.model_class).load()
        check_uses_template(palm.tokenizer, records)
        return palm, autocast

    def respond(self, palm: PaLM, records: list[Record], **options: Any) -> list[dict[str, Any]]:
        options |= {"max_new_tokens": self.max_new_tokens, "sampling": self.sampling, "stop": self.stops()}
        return list(complete(palm, records, **options))


@dataclass(frozen=True, kw_only=True)
class Judge(Comparing):
    """Let two models answer the same prompts, and report how often a judge prefers the first, with a 95% interval."""

    against: str
    """The model to compare with, such as the one that --model was tuned from."""
    judge: str
    """A reward model's folder, a Hugging Face classifier or MODULE:FUNCTION. Neither model should have been tuned
    on it, or the comparison is biased."""
    reward_messages: bool = False
    """If the judge is a function, give it prompts and completions as lists of messages instead of strings."""
    allow_repetition: bool = False
    """The right answers repeat themselves, as 0000000 does, so a model that repeats itself has not degenerated."""
    seed: int | None = 0
    """Both models sample with the same random numbers, from this seed."""
    batch_size: int = 64
    """The number of responses that are sampled together."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "batch_size", 1, MAX_SIZE, whole=True)


@dataclass(frozen=True, kw_only=True)
class Label(Comparing):
    """Choose the better of two responses to each prompt. Each choice is saved at once, as a pair for reward or dpo."""

    out: str
    """The .jsonl file that the pairs are appended to. Prompts that it already answers are not asked again."""
    against: str | None = None
    """A second model, which writes one of the two responses. Unset, --model writes both."""


def run_judge(args: list[str]) -> None:
    flags = parse(Judge, args, "judge")
    records = flags.records()
    models = [flags.open(model, records) for model in (flags.model, flags.against)]
    options: dict[str, Any] = {"columns": columns_of(records), "messages": flags.reward_messages, "flag": "--judge"}
    scores, figures = [], []
    for palm, autocast in models:
        judge = Scorer(flags.judge, palm, model_class=flags.model_class, **options)
        with autocast:
            lines = flags.respond(palm, records, reward=judge, batch_size=flags.batch_size, generator=flags.generator())
        scores.append([torch.nan if line["reward"] is None else line["reward"] for line in lines])
        if not (scored := [line["reward"] for line in lines if line["reward"] is not None]):
            raise ValueError(f"--judge {flags.judge} gave None for every response; it must score some")
        assert palm.tokenizer is not None
        rows: list[Row] = [([], palm.tokenizer.encode(line["completion"])) for line in lines]
        length = statistics.fmean(len(response) for _, response in rows)
        figures.append({"score": statistics.fmean(scored), "length": length} | evidence.variety(rows, palm.tokenizer))

    results = evidence.outcomes((record.question for record in records), *scores)
    rate, interval = evidence.win_rate(results)
    flaw = evidence.flaw(figures[0], figures[1], judge.is_learned, not flags.allow_repetition)
    verdict = "degenerate" if flaw else evidence.verdict_of(interval)
    against = {f"against_{name}": value for name, value in figures[1].items()}
    line = {"prompts": len(results), "win_rate": rate, "interval": interval, "verdict": verdict}
    print(json.dumps(line | figures[0] | against))
    wins = f"{flags.model} has a win rate of {evidence.win_rate_in_words(rate, interval)} over {flags.against}"
    remark = f", but {flaw}." if flaw else f". {evidence.ALIKE}" if evidence.all_alike(*figures) else "."
    say(f"Verdict: {verdict}. By the judge {judge.names[0]}, {wins}{remark}")


def run_label(args: list[str]) -> None:
    flags = parse(Label, args, "label")
    records, labels = flags.records(), Labels(Path(flags.out).expanduser())
    waiting, generator = labels.unanswered(records), flags.generator()
    models = [(name, *flags.open(name, records)) for name in (flags.model, flags.against) if name is not None]
    order, counts = random.Random(flags.seed), {"pairs": 0, "ties": 0, "skipped": 0}
    say(f"{len(waiting)} of {len(records)} prompts are still to be answered.")
    for number, record in enumerate(waiting, start=len(records) - len(waiting) + 1):
        writers = order.sample([models[0], models[-1]], 2)
        texts, answer = _two_responses(flags, record, writers, generator), "s"
        if texts is None:
            say(f"{record.where} is skipped: its two responses were the same {ATTEMPTS} times. Raise --temperature")
        else:
            prompt = chat.as_text(record.question, as_prompt=True).strip()
            say(printable(f"\n--- Prompt {number} of {len(records)} ---\n{prompt}"))
            say(printable(f"\n[a] {texts[0].strip()}\n\n[b] {texts[1].strip()}\n"))
            if (answer := _ask()) == "q":
                break
            if answer == "t":
                labels.add_tie(record, texts)
            elif answer != "s":
                best = "ab".index(answer)
                labels.add_pair(record, texts[best], texts[1 - best], flags.against and writers[best][0])
        counts[{"t": "ties", "s": "skipped"}.get(answer, "pairs")] += 1
    print(json.dumps({"out": flags.out, **counts, "left": len(waiting) - counts["pairs"] - counts["ties"]}))


def _two_responses(
    flags: Label, record: Record, writers: list[tuple[str, PaLM, torch.autocast]], generator: torch.Generator
) -> list[str] | None:
    for _ in range(ATTEMPTS):
        texts = []
        for _, palm, autocast in writers:
            with autocast:
                texts.append(flags.respond(palm, [record], generator=generator)[0]["completion"])
        if texts[0].strip() != texts[1].strip():
            return texts
    return None


def _ask() -> str:
    """The end of the input counts as q."""
    while True:
        print(QUESTION, end="", file=sys.stderr, flush=True)
        if (answer := (sys.stdin.readline() or "q").strip().lower()) in ("a", "b", "t", "s", "q"):
            return answer
