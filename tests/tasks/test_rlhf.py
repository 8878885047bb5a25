import statistics
import time

import pytest
import torch
from processes import run_ranks
from support import TOLERANCE, relative_error, small_palm
from torch.overrides import TorchFunctionMode

from palm_flash import PaLM, RewardModel, RLHFTrainer
from palm_flash.data.tokenizer import ByteTokenizer, load_tokenizer
from palm_flash.fast.train.update import updating
from palm_flash.runs.monitor import Monitor
from palm_flash.runtime import memory as chunked
from palm_flash.tasks.objectives import generalized_advantages, group_advantages
from palm_flash.tasks.rl.rollout import standardized
from palm_flash.tasks.rl.scoring import Scorer
from palm_flash.tasks.shared.policy import actions, response_logprobs

both = pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
either_way = pytest.mark.parametrize("lora", [True, False])
PROMPTS = torch.arange(1, 49).view(8, 6)
UNEQUAL = torch.arange(6) >= torch.arange(8)[:, None] % 5  # padded on the left


def share_of_low_tokens(tokens, *, mask, prompt_mask):
    response = mask & ~prompt_mask
    return ((tokens < 10) & response).sum(dim=1) / response.sum(dim=1)


def build(algorithm="ppo", lora=True, palm=None, **options):
    torch.manual_seed(0)
    defaults = {"reward_model": share_of_low_tokens, "prompt_token_ids": PROMPTS, "max_new_tokens": 8}
    return RLHFTrainer(palm=palm or small_palm(depth=1), algorithm=algorithm, actor_lora=lora, **defaults | options)


def first_batches(trainer):
    with torch.no_grad(), trainer.loop.stepper.autocast():
        return next(trainer.task.updates(0, 0.0))


def recent(trainer, name):
    return statistics.fmean(line[name] for line in trainer.history[-5:])


@pytest.mark.parametrize(("algorithm", "lora", "episodes"), [("ppo", True, 15), ("grpo", True, 15), ("ppo", False, 30)])
def test_the_defaults_learn_and_the_saved_policy_is_the_tuned_one(algorithm, lora, episodes, tmp_path):
    palm = small_palm(dim=64, depth=1)  # in a new model, the frozen embeddings are too small for LoRA to say much
    original, unchanged = palm(PROMPTS), palm.generate(prompt=PROMPTS, max_new_tokens=8, num_samples=16)
    trainer = build(algorithm, lora, palm)
    trainer.train(episodes)
    trainer.policy.save_pretrained(tmp_path / "tuned")
    written = PaLM.from_pretrained(tmp_path / "tuned").generate(prompt=PROMPTS, max_new_tokens=8, num_samples=16)
    assert (written < 10).float().mean() > 1.5 * (unchanged < 10).float().mean()
    assert torch.equal(palm(PROMPTS), original)


@both
def test_a_higher_kl_weight_or_a_limit_keeps_the_policy_nearer(algorithm):
    free, priced, aimed = (
        build(algorithm, False, actor_lr=3e-3, minibatches=2, **options)
        for options in ({"kl_div_loss_weight": 0.1}, {"kl_div_loss_weight": 10}, {"kl_limit": 0.05})
    )
    for trainer in (free, priced, aimed):
        trainer.train(15)
    assert recent(free, "kl") > 2 * max(recent(priced, "kl"), recent(aimed, "kl"))


@both
@either_way
def test_ratios_are_1_and_kl_is_0_before_any_update(algorithm, lora):
    palm = small_palm(ff_dropout=0.1, attn_dropout=0.1, residual_dropout=0.1, finetune_scopes=("sft",)).train()
    palm.default_scope = "sft"
    trainer = build(algorithm, lora, palm, prompt_mask=UNEQUAL, temperature=0.7, accumulate=3)
    for batch in first_batches(trainer):
        logprobs = response_logprobs(trainer.policy, batch, 0.7)[0]
        assert torch.equal(logprobs, batch["logprobs"]) and torch.equal(logprobs, batch["reference"])
        plain = (palm.eval()(batch["tokens"]) / 0.7).log_softmax(-1).gather(2, batch["tokens"].roll(-1, 1)[..., None])
        assert relative_error(logprobs, plain[..., 0] * actions(batch)) < TOLERANCE[torch.float32]


@pytest.mark.gpu
@pytest.mark.parametrize(("algorithm", "lora"), [("ppo", False), ("grpo", True)])
def test_in_bf16_ratios_start_at_1_and_the_reward_rises(algorithm, lora):
    palm = PaLM.from_preset("30m", depth=2).cuda()
    trainer = build(algorithm, lora, palm, prompt_mask=UNEQUAL, max_new_tokens=32, batch_size=32, minibatches=2)
    (batch,) = first_batches(trainer)
    with (
        trainer.loop.stepper.autocast(),
        updating([trainer.policy], "none", {}, is_graphed=True),
    ):  # the kernels of an update
        logprobs = response_logprobs(trainer.policy, batch)[0]
    assert trainer.loop.stepper.dtype == torch.bfloat16 and (logprobs - batch["logprobs"]).abs().max() < 1e-3
    assert abs(trainer.history[0]["kl"]) < 0.01
    trainer.train(20)
    assert recent(trainer, "reward") > 1.5 * trainer.history[0]["reward"]


@pytest.mark.gpu
def test_training_seconds_leave_out_the_first_rollouts_and_count_later_ones(monkeypatch):
    delays, waited, now = [10**6, 10**4], [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: now() + sum(waited))

    def slow(tokens, **masks):
        waited.append(delays.pop(0) if delays else 0)
        return share_of_low_tokens(tokens, **masks)

    trainer = build("grpo", False, small_palm(depth=1).cuda(), reward_model=slow)
    trainer.train(3)
    assert trainer.loop.stepper.setup_seconds // 10**4 == 100 and trainer.loop.clock.seconds // 10**4 == 1


@either_way
def test_the_reference_stays_the_starting_policy_and_under_lora_shares_its_weights(lora):
    palm = small_palm(finetune_scopes=("sft",))
    palm.default_scope = "sft"
    trainer = build("ppo", lora, palm, actor_lr=0.01)
    trainer.train(2)
    reference = trainer.task.reference
    assert relative_error(reference(PROMPTS, disable_lora=True), palm(PROMPTS)) < TOLERANCE[torch.float32]
    assert relative_error(trainer.policy(PROMPTS), palm(PROMPTS)) > 0.01
    assert (reference is trainer.policy) == lora


def test_rollouts_follow_the_whole_distribution_so_kl_is_the_true_one():
    trainer = build("grpo", False, prompt_token_ids=PROMPTS[:1], max_new_tokens=1, batch_size=2048, temperature=0.7)
    with torch.no_grad():
        trainer.policy.token_emb.weight.mul_(2)
        p, q = ((m(PROMPTS[:1])[0, -1] / 0.7).log_softmax(0) for m in (trainer.policy, trainer.task.reference))
    first_batches(trainer)
    assert trainer.history[0]["kl"] == pytest.approx((p.exp() * (p - q)).sum().item(), rel=0.1)


def test_the_end_token_is_trained_on_and_scored_when_it_is_the_pad_id():
    def brevity(tokens, *, mask, prompt_mask):
        response = mask & ~prompt_mask
        ends, lengths = ((tokens == 0) & response).sum(dim=1), response.sum(dim=1)
        last = tokens.gather(1, mask.sum(dim=1, keepdim=True) - 1)[:, 0]
        assert torch.equal(ends, (last == 0).long()) and (lengths[last != 0] == 8).all()
        return -lengths

    trainer = build("ppo", False, reward_model=brevity, prompt_mask=UNEQUAL, actor_lr=0.01)
    trainer.train(12, eos_token=0)
    assert trainer.history[0]["length"] > 6 and trainer.history[-1]["length"] < 3


@both
def test_equal_rewards_and_huge_log_ratios_leave_every_gradient_finite(algorithm):
    trainer = build(algorithm, reward_model=lambda tokens, **_: [0.1] * len(tokens), prompt_mask=UNEQUAL)
    (batch,) = first_batches(trainer)
    assert not batch["advantages"].any()
    trainer.task.loss(batch | {"logprobs": batch["logprobs"] - 100, "reference": batch["reference"] + 100})[
        0
    ].backward()
    assert all(weight.grad.isfinite().all() for weight in trainer.task.model.parameters() if weight.requires_grad)


def test_advantages_are_relative_to_the_group_or_the_episode_at_any_scale():
    rewards = torch.tensor([[1e-6, 3e-6], [100, 300], [0.3, 0.3]])
    torch.testing.assert_close(group_advantages(rewards), torch.tensor([[-1.0, 1], [-1, 1], [0, 0]]))
    values, mask = torch.tensor([1e6, torch.nan, 3e6]), torch.tensor([True, False, True])
    assert standardized(values, mask).tolist() == [-1, 0, 1]


def test_a_token_that_has_moved_past_the_clip_in_its_advantages_direction_stops_learning():
    trainer = build("grpo")
    (batch,) = first_batches(trainer)
    logprobs = (batch["logprobs"] + 0.5 * actions(batch)).requires_grad_()
    loss = trainer.task.clipped(batch | {"kl_weight": torch.zeros(())}, logprobs, torch.zeros(()))
    loss.total.backward()
    assert torch.equal(logprobs.grad != 0, actions(batch) & (batch["advantages"] < 0))
    assert loss.metrics["clip_fraction"] == loss.terms


@pytest.mark.parametrize("decay", [0.0, 0.9, 1.0])
def test_gae_equals_its_recurrence(decay):
    rewards, values, expected = torch.randn(21), torch.randn(21), torch.zeros(21)
    for t in reversed(range(3, 19)):
        expected[t] = rewards[t] + (values[t + 1] if t < 18 else 0) - values[t] + decay * expected[t + 1]
    taken = (torch.arange(21) >= 3) & (torch.arange(21) < 19)
    torch.testing.assert_close(generalized_advantages(rewards[None], values[None], taken[None], decay)[0], expected)


def test_the_value_before_a_token_depends_on_earlier_tokens_alone():
    task = build().task
    torch.nn.init.normal_(task.value_head.weight)
    episode = task.observe([([1, 2], [3, 4, 5, 6]), ([1, 2], [3, 4, 9, 6])])
    first, second = episode["values"][actions(episode)].view(2, 4)
    assert torch.equal(first[:3], second[:3]) and first[3] != second[3]


def test_an_episode_never_holds_the_logits_of_all_its_tokens(monkeypatch):
    class Largest(TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.ndim > 1 and result.shape[-1] == 3001:
                self.size = max(self.size, result.numel() // 3001)
            return result

    monkeypatch.setitem(chunked.CHUNK_LOGITS, "cpu", 32 * 3001)
    trainer = build(palm=small_palm(num_tokens=3001, depth=1), minibatches=1, epochs=1)
    with Largest() as largest:
        trainer.train(1)
    assert largest.size == 32  # the transposed embedding, or a chunk; the episode has 256 positions


@both
def test_training_in_two_calls_or_from_a_checkpoint_equals_one_call(algorithm, tmp_path, monkeypatch):
    monkeypatch.setattr(Monitor, "draw_curves", lambda self: None)  # it would take most of the time
    whole, parts = build(algorithm, minibatches=1), build(algorithm, minibatches=1, out=str(tmp_path))
    whole.train(3)
    parts.train(1)
    parts.train(1)
    resumed = build(algorithm, minibatches=1, out=str(tmp_path), resume=True)
    resumed.train(1)
    assert torch.equal(resumed.policy(PROMPTS), whole.policy(PROMPTS))


def test_generate_gives_the_best_of_n_with_its_prompt():
    seen = []
    trainer = build(reward_model=lambda *args, **masks: seen.append(share_of_low_tokens(*args, **masks)) or seen[0])
    best = trainer.generate(20, prompt=PROMPTS[3], num_samples=10)
    assert best.shape == (20,) and torch.equal(best[:6], PROMPTS[3]) and len(seen[0]) == 10
    assert (best[6:] < 10).float().mean() == seen[0].max() > seen[0].min()


def test_the_programs_in_the_peers_readme_run(tmp_path):
    shape = {"num_tokens": 300, "dim": 32, "depth": 1}
    labeller = RewardModel(PaLM(**shape, causal=False), num_binned_output=5)
    seq, prompt_mask = torch.randint(0, 300, (1, 32)), torch.zeros(1, 32).bool()
    labeller(seq, prompt_mask=prompt_mask, labels=torch.randint(0, 5, (1,))).backward()
    palm = PaLM(**shape)
    reward_model = RewardModel(palm, num_binned_output=5)
    reward_model.save_pretrained(tmp_path / "reward")
    reward_model.load(tmp_path / "reward")
    prompts = torch.randint(0, 256, (500, 8))
    trainer = RLHFTrainer(palm=palm, reward_model=reward_model, prompt_token_ids=prompts)
    assert 0 < trainer.train(num_episodes=1, max_seq_len=12)["reward"] < 4
    assert trainer.generate(16, prompt=prompts[0], num_samples=10).shape == (16,)


@pytest.mark.parametrize("tokenizer", [ByteTokenizer(), lambda texts: [list(text.encode()) for text in texts]])
def test_prompts_may_be_text(tokenizer):
    palm = small_palm(num_tokens=256)
    trainer = build(palm=palm, prompt_token_ids=None, prompts=["a", "bcd"], tokenizer=tokenizer)
    assert [example.prompt for example in trainer.task.data.train] == [[97], [98, 99, 100]]


def test_a_reward_model_with_another_tokenizer_is_given_the_same_text(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<eos>": 0, "▁so": 1, "▁good": 2}, "<eos>"))
    words.decoder = tokenizers.decoders.Metaspace()
    words.save(str(tmp_path / "tokenizer.json"))
    policy, base = small_palm(), small_palm(num_tokens=256)
    policy.tokenizer, base.tokenizer = load_tokenizer(tmp_path), ByteTokenizer()
    model = RewardModel(base)
    torch.nn.init.normal_(model.prompt_embed)
    expected = model.score(torch.tensor([[*b"so good", 255]]), prompt_mask=torch.arange(8)[None] < 2)
    assert relative_error(Scorer(model, policy)([([1], [2, 0])]), expected) < TOLERANCE[torch.float32]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "a2c"}, "ppo or grpo"),
        ({"group_size": 4}, "ppo has no option group_size"),
        ({"parallel": "fsdp"}, "ppo has no option parallel"),
        ({"algorithm": "grpo", "group_size": 5}, "must divide"),
        ({"prompt_token_ids": PROMPTS + 10}, "token id 58 is out of range"),
        ({"prompt_mask": PROMPTS > 6}, "prompt 0 is empty"),
        ({"prompts": ["a"]}, "either"),
        ({"prompts": ["a"], "prompt_token_ids": None}, "no tokenizer"),
        ({"palm": small_palm(causal=False)}, "causal"),
        ({"reward_model": RewardModel(small_palm(num_tokens=20))}, "50 tokens and the reward model 20"),
        ({"reward_model": lambda tokens, **_: tokens}, r"shape \(64,\)"),
        ({"reward_model": lambda tokens, **_: None}, "must return numbers"),
        ({"reward_model": lambda tokens, **_: torch.full((64,), torch.nan)}, "NaN"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        build(**options).train(1)


def one_episode():
    """With one group in an episode, GRPO leaves a process with no prompt."""
    results = []
    for algorithm, options in (("ppo", {"batch_size": 3}), ("grpo", {"batch_size": 4, "group_size": 8})):
        task = build(algorithm, minibatches=2, accumulate=2, **options).task
        task.eos_token, task.data.valid[:] = 0, task.data.train
        with torch.no_grad():
            updates, figures = list(task.updates(0, 0.0)), task.evaluate()
        for batch in (batch for batches in updates for batch in batches):
            task.model.zero_grad()
            task.loss(batch).total.backward()
            assert all(weight.grad.isfinite().all() for weight in task.model.parameters() if weight.requires_grad)
        rows = sum(int(batch["mask"][:, 0].sum()) for batches in updates[:2] for batch in batches)
        results.append((rows, [len(batches) for batches in updates], task.history, figures))
    return results


@pytest.mark.distributed
def test_processes_share_an_episode_and_agree_on_its_updates_and_figures():
    first, second = run_ranks(one_episode, 2)
    assert [(a[0], b[0]) for a, b in zip(first, second)] == [(3, 3), (0, 8)]
    assert all(a[1:] == b[1:] and a[1] == [2] * 4 for a, b in zip(first, second))
