"""The settings that PPO and GRPO share."""

import math
from dataclasses import dataclass
from typing import Literal

from palm_flash.layers.config import MAX_SIZE, check_range
from palm_flash.tasks.shared.tuning import TuneConfig
from palm_flash.training.config import TrainConfig


@dataclass(frozen=True, kw_only=True)
class RolloutConfig(TuneConfig):
    prompts: str | tuple[str, ...] = ""
    """A file of prompts: one a line, or records, whose prompt (or else text) is used. Reward functions receive the
    records' other columns."""
    reward: str | tuple[str, ...] = ""
    """One or more of: a reward model's folder, a Hugging Face classifier, or MODULE:FUNCTION for a function
    (prompts, completions, **columns) as in TRL, or (tokens, *, mask, prompt_mask)."""
    reward_weights: tuple[float, ...] = ()
    """One weight for each reward. Unset, the rewards are added with a weight of 1 each."""
    reward_messages: bool = False
    """Give reward functions their prompts and completions as lists of messages, as TRL does for chats."""
    max_new_tokens: int = 64
    """The maximum number of tokens in a sampled response."""
    temperature: float = 1.0
    """The temperature at which responses are sampled."""
    minibatches: int = 4
    """Updates in each pass over an episode. An episode samples --minibatches x --batch-size responses."""
    epochs: int = 2
    """Passes over each episode's responses. This is not the length of the run: --steps sets that."""
    clip_ratio: float = 0.2
    """PPO's epsilon: the ratio of a token's new to its old probability is clipped to 1 plus or minus this."""
    kl_weight: float = 0.05
    """Weight of the KL penalty against the starting model, in standard deviations of the reward per nat."""
    kl_limit: float | Literal["auto", "off"] | None = "auto"
    """How far the policy may move from the starting model, as a KL divergence in nats per token. auto is 0.14 if any
    reward is a reward model or a classifier, and no limit for reward functions alone. off, 0 or None removes it. Under
    a limit, the learning rate is adapted during the run, and --lr is its maximum."""
    judge: str | None = None
    """A second opinion, in any form that --reward takes. It scores the responses to the held-out prompts for the
    verdict, and affects neither the training nor the choice of the saved model."""
    allow_repetition: bool = False
    """Do not report repetitive responses as degenerate. Use it if right answers look like 0000000."""
    eval_samples: int | None = None
    """Responses to held-out prompts that each evaluation samples. Unset: 256, or fewer in a very short run."""
    train: TrainConfig = TrainConfig(steps=200, lr=1e-4, warmup_steps=2, decay_share=0.0, log_every=5)  # noqa: RUF009

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("reward", "reward_weights"):
            if isinstance(getattr(self, name), list):
                object.__setattr__(self, name, tuple(getattr(self, name)))
        check_range(self, "max_new_tokens minibatches epochs eval_samples", 1, MAX_SIZE, whole=True)
        check_range(self, "temperature clip_ratio", 1e-6)
        if self.kl_limit not in ("auto", "off", 0, math.inf):
            check_range(self, "kl_limit", 1e-6)
        check_range(self, "kl_weight", 0)
        if self.rollouts < 2:
            raise ValueError("an episode compares its responses, so it needs two; raise batch_size or minibatches")

    @property
    def rollouts(self) -> int:
        return self.train.batch_size * self.minibatches

    @property
    def micro_batches(self) -> int:
        return self.minibatches * self.train.accumulate

    @property
    def limit(self) -> float | None:
        """`kl_limit` as a number, or None if it is off. The task has by then decided what auto means."""
        return self.kl_limit if isinstance(self.kl_limit, int | float) and 0 < self.kl_limit < math.inf else None
