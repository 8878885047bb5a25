"""Rewards for rollouts: reward models, classifiers and functions, and their weighted sum.

A reward gives a number for each row: NaN where it does not apply, and infinity where it failed. Nothing here waits for
the GPU until `means` is given the sums, so an episode reads them together with its other figures.
"""

import inspect
import math
import re
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from palm_flash.data.examples import Row
from palm_flash.data.records import Record
from palm_flash.palm import PaLM
from palm_flash.reward import RewardModel
from palm_flash.runs.folder import trained_length
from palm_flash.tasks.rl.classifier import ClassifierReward, is_classifier, load_classifier
from palm_flash.tasks.rl.functions import FunctionReward
from palm_flash.tasks.rl.model_reward import ModelReward
from palm_flash.tasks.rl.samples import Samples, as_text  # noqa: F401 - it was released here
from palm_flash.tasks.shared.loading import load_for_text, saved_class
from palm_flash.training import user_code

# A string is a reward model's folder, a classifier's folder or Hub id, or MODULE:FUNCTION.
Reward = RewardModel | Callable[..., Any] | str


class Scorer:
    def __init__(
        self, reward: Reward | Sequence[Reward], palm: PaLM, seq_len: int | None = None, name: str = "", *,
        weights: Sequence[float] = (), columns: Collection[str] = (), messages: bool = False,
        model_class: str | None = None, flag: str = "--reward",
    ) -> None:  # fmt: skip
        """`columns` are those of the prompts' records. `model_class` serves a reward model that was saved from one."""
        self.reward, self.name, self.tokenizer, self.device = reward, name, palm.tokenizer, palm.token_emb.weight.device
        given = list(reward) if isinstance(reward, list | tuple) else [reward]
        if not given or "" in given:
            raise ValueError(f"give {flag}: a reward model's folder, a Hugging Face classifier or MODULE:FUNCTION")
        if len(weights) not in (0, len(given)) or not all(map(math.isfinite, weights)):
            raise ValueError(f"give one finite weight for each reward, {len(given)} in all, not {list(weights)}")
        self.weights = torch.tensor(list(weights) or [1] * len(given), dtype=torch.float32, device=self.device)
        self.parts = [open_reward(one, self.device, seq_len, columns, messages, model_class, flag) for one in given]
        for part in self.parts:
            if isinstance(part, ModelReward):
                part.check_reads(palm)
        self._warned: set[str] = set()
        self.is_learned = any(part.is_learned for part in self.parts)
        names = [part.name for part in self.parts]
        self.names = [f"{n}-{names[: i + 1].count(n)}" if names.count(n) > 1 else n for i, n in enumerate(names)]
        if palm.tokenizer is None and (reader := next((part for part in self.parts if part.reads_text), None)):
            raise ValueError(f"the reward {reader.name} reads text, and the model has no tokenizer; give it one")

    def __call__(self, rows: list[Row], records: Sequence[Record] = ()) -> Tensor:
        return self.score(Samples(rows, self.tokenizer, records))

    def score(self, samples: Samples) -> Tensor:
        """The weighted sums (B,) in fp32, NaN where no reward applies."""
        table = self.table(samples)
        self.means(self.sums(table).tolist())
        return table[:, -1]

    def table(self, samples: Samples) -> Tensor:
        """(B, rewards + 1): each reward, then their weighted sum."""
        if not samples.rows:
            return torch.zeros(0, len(self.parts) + 1, device=self.device)
        results = (part(samples) for part in self.parts)
        each = torch.stack([result.to(self.device, non_blocking=result.is_cpu) for result in results], dim=1)
        total = (each * self.weights).nansum(dim=1).masked_fill(each.isnan().all(dim=1), math.nan)
        self._note_cuts(samples)
        return torch.cat((each, total[:, None]), dim=1)

    def _note_cuts(self, samples: Samples) -> None:
        """Log the share of rows that a model could not read whole, and warn of the first."""
        for name, (limit, rows) in samples.cut.items():
            if any(rows) and name not in self._warned:
                self._warned.add(name)
                cause = f"{name} reads only {limit} tokens of a text, so {sum(rows)} of {len(rows)} responses were cut"
                warnings.warn(f"{cause}; lower --max-new-tokens, or use shorter prompts", stacklevel=1)
        if samples.cut:
            samples.metrics["reward_truncated"] += map(any, zip(*(rows for _, rows in samples.cut.values())))

    def sizes(self, table: Tensor) -> Tensor:
        """How large the terms of each row's sum are, which says how much of that sum may be rounding."""
        return (table[:, :-1] * self.weights).abs().nansum(dim=1)

    @staticmethod
    def sums(table: Tensor) -> Tensor:
        """What `means` needs of a table. Those of several tables, or processes, add up."""
        return torch.cat((table.nansum(dim=0), (~table.isnan()).sum(dim=0), table[:, -1].isnan().sum()[None]))

    def means(self, sums: list[float]) -> dict[str, float]:
        """The mean reward, each one's where there are several, and the share of rows that none applied to."""
        *totals, unscored = sums
        totals, counts = totals[: len(totals) // 2], totals[len(totals) // 2 :]
        for name, total in zip([*self.names, "weighted"], totals):
            if not math.isfinite(total):
                raise ValueError(f"the reward {name} is NaN or infinite; give a finite number or None for every row")
        columns = [("reward", -1), *((f"reward/{name}", i) for i, name in enumerate(self.names) if len(self.names) > 1)]
        means = {name: totals[i] / counts[i] for name, i in columns if counts[i]}
        return means | ({"unscored": unscored / (unscored + counts[-1])} if unscored else {})

    def fingerprint(self) -> str:
        """Of the models' weights and the functions' names. A resume must find this and `sources` unchanged."""
        return " ".join(part.fingerprint() or self.name for part in self.parts)

    def sources(self) -> dict[str, str]:
        functions = ((name, part) for name, part in zip(self.names, self.parts) if isinstance(part, FunctionReward))
        return {f"the reward function {part.spec or name}": part.source_hash() for name, part in functions}


def load_scorer(source: str | Sequence[str], palm: PaLM, model_class: str | None = None) -> Scorer:
    return Scorer(source, palm, model_class=model_class)


def is_function(spec: str) -> bool:
    return bool(re.search(r"\.py(:\w*)?$", spec) or (user_code.NAME.fullmatch(spec) and not Path(spec).exists()))


def open_reward(
    reward: Any, device: torch.device, seq_len: int | None = None, columns: Collection[str] = (),
    messages: bool = False, model_class: str | None = None, flag: str = "--reward",
) -> ModelReward | ClassifierReward | FunctionReward:  # fmt: skip
    """One reward in any of its forms. `flag` is the one that named it, for errors."""
    spec = ""
    if isinstance(reward, str | Path):
        spec = str(reward)
        if not is_function(spec):
            if is_classifier(spec):
                return load_classifier(spec, device)
            model, _ = load_for_text(RewardModel, spec, None, device, model_class if saved_class(spec) else None)
            return ModelReward(model, trained_length(spec), Path(spec).resolve().name)
        reward = user_code.find(spec, flag, "function")
    if isinstance(reward, RewardModel):
        return ModelReward(reward, seq_len)
    if transformers := sys.modules.get("transformers"):
        is_theirs = isinstance(reward, nn.Module) and isinstance(
            getattr(reward, "config", 0), transformers.PretrainedConfig
        )
        if is_theirs and "prompt_mask" not in inspect.signature(reward.forward).parameters:
            return ClassifierReward(reward)
        if type(reward).__name__ == "TextClassificationPipeline":
            return ClassifierReward(reward.model, reward.tokenizer)
    if not callable(reward):
        raise ValueError(f"a reward is a RewardModel, a classifier, a function or a name, not {type(reward).__name__}")
    return FunctionReward(reward, device, columns, spec, messages)
