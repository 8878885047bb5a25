"""What PPO and GRPO share. A step is an episode: sample responses, score them, and update on them a few times.

Both raise the likelihood of each sampled token in proportion to its advantage, under the clipped objective of
Schulman et al. 2017, and both pay a penalty for leaving the reference. They differ in where the advantage comes from.
The formulas are in `tasks/objectives.py`.
"""

import statistics
import warnings
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from palm_flash.checkpoint.folder import Saved
from palm_flash.data.examples import Example, Row
from palm_flash.distributed import world
from palm_flash.generation.loop import ENDED, up_to_end
from palm_flash.palm import PaLM
from palm_flash.tasks.objectives import ROUNDING, clipped_policy_loss, kl_penalty
from palm_flash.tasks.rl import limit
from palm_flash.tasks.rl.config import RolloutConfig
from palm_flash.tasks.rl.episode import Replayed, compare
from palm_flash.tasks.rl.samples import Samples, TrainerState, as_text
from palm_flash.tasks.rl.scoring import Scorer
from palm_flash.tasks.rl.verdict import Evaluator
from palm_flash.tasks.shared.batches import pad, split_rows
from palm_flash.tasks.shared.dataset import Dataset
from palm_flash.tasks.shared.policy import actions, make_tunable, reference_of, response_logprobs
from palm_flash.training.machine import check_batch_fits, memory_of
from palm_flash.training.task import Batch, DataSize, Loss, Task

EVALUATION_SHARE = 0.25  # of a run's rollouts, which its evaluations may sample again
FEWEST_EVAL_SAMPLES, MOST_EVAL_SAMPLES = 64, 256


class Rollouts(Task):
    rounded_shapes = True
    group_size = 1  # responses to each prompt
    size: DataSize

    def __init__(
        self, palm: PaLM, scorer: Scorer, data: Dataset, config: RolloutConfig, judge: Scorer | None = None
    ) -> None:
        if config.kl_limit == "auto":
            config = replace(config, kl_limit=limit.DEFAULT_LIMIT if scorer.is_learned else None)
        self.model = self.policy = make_tunable(palm, config)
        self.reference, self.scorer, self.data, self.config = reference_of(palm), scorer, data, config
        self.data_name, self.data_hash, self.device = data.name, data.sha256, palm.token_emb.weight.device
        self.sources = scorer.sources()
        if not config.train.dry_run:
            _check_episode_fits(palm, config, self.device)
        self.eos_token: int | list[int] | None = palm.tokenizer.stop_tokens if palm.tokenizer else None
        prompts, tokens = len(data.train), sum(len(example.prompt) for example in data.train)
        per_pass = prompts * self.group_size / config.rollouts
        self.size = DataSize(prompts, tokens, per_pass, config.rollouts * config.max_new_tokens)
        self.rate_scale = limit.first_rate_scale(config.train) if config.limit else 1.0
        self.history: list[dict[str, float]] = []  # each episode's rewards, KL a token and response length
        samples = config.eval_samples or int(min(max(self._eval_budget(), FEWEST_EVAL_SAMPLES), MOST_EVAL_SAMPLES))
        self.state, self.evaluator = TrainerState(), Evaluator(self._respond, data, scorer, judge, config, samples)
        self._before_updates = Replayed(self._observe, palm, self.reference)
        self._after_updates = Replayed(self._change, palm)
        self._reported, self._unscored = 0, False
        self._latest: list[Row] = []
        self._logged: dict[str, list[float]] = defaultdict(list)  # by the rewards, since the last report

    @abstractmethod
    def advantages(self, episode: Batch, rewards: Tensor, kl_weight: float | Tensor) -> Batch:
        """What `loss` needs beside the episode, for each row. A row without a reward has NaN."""

    def predict_values(self, hidden: Tensor) -> Batch:
        """What a value head makes of the policy's hidden states, if there is one."""
        return {}

    def updates(self, step: int, progress: float) -> Iterator[list[Batch]]:
        config = self.config
        self.model.eval()  # with dropout, a ratio would not be 1 before the first update
        steps = self.size.steps(config.train) or (round(step / progress) if progress else step + 1)
        self.state = TrainerState(step, steps, step / self.size.steps_per_pass, self.tokens, self.history)
        (examples,) = world.share(self._examples(step))
        samples = self._samples(examples, self.group_size)
        samples.metrics, self._latest = self._logged, samples.rows
        episode = self.observe(samples.rows)
        table = self.scorer.table(samples)  # the host works on the text while the GPU observes
        table = F.pad(table, (0, 0, 0, len(episode["tokens"]) - len(table)), value=torch.nan)

        counts = torch.stack((episode["kl"].sum(), actions(episode).sum()))
        sums = world.total(torch.cat((counts, self.scorer.sums(table[: len(samples.rows)]))))
        weight = config.kl_weight + (limit.penalty_weight(sums[0] / sums[1], config.limit) if config.limit else 0.0)
        episode |= {"reward_sizes": self.scorer.sizes(table)}
        episode |= self.advantages(episode, table[:, -1], weight)
        batches = split_rows(episode, config.micro_batches)
        kl, tokens, *rewarded = sums.tolist()  # the one wait for the GPU between the rollouts and the updates
        self.tokens += int(tokens)
        self.history.append(self._means(rewarded) | {"kl": kl / tokens, "length": tokens / config.rollouts})

        # Row i is in minibatch i % minibatches, however many micro-batches each of those is split into.
        minibatches = [batches[first :: config.minibatches] for first in range(config.minibatches)]
        yield from minibatches * config.epochs
        if config.limit:
            self._steer_rate(minibatches[0], episode["advantages"], config.train.schedule(step, progress), config.limit)

    def roll_out(
        self, prompts: Sequence[list[int]], samples: int = 1, at_start: bool = False, **options: Any
    ) -> list[Row]:
        """Responses to each prompt, with their end tokens. Nothing filters them: the ratios assume the whole policy."""
        batch = pad([(prompt, []) for prompt in prompts or [[0]]], torch.device("cpu"), multiple=1)
        config, eos_token = self.config, options.pop("eos_token", self.eos_token)
        options = {"max_new_tokens": config.max_new_tokens, "temperature": config.temperature, **options}
        options["pad_value"] = ENDED
        palm = self.reference if at_start else self.policy
        new = palm.generate(
            prompt=batch["tokens"],
            mask=None if batch["mask"].all() else batch["mask"],
            num_samples=samples,
            disable_lora=at_start,
            eos_token=eos_token if world.size() == 1 else None,  # processes must make equally many passes
            **options,
        ).cpu()
        responses = zip(new.tolist(), (up_to_end(new, eos_token) & (new != ENDED)).sum(dim=1).tolist())
        return [(p, ids[:n]) for p, (ids, n) in zip((p for p in prompts for _ in range(samples)), responses)]

    def observe(self, rows: list[Row]) -> Batch:
        """The rows as a batch, with what the policy and the reference make of them before any update."""
        episode = self._padded(rows)
        return episode | self._before_updates(episode, self.config)

    def clipped(self, batch: Batch, logprobs: Tensor, entropy: Tensor) -> Loss:
        """The policy's loss with its KL penalty. Outside `actions` all log-probabilities are 0."""
        taken, clip = actions(batch), self.config.clip_ratio
        losses = clipped_policy_loss(logprobs, batch["logprobs"], batch["advantages"], clip)
        losses = losses + batch["kl_weight"] * kl_penalty(logprobs, batch["reference"])
        is_clipped = (logprobs - batch["logprobs"]).expm1().abs() > clip
        metrics = {"entropy": entropy.sum(), "clip_fraction": is_clipped.sum()}
        return Loss(losses.where(taken, 0).sum(), taken.sum(), metrics)

    def report(self) -> dict[str, Any]:
        recent, self._reported = self.history[self._reported :], len(self.history)
        values: dict[str, list[float]] = defaultdict(list)
        for logged in world.gather(lambda: self._logged):
            for name, numbers in logged.items():
                values[name] += [number for number in numbers if np.isfinite(number)]
        for line in recent:
            for name, value in line.items():
                values[name].append(value)
        self._logged.clear()
        means = {name: statistics.fmean(numbers) for name, numbers in values.items() if numbers}
        return means | ({"unscored": sum(values["unscored"]) / len(recent)} if "unscored" in means else {})

    @property
    def evaluations(self) -> int:  # type: ignore[override]
        """Five, or fewer in a run so short that they would take most of its time."""
        return int(min(max(self._eval_budget() // self.evaluator.samples, 1), 5))

    def evaluate(self) -> dict[str, Any]:
        return self.evaluator.evaluate()

    def merit(self, results: dict[str, Any]) -> tuple[float, bool, float] | None:
        """Within the limit first, then sound, then the highest reward. The judge has no say."""
        if not results:
            return None
        excess = limit.excess(results["valid_kl"], self.config.limit)
        return -excess, results["verdict"] != "degenerate", results.get("valid_reward", -np.inf)

    def sample(self) -> str | None:
        tokenizer = self.policy.tokenizer
        return "\n".join("".join(as_text(row, tokenizer)) for row in self._latest[:3]) if tokenizer else None

    def finish(self) -> dict[str, Any]:
        latest = [row for rows in world.gather(lambda: self._latest) for row in rows]
        return self.evaluator.finish(latest) | self.data.counts

    def files(self) -> dict[str, str]:
        return self.evaluator.files()

    def decline(self, first_loss: float, last_loss: float, results: dict[str, Any]) -> str | None:
        start, end = results.get("start_reward"), results.get("valid_reward")
        fell = start is not None and end is not None and end < start
        return f"the held-out reward fell from {start:.4g} to {end:.4g}" if fell else None

    def conclusion(self, results: dict[str, Any]) -> str:
        return self.evaluator.in_words(results, self.history[-1]["kl"] if self.history else 0.0)

    def saved(self) -> Saved:
        return self.policy.saved()

    def _examples(self, step: int) -> list[Example]:
        examples, count = self.data.train, self.config.rollouts // self.group_size
        random = np.random.default_rng([self.config.train.seed, step])
        return [examples[i] for i in random.choice(len(examples), count, replace=count > len(examples))]

    def _samples(self, examples: Sequence[Example], count: int, **options: Any) -> Samples:
        rows = self.roll_out([example.prompt for example in examples], count, **options)
        records = [example.record for example in examples if example.record.where for _ in range(count)]
        return Samples(rows, self.scorer.tokenizer, records, self.state)

    def _padded(self, rows: list[Row]) -> Batch:
        pieces = self.config.micro_batches
        return pad(rows + [([], [])] * (-len(rows) % pieces if rows else pieces), self.device, pieces=pieces)

    def _observe(self, episode: Batch, exact: bool = False) -> Batch:
        """In the micro-batches that will train: others would round differently, and a ratio would not start at 1."""
        parts = []
        for batch in split_rows(episode, self.config.micro_batches):
            figures, hidden = compare(self.policy, self.reference, batch, self.config, exact or bool(self.config.limit))
            parts.append(figures | self.predict_values(hidden))
        return {name: torch.stack([part[name] for part in parts], dim=1).flatten(0, 1) for name in parts[0]}

    def _change(self, batch: Batch) -> Batch:
        logprobs = response_logprobs(self.policy, batch, self.config.temperature)[0]
        return {"sums": torch.stack((kl_penalty(logprobs, batch["logprobs"]).sum(), actions(batch).sum()))}

    def _steer_rate(self, minibatch: list[Batch], advantages: Tensor, scheduled: float, kl_limit: float) -> None:
        """Measure how far this episode's updates moved the policy, and set the next episode's learning rate by it."""
        sums = torch.stack([self._after_updates(batch, self.config)["sums"] for batch in minibatch]).sum(dim=0)
        change, tokens, signal = world.total(torch.cat((sums, advantages.abs().sum()[None]))).tolist()
        self.history[-1]["episode_kl"] = change = change / max(tokens, 1)
        # An episode with nothing to learn moves little at any rate. Nor are warm-up and decay to be made up for.
        if signal and scheduled:
            kl, is_public = self.history[-1]["kl"], "base" in self.policy.metadata
            self.rate_scale = limit.next_rate_scale(self.rate_scale, change / scheduled**2, kl, kl_limit, is_public)

    def _means(self, sums: list[float]) -> dict[str, float]:
        means = self.scorer.means(sums)
        if "unscored" in means and not self._unscored:
            self._unscored = True
            warnings.warn(
                "every reward gave None for some responses; their share is logged as 'unscored'", stacklevel=1
            )
        return means

    def _eval_budget(self) -> float:
        return EVALUATION_SHARE * self.config.rollouts * (self.size.steps(self.config.train) or 2**31)

    def _respond(self, examples: Sequence[Example], count: int, at_start: bool) -> Iterator[tuple[Samples, Tensor]]:
        """Batches of responses for an evaluation, from the same random numbers each time, and each batch's KL."""
        config, kl = self.config, torch.zeros(1, device=self.device)
        examples = [examples[i % len(examples)] for i in range(count)]
        generator = torch.Generator().manual_seed(config.train.seed + world.rank())
        for start in range(0, len(examples), config.rollouts):
            (share,) = world.share(examples[start : start + config.rollouts])
            samples = self._samples(share, 1, at_start=at_start, generator=generator)
            yield samples, kl if at_start else self._observe(self._padded(samples.rows), exact=True)["kl"].sum()[None]


def _check_episode_fits(palm: PaLM, config: RolloutConfig, device: torch.device) -> None:
    """An episode samples all its responses at once. Each token takes at least a key and a value a layer, in 16 bits."""
    rows, length = config.rollouts // world.size(), config.max_new_tokens
    micro_batch = -(-config.train.batch_size // (world.size() * config.train.accumulate))
    advice = "lower --batch-size or --max-new-tokens, or raise --accumulate"
    check_batch_fits(palm.config, device, micro_batch, length, advice)
    if (needed := rows * length * 4 * palm.config.kv_width * palm.config.depth) > memory_of(device):
        raise ValueError(
            f"sampling {rows:,} responses of {length:,} tokens takes at least {needed / 2**30:,.0f} GiB, more than "
            f"{device} has; lower --batch-size, --minibatches or --max-new-tokens"
        )


def centred(values: Tensor, mask: Tensor) -> Tensor:
    """The masked values less their mean over all processes, and 0 elsewhere."""
    values = values if values.is_mps else values.double()  # so that equal values equal their mean
    total, count = world.total(torch.stack((values.where(mask, 0).sum(), mask.sum())))
    return (values - total / count.clamp(min=1)).where(mask, 0)


def standardized(values: Tensor, mask: Tensor, sizes: Tensor | None = None) -> Tensor:
    """`centred`, with deviation 1. Values that differ only by rounding give 0, as in `group_advantages`."""
    sizes, values = (values.abs() if sizes is None else sizes).where(mask, 0), centred(values, mask)
    squares, size, count = world.total(torch.stack((values.square().sum(), sizes.sum(), mask.sum())))
    deviation = (squares / count.clamp(min=1)).sqrt()
    return (values / deviation).where(deviation > ROUNDING * size / count.clamp(min=1), 0).float()
