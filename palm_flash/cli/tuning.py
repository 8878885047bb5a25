"""The commands that learn from records, sft, reward, dpo, ppo and grpo, and score, which applies a reward."""

import json
import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from palm_flash.cli.flags import parse, parse_run
from palm_flash.cli.pretrain import print_summary
from palm_flash.data.examples import Example, encode_batch, reward_layout
from palm_flash.data.records import Record, read_file
from palm_flash.data.tokenizer import load_tokenizer
from palm_flash.layers.config import MAX_SIZE, check_range
from palm_flash.reward import RewardModel
from palm_flash.tasks.dpo import DPOConfig, dpo
from palm_flash.tasks.reward import RewardConfig, agreement, likeliest, train_reward
from palm_flash.tasks.rl.classifier import is_classifier
from palm_flash.tasks.rl.grpo import GRPOConfig
from palm_flash.tasks.rl.ppo import PPOConfig
from palm_flash.tasks.rl.prompts import columns_of
from palm_flash.tasks.rl.samples import Samples
from palm_flash.tasks.rl.scoring import is_function, open_reward
from palm_flash.tasks.rl.trainer import rlhf
from palm_flash.tasks.sft import SFTConfig, sft
from palm_flash.tasks.shared.accuracy import in_words, pair_accuracy
from palm_flash.tasks.shared.loading import load_for_text
from palm_flash.tasks.shared.supervised import for_each
from palm_flash.tasks.shared.tuning import default_length, say
from palm_flash.training import precision
from palm_flash.waiting import waiting_for

# The scores (records, sides), further columns to print, and the agreement with the records' own judgements.
Scored = tuple[torch.Tensor, dict[str, list[float]], dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Score:
    """Print each record's reward as a JSON line. For pairs or ratings, also report how well the rewards agree.

    A reward model with a bin for each rating also gives "rating": the one that it finds likeliest, not the file's own.
    """

    model: str
    """A reward model's folder, a Hugging Face classifier or MODULE:FUNCTION."""
    data: str | tuple[str, ...]
    """The records: files, folders, globs or URLs."""
    columns: tuple[str, ...] = ()
    """Map the file's columns to the expected fields, as FIELD=COLUMN. For example: prompt=title response=body."""
    tokenizer: str | None = None
    """Only for a model saved without a tokenizer: bytes, a tokenizer.json, its folder or a Hugging Face Hub id."""
    model_class: str | None = None
    """Your own subclass of PaLM, as MODULE:CLASS."""
    seq_len: int | None = None
    """Records are truncated to this many tokens. Unset: the length that the model was trained at, else 1024."""
    reward_messages: bool = False
    """If --model is a function, give it prompts and completions as lists of messages instead of strings."""
    batch_size: int = 32
    """The number of records that are scored together."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto uses a GPU if there is one."""

    def __post_init__(self) -> None:
        check_range(self, "seq_len", 2, MAX_SIZE, whole=True)
        check_range(self, "batch_size", 1, whole=True)


def run_sft(args: list[str]) -> None:
    print_summary(sft(parse_run(SFTConfig(), args, "sft")))


def run_reward(args: list[str]) -> None:
    print_summary(train_reward(parse_run(RewardConfig(), args, "reward")))


def run_dpo(args: list[str]) -> None:
    print_summary(dpo(parse_run(DPOConfig(), args, "dpo")))


def run_ppo(args: list[str]) -> None:
    print_summary(rlhf(parse_run(PPOConfig(), args, "ppo")))


def run_grpo(args: list[str]) -> None:
    print_summary(rlhf(parse_run(GRPOConfig(), args, "grpo")))


def run_score(args: list[str]) -> None:
    flags = parse(Score, args, "score")
    device, file = precision.pick_device(flags.device), read_file(flags.data, flags.columns)
    records = file.records
    say(file.describe())
    if records[0].response is None:
        raise ValueError(
            f"{records[0].where}: there is only a prompt; give 'text', 'response' or a pair to score, "
            "or name the reply with --columns response=COLUMN"
        )
    sides = ("reward",) if records[0].rejected is None else ("chosen", "rejected")
    is_ours = not is_function(flags.model) and not is_classifier(flags.model)
    autocast = precision.autocast(device, precision.pick_dtype("auto", device))
    with torch.no_grad(), autocast, waiting_for(f"{len(records):,} records to be scored"):
        scores, more, figures = (_by_reward_model if is_ours else _by_other_reward)(flags, records, device)
    for index, (record, row) in enumerate(zip(records, scores.tolist())):
        line = {side: None if math.isnan(value) else value for side, value in zip(sides, row)}
        print(json.dumps({"where": record.where} | line | {name: values[index] for name, values in more.items()}))
    if figures:
        say(in_words(figures))


def _by_reward_model(flags: Score, records: list[Record], device: torch.device) -> Scored:
    model, tokenizer = load_for_text(RewardModel, flags.model, flags.tokenizer, device, flags.model_class)
    seq_len, pairs = flags.seq_len or default_length(flags.model, model), records[0].rejected is not None
    examples = encode_batch(records, tokenizer, seq_len, False, reward_layout(model.metadata))
    predictions = for_each(
        examples, lambda b: model.predict(b["tokens"], b["mask"], b["prompt_mask"]), flags.batch_size, device
    )
    say(f"{len(records)} records, {sum(example.truncated for example in examples)} truncated to {seq_len} tokens")
    scores = torch.stack([model.expected(side) for side in predictions.unbind(dim=1)], dim=1)
    more = {"rating": likeliest(model, predictions[:, 0]).tolist()} if model.binned and not pairs else {}
    return scores, more, agreement(model, predictions, examples) if pairs or records[0].rating is not None else {}


def _by_other_reward(flags: Score, records: list[Record], device: torch.device) -> Scored:
    """A classifier or a function gets each response as it would get a rollout."""
    reward = open_reward(flags.model, device, None, columns_of(records), flags.reward_messages, flag="--model")
    if not reward.reads_text and flags.tokenizer is None:
        say(f"warning: {reward.name} reads token ids, and is given bytes; name the tokenizer with --tokenizer")
    tokenizer, scores, cut = load_tokenizer(flags.tokenizer or "bytes"), [], 0
    asked = [replace(record, response=None, rejected=None, replies=(), follow_up=()) for record in records]
    sides = [(one, text) for one, r in zip(asked, records) for text in (r.response, r.rejected) if text is not None]
    for start in range(0, len(sides), flags.batch_size):
        part = sides[start : start + flags.batch_size]
        rows = [(tokenizer.encode(one.prompt), [*tokenizer.encode(text), tokenizer.eos_token]) for one, text in part]
        samples = Samples(rows, tokenizer, [one for one, _ in part])
        scores.append(reward(samples).cpu())
        cut += sum(sum(each) for _, each in samples.cut.values())
    if (table := torch.cat(scores).view(len(records), -1)).isinf().any():
        raise ValueError(f"the reward {reward.name} is NaN or infinite; give a finite number or None for every row")
    say(f"{len(records)} records, {cut} texts truncated")
    margins = table[:, 0] - table[:, -1]  # a pair counts towards the accuracy only if both sides have a score
    scored = [Example(record, [], [], False) for record, margin in zip(records, margins) if not margin.isnan()]
    return table, {}, pair_accuracy(margins[~margins.isnan()], scored) if table.shape[1] == 2 and scored else {}
