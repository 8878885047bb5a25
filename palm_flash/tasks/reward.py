"""Training a reward model: on pairs by the Bradley-Terry loss (Christiano et al. 2017), or on ratings."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from palm_flash.data import v1
from palm_flash.data.examples import Example
from palm_flash.data.records import Record, RecordFile
from palm_flash.data.records.columns import flag
from palm_flash.layers.config import check_range
from palm_flash.palm import PaLM
from palm_flash.reward import RewardModel
from palm_flash.tasks.objectives import bradley_terry_loss
from palm_flash.tasks.pretrain.batches import to_device
from palm_flash.tasks.shared.accuracy import class_accuracy, in_words, pair_accuracy
from palm_flash.tasks.shared.dataset import Dataset, load_dataset
from palm_flash.tasks.shared.loading import saved_header
from palm_flash.tasks.shared.policy import packed_size
from palm_flash.tasks.shared.supervised import Supervised, SupervisedConfig
from palm_flash.tasks.shared.tuning import open_as, resumed_settings, say, seeded
from palm_flash.training.config import TrainConfig
from palm_flash.training.loop import Loop
from palm_flash.training.task import Batch, Loss

MAX_BINS = 11  # ratings of 0 to 10
OPENINGS = (16, 32, 64, 128)  # tokens
OPENING_WEIGHT = 0.5


@dataclass(frozen=True, kw_only=True)
class RewardConfig(SupervisedConfig):
    """Train a reward model on preference pairs or ratings. --model is a PaLM, or a reward model to train further."""

    ratings: Literal["auto", "bins", "regression"] = "auto"
    """Learn ratings as classes (bins) or as a number (regression). auto uses bins for up to 11 different ratings."""
    opening_weight: float | None = None
    """Ratings are also learned from the first 16, 32, 64 and 128 tokens of each text, so that the model can rate a text
    as short as a rollout. This is the weight of that loss beside the whole text's. Unset: 0.5; 0 turns it off."""
    dropout: float = 0.1
    """Dropout on the pooled hidden state, before the reward head. The blocks keep their dropout from pretraining."""
    train: TrainConfig = TrainConfig(steps=500, batch_size=32)  # noqa: RUF009 - it is frozen

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "dropout", 0, 1)
        check_range(self, "opening_weight", 0)
        if self.ratings not in ("auto", "bins", "regression"):
            raise ValueError(f"ratings must be auto, bins or regression, not {self.ratings!r}")


class RewardTraining(Supervised):
    model: RewardModel

    def __init__(self, palm: PaLM | RewardModel, data: Dataset, config: RewardConfig) -> None:
        self.pairs = data.train[0].record.rejected is not None
        with seeded(config.train.seed):
            model = _new_model(palm, data, config) if isinstance(palm, PaLM) else _continued(palm, data, config)
        super().__init__(model, data, config)
        if config.chat_layout != v1.LAYOUT and config.seq_len:  # it scores at the length that it was given
            self.model.metadata = {**self.model.metadata, "trained_length": config.seq_len}
        # Hitting the exact rating is largely luck, so ratings are judged by the score, which RLHF will use.
        self.best_by = "valid_accuracy" if self.pairs else "valid_r2"
        # With no prompts in the data the two role embeddings stay zero, so a rollout's prompt will count as text.
        self.has_prompts = any(example.prompt for example in data.train) or _knows_prompts(palm)
        # Only in a causal model are the first tokens' states those of a text that ends there.
        self.opening_weight = (config.opening_weight or 0.0) * model.palm.config.causal

    def batch(self, examples: Sequence[Example]) -> Batch:
        batch = super().batch(examples)
        batch.pop("learned", None)  # no token is predicted, and each size of this would need a graph
        if self.pairs:
            return batch
        ratings, bins = [example.record.rating or 0.0 for example in examples], self.model.bin_values
        labels = np.array([bins.index(r) for r in ratings] or [0]) if bins else np.array(ratings or [0], np.float32)
        return batch | {"labels": to_device(labels, self.device)}

    def predict(self, batch: Batch, openings: Sequence[int] = ()) -> Tensor:
        prompt_mask, size = batch["prompt_mask"] if self.has_prompts else None, packed_size(self.model.palm, batch)
        return self.model.predict(batch["tokens"], batch["mask"], prompt_mask, packed=size, openings=openings)

    def loss(self, batch: Batch) -> Loss:
        if self.pairs:
            return bradley_terry(self.model.expected(self.predict(batch)) / self.model.scale, batch)
        if weight := self.opening_weight:
            whole, *openings = (self._errors(each, batch["labels"]) for each in self.predict(batch, OPENINGS))
            losses = (whole + weight * sum(openings) / len(openings)) / (1 + weight)
        else:
            losses = self._errors(self.predict(batch), batch["labels"])
        real = batch["mask"][:, 0]
        return Loss(losses.where(real, 0).sum(), real.sum())

    def _errors(self, predictions: Tensor, labels: Tensor) -> Tensor:
        if self.model.binned:
            return F.cross_entropy(predictions, labels, reduction="none")
        return ((predictions - labels) / self.model.scale) ** 2

    def evaluate(self) -> dict[str, Any]:
        return self.by_source(self.held_out(self.predict), partial(agreement, self.model))

    def finish(self) -> dict[str, Any]:
        return super().finish() | {"last_accuracy": self.evaluate()["valid_accuracy"]}

    def conclusion(self, results: dict[str, Any]) -> str:
        return (
            f"Held-out {in_words(results)}. Step {results['best_step']} was kept, for the best {self.best_by} on these "
            f"same records, which flatters it; the last step's accuracy is {results['last_accuracy']:.1%}."
        )


def bradley_terry(rewards: Tensor, batch: Batch) -> Loss:
    """The summed loss of a batch in which each chosen side is followed by its rejected one."""
    chosen, rejected, real = rewards[::2], rewards[1::2], batch["mask"][::2, 0]
    hits = (((chosen - rejected).sign() + 1) / 2).where(real, 0).sum()
    return Loss(bradley_terry_loss(chosen, rejected).where(real, 0).sum(), real.sum(), {"accuracy": hits})


def pair_figures(rewards: Tensor, examples: Sequence[Example]) -> dict[str, Any]:
    """The loss and accuracy of rewards (pairs, 2), of which the chosen side's stands first."""
    chosen, rejected = rewards.unbind(dim=1)
    loss = bradley_terry_loss(chosen, rejected).mean().item()
    return {"valid_loss": loss} | pair_accuracy(chosen - rejected, examples)


def agreement(model: RewardModel, predictions: Tensor, examples: Sequence[Example]) -> dict[str, Any]:
    """How well predictions (examples, sides, ...) match the judgements in the records."""
    if examples[0].record.rejected is not None:
        rewards = torch.stack([model.expected(side) for side in predictions.unbind(dim=1)], dim=1)
        return pair_figures(rewards / model.scale, examples)
    ratings = torch.tensor([example.record.rating for example in examples], dtype=torch.float64)
    scores = model.expected(predictions[:, 0])
    error, variance = ((scores - ratings) ** 2).mean().item(), ratings.var(correction=0).item()
    figures = {"valid_rmse": error**0.5, "valid_r2": 1 - error / (variance or 1.0)}
    if model.binned:
        return figures | class_accuracy(likeliest(model, predictions[:, 0]), ratings, "commonest rating")
    return figures | class_accuracy(scores > model.offset, ratings > model.offset, "commoner side of the mean")


def likeliest(model: RewardModel, logits: Tensor) -> Tensor:
    return torch.tensor(model.bin_values or range(model.num_binned_output), dtype=torch.float64)[logits.argmax(dim=1)]


def train_reward(config: RewardConfig) -> dict[str, Any]:
    """Train or resume a reward model, and return the summary."""
    goes_on = config.model and saved_header(config.model).get("kind") == "reward"
    start, config = open_as(RewardModel, config) if goes_on else open_as(PaLM, config)
    task = reward_task(start, config)
    del start  # the reward model has its own copy
    return Loop(task, config.train, asdict(task.config)).run()


def reward_task(
    start: PaLM | RewardModel, config: RewardConfig, records: RecordFile | None = None, valid: RecordFile | None = None
) -> RewardTraining:
    if config.opening_weight is None:
        stored = resumed_settings(config)
        config = replace(config, opening_weight=stored.get("opening_weight", 0.0) if stored else OPENING_WEIGHT)
    data = load_dataset(records or config.data, start, config, _judged, predicted=False, valid=valid)
    ratings = ([e.record.rating for e in part.train if e.record.rating is not None] for part in data.sources)
    if len(scales := {f"{min(each):g} to {max(each):g}" for each in ratings if each}) > 1:
        say(f"warning: the sources' ratings run from {' and from '.join(sorted(scales))}, and are learned as one scale")
    return RewardTraining(start, data, config)


def _new_model(palm: PaLM, data: Dataset, config: RewardConfig) -> RewardModel:
    options: dict[str, Any] = {"dropout": config.dropout, "use_lora": config.lora, "lora_r": config.lora_r}
    ratings = [example.record.rating for example in data.train if example.record.rating is not None]
    if not ratings:
        return RewardModel(palm, **options)
    values = sorted(set(ratings))
    if len(values) < 2:
        raise ValueError(f"every rating to train on in {data.name} is {values[0]:g}; give at least two different ones")
    if config.ratings == "bins" or (config.ratings == "auto" and len(values) <= MAX_BINS):
        return RewardModel(palm, num_binned_output=len(values), bin_values=values, **options)
    model = RewardModel(palm, **options)
    model.offset, model.scale = statistics.fmean(ratings), statistics.pstdev(ratings)
    return model


def _continued(old: RewardModel, data: Dataset, config: RewardConfig) -> RewardModel:
    """A copy that scores as `old` does, with its adapters merged. It keeps its bins, or its scale of ratings."""
    ratings = [example.record.rating for example in data.train if example.record.rating is not None]
    bins = (old.bin_values or list(range(old.num_binned_output))) if old.binned else None
    if config.ratings not in ("auto", kind := "bins" if bins else "regression"):
        raise ValueError(f"the reward model to go on from has --ratings {kind}; leave out --ratings")
    if bins and (new := set(ratings) - set(bins)):
        raise ValueError(
            f"{data.name} has the rating {min(new):g}, and the reward model to go on from knows only "
            f"{', '.join(f'{value:g}' for value in bins)}; use those, or start from the language model"
        )
    model = RewardModel(old.palm, config.dropout, old.num_binned_output, config.lora, config.lora_r, bins)
    model.load_state_dict({name: t for name, t in old.state_dict().items() if not name.startswith("palm.")}, False)
    model.offset, model.scale, model.metadata, model.tokenizer = old.offset, old.scale, old.metadata, old.tokenizer
    if ratings and not bins and (old.offset, old.scale) == (0, 1):  # pairs taught it an order, and no scale
        model.offset, model.scale = statistics.fmean(ratings), statistics.pstdev(ratings) or 1.0
    return model


def _knows_prompts(start: PaLM | RewardModel) -> bool:
    return isinstance(start, RewardModel) and not start.prompt_embed.is_meta and bool(start.prompt_embed.any())


def _judged(record: Record) -> Record:
    if record.rejected is None and record.rating is None:
        numbers = [name for name, value in record.columns.items() if str(value).replace(".", "").isdigit()]
        raise ValueError(
            f"{record.where}: there is no judgement to learn; give a number as 'rating', or 'chosen' and 'rejected', "
            f"or name the column, as in --columns {flag('rating', numbers[-1] if numbers else 'COLUMN')}"
        )
    return record
