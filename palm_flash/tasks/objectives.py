"""The mathematics of alignment, as pure functions of tensors that can be checked against their papers.

Every loss is given for each pair or token, and is to be minimised. The tasks mask and sum it.
Log-probabilities are those of the sampled tokens: `logprobs` under the policy that is being trained, `old` under the
policy that sampled them, and `reference` under the model that tuning started from.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_LOG_RATIO = 10.0  # keeps exp, and its gradient, finite
ROUNDING = 2 * torch.finfo(torch.float32).eps  # rewards that differ by this share of their size are equal


def bradley_terry_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """-log P(chosen wins), where P = sigmoid(its reward - the other's). Ouyang et al. 2022, equation 1."""
    return -F.logsigmoid(chosen - rejected)


def dpo_reward(logprobs: Tensor, reference: Tensor, beta: float) -> Tensor:
    """beta x log(policy / reference) of each response, from its tokens (..., T).

    DPO's loss is `bradley_terry_loss` of two such rewards. Rafailov et al. 2023, equation 7.
    """
    return beta * (logprobs - reference).sum(dim=-1)


def clipped_policy_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """-min(r A, clip(r) A), where r = policy / old. Schulman et al. 2017, equation 7.

    Once a token's probability has moved by `clip` in the direction of its advantage, moving further gains nothing.
    """
    ratio = (logprobs - old).clamp(max=MAX_LOG_RATIO).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def clipped_value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the squared error of a value, which stops falling once the value has moved by `clip` from the old one."""
    near = values.clamp(old - clip, old + clip)
    return torch.maximum((values - returns) ** 2, (near - returns) ** 2) / 2


def generalized_advantages(rewards: Tensor, values: Tensor, taken: Tensor, decay: float) -> Tensor:
    """GAE with no discount, for rows (B, T) whose actions are marked by `taken`. Schulman et al. 2016, equation 16.

    A[t] = sum over k of decay^k x surprise[t + k], where surprise[t] = reward[t] + value[t + 1] - value[t].
    """
    values = values.where(taken, 0)
    sums = (rewards + F.pad(values[:, 1:], (0, 1)) - values).where(taken, 0)
    reach = 1
    while reach < sums.shape[1]:  # each round doubles the tokens that a sum covers
        sums = sums + decay**reach * F.pad(sums[:, reach:], (0, reach))
        reach *= 2
    return sums.where(taken, 0)


def group_advantages(rewards: Tensor, sizes: Tensor | None = None, scaled: bool = True) -> Tensor:
    """(reward - mean) / deviation within each row of `rewards` (groups, responses). Shao et al. 2024, section 4.1.2.

    NaN is a missing reward, and gets 0. So does a group whose rewards differ only by rounding, as 0.1 + 0.6 and 0.7
    do. Where a reward is a sum, `sizes` holds the sum of its terms' absolute values, which decides its rounding.
    Unless `scaled`, nothing is divided, so a group whose rewards are close counts for little (Liu et al. 2025).
    """
    size = (rewards.abs() if sizes is None else sizes).nan_to_num(0.0).amax(dim=1, keepdim=True)
    centred = rewards - rewards.nanmean(dim=1, keepdim=True)
    deviation = centred.square().nanmean(dim=1, keepdim=True).sqrt()
    return (centred / deviation if scaled else centred).where(deviation > ROUNDING * size, 0).nan_to_num(0.0)


def kl_divergence(logits: Tensor, reference_logits: Tensor) -> Tensor:
    """KL(policy, reference) in nats, summed over the whole vocabulary, which is the last dimension.

    On a GPU, PPO and GRPO compute the same with the kernel in `fast/train/kernels/divergence.py`.
    """
    log_p, log_q = logits.log_softmax(dim=-1), reference_logits.log_softmax(dim=-1)
    p = log_p.exp()
    return (p * (log_p - log_q)).where(p > 0, 0).sum(dim=-1)


def kl_penalty(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Half the squared log-ratio. On the policy's own samples, its gradient is that of KL(policy, reference).

    The estimate in the GRPO paper has the gradient of KL(reference, policy), which resists giving up anything that
    the reference would write.
    """
    return (logprobs - reference) ** 2 / 2
