import json
import shutil
import sys

import pytest
import torch
from processes import torchrun
from support import ROOT, relative_error, small_palm

from palm_flash import PaLM, RewardModel
from palm_flash.cli import main
from palm_flash.data.tokenizer import ByteTokenizer
from palm_flash.runs.monitor import Monitor

RL = "--prompts pairs.jsonl --max-new-tokens 6 --minibatches 2 --eval-samples 8"
COMMANDS = {
    "sft": "sft --data pairs.jsonl",
    "reward": "reward --data ratings.csv",
    "dpo": "dpo --data pairs.jsonl",
    "ppo": f"ppo --reward judge {RL}",
    "grpo": f"grpo --reward my_rewards:length {RL} --group-size 4",
}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(Monitor, "draw_curves", lambda self: None)  # it would take most of the time
    palm = small_palm(num_tokens=256, depth=1, ff_dropout=0.1)
    palm.tokenizer = ByteTokenizer()
    palm.save_pretrained("base")
    RewardModel(palm).save_pretrained("judge")
    write(tmp_path / "pairs.jsonl", ({"prompt": f"{n}:", "chosen": " good", "rejected": " bad"} for n in range(30)))
    rows = (f"{n} {'abcde'[n % 5] * 6},{n % 5 + 1}\n" for n in range(60))
    (tmp_path / "ratings.csv").write_text("text,rating\n" + "".join(rows))
    (tmp_path / "my_rewards.py").write_text("def length(tokens, *, mask, prompt_mask):\n    return tokens.sum(1)\n")
    yield
    sys.modules.pop("my_rewards", None)


def run(command, flags=""):
    main(f"{command} --model base --device cpu --batch-size 8 --steps 4 {flags}".split())


@pytest.mark.gpu
@pytest.mark.distributed
@pytest.mark.parametrize("name", COMMANDS)
def test_torchrun_tunes_with_fsdp_on_nccl(name, tmp_path):
    palm = small_palm(num_tokens=256, dim=128, heads=4, dim_head=32)
    palm.tokenizer = ByteTokenizer()
    palm.save_pretrained("wide")
    flags = f"{COMMANDS[name]} --model wide --batch-size 256 --steps 4 --parallel fsdp --out run".split()
    assert torchrun(1, ["-m", "palm_flash", *flags], tmp_path)["dtype"] == "bfloat16"
    tuned = RewardModel.from_pretrained("run").palm if name == "reward" else PaLM.from_pretrained("run")
    assert 0 < relative_error(tuned.layers[0].proj_in.weight, palm.layers[0].proj_in.weight) < 0.5


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("lora", ["", "--lora"])
def test_a_resume_needs_only_the_folder_and_is_exact(name, lora, tmp_path, capsys):
    run(COMMANDS[name], f"{lora} --eval-every 4 --out whole")
    torch.manual_seed(1)
    run(COMMANDS[name], f"{lora} --eval-every 4 --out parts --stop-after 2")
    main([name, "--out", "parts", "--resume"])
    whole, parts = ((tmp_path / run / "model/model.safetensors").read_bytes() for run in ("whole", "parts"))
    first, _, last = lines(capsys.readouterr().out)
    assert whole == parts and all(last[key] == value for key, value in first.items() if key.startswith("valid"))
    model = (RewardModel if name == "reward" else PaLM).from_pretrained("parts")
    assert model.tokenizer == ByteTokenizer()


@pytest.mark.parametrize("changed", ["base", "judge"])
def test_a_resume_is_refused_once_the_base_model_or_reward_model_has_changed(changed):
    run(COMMANDS["ppo"], "--lora --out run --stop-after 1")
    model = (PaLM if changed == "base" else RewardModel).from_pretrained(changed)
    torch.nn.init.normal_(next(model.parameters()))
    model.save_pretrained(changed)
    with pytest.raises(SystemExit, match="trained on other data"):
        main(["ppo", "--out", "run", "--resume"])


def test_ratings_of_1_to_5_come_back_on_that_scale_from_the_best_checkpoint(tmp_path, capsys):
    run(COMMANDS["reward"], "--steps 60 --lr 0.02 --out run --valid ratings.csv")
    out, err = capsys.readouterr()
    summary, history = json.loads(out), lines((tmp_path / "run/metrics.jsonl").read_text())
    assert summary["valid_r2"] == max(line.get("valid_r2", 0) for line in history) and summary["valid_accuracy"] > 0.9
    assert summary["last_accuracy"] == history[-1]["valid_accuracy"] and summary["baseline_accuracy"] == 0.2
    assert "95% interval" in err and "kept, for the best valid_r2 on these same records" in err

    main(["score", "--model", "run", "--data", "ratings.csv", "--device", "cpu"])
    out, err = capsys.readouterr()
    scores = lines(out)
    assert [line["where"] for line in scores] == [f"ratings.csv:{n + 2}" for n in range(60)]
    assert sum(line["rating"] == n % 5 + 1 for n, line in enumerate(scores)) / 60 == summary["valid_accuracy"]
    assert all(1 <= line["reward"] <= 5 for line in scores) and "commonest rating scores 20.0%" in err


def test_long_prompts_give_way_and_identical_pairs_are_dropped_and_counted(tmp_path, capsys):
    pairs = [{"prompt": f"{n}" * 99, "chosen": "yes", "rejected": "no" if n > 1 else "yes"} for n in range(10)]
    write(tmp_path / "long.jsonl", pairs)
    run("reward --data long.jsonl --valid pairs.jsonl --seq-len 16 --out run")
    out, err = capsys.readouterr()
    assert [json.loads(out)[key] for key in ("train_records", "truncated", "dropped")] == [8, 8, 2]
    assert "8 truncated to 16 tokens, 2 dropped" in err
    main(["score", "--model", "run", "--data", "long.jsonl", "--device", "cpu"])
    out, err = capsys.readouterr()
    assert [abs(line["chosen"] - line["rejected"]) > 1e-5 for line in lines(out)] == [False] * 2 + [True] * 8
    assert "10 truncated to 16 tokens" in err


@pytest.mark.parametrize("name", ["ppo", "grpo"])
def test_rlhf_logs_its_figures_and_writes_samples_from_before_and_after(name, tmp_path, capsys):
    run(COMMANDS[name], "--out run --lr 0.01 --eval-every 4")
    summary, last = json.loads(capsys.readouterr().out), lines((tmp_path / "run/metrics.jsonl").read_text())[-1]
    assert {"reward", "kl", "entropy", "clip_fraction", "length", "sample"} <= last.keys()
    assert summary["valid_reward"] != summary["start_reward"] and summary["valid_kl"] > 0
    samples = lines((tmp_path / "run/samples.jsonl").read_text())
    assert len(samples) == 8 and any(sample["before"] != sample["after"] for sample in samples)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sft", "--data"),
        ("sft --data prompts.txt", "prompts.txt:1: there is nothing to learn"),
        ("reward --data prompts.txt", "prompts.txt:1: there is no judgement"),
        ("reward --data ratings.csv --valid pairs.jsonl", "only one of"),
        ("reward --data threes.jsonl", "every rating to train on in threes.jsonl is 3"),
        ("reward --data same.jsonl", "two sides are the same"),
        ("dpo --data ratings.csv", "ratings.csv:2: dpo learns from pairs"),
        ("ppo --prompts prompts.txt", "give --reward"),
        ("ppo --prompts prompts.txt --reward base", "a RewardModel is needed"),
        ("ppo --prompts prompts.txt --reward absent_module:f", "No module named"),
        ("ppo --prompts prompts.txt --reward my_rewards:f", "has no function f"),
        ("ppo --prompts prompts.txt --reward judge --temperature 0", "temperature must be"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_run(command, message, tmp_path):
    (tmp_path / "prompts.txt").write_text("one\ntwo\n")
    write(tmp_path / "threes.jsonl", ({"text": text, "rating": 3} for text in "abc"))
    write(tmp_path / "same.jsonl", ({"prompt": text, "chosen": "x", "rejected": "x"} for text in "abc"))
    with pytest.raises(SystemExit, match=message) as stop:
        run(command, "--out run")
    assert "\n" not in str(stop.value) and not (tmp_path / "run").exists()


def test_the_longer_reply_scores_on_hh_rlhf_what_its_readme_says(real_data, capsys):
    data = real_data / "hh-rlhf/helpful-base.jsonl.gz"
    main(["score", "--model", "judge", "--data", str(data), "--seq-len", "8", "--batch-size", "512"])
    assert "the longer reply scores 59.8%" in capsys.readouterr().err


def talk(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


def test_sft_counts_false_labels_and_leaves_them_out_and_reward_learns_them(tmp_path, capsys):
    write(
        tmp_path / "kto.jsonl", ({"prompt": f"{n}", "completion": "x", "label": n % 3 > 0, "id": n} for n in range(30))
    )
    run("sft --data kto.jsonl --out sft")
    out, err = capsys.readouterr()
    assert [json.loads(out)[key] for key in ("train_records", "valid_records", "unlearned")] == [18, 2, 10]
    assert err.startswith("kto.jsonl: 30 rated prompts and responses; columns used: prompt, completion (as response)")
    run("reward --data kto.jsonl --out reward")
    assert RewardModel.from_pretrained("reward").bin_values == [0, 1]


def test_an_answer_column_is_learned_only_when_it_is_named(tmp_path, capsys):
    write(tmp_path / "sums.jsonl", ({"prompt": f"{n}+1=", "answer": n + 1} for n in range(20)))
    with pytest.raises(SystemExit, match="--columns response=answer"):
        run("sft --data sums.jsonl --out run")
    run("sft --data sums.jsonl --columns response=answer --out run --stop-after 2")
    main(["sft", "--out", "run", "--resume"])
    assert lines(capsys.readouterr().out)[-1]["train_records"] == 18


def test_the_layout_is_stored_with_the_model_and_later_stages_keep_it(tmp_path):
    pairs = ({"chosen": talk(f"{n}", "a", "b", "c"), "rejected": talk(f"{n}", "d")} for n in range(20))
    write(tmp_path / "chats.jsonl", pairs)
    run("sft --data chats.jsonl --out old")
    run("sft --data chats.jsonl --chat-layout 2 --out new")
    run("dpo --data chats.jsonl --out dpo", "--model new")
    run("reward --data chats.jsonl --out reward", "--model new")
    assert [PaLM.from_pretrained(name).metadata["chat"] for name in ("old", "new", "dpo")] == [1, 2, 2]
    assert RewardModel.from_pretrained("reward").metadata["chat"] == 2


@pytest.mark.parametrize(("name", "sides"), [("sft", 1), ("reward", 2), ("dpo", 2)])
def test_an_epoch_is_every_record_once_and_a_dry_run_plans_it(name, sides, tmp_path, capsys):
    command = (
        f"{name} --model base --data pairs.jsonl --valid ./pairs.jsonl --batch-size 8 --epochs 2 --out run".split()
    )
    main([*command, "--dry-run"])
    out, err = capsys.readouterr()
    tokens = sum(sides * len(f"{n}:") + (6, 11)[sides - 1] for n in range(30))
    assert [json.loads(out)[key] for key in ("steps", "documents", "train_tokens")] == [8, 30, tokens]
    assert not (tmp_path / "run").exists() and "--valid" in err
    main(command)
    assert json.loads(capsys.readouterr().out)["tokens"] == 2 * tokens


@pytest.mark.parametrize(("flags", "lr"), [("--lora", 3e-3), ("--config lora.toml", 3e-3), ("--lora --lr 3e-4", 3e-4)])
def test_lora_raises_the_default_rate_however_it_is_asked_for(flags, lr, tmp_path):
    (tmp_path / "lora.toml").write_text("lora = true\n")
    run(COMMANDS["sft"], f"{flags} --out run --steps 1")
    assert json.loads((tmp_path / "run/summary.json").read_text())["config"]["train"]["lr"] == pytest.approx(lr)


@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_adapters_beside_a_reference_warn_of_an_untrained_end_token(name, capsys):
    palm = PaLM.from_pretrained("base")
    palm.metadata = {"end_token_trained": False}
    palm.save_pretrained("base")
    run(COMMANDS[name], "--lora --dry-run")
    assert "run sft first" in capsys.readouterr().err


def test_a_batch_that_is_larger_than_the_data_is_named(capsys):
    run(COMMANDS["sft"], "--batch-size 1000 --dry-run")
    assert "--batch-size 1000 is more than the 27 examples" in capsys.readouterr().err


def test_a_version_1_run_resumes_and_a_version_1_reward_model_scores_as_released(tmp_path, capsys):
    """tuning-v1 holds a paused run of the released sft, and what that version gave in the end."""
    shutil.copytree(ROOT / "tests/fixtures", tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / "tuning-v1/expected.json").read_text())
    main(["sft", "--out", "tuning-v1/sft", "--resume", "--stop-after", "4"])
    main(["sft", "--out", "tuning-v1/sft", "--resume"])
    assert lines(capsys.readouterr().out)[-1]["valid_loss"] == pytest.approx(expected["valid_loss"], rel=1e-5)
    assert not PaLM.from_pretrained("tuning-v1/sft").metadata
    flags = "--model reward-v1 --data tuning-v1/pairs.jsonl --seq-len 48 --columns unused=system unused=question"
    main(["score", "--device", "cpu", *flags.split()])
    assert [line["chosen"] for line in lines(capsys.readouterr().out)] == pytest.approx(expected["scores"], rel=1e-5)
