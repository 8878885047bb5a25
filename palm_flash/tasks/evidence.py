"""Whether one model's responses are better than another's: win rates, and signs that the text has degenerated.

A reward that training pushed up is no evidence by itself. A policy can raise it by repeating one phrase, so its
responses are also compared with the starting model's for variety, and if possible scored by a judge.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from palm_flash.data.examples import Row
from palm_flash.data.tokenizer import Tokenizer
from palm_flash.tasks.shared.accuracy import wilson_interval

# A policy has degenerated once a share has moved this far. Where responses start alike, as in a narrow task, the share
# of distinct trigrams has no such room to fall, and ruling out the wrong answers is no collapse.
LOST_VARIETY = 0.3
ALIKE = "Its responses are much alike, which is right only if the task's answers are."


def variety(rows: Sequence[Row], tokenizer: Tokenizer | None) -> dict[str, float]:
    """How different the responses are from each other, and how much each repeats itself.

    `distinct` is the share of different responses, and `distinct_trigrams` that of word trigrams over all of them,
    of which a shorter response counts as one. `repetition` is the share of runs of four tokens that already stood
    earlier in the same response.
    """
    responses = [response for _, response in rows]
    words: Sequence[Sequence] = [text.split() for text in tokenizer.decode_batch(responses)] if tokenizer else responses
    trigrams = [trigram for text in words for trigram in _ngrams(text, 3) or [tuple(text)]]
    runs = [_ngrams(response, 4) for response in responses]
    return {
        "distinct": len(set(map(tuple, responses))) / len(responses),
        "distinct_trigrams": len(set(trigrams)) / len(trigrams),
        "repetition": sum(len(each) - len(set(each)) for each in runs) / max(sum(map(len, runs)), 1),
    }


def flaw(
    tuned: dict[str, float], start: dict[str, float], alike_counts: bool, repeats_count: bool = True
) -> str | None:
    """How a model has degenerated, by its `variety` and that of the model that it started as; None if it has not."""
    if repeats_count and tuned["repetition"] > start["repetition"] + LOST_VARIETY:
        return f"its responses repeat themselves (repetition {tuned['repetition']:.0%}, from {start['repetition']:.0%})"
    if alike_counts and all_alike(tuned, start):
        shares = f"{tuned['distinct_trigrams']:.0%} distinct trigrams, from {start['distinct_trigrams']:.0%}"
        return f"its responses are all alike ({shares})"
    return None


def all_alike(tuned: dict[str, float], start: dict[str, float]) -> bool:
    return tuned["distinct_trigrams"] < start["distinct_trigrams"] - LOST_VARIETY


def outcomes(prompts: Iterable[Hashable], scores: Iterable[float], against: Iterable[float]) -> list[float]:
    """For each different prompt, the share of its responses that won. A tie counts half, and NaN is left out.

    Responses to one prompt are not independent trials, so an interval has to count the prompts.
    """
    results = defaultdict(list)
    for prompt, ours, theirs in zip(prompts, scores, against):
        if not math.isnan(ours - theirs):
            results[prompt].append(0.5 if math.isclose(ours, theirs, rel_tol=1e-6) else float(ours > theirs))
    return [statistics.fmean(each) for each in results.values()]


def win_rate(results: Sequence[float]) -> tuple[float, list[float]]:
    """The mean of `outcomes`, and its 95% interval. With none, nothing is known."""
    if not results:
        return 0.5, [0.0, 1.0]
    return statistics.fmean(results), wilson_interval(statistics.fmean(results), len(results))


def verdict_of(interval: Sequence[float]) -> str:
    return "improved" if interval[0] > 0.5 else "worse" if interval[1] < 0.5 else "unclear"


def win_rate_in_words(rate: float, interval: Sequence[float]) -> str:
    return f"{rate:.0%} (95% interval {interval[0]:.0%} to {interval[1]:.0%})"


def _ngrams(items: Sequence[Any], size: int) -> list[tuple]:
    return list(zip(*(items[start:] for start in range(size))))
