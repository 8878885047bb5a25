"""The tasks that learn from a fixed file: supervised tuning, reward models and DPO."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from palm_flash.checkpoint.folder import Saved
from palm_flash.checkpoint.pretrained import Pretrained
from palm_flash.data import v1
from palm_flash.data.examples import Example
from palm_flash.data.order import Buckets, Mix, MixedBuckets
from palm_flash.distributed import world
from palm_flash.tasks.pretrain.batches import to_device
from palm_flash.tasks.shared.batches import pad, same_sizes
from palm_flash.tasks.shared.dataset import Dataset
from palm_flash.tasks.shared.tuning import TuneConfig, say
from palm_flash.training.task import Batch, DataSize, Task


@dataclass(frozen=True, kw_only=True)
class SupervisedConfig(TuneConfig):
    data: str | tuple[str, ...] = ""
    """The records to train on: files, folders, globs or URLs."""
    mix: tuple[float, ...] = ()
    """One weight per --data source: its share of each batch. Without --valid, each is evaluated by itself."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mix:
            object.__setattr__(self, "mix", tuple(self.mix))
            Mix(self.data, self.mix)  # which refuses wrong weights


class Supervised(Task):
    rounded_shapes = True
    model: Pretrained
    buckets: Buckets | MixedBuckets
    mix: Mix | None

    def __init__(self, model: Pretrained, data: Dataset, config: TuneConfig) -> None:
        self.model, self.data, self.config, self.train = model, data, config, config.train
        self.data_name, self.data_hash = data.name, data.sha256
        self.device = next(model.parameters()).device
        lengths, size, seed = [example.length for example in data.train], self.train.batch_size, self.train.seed
        self.mix, self.buckets = None, Buckets(lengths, size, seed, config.chat_layout == v1.LAYOUT)
        tokens, step_tokens = _tokens(data.train), _tokens(data.train) / self.buckets.per_pass
        if isinstance(config, SupervisedConfig) and data.sources:
            self.mix = Mix(config.data, config.mix, seed)
            self.buckets = MixedBuckets([[e.length for e in part.train] for part in data.sources], size, self.mix)
            means = (_tokens(part.train) / len(part.train) for part in data.sources)
            step_tokens = size * sum(share * mean for share, mean in zip(self.mix.shares, means))
        elif size > len(lengths):
            say(f"--batch-size {size} is more than the {len(lengths)} examples, so each step takes all")
        self.size = DataSize(data.counts.get("train_records", len(lengths)), tokens, self.buckets.per_pass, step_tokens)
        if known := model.metadata.get("trained_length"):
            model.metadata = {**model.metadata, "trained_length": max(known, *lengths)}

    def updates(self, step: int, progress: float) -> Iterator[list[Batch]]:
        examples = [self.data.train[index] for index in self.buckets[step]]
        self.tokens += _tokens(examples)
        (own,), parts = world.share(examples), self.train.accumulate
        # They are sorted by length, so dealing them in turn gives each micro-batch about as many tokens.
        yield same_sizes([self.batch(own[i::parts]) for i in range(parts)])

    def batch(self, examples: Sequence[Example]) -> Batch:
        return collate(examples, len(self.data.train[0].responses), self.device)

    def held_out(self, measure: Callable[[Batch], Tensor]) -> Tensor:
        size = max(self.train.batch_size // self.train.accumulate, 1)
        return for_each(self.data.valid, measure, size, self.device)

    def by_source(self, values: Tensor, figures: Callable[[Tensor, Sequence[Example]], dict]) -> dict[str, Any]:
        """The `figures` of what `held_out` gave: for all examples, and under --mix for each source, as NAME/SOURCE."""
        results, parts = figures(values, self.data.valid), () if self.config.valid else self.data.sources
        for part, own in zip(parts, values.split([len(part.valid) for part in parts]) if parts else ()):
            each = figures(own, part.valid)
            results |= {f"{name}/{part.name}": value for name, value in each.items() if name.startswith("valid_")}
        return results

    def plan(self, steps: int | None) -> dict[str, Any]:
        sizes = [len(part.train) for part in self.data.sources]
        return {"sources": self.mix.plan(sizes, steps and steps * self.train.batch_size)} if self.mix else {}

    def finish(self) -> dict[str, Any]:
        return dict(self.data.counts)

    def saved(self) -> Saved:
        return self.model.saved()


def collate(examples: Sequence[Example], sides: int, device: torch.device) -> Batch:
    """A pair takes two rows in succession. No examples give one of pure padding, so that every process has a pass."""
    rows = [row for example in examples for row in example.rows] or [([], [])] * sides
    marked = any(example.learned for example in examples)
    learned = [marks for example in examples for marks in example.marks] if marked else None
    return pad(rows, device, learned=learned, pieces=1)


def for_each(
    examples: Sequence[Example], measure: Callable[[Batch], Tensor], size: int, device: torch.device
) -> Tensor:
    """What `measure` gives for each row, as (examples, sides, ...) on the CPU. The processes share out the work."""
    order, sides = sorted(range(len(examples)), key=lambda i: examples[i].length), len(examples[0].responses)
    results = None
    for start in range(0, len(order), size):
        (share,) = world.share(order[start : start + size])
        values = measure(collate([examples[i] for i in share], sides, device)).unflatten(0, (-1, sides))
        results = values.new_zeros(len(examples), *values.shape[1:]) if results is None else results
        results[to_device(np.array(share, np.int64), device)] = values[: len(share)]
    assert results is not None
    return world.total(results).cpu()


def _tokens(examples: Sequence[Example]) -> int:
    return sum(len(prompt) + len(response) for example in examples for prompt, response in example.rows)
