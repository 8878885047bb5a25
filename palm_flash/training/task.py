"""What the loop needs from a task: batches, a summed loss with its count, and an evaluation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from palm_flash.checkpoint.folder import Saved
from palm_flash.distributed.deferred_init import DeferredInit
from palm_flash.training import precision
from palm_flash.training.config import TrainConfig

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class DataSize:
    """The training split, and how fast steps go through it."""

    documents: int  # or records, or prompts
    tokens: int  # in one pass
    steps_per_pass: float
    step_tokens: float  # that a step trains on, over all processes; a mean, or for rollouts the most

    def steps(self, config: TrainConfig) -> int | None:
        """The length of the run, in whichever unit `config` gives it. None for a timed run."""
        if config.tokens is not None:
            return math.ceil(config.tokens / self.step_tokens)
        if config.epochs is not None:
            return max(math.ceil(round(config.epochs * self.steps_per_pass, 6)), 1)
        return config.steps


def weights_device(config: TrainConfig) -> torch.device:
    """Where to build or load the model. A dry run gets the meta device, which holds shapes and no weights."""
    device = precision.pick_device(config.device)
    return torch.device("meta") if config.dry_run else device


class Loss(NamedTuple):
    """Sums, not means: the loop divides once, by the count over all micro-batches and processes."""

    total: Tensor
    terms: Tensor  # how many things were summed
    metrics: dict[str, Tensor] | None = None  # further sums over the same things


class Task(ABC):
    model: nn.Module  # on its device; the parameters that require a gradient are trained
    reference: Any = None  # a frozen model that all processes run alike, so it can be sharded too
    deferred_init: DeferredInit | None = None  # if given, the model is on the meta device until it has been sharded
    data_name: str  # shown beside every figure
    data_hash: str  # a run resumes only on the same data
    sources: Mapping[str, str] = MappingProxyType({})  # the hash of all else that must not change, by its name
    size: DataSize | None = None  # for the plan, and for a length in tokens or epochs
    fixed_shapes = False  # few batch shapes, and a `loss` that never waits for the GPU: it can be a CUDA graph
    rounded_shapes = False  # the same, with the dozens of shapes that `batches.pad` rounds to
    flops_per_token = 0  # for MFU; 0 if unknown
    tokens = 0  # `updates` adds the tokens it hands out, over all processes. The count is resumed
    best_by: str | None = None  # the saved model is the one with the highest such evaluation; None for the latest
    evaluations = 5  # spread evenly over the run, unless `eval_every` is set
    rate_scale = 1.0  # a factor on the scheduled learning rate. A task may change it between steps, and it is resumed

    @abstractmethod
    def updates(self, step: int, progress: float) -> Iterable[list[Batch]]:
        """For each optimizer update of this step, this process's micro-batches. A function of the seed and the step."""

    @abstractmethod
    def loss(self, batch: Batch) -> Loss: ...

    @abstractmethod
    def evaluate(self) -> dict[str, Any]:
        """Held-out figures. Like `sample` and `finish`, it runs in eval mode, without gradients."""

    @abstractmethod
    def saved(self) -> Saved:
        """What goes in the run's model folder."""

    def merit(self, results: dict[str, Any]) -> Any:
        """Ranks evaluations: the model with the highest is the one that is saved. None saves the latest."""
        return None if self.best_by is None else results[self.best_by]

    def plan(self, steps: int | None) -> dict[str, Any]:
        """More for the plan of a run of `steps`, which a timed run does not know."""
        return {}

    def report(self) -> dict[str, Any]:
        """More for the log, about the latest steps."""
        return {}

    def sample(self) -> str | None:
        """Text that shows how the model is doing."""
        return None

    def finish(self) -> dict[str, Any]:
        """Figures that are taken once, at the end."""
        return {}

    def files(self) -> dict[str, str]:
        """Texts about the latest evaluation, by file name. They go in the run folder if that model is the one saved."""
        return {}

    def conclusion(self, results: dict[str, Any]) -> str | None:
        """The last line of the run: what `results`, which describe the saved model, have shown."""
        return None

    def decline(self, first_loss: float, last_loss: float, results: dict[str, Any]) -> str | None:
        """How the run ended worse than it began, if it did. Each loss is of one batch, so a small rise is noise.

        So is any rise that a held-out loss does not share: records are batched by length, and some are harder.
        """
        rose = min(last_loss, results.get("valid_loss", last_loss)) > max(1.5 * first_loss, first_loss + 0.2)
        return f"the loss rose from {first_loss:,.3f} to {last_loss:,.3f}" if rose else None
