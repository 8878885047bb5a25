"""What a PPO or GRPO run has shown: its responses to held-out prompts beside the starting model's, and a verdict."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from palm_flash.data.examples import Example, Row
from palm_flash.distributed import world
from palm_flash.tasks import evidence
from palm_flash.tasks.evidence import win_rate_in_words
from palm_flash.tasks.rl import limit
from palm_flash.tasks.rl.config import RolloutConfig
from palm_flash.tasks.rl.samples import Samples, as_text
from palm_flash.tasks.rl.scoring import Scorer
from palm_flash.tasks.shared.dataset import Dataset
from palm_flash.tasks.shared.tuning import say

# (examples, how many responses, whether the starting model writes them) -> this process's batches, each with its KL
Respond = Callable[[Sequence[Example], int, bool], Iterator[tuple[Samples, Tensor]]]


@dataclass(frozen=True)
class Evaluation:
    """One model's responses to the held-out prompts, from all processes."""

    figures: dict[str, float]
    rows: Sequence[Row]
    extras: Sequence[dict[str, Any]]  # what the reward functions noted of each row
    scores: Sequence[float]  # the judge's, or without one the rewards


class Evaluator:
    def __init__(
        self, respond: Respond, data: Dataset, scorer: Scorer, judge: Scorer | None, config: RolloutConfig, samples: int
    ) -> None:
        self.respond, self.data, self.scorer, self.judge = respond, data, scorer, judge
        self.config, self.samples = config, samples
        self.trained_on = {tuple(example.prompt) for example in data.train}
        self.latest: Evaluation | None = None

    def evaluate(self) -> dict[str, Any]:
        if not self.data.valid:
            return {}
        self.latest = tuned = self._held_out(at_start=False)
        if flaw := self._flaw(tuned.figures, self._start.figures):
            say(f"warning: the policy has degenerated: {flaw}")
        return {f"valid_{name}": value for name, value in tuned.figures.items()} | self._against_start(tuned)

    def finish(self, last_episode: Sequence[Row]) -> dict[str, Any]:
        """The starting model's figures. With no held-out prompts, the last episode can still show a collapse."""
        if self.data.valid:
            last = self._against_start(self.latest or self._held_out(at_start=False))["verdict"]
            start = {f"start_{name}": value for name, value in self._start.figures.items() if name != "kl"}
            return start | {"last_verdict": last}
        tuned = evidence.variety(last_episode, self.scorer.tokenizer) if last_episode else self._start_variety
        start = {f"start_{name}": value for name, value in self._start_variety.items()}
        return tuned | start | {"verdict": "degenerate" if self._flaw(tuned, self._start_variety) else "unclear"}

    def forget_start(self) -> None:
        """For when responses are sampled in another way, after which the starting model's no longer compare."""
        for name in ("_start", "_start_variety"):
            vars(self).pop(name, None)

    def files(self) -> dict[str, str]:
        """What the starting and the tuned policy wrote for each held-out prompt."""
        tokenizer, lines = self.scorer.tokenizer, []
        if tokenizer is None or self.latest is None:
            return {}
        for before, after, extras in zip(self._start.rows, self.latest.rows, self.latest.extras):
            prompt, old = as_text(before, tokenizer)
            line = {"prompt": prompt, "before": old, "after": as_text(after, tokenizer)[1]}
            lines.append(json.dumps(line | extras | line, default=str) + "\n")
        return {"samples.jsonl": "".join(lines)}

    def in_words(self, results: dict[str, Any], last_kl: float) -> str:
        """The verdict on the saved policy, whose word it rests on, and anything else that its user must know."""
        prefix = "valid_" if self.data.valid else ""
        names = ("distinct_trigrams", "repetition")
        tuned, start = ({name: results[kind + name] for name in names} for kind in (prefix, "start_"))
        if flaw := self._flaw(tuned, start):
            advice = "Set a lower --kl-limit" if self.config.limit else "Set a --kl-limit"
            other = "" if self.scorer.is_learned else ", or if the right answers do repeat, add --allow-repetition"
            return f"Verdict: degenerate. The policy has collapsed: {flaw}. {advice}{other}."
        kl = results.get("valid_kl", last_kl)
        if self.data.valid:
            words = [f"Verdict: {results['verdict']}, {self._grounds(results)}."]
            words.append(f"Step {results['best_step']} was saved, at a KL of {kl:.3g} nats a token.")
        else:
            words = ["Verdict: unclear. No prompts were held out, so this run cannot show that the model is better."]
        if limit.excess(kl, self.config.limit):
            words.append(f"Its KL of {kl:.3g} is over the limit of {self.config.limit:g}.")
        if results.get("last_verdict") == "degenerate":
            words.append("The policy collapsed after that step.")
        return " ".join(words + [evidence.ALIKE] * evidence.all_alike(tuned, start))

    def _grounds(self, results: dict[str, Any]) -> str:
        if not results["compared_prompts"]:
            return "since every held-out prompt was also trained on, or got no score"
        if self.judge:
            rate = win_rate_in_words(results["win_rate"], results["win_rate_interval"])
            return f"by the judge {self.judge.names[0]}: on held-out prompts, its win rate over the start is {rate}"
        change = f"on held-out prompts it went from {results['start_reward']:.4g} to {results['valid_reward']:.4g}"
        noise = ", which may be chance" * (results["verdict"] == "unclear")
        return f"by the trained-on reward alone: {change}{noise}. --judge or the judge command gives a second opinion"

    def _against_start(self, tuned: Evaluation) -> dict[str, Any]:
        prompts = [tuple(prompt) for prompt, _ in tuned.rows]
        scores = [torch.nan if p in self.trained_on else score for p, score in zip(prompts, tuned.scores)]
        results = evidence.outcomes(prompts, scores, self._start.scores)
        figures: dict[str, Any] = {"compared_prompts": len(results)}
        if self.judge:
            figures["win_rate"], interval = evidence.win_rate(results)
            figures["win_rate_interval"], verdict = interval, evidence.verdict_of(interval)
        else:  # a sign test, since a reward of right or wrong mostly ties; and the mean must agree with it
            verdict = evidence.verdict_of(evidence.win_rate([result for result in results if result != 0.5])[1])
            rose = tuned.figures.get("reward", 0) > self._start.figures.get("reward", 0)
            verdict = verdict if verdict == ("improved" if rose else "worse") else "unclear"
        return figures | {"verdict": "degenerate" if self._flaw(tuned.figures, self._start.figures) else verdict}

    def _flaw(self, tuned: dict[str, float], start: dict[str, float]) -> str | None:
        """Reward functions say what a right answer is, and right answers may well be alike. A learned reward cannot."""
        return evidence.flaw(tuned, start, self.scorer.is_learned, not self.config.allow_repetition)

    @cached_property
    def _start(self) -> Evaluation:
        return self._held_out(at_start=True)

    @cached_property
    def _start_variety(self) -> dict[str, float]:
        batches = self.respond(self.data.train, self.config.rollouts, True)
        ours = [row for samples, _ in batches for row in samples.rows]
        return evidence.variety([row for rows in world.gather(lambda: ours) for row in rows], self.scorer.tokenizer)

    def _held_out(self, at_start: bool) -> Evaluation:
        sums, lines = [], []
        for samples, kl in self.respond(self.data.valid, self.samples, at_start):
            table = self.scorer.table(samples)
            sums.append(torch.cat((kl, self.scorer.sums(table))))
            judged = self.judge.score(samples) if self.judge else table[:, -1]
            ours = list(zip(samples.rows, samples.noted(), judged.tolist()))
            lines += [line for part in world.gather(ours.copy) for line in part]
        divergence, *rewarded = world.total(torch.stack(sums).sum(dim=0)).tolist()
        rows, extras, scores = zip(*lines)
        tokens = sum(len(response) for _, response in rows)
        figures = self.scorer.means(rewarded) | {"kl": divergence / tokens, "length": tokens / len(rows)}
        return Evaluation(figures | evidence.variety(rows, self.scorer.tokenizer), rows, extras, scores)
