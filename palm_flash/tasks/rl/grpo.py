"""GRPO (Shao et al. 2024): no value head. A response's advantage is its reward against others to the same prompt."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from palm_flash.layers.config import check_range
from palm_flash.palm import PaLM
from palm_flash.tasks.objectives import group_advantages
from palm_flash.tasks.rl.config import RolloutConfig
from palm_flash.tasks.rl.rollout import Rollouts, standardized
from palm_flash.tasks.rl.scoring import Scorer
from palm_flash.tasks.shared.dataset import Dataset
from palm_flash.tasks.shared.policy import response_logprobs
from palm_flash.training.task import Batch, Loss


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(RolloutConfig):
    """Tune a model towards a reward with GRPO. A step is one episode: a batch of rollouts and its updates."""

    group_size: int = 8
    """Responses sampled for each prompt and compared with each other. It must divide --batch-size x --minibatches."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "group_size", 2, whole=True)
        if self.rollouts % self.group_size:
            raise ValueError(f"group_size={self.group_size} must divide batch_size x minibatches, {self.rollouts}")


class GRPO(Rollouts):
    def __init__(
        self, palm: PaLM, scorer: Scorer, data: Dataset, config: GRPOConfig, judge: Scorer | None = None
    ) -> None:
        self.group_size = config.group_size
        super().__init__(palm, scorer, data, config, judge)

    def advantages(self, episode: Batch, rewards: Tensor, kl_weight: float | Tensor) -> Batch:
        groups, sizes = map(self._in_groups, (rewards, episode.get("reward_sizes", rewards.abs())))
        advantages = group_advantages(groups, sizes, scaled=not self.config.limit).flatten()[: len(rewards)]
        if self.config.limit:  # one scale for all groups, or the KL goes to prompts that are already answered well
            advantages = standardized(advantages, ~rewards.isnan())
        return {"advantages": advantages[:, None], "kl_weight": torch.zeros_like(advantages[:, None]) + kl_weight}

    def loss(self, batch: Batch) -> Loss:
        logprobs, entropy, _ = response_logprobs(self.policy, batch, self.config.temperature)
        return self.clipped(batch, logprobs, entropy)

    def _in_groups(self, values: Tensor) -> Tensor:
        return F.pad(values, (0, -len(values) % self.group_size), value=torch.nan).view(-1, self.group_size)
