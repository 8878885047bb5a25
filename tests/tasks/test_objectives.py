"""Each formula against a small case that is worked by hand."""

from math import e, log

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from palm_flash.tasks import objectives


def test_bradley_terry_is_the_negative_log_of_the_chosen_sides_chance():
    losses = objectives.bradley_terry_loss(tensor([log(3), 5.0, 0.0]), tensor([0.0, 5.0, log(3)]))
    assert_close(losses, -tensor([3 / 4, 1 / 2, 1 / 4]).log())


@pytest.mark.parametrize(("beta", "chance"), [(1.0, 16 / 17), (0.5, 4 / 5)])
def test_dpo_compares_beta_times_the_log_ratios(beta, chance):
    policy, reference = tensor([[0.5, 0.8], [0.1, 0.25]]).log(), tensor([[0.25, 0.4], [0.2, 0.5]]).log()
    chosen, rejected = objectives.dpo_reward(policy, reference, beta)  # 4 times as likely, and a quarter
    assert_close(objectives.bradley_terry_loss(chosen, rejected), -tensor(chance).log())


def test_the_clip_removes_a_gain_and_never_a_loss():
    logprobs = tensor([1.1, 1.5, 0.5, 1.5, 0.5]).log().requires_grad_()
    losses = objectives.clipped_policy_loss(logprobs, torch.zeros(5), tensor([2.0, 2, 2, -2, -2]), clip=0.2)
    losses.sum().backward()
    assert_close(losses, tensor([-2.2, -2.4, -1.0, 3.0, 1.6]))
    assert_close(logprobs.grad, tensor([-2.2, 0, -1.0, 3.0, 0]))


def test_a_value_is_pulled_towards_its_return_until_it_has_moved_by_the_clip():
    values = tensor([0.2, 0.9, -1.0], requires_grad=True)
    losses = objectives.clipped_value_loss(values, torch.zeros(3), torch.ones(3), clip=0.4)
    losses.sum().backward()
    assert_close(losses, tensor([0.32, 0.18, 2.0]))
    assert_close(values.grad, tensor([-0.8, 0, -2.0]))


def test_gae_sums_later_surprises_with_a_decay():
    rewards, values = tensor([[7.0, 0, 0, 1, 7]]), tensor([[7.0, 0.5, 0.25, 0.75, 7]])
    taken = tensor([[False, True, True, True, False]])  # the surprises are -0.25, 0.5 and 0.25
    assert_close(objectives.generalized_advantages(rewards, values, taken, 0.5), tensor([[0, 0.0625, 0.625, 0.25, 0]]))
    assert_close(objectives.generalized_advantages(rewards, values, taken, 1.0), tensor([[0, 0.5, 0.75, 0.25, 0]]))


def test_a_groups_advantages_have_mean_0_and_deviation_1():
    advantages = objectives.group_advantages(tensor([[0.0, 0, 0, 4], [5, torch.nan, 7, torch.nan]]))
    assert_close(advantages, tensor([[-(3**-0.5)] * 3 + [3**0.5], [-1, 0, 1, 0]]))
    assert_close(objectives.group_advantages(tensor([[0.0, 0, 0, 4]]), scaled=False), tensor([[-1.0, -1, -1, 3]]))


def test_rewards_that_differ_only_by_rounding_give_no_advantage():
    terms = tensor([[[0.1, 0.6], [0.7, 0.0]], [[10.1, -10.0], [0.1, 0.0]]])
    sums = terms.sum(dim=2)
    assert (sums[:, 0] != sums[:, 1]).all() and not objectives.group_advantages(sums[:1]).any()
    assert not objectives.group_advantages(sums, terms.abs().sum(dim=2)).any()


def test_the_kl_weighs_log_ratios_by_the_policy():
    policy, reference = tensor([[0.5, 0.5, 0.0]]).log(), tensor([[0.25, 0.5, 0.25]]).log()
    assert_close(objectives.kl_divergence(policy + 3, reference - 1), tensor([log(2) / 2]))


def test_on_the_policys_samples_the_penalty_has_the_gradient_of_the_kl():
    assert_close(objectives.kl_penalty(tensor(log(0.5)), tensor(log(0.5 / e**2))), tensor(2.0))
    logits, reference = tensor([1.0, 0, -2], requires_grad=True), tensor([0.0, 0.5, 0]).log_softmax(0)
    expected_penalty = (logits.detach().softmax(0) * objectives.kl_penalty(logits.log_softmax(0), reference)).sum()
    exact = objectives.kl_divergence(logits, reference)
    assert_close(torch.autograd.grad(expected_penalty, logits), torch.autograd.grad(exact, logits))
