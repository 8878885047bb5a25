"""Holding a limit on the KL divergence from the starting model, and spending it on reward instead of noise.

A penalty alone cannot hold it. Adam's steps are as large whatever the size of the gradient, so at a high learning rate
their noise carries the policy away however heavy the penalty is. So there are two controls. The penalty grows steeply
near the limit. And the learning rate is steered so that one episode changes the policy by a small share of the room
that is left, as in the trust region of Schulman et al. 2015. `--lr` is then the highest rate that the run may use.
"""

from torch import Tensor

from palm_flash.training.config import TrainConfig

DEFAULT_LIMIT = 0.14  # nats a token, against a learned reward
EPISODE_SHARE = 0.02  # of the room under the limit, by which one episode may change the policy
# The change is measured on responses that were just trained on. SmolLM2-135M moves several times as far on those as on
# others, and in bf16 its rounding alone reads as 0.002 nats a token, which the usual share would take for too fast.
PUBLIC_SHARE = 0.16
LEAST_ROOM = 0.3  # of the limit: a policy that has reached it still trades one change for a better one
FIRST_RATE = 1e-6  # safe for any model; a few episodes raise it to what this one can take
MAX_FACTOR, FIRST_FACTOR = 3.0, 30.0  # by which the rate changes after one episode; and until the policy has moved
TOLERANCE = 1.1  # an evaluation is noisy, so this far past the limit still counts as within it


def penalty_weight(kl: Tensor, limit: float) -> Tensor:
    """What is added to `kl_weight`: 0.004 at half the limit, 1 at the limit, and 256 from twice the limit on."""
    return (kl / limit).clamp(0, 2) ** 8


def first_rate_scale(config: TrainConfig) -> float:
    """The share of the peak learning rate that the first episode takes."""
    peak = max(config.lr, config.muon_lr / 10 if config.optimizer == "muon" else 0)  # Muon's rates are larger
    return FIRST_RATE / max(peak, FIRST_RATE)


def next_rate_scale(scale: float, change: float, kl: float, limit: float, is_public: bool) -> float:
    """The share for the next episode, after one that began at `kl` and moved the policy by `change` nats a token.

    The KL of a small step grows with the square of its size.
    """
    allowed = (PUBLIC_SHARE if is_public else EPISODE_SHARE) * max(limit - kl, LEAST_ROOM * limit)
    factor = (allowed / change) ** 0.5 if change else MAX_FACTOR
    most = FIRST_FACTOR if kl < allowed / 10 else MAX_FACTOR
    return min(scale * min(max(factor, 1 / MAX_FACTOR), most), 1.0)


def excess(kl: float, limit: float | None) -> float:
    """How far an evaluated policy is past the limit, in limits; 0 if it is within it."""
    return max(kl / limit - TOLERANCE, 0.0) if limit else 0.0
