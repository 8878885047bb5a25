"""Direct preference optimisation (Rafailov et al. 2023).

The policy is its own reward model: beta x log(policy / reference), summed over a response, takes the place of the
reward in the Bradley-Terry loss.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from palm_flash.data.records import Record, RecordFile
from palm_flash.layers.config import check_range
from palm_flash.palm import PaLM
from palm_flash.tasks.objectives import dpo_reward
from palm_flash.tasks.reward import bradley_terry, pair_figures
from palm_flash.tasks.shared.accuracy import in_words
from palm_flash.tasks.shared.dataset import Dataset, load_dataset
from palm_flash.tasks.shared.policy import make_tunable, reference_logprobs, reference_of, response_logprobs
from palm_flash.tasks.shared.supervised import Supervised, SupervisedConfig
from palm_flash.tasks.shared.tuning import check_can_stop, open_model
from palm_flash.training.config import TrainConfig
from palm_flash.training.loop import Loop
from palm_flash.training.task import Batch, Loss


@dataclass(frozen=True, kw_only=True)
class DPOConfig(SupervisedConfig):
    """Tune a model to prefer the chosen side of each pair, with no reward model."""

    beta: float = 0.1
    """DPO's beta. A higher value keeps the model closer to the starting model."""
    train: TrainConfig = TrainConfig(steps=500, lr=5e-5)  # noqa: RUF009 - it is frozen

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "beta", 1e-6)


class DPO(Supervised):
    model: PaLM

    def __init__(self, palm: PaLM, data: Dataset, config: DPOConfig) -> None:
        super().__init__(make_tunable(palm, config), data, config)
        self.reference, self.beta = reference_of(palm), config.beta

    def updates(self, step: int, progress: float) -> Iterator[list[Batch]]:
        self.model.eval()  # dropout would be noise in the ratio
        return super().updates(step, progress)

    def rewards(self, batch: Batch) -> Tensor:
        reference = reference_logprobs(self.reference, batch)
        return dpo_reward(response_logprobs(self.model, batch)[0], reference, self.beta)

    def loss(self, batch: Batch) -> Loss:
        return bradley_terry(self.rewards(batch), batch)

    def evaluate(self) -> dict[str, Any]:
        return self.by_source(self.held_out(self.rewards), pair_figures)

    def conclusion(self, results: dict[str, Any]) -> str:
        return f"Held-out {in_words(results)}."


def dpo(config: DPOConfig) -> dict[str, Any]:
    """Run or resume DPO, and return the summary."""
    palm, config = open_model(config)
    return Loop(dpo_task(palm, config), config.train, asdict(config)).run()


def dpo_task(palm: PaLM, config: DPOConfig, records: RecordFile | None = None, valid: RecordFile | None = None) -> DPO:
    data = load_dataset(records or config.data, palm, config, _pair, valid=valid)
    check_can_stop(palm, config)
    return DPO(palm, data, config)


def _pair(record: Record) -> Record:
    if record.rejected is None:
        raise ValueError(
            f"{record.where}: dpo learns from pairs; give 'chosen' and 'rejected', "
            "or name them with --columns chosen=COLUMN rejected=COLUMN"
        )
    return record
