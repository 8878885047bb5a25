"""Rewards on text: functions as TRL calls them, several at once, None, and classifiers."""

import asyncio
import inspect
import json
import shutil
import sys
from dataclasses import fields
from fractions import Fraction
from functools import partial, wraps
from pathlib import Path

import pytest
import torch
from support import ROOT, small_palm

from palm_flash import PaLM, RewardModel, RLHFTrainer
from palm_flash.cli import main
from palm_flash.data.records import prompt_record
from palm_flash.data.tokenizer import ByteTokenizer
from palm_flash.runs.monitor import Monitor
from palm_flash.tasks.rl.grpo import GRPOConfig, group_advantages
from palm_flash.tasks.rl.ppo import PPOConfig
from palm_flash.tasks.rl.scoring import Scorer
from palm_flash.training.config import LENGTHS, TrainConfig

SUMS = [{"prompt": f"{n}+1?", "answer": n + 1} for n in range(12)]
CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
REWARDS = """
def paired(prompts, completions, answer, log_extra, **kwargs):
    log_extra("wanted", answer)
    return [float(int(p.split("+")[0]) + 1 == a) for p, a in zip(prompts, answer)]

def odd(completions, answer):
    return [len(c) if a % 2 else None for c, a in zip(completions, answer)]

def wrong(completions, solution):
    return [0.0] * len(completions)

def raising(completions):
    raise ValueError("mine")
"""
GRPO = "grpo --model base --prompts sums.jsonl --device cpu --out run --steps 2 --eval-every 2 --eval-samples 4"
GRPO += " --batch-size 8 --minibatches 1 --group-size 2 --max-new-tokens 4 --reward"


def policy(**metadata):
    torch.manual_seed(0)
    palm = small_palm(num_tokens=256, depth=1)
    palm.tokenizer, palm.metadata = ByteTokenizer(), metadata
    return palm


def build(reward, algorithm="grpo", **options):
    defaults = {"palm": policy(), "prompts": SUMS, "max_new_tokens": 4, "minibatches": 1, "epochs": 1}
    return RLHFTrainer(reward_model=reward, algorithm=algorithm, **defaults | options)


def score(reward, *responses, prompt="so ", **options):
    rows = [(list(b"so "), [*response.encode(), 255]) for response in responses]
    return Scorer(reward, policy(), **options)(rows, [prompt_record(prompt)] * len(rows)).tolist()


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT)])
    monkeypatch.setattr(Monitor, "draw_curves", lambda self: None)
    policy(chat=2).save_pretrained("base")
    Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in SUMS))
    Path("mine.py").write_text(REWARDS)
    yield
    sys.modules.pop("mine", None)


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def classifier(transformers, folder, labels, decoder=False):
    """A model with random weights, and a tokenizer of five words."""
    import tokenizers

    words = ["[PAD]", "[UNK]", "[CLS]", "so", "good", "bad"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 2)])
    padding = {} if decoder else {"pad_token": "[PAD]"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=8, **padding)
    shape = {"vocab_size": 6, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    shape |= {"intermediate_size": 8, "initializer_range": 0.5, "id2label": dict(enumerate(labels))}
    config = transformers.LlamaConfig(**shape) if decoder else transformers.BertConfig(**shape)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return lambda text: model(torch.tensor([tokenizer(text).input_ids])).logits[0]


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_a_reward_on_text_is_learned(algorithm, device):
    def letters(completions, **kwargs):
        return [sum(c.isascii() and c.isalpha() for c in text) for text in completions]

    trainer = build(letters, algorithm, palm=policy().to(device), actor_lora=False, actor_lr=0.02, batch_size=96)
    trainer.train(15)
    assert trainer.history[-1]["reward"] > 2 * trainer.history[0]["reward"]
    assert trainer.generate(9, prompt="1+1?", num_samples=32)[4:].isalpha()


def test_a_function_gets_all_that_trl_passes(files):
    calls = []

    def reward(**given):
        calls.append(given)
        given["log_metric"]("step", given["trainer_state"].global_step)
        return [0.0] * len(given["prompts"])

    rows = [row | ({"hint": "odd"} if row["answer"] % 2 else {}) for row in SUMS]
    trainer = build(reward, prompts=rows, batch_size=24, group_size=2, log_every=3, eval_every=3, out="run")
    trainer.train(3)
    given = calls[-1]
    passed = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric", "answer", "hint"}
    assert given.keys() == passed and given["prompts"] == [f"{answer - 1}+1?" for answer in given["answer"]]
    assert given["hint"] == ["odd" if answer % 2 else None for answer in given["answer"]]
    assert given["completions"] == [ByteTokenizer().decode(ids) for ids in given["completion_ids"]]
    assert (given["trainer_state"].max_steps, given["trainer_state"].epoch) == (3, 2)
    assert [line["logged/step"] for line in lines("run/metrics.jsonl")] == [0, 1.5]


def test_the_reward_functions_of_trl_run_unchanged():
    theirs = pytest.importorskip("trl.rewards")
    assert score(theirs.get_soft_overlong_punishment(6, 2), "abc", "abcd", "abcdef") == [0, -0.5, -1]
    assert score(theirs.get_repetition_penalty_reward(2), "abc", "aaaa") == [0, -0.5]
    assert score(theirs.think_format_reward, " <think>a</think>b", " b", prompt=CHAT, messages=True) == [1, 0]


def test_any_kind_of_callable_serves_and_its_parameters_pick_the_form():
    async def later(completions):
        await asyncio.sleep(0)
        return [len(text) for text in completions]

    class Counter:
        def __call__(self, prompts, completions):
            return torch.tensor([len(text) for text in completions])

    def scaled(completion_ids, factor, **kwargs):
        return [factor * (len(ids) - 1) for ids in completion_ids]

    def on_tokens(completions, *, mask, prompt_mask):
        return (mask & ~prompt_mask & (completions != 255)).sum(dim=1)

    def lazy(completions):
        return (Fraction(len(text)) for text in completions)

    adapted = wraps(later)(lambda tokens, **masks: on_tokens(tokens, **masks))
    for reward in (later, Counter(), partial(scaled, factor=1), on_tokens, lazy, adapted, torch.no_grad()(later)):
        assert score(reward, "a", "bcd") == [1, 3]


def test_a_chats_completion_is_the_content_of_its_reply():
    seen = []

    def reward(prompts, completions):
        return seen.extend(prompts + completions) or [0]

    for messages in (False, True):
        score(reward, " Hello", prompt=CHAT, messages=messages)
    text = "\n\nSystem: Be brief\n\nHuman: Hi\n\nAssistant:"
    assert seen == [text, "Hello", CHAT, [{"role": "assistant", "content": "Hello"}]]


def test_a_function_that_reads_messages_is_told_of_the_flag(capsys):
    with pytest.raises(TypeError):
        score(lambda completions: [len(completion[0]["content"]) for completion in completions], "a", prompt=CHAT)
    assert "--reward-messages" in capsys.readouterr().err


def test_rewards_add_up_by_weight_and_none_leaves_one_out():
    rewards = [lambda completions: [1, None, None], lambda tokens, **_: [10, 20, None]]
    assert str(score(rewards, "a", "b", "c", weights=[2, -0.5])) == "[-3.0, -10.0, nan]"
    groups = torch.tensor([[torch.nan, 1, 3], [torch.nan, 5, torch.nan], [torch.nan] * 3])
    assert group_advantages(groups).tolist() == [[0, -1, 1], [0] * 3, [0] * 3]


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
@pytest.mark.parametrize("scored", [0, 4])
def test_rows_that_no_reward_applies_to_are_counted_and_harm_nothing(algorithm, scored):
    trainer = build(lambda completions: [i if i < scored else None for i in range(16)], algorithm)
    with pytest.warns(UserWarning, match="every reward gave None"):
        trainer.train(1)
    assert trainer.history[0]["unscored"] == 1 - scored / 16
    assert trainer.history[0].get("reward") == (1.5 if scored else None)
    assert all(weight.isfinite().all() for weight in trainer.policy.parameters())


def test_a_reward_model_meets_a_chat_as_it_met_its_records(device):
    model = RewardModel(policy(chat=2)).to(device)
    torch.nn.init.normal_(model.prompt_embed)
    prompt = [*b"\n\nSystem: Be brief", 255, *b"\n\nHuman: Hi", 255, *b"\n\nAssistant:"]
    rows = (torch.tensor([[*prompt, *reply, 255]], device=device) for reply in (b" Hello", b" No"))
    expected = [model.score(row, prompt_mask=torch.arange(row.shape[1])[None] < len(prompt)).item() for row in rows]
    assert score(model, " Hello", " No", prompt=CHAT) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("decoder", [False, True])
def test_a_classifier_gives_its_output_or_the_probability_of_a_label(transformers, tmp_path, decoder):
    texts, one, three = ["good", "bad good bad"], str(tmp_path / "one"), str(tmp_path / "three")
    logits = classifier(transformers, one, ["LABEL_0"], decoder)
    expected = pytest.approx([logits(f"so {text}").item() for text in texts], abs=1e-5)
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(one).train()
    assert score(one, *texts) == expected and score(loaded, *texts) == expected
    with pytest.warns(UserWarning, match="reads only 8 tokens"):
        assert score(one, "good " * 9 + "bad") == pytest.approx([logits("good " * 6 + "bad").item()], abs=1e-5)
    logits = classifier(transformers, three, ["negative", "Positive", "neutral"], decoder)
    for label, index in (("", 1), ("#negative", 0)):
        expected = [logits(f"so {text}").softmax(dim=0)[index].item() for text in texts]
        assert score(three + label, *texts) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="choose from negative, Positive, neutral"):
        score(three + "#good")
    loaded.base_model.save_pretrained(one)
    with pytest.raises(ValueError, match="is no sequence classifier"):
        score(one)


@pytest.mark.parametrize("family", ["gemma3", "xlnet"])
def test_a_classifier_with_a_nested_config_or_no_length_scores_as_it_does_alone(transformers, tmp_path, family):
    classifier(transformers, tmp_path, ["good"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, padding_side="left")
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    if family == "xlnet":
        sizes = {"d_model": 8, "n_layer": 1, "n_head": 1, "d_inner": 8}
        config = transformers.XLNetConfig(vocab_size=6, num_labels=1, initializer_range=0.5, pad_token_id=0, **sizes)
    else:
        text = shape | {"vocab_size": 6, "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.5}
        images = shape | {"image_size": 4, "patch_size": 2}
        config = transformers.Gemma3Config(text_config=text, vision_config=images, mm_tokens_per_image=1, num_labels=1)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    for part in model, tokenizer:
        part.save_pretrained(tmp_path)
    texts = ["good", "bad good bad"]
    alone = [model(torch.tensor([tokenizer(f"so {text}").input_ids])).logits.item() for text in texts]
    assert score(str(tmp_path), *texts) == pytest.approx(alone, abs=1e-5) and alone[0] != alone[1]


def test_the_command_takes_several_rewards_and_logs_each(files, transformers, capsys):
    classifier(transformers, "judge", ["bad", "good"])
    main(f"{GRPO} mine:paired mine:odd judge --reward-weights 2 0 -1".split())
    summary, last = json.loads(capsys.readouterr().out), lines("run/metrics.jsonl")[-1]
    assert last["reward/paired"] == summary["valid_reward/paired"] == 1 and last["reward/odd"] > 1
    assert last["reward"] == pytest.approx(2 - last["reward/judge"]) and 0 < summary["start_reward/judge"] < 1
    assert all(line["prompt"] == f"{line['wanted'] - 1}+1?" for line in lines("run/samples.jsonl"))


def test_a_resume_is_refused_once_the_reward_function_has_been_edited(files):
    Path("run").mkdir()
    Path("run/samples.jsonl").write_text("mine")
    main(f"{GRPO} mine:paired mine:odd --reward-weights 1 2 --stop-after 1".split())
    Path("mine.py").write_text(REWARDS.replace("+ 1", "+ 2"))
    with pytest.raises(SystemExit, match="reward function mine:"):
        main(["grpo", "--out", "run", "--resume"])
    Path("mine.py").write_text(REWARDS)
    main(["grpo", "--out", "run", "--resume"])
    assert Path("run/samples.jsonl").read_text() == "mine" and lines("run/metrics.jsonl")[-1]["step"] == 2


@pytest.mark.parametrize("name", ["ppo", "grpo"])
def test_a_run_of_format_1_goes_on_from_its_weights_and_within_its_limit(files, name, capsys):
    shutil.copytree(ROOT / "tests/fixtures/rl-v1", ".", dirs_exist_ok=True)
    start, stored = (PaLM.from_pretrained(folder)(torch.arange(9)[None]) for folder in ("base", name))
    main([name, "--out", name, "--resume", "--stop-after", "3"])
    main([name, "--out", name, "--resume"])
    summary = json.loads(capsys.readouterr().out.splitlines()[-1])
    moved = (PaLM.from_pretrained(name)(torch.arange(9)[None]) - stored).norm()
    assert summary["steps"] == 4 and 0 < summary["valid_kl"] < 0.1 and 0 < moved < 0.1 * (stored - start).norm()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("mine.py", "give MODULE:FUNCTION"),
        ("mine:wrong", r"wrong\(completions, solution\) cannot be called.*other columns are: answer"),
        ("mine:paired --reward-weights 1 2", "one finite weight for each reward"),
        ("mine:paired --batch-size 1000000 --max-new-tokens 1000000", "raise --accumulate"),
        ("mine:paired --minibatches 10000000 --max-new-tokens 100000", "lower --batch-size, --minibatches or"),
        ("mine:paired --reward-weights nan", "one finite weight for each reward"),
    ],
)
def test_a_mistake_gets_one_line_before_any_training(files, flags, message):
    with pytest.raises(SystemExit, match=message) as stop:
        main(f"{GRPO} {flags}".split())
    assert "\n" not in str(stop.value) and not Path("run").exists()


def test_an_error_in_the_users_function_keeps_its_traceback(files):
    with pytest.raises(ValueError, match=r"^mine$"):
        main(f"{GRPO} mine:raising".split())


@pytest.mark.parametrize(
    ("reward", "options", "message"),
    [
        (lambda tokens: tokens, {}, "cannot be called"),
        (lambda: 0, {}, "cannot be called"),
        (lambda completions: ["a"] * 16, {}, "must return numbers"),
        (lambda completions: [1], {}, r"shape \(16,\)"),
        (lambda completions: [float("inf")] * 16, {}, "infinite"),
        (lambda completions: 0, {"palm": small_palm(), "prompts": None, "prompt_token_ids": [[1]]}, "no tokenizer"),
        (lambda completions: 0, {"prompts": [{"question": "a"}]}, "has no 'prompt'"),
        (3, {}, "not int"),
    ],
)
def test_a_bad_reward_is_named(reward, options, message):
    with pytest.raises(ValueError, match=message):
        build(reward, **options).train(1)


def test_a_dry_run_counts_prompts_and_steps_and_calls_no_reward(files, transformers, capsys):
    classifier(transformers, "judge", ["good"])
    RewardModel(policy()).save_pretrained("ours")
    main(f"{GRPO.replace('--steps 2', '--tokens 320')} mine:raising judge ours --dry-run".split())
    plan = json.loads(capsys.readouterr().out)
    assert (plan["steps"], plan["documents"]) == (10, 11) and not Path("run").exists()


def test_a_rollout_past_the_trained_length_warns():
    with pytest.warns(UserWarning, match="the 6 tokens"):
        build(lambda completions: [0] * 16, palm=policy(trained_length=6)).train(1)


def test_the_trainers_signature_shows_every_option_with_its_configs_default():
    parameters = dict(inspect.signature(RLHFTrainer).parameters)
    renamed = {"lora", "lora_r", "lr", "kl_weight", "reward", "prompts", "tokenizer"}
    for_files = {"model", "model_class", "valid", "valid_share", "seq_len", "eval_samples", "columns", "chat_layout"}
    elsewhere = {"train", "quantize", "device", "parallel", "dry_run"} | renamed | for_files
    defaults = {f.name: getattr(PPOConfig.train, f.name) for f in fields(TrainConfig) if f.name not in LENGTHS}
    defaults |= {f.name: f.default for kind in (PPOConfig, GRPOConfig) for f in fields(kind)}
    options = defaults.keys() - elsewhere
    assert {name: parameters[name].default for name in options} == {name: defaults[name] for name in options}
    assert all(parameter.kind is parameter.KEYWORD_ONLY for parameter in parameters.values())


def test_gsm8k_reaches_the_examples_rewards_as_it_is_published(files, real_data, capsys):
    from examples.gsm8k_rewards import correct

    assert correct(["So\n#### 1,200", "#### 7", "12"], ["#### 1200", "#### 8", "none"]) == [1, 0, None]
    Path("mine.py").write_text(
        "from examples.gsm8k_rewards import correct\ndef gold(answer, **columns):\n    return correct(answer, answer)"
    )
    main([*f"{GRPO} mine:correct mine:gold --prompts".split(), str(real_data / "evals/gsm8k_test.jsonl.gz")])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["valid_reward/correct"], summary["valid_reward/gold"]) == (0, 1)
