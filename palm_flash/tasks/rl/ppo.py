"""PPO (Schulman et al. 2017) for language models, as in Ziegler et al. 2019.

A response's reward arrives at its last token. A value head on the policy's hidden states predicts it, and a token's
advantage is the surprise after that token. The value head only reads those states, and the KL penalty is a term of the
loss and no part of the reward, so that neither the values' errors nor the penalty's size can disturb the policy.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from palm_flash.layers.config import check_range
from palm_flash.palm import PaLM
from palm_flash.tasks.objectives import clipped_value_loss, generalized_advantages
from palm_flash.tasks.rl.config import RolloutConfig
from palm_flash.tasks.rl.rollout import Rollouts, standardized
from palm_flash.tasks.rl.scoring import Scorer
from palm_flash.tasks.shared.dataset import Dataset
from palm_flash.tasks.shared.policy import actions, response_logprobs
from palm_flash.training.task import Batch, Loss

VALUE_GAIN = 30.0  # a limit makes the learning rate tiny, and the value head starts from nothing


@dataclass(frozen=True, kw_only=True)
class PPOConfig(RolloutConfig):
    """Tune a model towards a reward with PPO. A step is one episode: a batch of rollouts and its updates."""

    gae_lambda: float = 0.95
    """Lambda of generalized advantage estimation. 1 uses the final reward; lower relies more on the value head."""
    value_weight: float = 0.1
    """Weight of the value head's loss beside the policy's loss."""
    value_clip: float = 0.4
    """The value loss is clipped once a value has moved this far in an episode, in standard deviations of the reward."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "value_weight value_clip gae_lambda", 0)
        if self.gae_lambda > 1:
            raise ValueError(f"gae_lambda must be from 0 to 1, not {self.gae_lambda!r}")


class PPO(Rollouts):
    config: PPOConfig

    def __init__(
        self, palm: PaLM, scorer: Scorer, data: Dataset, config: PPOConfig, judge: Scorer | None = None
    ) -> None:
        super().__init__(palm, scorer, data, config, judge)
        self.value_head = nn.utils.skip_init(nn.Linear, palm.config.dim, 1, device=self.device)
        for weight in self.value_head.parameters():
            nn.init.zeros_(weight)  # rewards are centred, so 0 is the right first guess
        self.model = nn.ModuleDict({"policy": palm, "value_head": self.value_head})

    def predict_values(self, hidden: Tensor) -> Batch:
        """The state at a position has not seen the token that is chosen there, so neither has its value."""
        gain = VALUE_GAIN if self.config.limit else 1.0
        with torch.autocast(self.device.type, enabled=False):
            return {"values": gain * self.value_head(hidden.detach().float())[..., 0]}

    def advantages(self, episode: Batch, rewards: Tensor, kl_weight: float | Tensor) -> Batch:
        taken = actions(episode)
        last = taken & ~taken.roll(-1, dims=1)
        scores = standardized(rewards, taken.any(dim=1) & ~rewards.isnan(), episode.get("reward_sizes"))
        advantages = generalized_advantages(last * scores[:, None], episode["values"], taken, self.config.gae_lambda)
        return {
            "advantages": standardized(advantages, taken),
            "returns": advantages + episode["values"],
            "kl_weight": torch.zeros_like(scores[:, None]) + kl_weight,
        }

    def loss(self, batch: Batch) -> Loss:
        config = self.config
        logprobs, entropy, hidden = response_logprobs(self.policy, batch, config.temperature)
        total, terms, metrics = self.clipped(batch, logprobs, entropy)
        values = self.predict_values(hidden)["values"]
        errors = clipped_value_loss(values, batch["values"], batch["returns"], config.value_clip)
        value_loss = errors.where(actions(batch), 0).sum()
        return Loss(total + config.value_weight * value_loss, terms, {**(metrics or {}), "value_loss": value_loss})
