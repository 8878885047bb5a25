"""The KL limit, and what a run claims to have shown."""

import json
import sys
from pathlib import Path

import pytest
import torch
from support import small_palm

from palm_flash import PaLM, RewardModel, RLHFTrainer
from palm_flash.cli import main
from palm_flash.data.tokenizer import ByteTokenizer
from palm_flash.runs.monitor import Monitor
from palm_flash.tasks import evidence
from palm_flash.tasks.rl.limit import DEFAULT_LIMIT, next_rate_scale

both = pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
PROMPTS, HELD_OUT = [f"{n}:" for n in range(40)], [f"{n}:" for n in range(40, 104)]
REWARDS = """
def low(completion_ids):
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]

def high(completion_ids):
    return [-score for score in low(completion_ids)]

def flat(completions):
    return [1.0] * len(completions)

def short(completions):
    return [1.0]
"""
RUN = "--model base --prompts prompts.txt --valid held.txt --max-new-tokens 8 --minibatches 2 --epochs 1 --out run"


def low(completion_ids):
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]


def policy():
    torch.manual_seed(0)
    palm = small_palm(num_tokens=256, depth=1)
    palm.tokenizer = ByteTokenizer()
    return palm


def build(reward=low, algorithm="grpo", **options):
    defaults = {"palm": policy(), "prompts": PROMPTS, "actor_lora": False, "max_new_tokens": 8, "minibatches": 2}
    return RLHFTrainer(reward_model=reward, algorithm=algorithm, **defaults | {"epochs": 1} | options)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(Monitor, "draw_curves", lambda self: None)
    policy().save_pretrained("base")
    for name, text in ("prompts.txt", "\n".join(PROMPTS)), ("held.txt", "\n".join(HELD_OUT)), ("pay.py", REWARDS):
        Path(name).write_text(text)

    def command(words):
        main(words.split())
        printed = capsys.readouterr()
        return json.loads(printed.out.splitlines()[-1]), printed.err.splitlines()[-1]

    yield command
    sys.modules.pop("pay", None)


@both
@pytest.mark.parametrize("lr", [1e-3, 1.0])
def test_a_limit_is_held_and_spent_on_reward_whatever_the_rate(algorithm, lr):
    trainer = build(algorithm=algorithm, actor_lr=lr, kl_limit=0.05, valid_prompts=HELD_OUT, eval_every=40)
    summary = trainer.train(40)
    assert 0.01 < summary["valid_kl"] < 0.0625 and max(line["kl"] for line in trainer.history) < 0.08
    assert summary["verdict"] == "improved" and summary["valid_reward"] > summary["start_reward"] + 0.02


def test_a_learned_reward_brings_a_limit_unless_it_is_turned_off():
    learned = RewardModel(policy())
    for reward in learned, learned.score, [low, learned]:
        assert build(reward).task.config.limit == DEFAULT_LIMIT
    assert build().task.config.limit is None
    assert [build(learned, kl_limit=off).task.config.limit for off in (None, 0)] == [None, None]


def test_a_resumed_run_keeps_its_limit_and_its_steered_rate(tmp_path, monkeypatch):
    monkeypatch.setattr(Monitor, "draw_curves", lambda self: None)
    whole = build(actor_lr=0.1, kl_limit=0.05)
    whole.train(5)
    build(actor_lr=0.1, kl_limit=0.05, out=str(tmp_path)).train(3)
    resumed = build(actor_lr=0.1, out=str(tmp_path), resume=True)
    resumed.train(2)
    assert torch.equal(resumed.policy.token_emb.weight, whole.policy.token_emb.weight)


def test_the_value_loss_teaches_the_value_head_and_leaves_the_policy_alone():
    task = build(algorithm="ppo").task
    torch.nn.init.normal_(task.value_head.weight, std=0.01)
    with torch.no_grad():
        (batch,) = next(task.updates(0, 0.0))
    batch |= {"advantages": torch.zeros_like(batch["advantages"]), "returns": batch["values"] + 1}
    task.loss(batch).total.backward()
    assert task.value_head.bias.grad < 0 and not any(weight.grad.any() for weight in task.policy.parameters())


@both
def test_accumulating_gives_the_same_updates(algorithm):
    whole, halves = (build(algorithm=algorithm, actor_lr=1e-3, kl_limit=0.1, accumulate=n) for n in (1, 2))
    for trainer in whole, halves:
        trainer.train(6)
    moved = (whole.policy.token_emb.weight - policy().token_emb.weight).norm()
    assert (whole.policy.token_emb.weight - halves.policy.token_emb.weight).norm() < 0.01 * moved


@both
def test_sums_that_differ_only_by_rounding_give_no_gradient(algorithm):
    rewards = [lambda completions, pair=pair: [*pair] * (len(completions) // 2) for pair in ((0.1, 0.7), (0.6, 0))]
    trainer = build(rewards, algorithm)
    trainer.train(1)
    assert torch.equal(trainer.policy.token_emb.weight, policy().token_emb.weight)


def test_variety_counts_word_trigrams_across_responses_and_repeats_within_each():
    def variety(*texts):
        return evidence.variety([([], list(text.encode())) for text in texts], ByteTokenizer())

    assert variety("a b c d", "b c d e", "no") == {"distinct": 1, "distinct_trigrams": 4 / 5, "repetition": 0}
    assert variety("10/10/10/10/10/")["repetition"] == 9 / 12
    assert evidence.flaw(variety("10/10/10/10/10/"), variety("a fine film"), alike_counts=False)
    alike, start = variety(*["it is seven"] * 3), variety("a b c", "d e f", "g h i")
    assert evidence.flaw(alike, start, alike_counts=True) and not evidence.flaw(alike, start, alike_counts=False)


def test_a_tie_counts_half_and_a_prompt_counts_once():
    results = evidence.outcomes("aabcd", [2, 0, 1, 5, torch.nan], [1, 1, 1, 4, 0])
    assert results == [0.5, 0.5, 1.0]
    assert evidence.win_rate([1.0] * 60 + [0.0] * 40) == (0.6, pytest.approx([0.502, 0.691], abs=1e-3))


def test_a_collapse_is_named_and_the_best_sound_policy_is_the_one_kept(capsys):
    def sevens(completion_ids):
        return [ids.count(7) + score for ids, score in zip(completion_ids, low(completion_ids))]

    options = {"actor_lr": 0.02, "kl_div_loss_weight": 0, "max_new_tokens": 12}
    trainer = build(sevens, valid_prompts=HELD_OUT, eval_every=4, **options)
    summary = trainer.train(32)
    assert (summary["verdict"], summary["last_verdict"]) == ("improved", "degenerate") and summary["best_step"] < 32
    assert "collapsed after that step" in capsys.readouterr().err.splitlines()[-1]
    with torch.no_grad():
        assert trainer.task.evaluate()["valid_reward"] == summary["valid_reward"]  # of the policy that it now holds
    assert build(sevens, **options).train(32)["verdict"] == "degenerate"


def test_without_prompts_that_are_held_out_nothing_is_shown():
    for valid_prompts in None, PROMPTS:
        trainer = build(actor_lr=0.01, valid_prompts=valid_prompts)
        assert trainer.train(8)["verdict"] == "unclear"
        assert trainer.history[-1]["reward"] > trainer.history[0]["reward"] + 0.1


def test_a_judge_gives_the_verdict_and_has_no_say_in_the_model(run):
    flags = f"grpo {RUN} --reward pay:low --steps 8 --eval-every 4 --lr 0.01"
    alone, last = run(flags)
    assert alone["verdict"] == "improved" and "trained-on reward" in last and "win_rate" not in alone
    judged, last = run(f"{flags} --judge pay:high --out judged")
    assert judged["verdict"] == "worse" and judged["win_rate_interval"][1] < 0.5 and "by the judge high" in last
    assert Path("run/model/model.safetensors").read_bytes() == Path("judged/model/model.safetensors").read_bytes()

    compare = "judge --prompts held.txt --max-new-tokens 8 --judge pay:low"
    result, last = run(f"{compare} --model run --against base")
    assert result["prompts"] == 64 and 0.5 < result["interval"][0] < result["win_rate"] < result["interval"][1]
    assert result["score"] > result["against_score"] and last.startswith("Verdict: improved")
    assert run(f"{compare} --model base --against base")[0]["win_rate"] == 0.5


def test_the_summary_and_the_samples_are_of_the_saved_policy_also_after_a_resume(run):
    run(f"grpo {RUN} --reward pay:flat --steps 4 --eval-every 2 --stop-after 3")
    summary, _ = run("grpo --out run --resume")
    assert (summary["best_step"], summary["verdict"]) == (2, "unclear")
    assert len(Path("run/samples.jsonl").read_text().splitlines()) == 64
    assert PaLM.from_pretrained("run").tokenizer is not None


def test_a_short_run_samples_little_for_its_evaluations(run):
    run(f"ppo {RUN} --reward pay:low --steps 5")
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines if "valid_reward" in line] == [5]
    assert len(Path("run/samples.jsonl").read_text().splitlines()) == 64


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--judge pay:absent", "--judge pay:absent: pay has no function"),
        ("--judge pay:short", "one for each row"),
        ("--judge nowhere", "nowhere does not exist"),
        ("--judge base", "a RewardModel is needed"),
        ("--valid empty.txt", "holds no records"),
        ("--kl-limit -1", "kl_limit must be"),
    ],
)
def test_a_wrong_judge_or_an_empty_file_is_refused_before_any_training(run, flags, message):
    Path("empty.txt").write_text("\n")
    with pytest.raises(SystemExit, match=message):
        run(f"ppo {RUN.replace('--valid held.txt', '')} --reward pay:low {flags}")
    assert not Path("run").exists()


def test_rollouts_past_a_reward_models_window_warn_once_and_are_logged(run):
    model = RewardModel(policy())
    model.metadata = {"trained_length": 6, "chat": 2}
    model.save_pretrained("narrow")
    with pytest.warns(UserWarning, match="narrow reads only 6 tokens") as caught:
        run(f"ppo {RUN} --reward narrow --steps 2")
    assert (
        len(caught) == 1 and json.loads(Path("run/metrics.jsonl").read_text().split("\n")[0])["reward_truncated"] > 0.8
    )


def test_a_reward_functions_own_network_runs_outside_our_autocast():
    layer = torch.nn.Linear(1, 1)
    trainer = build(lambda completions: layer(torch.ones(len(completions), 1))[:, 0].numpy(), precision="bf16")
    assert trainer.train(1)["reward"] == pytest.approx((layer.weight + layer.bias).item())


def test_the_kl_that_is_held_to_the_limit_is_the_exact_one():
    task = build(kl_limit=0.1, temperature=0.7).task
    with torch.no_grad():
        task.policy.token_emb.weight.mul_(2)
        kl = task.observe([([1, 2, 3], [4, 5]), ([1], [6])])["kl"]
        p, q = (model(torch.tensor([[1, 2, 3, 4]]))[0] / 0.7 for model in (task.policy, task.reference))
    each = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=logits) for logits in (p, q)))
    torch.testing.assert_close(kl, torch.stack((each[2:].sum(), each[0])))


def test_public_weights_take_larger_steps_which_rounding_in_bf16_does_not_shrink():
    scales = []
    for metadata in ({}, {"base": {}}):
        (palm := policy()).metadata = metadata
        trainer = build(palm=palm, actor_lr=1.0, kl_limit=0.05)
        trainer.train(6)
        scales.append(trainer.task.rate_scale)
    assert scales[1] > 2 * scales[0]
    assert next_rate_scale(0.1, change=0.002, kl=DEFAULT_LIMIT, limit=DEFAULT_LIMIT, is_public=True) > 0.1


def test_episodes_with_nothing_to_learn_do_not_raise_the_rate():
    trainer = build(
        lambda completion_ids, trainer_state: [
            score * (trainer_state.global_step == 0) for score in low(completion_ids)
        ],
        actor_lr=1.0,
        kl_limit=0.05,
    )
    trainer.train(1)
    scale = trainer.task.rate_scale
    trainer.train(3)
    assert trainer.task.rate_scale == scale


def test_a_collapse_to_one_word_counts_as_all_alike():
    same, varied = ([([], list(text)) for text in texts] for texts in ([b"Great!"] * 4, [b"a", b"b c", b"d e f", b""]))
    assert [evidence.variety(rows, ByteTokenizer())["distinct_trigrams"] for rows in (same, varied)] == [0.25, 1]


def test_right_answers_may_be_allowed_to_repeat():
    tuned, start = {"repetition": 0.8, "distinct_trigrams": 0.1}, {"repetition": 0.0, "distinct_trigrams": 1.0}
    flaws = [build(allow_repetition=allowed).task.evaluator._flaw(tuned, start) for allowed in (False, True)]
    assert "repeat themselves" in flaws[0] and flaws[1] is None


def test_sampling_in_another_way_is_no_improvement():
    trainer = build(
        lambda completion_ids: list(map(len, completion_ids)), actor_lr=0, valid_prompts=HELD_OUT, eval_samples=32
    )
    trainer.train(1)
    summary = trainer.train(1, max_seq_len=16)
    assert summary["verdict"] == "unclear" and summary["valid_reward"] == summary["start_reward"] > 8


def test_a_narrow_task_may_lose_half_of_its_few_trigrams():
    start = {"repetition": 0.0, "distinct_trigrams": 0.28}
    assert evidence.flaw(start | {"distinct_trigrams": 0.11}, start, alike_counts=True) is None
