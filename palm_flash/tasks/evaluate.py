"""Zero-shot accuracy: the model answers with the text that it finds most likely.

Texts are joined, tokenized and cut as lm-evaluation-harness does it (Gao et al. 2021), so that the scores compare.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from palm_flash.data.examples import Row
from palm_flash.data.questions import Question
from palm_flash.data.terminal import warn
from palm_flash.data.tokenizer import Tokenizer
from palm_flash.palm import PaLM
from palm_flash.tasks.pretrain.batches import to_device
from palm_flash.tasks.shared.accuracy import wilson_interval

MAX_ANSWER = 8192  # tokens, unless seq_len is more


@dataclass(frozen=True)
class Answer:
    """Credit for one question, from 0 to 1. Choices that tie share it."""

    plain: float
    normalised: float  # by each choice's log-probability per character
    logprob: float  # of the right choice


def answer(
    palm: PaLM, tokenizer: Tokenizer, questions: list[Question], seq_len: int, batch_size: int, delimiter: str = " "
) -> list[Answer]:
    """`delimiter` ends each context, so it is not scored. A context too long for `seq_len` loses its start."""
    rows, cut, past, limit = [], 0, 0, max(seq_len, MAX_ANSWER)
    for question in questions:
        own = [_encode(tokenizer, context + delimiter, choice) for context, choice in question.texts]
        shortest, longest = (pick(len(target) for _, target in own) for pick in (min, max))
        if not shortest:
            raise ValueError(f"{question.where}: an answer takes no token of its own; give a --delimiter")
        if longest > limit:
            raise ValueError(f"{question.where}: an answer takes {longest:,} tokens, over {limit:,}; raise --seq-len")
        window = seq_len if longest <= seq_len else seq_len + longest  # an answer is never cut
        past += window > seq_len
        cut += any(len(context) + len(target) > window + 1 for context, target in own)
        rows += [(context[-(window + 1 - len(target)) :], target) for context, target in own]
    if cut:
        warn(f"{cut:,} of {len(questions):,} contexts lost their start to fit {seq_len} tokens (--seq-len)")
    if past:
        warn(f"{past:,} of {len(questions):,} records have an answer over {seq_len} tokens, and ran past --seq-len")
    bare = sum(not (question.texts[0][0] + delimiter).strip() for question in questions)
    if bare and palm.metadata.get("end_token_trained") is False:
        warn(
            f"{bare:,} of {len(questions):,} records start from the end token, which this model never saw in training; "
            "--default-context . starts them as a sentence starts in running text"
        )
    results, answers = iter(_score(palm, rows, batch_size)), []
    for question in questions:
        logprobs, greedy = np.array(list(islice(results, len(question.choices)))).T
        if question.kind == "last_word":
            answers.append(Answer(greedy[0], greedy[0], logprobs[0]))
        else:
            per_character = logprobs / [len(choice) for _, choice in question.texts]
            plain, normalised = (_credit(scores, question.gold) for scores in (logprobs, per_character))
            answers.append(Answer(plain, normalised, logprobs[question.gold]))
    return answers


def summary(questions: list[Question], answers: list[Answer], by: str | None = None) -> dict[str, Any]:
    """Accuracy with its 95% interval and the chance level. `by` is a column whose values each get an accuracy."""
    kind, count = questions[0].kind, len(questions)
    plain, normalised, logprob = np.mean([(a.plain, a.normalised, a.logprob) for a in answers], axis=0).tolist()
    figures: dict[str, Any] = {"task": kind, "records": count, "accuracy": plain}
    figures["interval"] = wilson_interval(plain, count)
    if kind == "choice":
        figures |= {"accuracy_norm": normalised, "interval_norm": wilson_interval(normalised, count)}
    if kind == "last_word":
        figures |= {"perplexity": math.exp(min(-logprob, 700)), "chance": 0.0}
    else:
        figures["chance"] = math.fsum(1 / len(question.choices) for question in questions) / count
    if by is not None:
        groups = defaultdict(list)
        for question, given in zip(questions, answers):
            groups[str(question.row[by])].append(given.plain)
        figures["by"] = {name: float(np.mean(credits)) for name, credits in groups.items()}
    return figures


def _encode(tokenizer: Tokenizer, context: str, continuation: str) -> Row:
    """The two are tokenized together, and space at the joint goes with the continuation, as words are tokenized."""
    start = tokenizer.encode(context.rstrip())
    return [*tokenizer.start, *start] or [tokenizer.eos_token], tokenizer.encode(context + continuation)[len(start) :]


def _credit(scores: np.ndarray, gold: int) -> float:
    best = scores == scores.max()
    return best[gold] / best.sum()


@torch.no_grad()
def _score(palm: PaLM, rows: list[Row], batch_size: int) -> list[list[float]]:
    """For each row, its target's log-probability, and whether greedy decoding would write it."""
    keys = [(tuple(context), tuple(target)) for context, target in rows]  # equal rows run once, and so tie exactly
    order = sorted(set(keys), key=lambda row: (-len(row[0]) - len(row[1]), row))  # like lengths need little padding
    device, results = palm.token_emb.weight.device, []
    for first in tqdm(range(0, len(order), batch_size), "scoring", unit="batch", delay=1, leave=False, disable=None):
        batch = order[first : first + batch_size]
        tokens = np.zeros((len(batch), sum(map(len, batch[0]))), np.int64)  # padding on the right needs no mask
        scored = np.zeros(tokens.shape, bool)
        for row, (context, target) in enumerate(batch):
            tokens[row, : len(context) + len(target)] = context + target
            scored[row, len(context) : len(context) + len(target)] = True
        row_of, place = (to_device(index.copy(), device) for index in scored[:, 1:].nonzero())
        results.append(_score_batch(palm, to_device(tokens, device), row_of, place))
    if not (scores := torch.cat(results).cpu()).isfinite().all():
        raise ValueError("the model has diverged: its log-probabilities are not finite; give an earlier checkpoint")
    found = dict(zip(order, scores.tolist()))
    return [found[key] for key in keys]


def _score_batch(palm: PaLM, tokens: Tensor, row: Tensor, place: Tensor) -> Tensor:
    inputs, targets = tokens[:, :-1].contiguous(), tokens[row, place + 1]
    outputs = palm.outputs()
    logits = outputs.logits(outputs.states(inputs)[row, place])
    logprobs, misses = torch.zeros(2, *inputs.shape, device=tokens.device)
    logprobs[row, place] = logits.float().log_softmax(dim=-1).gather(1, targets[:, None])[:, 0]
    misses[row, place] = (logits.argmax(dim=-1) != targets).float()
    return torch.stack((logprobs.sum(dim=1), (misses.sum(dim=1) == 0).float()), dim=1)
