"""Tuning and scoring from a notebook: a model and records in memory."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import small_palm
from torch.testing import assert_close

from palm_flash import DPOTrainer, PaLM, RewardModel, RewardTrainer, SFTTrainer
from palm_flash.cli import main
from palm_flash.runs.monitor import Monitor
from palm_flash.tasks.sft import SFTConfig

RATED = [{"text": f"Film {n} is {'good' if n % 2 else 'awful'}.", "rating": 9 if n % 2 else 2} for n in range(40)]
PAIRS = [{"prompt": f"Film {n} is", "chosen": " good", "rejected": " awful"} for n in range(20)]
QUICK = {"steps": 25, "lr": 5e-3, "warmup_steps": 2, "batch_size": 8}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Monitor, "draw_curves", lambda self: None)


@pytest.fixture
def palm():
    torch.manual_seed(0)
    return small_palm(num_tokens=256, depth=1)


def command(capsys, words, rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    capsys.readouterr()
    main([*words.split(), "--data", "rows.jsonl"])
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(("kind", "name"), [(SFTTrainer, "sft"), (RewardTrainer, "reward"), (DPOTrainer, "dpo")])
def test_a_trainer_gives_the_commands_model_and_needs_no_folder(kind, name, palm, capsys):
    before = palm.token_emb.weight.clone()
    trainer = kind(palm=palm, records=PAIRS, steps=10, batch_size=4)
    summary = trainer.train()
    assert not list(Path().iterdir()) and torch.equal(palm.token_emb.weight, before) and not trainer.model.training
    palm.save_pretrained("base")
    (theirs,) = command(capsys, f"{name} --model base --steps 10 --batch-size 4 --device cpu --out run", PAIRS)
    assert summary["valid_loss"] == theirs["valid_loss"]
    assert_close(trainer.model.state_dict(), type(trainer.model).from_pretrained("run").state_dict(), rtol=0, atol=0)


def test_texts_get_the_scores_of_the_score_command(palm, capsys):
    datasets = pytest.importorskip("datasets")
    trainer = RewardTrainer(palm=palm, records=datasets.Dataset.from_list(RATED), out=Path("run"), **QUICK)
    trainer.train()
    texts, chat = ["That is good.", "Awful, it is awful."], [{"role": "user", "content": "Well?"}]
    good, awful = scores = trainer.model.score(texts)
    assert good > awful + 1 and trainer.model.score([]).shape == (0,) and trainer.model.score([""]).isfinite().all()
    lines = command(capsys, "score --model run", [{"text": text} for text in texts])
    assert [line["reward"] for line in lines] == pytest.approx(scores.tolist(), abs=1e-5)
    for prompt in "Well? ", chat:
        lines = command(capsys, "score --model run", [{"prompt": prompt, "response": text} for text in texts])
        scores = trainer.model.score(texts, prompts=[prompt] * 2)
        assert [line["reward"] for line in lines] == pytest.approx(scores.tolist(), abs=1e-5)
    with pytest.raises(ValueError, match="2 texts and 1 prompts"):
        trainer.model.score(texts, prompts=["Well?"])


@pytest.mark.parametrize(("first", "then", "lora"), [(RATED, RATED, ""), (RATED, PAIRS, "--lora"), (PAIRS, PAIRS, "")])
def test_reward_goes_on_from_a_reward_model(first, then, lora, palm, capsys):
    start = RewardTrainer(palm=palm, records=first, out="start", lora=not lora and first is PAIRS, **QUICK)
    start.train()
    command(capsys, f"reward --model start --steps 1 --lr 0 --out same {lora}", then)
    command(capsys, f"reward --model start --steps 5 --lr 0.01 --out further {lora}", then)
    texts, prompts = [" good", " awful"], ["It is"] * 2
    same, further = (RewardModel.from_pretrained(run).score(texts, prompts=prompts) for run in ("same", "further"))
    assert_close(same, start.model.score(texts, prompts=prompts))
    assert not torch.allclose(further, same)


def test_a_rating_that_the_reward_model_has_no_bin_for_is_refused(palm):
    start = RewardTrainer(palm=palm, records=RATED).model
    with pytest.raises(ValueError, match="has the rating 5, and the reward model to go on from knows only 2, 9"):
        RewardTrainer(palm=start, records=[row | {"rating": 5} for row in RATED])


def test_a_texts_opening_is_rated_as_a_text_that_ends_there(palm):
    model, tokens = RewardModel(palm).eval(), torch.randint(256, (2, 9))
    prompt_mask = (torch.arange(9) < 2).expand(2, 9)
    whole, opening = model.predict(tokens, None, prompt_mask, openings=[3])
    assert_close(whole, model(tokens, prompt_mask=prompt_mask))
    assert_close(opening, model(tokens[:, :5], prompt_mask=prompt_mask[:, :5]))


def test_score_takes_a_function(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("sizes.py").write_text(
        "def size(prompts, completions):\n    return [100 * len(p) + len(c) for p, c in zip(prompts, completions)]"
    )
    assert command(capsys, "score --model sizes:size", RATED[:1]) == [{"where": "rows.jsonl:1", "reward": 16}]
    assert command(capsys, "score --model sizes:size", PAIRS[:1])[0] == {
        "where": "rows.jsonl:1",
        "chosen": 905,
        "rejected": 906,
    }


def test_pairs_that_a_function_does_not_score_have_no_part_in_the_accuracy(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("some.py").write_text("def size(completions):\n    return [len(c) if 'x' in c else None for c in completions]")
    Path("a.csv").write_text("prompt,chosen,rejected\nQ,xx,x\nR,a,b\n")
    main(["score", "--model", "some:size", "--data", "a.csv"])
    assert "accuracy 100.0%" in capsys.readouterr().err


def test_columns_may_be_a_dict_and_a_tokenizer_of_another_library_is_refused(palm):
    rows = [{"title": f"Q{n}", "body": "A"} for n in range(4)]
    trainer = SFTTrainer(palm=palm, records=rows, columns={"prompt": "title", "response": "body"})
    assert trainer.task.data.train[0].record.response == "A"
    with pytest.raises(ValueError, match="tokenizer is a dict; give its folder"):
        SFTTrainer(palm=palm, records=RATED, tokenizer={})


def test_dpos_rewards_are_in_proportion_to_beta(palm):
    rewards = []
    for beta in 0.1, 0.3:
        task = DPOTrainer(palm=palm, records=PAIRS, beta=beta).task
        with torch.no_grad():
            task.model.token_emb.weight.mul_(2)
            rewards.append(task.rewards(task.batch(task.data.train[:2])))
    assert rewards[0].abs().min() > 0
    assert_close(3 * rewards[0], rewards[1])


def test_a_subclasss_cross_entropy_is_the_loss_of_sft():
    shapes = []

    class Mine(PaLM):
        def cross_entropy(self, hidden, targets):
            shapes.append(targets.shape)
            return super().cross_entropy(hidden, targets)

    SFTTrainer(palm=Mine(num_tokens=256, dim=16, depth=1), records=PAIRS, steps=1, batch_size=4).train()
    assert shapes[0] == (4, 16)


def test_the_default_rate_follows_lora_and_a_chosen_one_stays():
    assert SFTConfig(lora=True).train.lr == pytest.approx(3e-3)
    assert replace(SFTConfig(lora=True), lora=False).train.lr == 3e-4
    chosen = SFTConfig(lora=True, train=replace(SFTConfig.train, lr=3e-3))
    assert replace(chosen, lora=False).train.lr == 3e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": 0.1}, "there is no option beta"),
        ({"records": "rows.jsonl"}, "give a list with a dict for each record"),
        ({"records": []}, "holds no records"),
        ({"records": [{"text": "Unrated."}] * 4}, "records:1: there is no judgement"),
        ({"palm": "runs/base"}, "must be a PaLM"),
        ({"palm": small_palm()}, "without a tokenizer"),
    ],
)
def test_a_mistake_is_named(options, message, palm):
    with pytest.raises(ValueError, match=message):
        RewardTrainer(**{"palm": palm, "records": RATED} | options)
