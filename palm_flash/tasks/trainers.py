"""`sft`, `reward` and `dpo` for a model and records that are already in memory, as in a notebook."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, fields, replace
from typing import Any, Generic, TypeVar

import torch

from palm_flash.checkpoint.pretrained import Pretrained
from palm_flash.data.records import from_rows
from palm_flash.data.tokenizer import Tokenizer
from palm_flash.palm import PaLM
from palm_flash.reward import RewardModel
from palm_flash.tasks.dpo import DPOConfig, dpo_task
from palm_flash.tasks.reward import RewardConfig, reward_task
from palm_flash.tasks.sft import SFTConfig, sft_task
from palm_flash.tasks.shared.loading import attach_tokenizer
from palm_flash.tasks.shared.policy import copy_of
from palm_flash.tasks.shared.supervised import Supervised, SupervisedConfig
from palm_flash.tasks.shared.tuning import settled
from palm_flash.training.config import LENGTHS, TrainConfig
from palm_flash.training.loop import Loop
from palm_flash.training.task import weights_device

Model = TypeVar("Model", PaLM, RewardModel)
FOR_FILES = {"model", "model_class", "data", "mix", "quantize", "train"}  # settings that say how to load something


class _Trainer(Generic[Model]):
    model: Model
    config_class: type[SupervisedConfig]
    make_task: Callable[..., Supervised]
    starts_from: tuple[type, ...] = (PaLM,)

    def __init__(
        self,
        *,
        palm: PaLM | RewardModel,
        records: Iterable[Any],
        valid: Iterable[Any] | None = None,
        tokenizer: Tokenizer | str | None = None,
        **options: Any,
    ) -> None:
        """Train a copy of `palm` on its device, and keep it in `model`.

        `records` are dicts with the columns that a file would have, in a list or a `datasets.Dataset`. `valid` are the
        held-out ones; unset, a share of `records` is held out. `options` are the command's flags, such as `steps`,
        `lr`, `lora` and `out`.
        """
        if not isinstance(palm, self.starts_from):
            raise ValueError(f"palm must be a PaLM, not {type(palm).__name__}; see PaLM.from_pretrained")
        config = _config(self.config_class, {"device": str(next(palm.parameters()).device)} | options)
        files = [from_rows(records, config.columns)]
        files += [] if valid is None else [from_rows(valid, config.columns, name="valid")]
        start = copy_of(palm).to(weights_device(config.train))  # type: ignore[arg-type]
        attach_tokenizer(start, tokenizer, "palm")
        config = settled(start, config)
        self.task = type(self).make_task(start, config, *files)
        self.model = self.task.model.eval()  # type: ignore[assignment]
        self.loop = Loop(self.task, config.train, asdict(self.task.config))

    def train(self) -> dict[str, Any]:
        """Train, and return the summary. `model` is then the model that the summary describes."""
        return run_in_memory(self.loop, self.model)


class SFTTrainer(_Trainer[PaLM]):
    """`SFTTrainer(palm=palm, records=[{"prompt": "2 + 2 =", "response": " 4"}, ...], steps=200).train()`"""

    config_class, make_task = SFTConfig, sft_task


class RewardTrainer(_Trainer[RewardModel]):
    """`RewardTrainer(palm=palm, records=[{"text": "Superb.", "rating": 9}, ...]).train()`, or on pairs.

    `palm` may also be a `RewardModel` to go on from.
    """

    config_class, make_task, starts_from = RewardConfig, reward_task, (PaLM, RewardModel)


class DPOTrainer(_Trainer[PaLM]):
    """`DPOTrainer(palm=palm, records=[{"prompt": "It was", "chosen": " fine", "rejected": " dull"}, ...]).train()`"""

    config_class, make_task = DPOConfig, dpo_task


def run_in_memory(loop: Loop, model: Pretrained) -> dict[str, Any]:
    """Run the loop, and leave `model` in eval mode with the weights of its best evaluation, if it ranks them."""
    try:
        summary = loop.run()
    finally:
        model.eval()
    if "best_step" in summary and summary["best_step"] != loop.step:
        if loop.config.out is not None:
            model.load(loop.config.out)
        with torch.no_grad():
            for name, weight in loop.best_weights.items():
                loop.stepper.optimizer.weights[name].copy_(weight)
    return summary


def _config(kind: type[SupervisedConfig], options: dict[str, Any]) -> Any:
    own, shared = ({field.name for field in fields(config)} - FOR_FILES for config in (kind, TrainConfig))
    if unknown := sorted(options.keys() - own - shared):
        raise ValueError(f"there is no option {unknown[0]}; the options are {', '.join(sorted(own | shared))}")
    train = {name: value for name, value in options.items() if name in shared}
    if train.get("out") is not None:
        train["out"] = str(train["out"])
    if train.keys() & set(LENGTHS):  # it replaces the default length, whatever its unit
        train = dict.fromkeys(LENGTHS) | train
    return kind(train=replace(kind.train, **train), **{name: options[name] for name in options.keys() & own})
