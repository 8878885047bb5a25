"""What PPO and GRPO share. A step is an episode: sample responses, score them, and update on them a few times.

Both raise the likelihood of each sampled token in proportion to its advantage, under the clipped objective of
Schulman et al. 2017. They differ in where the advantage comes from, and in how they stay near the reference.
"""

import json
import statistics
import warnings
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from palm_flash.checkpoint.folder import Saved
from palm_flash.generation.loop import ENDED, up_to_end
from palm_flash.palm import PaLM
from palm_flash.tasks.rl.config import RolloutConfig
from palm_flash.tasks.rl.episode import Observer
from palm_flash.tasks.rl.samples import Samples, TrainerState, as_text
from palm_flash.tasks.rl.scoring import Scorer
from palm_flash.tasks.shared.batches import Row, deal, pad
from palm_flash.tasks.shared.examples import Example
from palm_flash.tasks.shared.policy import actions, make_tunable, reference_of
from palm_flash.tasks.shared.tuning import Dataset
from palm_flash.training import world
from palm_flash.training.machine import check_batch_fits, memory_of
from palm_flash.training.plan import DataSize
from palm_flash.training.task import Batch, Loss, Task

MAX_LOG_RATIO = 10.0  # keeps exp, and its gradient, finite


class Rollouts(Task):
    rounded_shapes = True
    group_size = 1  # responses to each prompt
    size: DataSize

    def __init__(self, palm: PaLM, scorer: Scorer, data: Dataset, config: RolloutConfig) -> None:
        self.model = self.policy = make_tunable(palm, config)
        self.reference, self.scorer, self.data, self.config = reference_of(palm), scorer, data, config
        self.data_name, self.data_hash, self.device = data.name, data.sha256, palm.token_emb.weight.device
        self.sources = scorer.sources()
        if not config.train.dry_run:
            _check_episode_fits(palm, config, self.device)
        self.eos_token = palm.tokenizer.eos_token if palm.tokenizer else None
        prompts, tokens = len(data.train), sum(len(example.prompt) for example in data.train)
        per_pass = prompts * self.group_size / config.rollouts
        self.size = DataSize(prompts, tokens, per_pass, config.rollouts * config.max_new_tokens)
        self.history: list[dict[str, float]] = []  # each episode's rewards, KL a token and response length
        self.observer, self.state = Observer(palm, self.reference, self.critique), TrainerState()
        self._reported, self._unscored = 0, False
        self._latest: list[Row] = []
        self._logged: dict[str, list[float]] = defaultdict(list)  # by the reward functions, since the last report
        self._compared: list[dict[str, Any]] = []

    @abstractmethod
    def advantages(self, episode: Batch, rewards: Tensor, kl_weight: float | Tensor) -> Batch:
        """What `loss` needs beside the episode, for each row. A row without a reward has NaN."""

    def observe(self, rows: list[Row]) -> Batch:
        return self.observer(rows, self.config)

    def critique(self, hidden: Tensor) -> Batch:
        return {}

    def updates(self, step: int, progress: float) -> Iterator[list[Batch]]:
        config, parts = self.config, self.config.train.accumulate
        self.model.eval()  # with dropout, a ratio would not be 1 before the first update
        steps = self.size.steps(config.train) or (round(step / progress) if progress else step + 1)
        self.state = TrainerState(step, steps, step / self.size.steps_per_pass, self.tokens, self.history)
        (examples,) = world.share(self._examples(step))
        samples = self._samples(examples, self.group_size)
        samples.metrics, self._latest = self._logged, samples.rows
        episode, pieces = self.observe(samples.rows), config.minibatches * parts
        table = self.scorer.table(samples)  # the host works on the text while the GPU observes

        counts = torch.stack(((episode["logprobs"] - episode["reference"]).sum(), actions(episode).sum()))
        sums = world.total(torch.cat((counts, self.scorer.sums(table))))
        # The weight follows from this episode alone, so there is no controller for a resume to restore.
        nearness = (sums[0] / sums[1] / config.kl_limit).clamp(0, 2) if config.kl_limit else 0.0
        rewards = F.pad(table[:, -1], (0, len(episode["tokens"]) - len(table)), value=torch.nan)
        batches = deal(episode | self.advantages(episode, rewards, config.kl_weight + nearness**8), pieces)
        kl, tokens, *rewarded = sums.tolist()  # the one wait for the GPU between the rollouts and the updates
        self.tokens += int(tokens)
        self.history.append(self._means(rewarded) | {"kl": kl / tokens, "length": tokens / config.rollouts})
        for _ in range(config.epochs):
            for start in range(0, pieces, parts):
                yield batches[start : start + parts]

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

    def clipped(self, batch: Batch, logprobs: Tensor, entropy: Tensor) -> Loss:
        """The policy's loss. Outside `actions` all log-probabilities are 0, so no padding reaches `exp`."""
        taken, advantages, limit = actions(batch), batch["advantages"], self.config.clip_ratio
        ratio = (logprobs - batch["logprobs"]).clamp(max=MAX_LOG_RATIO).exp()
        gains = torch.minimum(ratio * advantages, ratio.clamp(1 - limit, 1 + limit) * advantages)
        metrics = {"entropy": entropy.sum(), "clip_fraction": ((ratio - 1).abs() > limit).sum()}
        return Loss(-gains.where(taken, 0).sum(), taken.sum(), metrics)

    def report(self) -> dict[str, Any]:
        recent, self._reported = self.history[self._reported :], len(self.history)
        values: dict[str, list[float]] = defaultdict(list)
        for logged in world.gather(lambda: self._logged):
            for name, numbers in logged.items():
                values[f"logged/{name}"] += [number for number in numbers if np.isfinite(number)]
        for line in recent:
            for name, value in line.items():
                values[name].append(value)
        self._logged.clear()
        means = {name: statistics.fmean(numbers) for name, numbers in values.items() if numbers}
        return means | ({"unscored": sum(values["unscored"]) / len(recent)} if "unscored" in means else {})

    def evaluate(self) -> dict[str, Any]:
        return {f"valid_{name}": value for name, value in self._held_out()[0].items()} | self.finish()

    def merit(self, results: dict[str, Any]) -> int | None:
        return self.tokens + ("best_step" not in results) if self.data.valid else None

    def sample(self) -> str | None:
        tokenizer = self.policy.tokenizer
        return "\n".join("".join(as_text(row, tokenizer)) for row in self._latest[:3]) if tokenizer else None

    def finish(self) -> dict[str, Any]:
        """The starting policy's figures on the same prompts."""
        (start, before), (_, after) = self._held_out(at_start=True), self._held_out()
        if tokenizer := self.policy.tokenizer:
            texts = (
                (*as_text(old, tokenizer), as_text(new, tokenizer)[1]) for (old, _), (new, _) in zip(before, after)
            )
            lines = (dict(zip(("prompt", "before", "after"), text)) for text in texts)
            self._compared = [line | extras | line for line, (_, extras) in zip(lines, after)]
        return {f"start_{name}": value for name, value in start.items() if name != "kl"} | self.data.counts

    def files(self) -> dict[str, str]:
        """What the starting and the tuned policy wrote for each held-out prompt."""
        text = "".join(json.dumps(line, default=str) + "\n" for line in self._compared)
        return {"samples.jsonl": text} if text else {}

    def decline(self, first_loss: float, last_loss: float, results: dict[str, Any]) -> str | None:
        start, end = results.get("start_reward"), results.get("valid_reward")
        fell = start is not None and end is not None and end < start
        return f"the held-out reward fell from {start:.4g} to {end:.4g}" if fell else None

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

    def _means(self, sums: list[float]) -> dict[str, float]:
        means = self.scorer.means(sums)
        if "unscored" in means and not self._unscored:
            self._unscored = True
            warnings.warn(
                "every reward gave None for some responses; the log has their share as unscored", stacklevel=1
            )
        return means

    def _held_out(self, at_start: bool = False) -> tuple[dict[str, float], list[tuple[Row, dict[str, Any]]]]:
        """Figures on held-out prompts, from the same random numbers each time; and the rows with their extras."""
        config, valid = self.config, self.data.valid
        if not valid:
            return {}, []
        examples = [valid[i % len(valid)] for i in range(config.eval_samples)]
        generator = torch.Generator().manual_seed(config.train.seed + world.rank())
        kl, tables, rows = torch.zeros(1, device=self.device), [], []
        for start in range(0, len(examples), config.rollouts):
            (share,) = world.share(examples[start : start + config.rollouts])
            samples = self._samples(share, 1, at_start=at_start, generator=generator)
            if not at_start:
                episode = self.observe(samples.rows)
                kl += (episode["logprobs"] - episode["reference"]).sum()
            tables.append(self.scorer.table(samples))
            rows += [row for part in world.gather(samples.noted) for row in part]
        divergence, *rewarded = world.total(torch.cat((kl, self.scorer.sums(torch.cat(tables))))).tolist()
        responses = [tuple(response) for (_, response), _ in rows]
        count, tokens = len(rows), sum(map(len, responses))
        figures = {"kl": divergence / tokens, "length": tokens / count, "distinct": len(set(responses)) / count}
        return self._means(rewarded) | figures, rows


def _check_episode_fits(palm: PaLM, config: RolloutConfig, device: torch.device) -> None:
    """An episode samples all its responses at once. Each token takes at least a key and a value a layer, in 16 bits."""
    rows, length = config.rollouts // world.size(), config.max_new_tokens
    micro_batch = -(-config.train.batch_size // (world.size() * config.train.accumulate))
    advice = "lower --batch-size or --max-new-tokens, or raise --accumulate"
    check_batch_fits(palm.config, device, micro_batch, length, advice)
    if (needed := rows * length * 4 * palm.config.dim_head * palm.config.depth) > memory_of(device):
        raise ValueError(
            f"sampling {rows:,} responses of {length:,} tokens takes at least {needed / 2**30:,.0f} GiB, more than "
            f"{device} has; lower --batch-size, --minibatches or --max-new-tokens"
        )


def centred(values: Tensor, mask: Tensor) -> Tensor:
    """The masked values less their mean over all processes, and 0 elsewhere."""
    values = values if values.is_mps else values.double()  # so that equal values equal their mean
    total, count = world.total(torch.stack((values.where(mask, 0).sum(), mask.sum())))
    return (values - total / count.clamp(min=1)).where(mask, 0)


def standardized(values: Tensor, mask: Tensor) -> Tensor:
    """`centred`, with deviation 1. Equal values give 0."""
    values = centred(values, mask)
    squares, count = world.total(torch.stack((values.square().sum(), mask.sum())))
    return (values / (squares / count.clamp(min=1)).sqrt().clamp(min=1e-12)).float()
