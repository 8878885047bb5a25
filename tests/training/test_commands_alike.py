"""What holds for every training command."""

import json
import random
import signal
import sys
from pathlib import Path
from unittest import mock

import killing
import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, small_palm

from palm_flash.cli import main
from palm_flash.data.tokenizer import ByteTokenizer
from palm_flash.tasks.rl.grpo import GRPOConfig
from palm_flash.tasks.rl.ppo import PPOConfig
from palm_flash.training import report

RL = "--model base --prompts pairs.jsonl --reward token_sum:reward --max-new-tokens 4 --minibatches 2 --eval-samples 4"
COMMANDS = {
    "pretrain": "--preset tiny --data text.txt --dim 16 --depth 1 --seq-len 16 --dropout 0.1 --sample-tokens 4",
    "sft": "--model base --data pairs.jsonl --lora",
    "reward": "--model base --data pairs.jsonl",
    "dpo": "--model base --data pairs.jsonl",
    "ppo": RL,
    "grpo": f"{RL} --group-size 4",
}
each_command = pytest.mark.parametrize("name", COMMANDS)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    palm = small_palm(num_tokens=256, depth=1, ff_dropout=0.1)
    palm.tokenizer = ByteTokenizer()
    palm.save_pretrained("base")
    rows = ({"prompt": f"{n}:", "chosen": " good", "rejected": " bad"} for n in range(10, 30))
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("text.txt").write_bytes((ROOT / "LICENSE").read_bytes())
    Path("token_sum.py").write_text("def reward(tokens, *, mask, prompt_mask):\n    return tokens.sum(1)\n")
    yield
    sys.modules.pop("token_sum", None)


def line(name, flags=""):
    return f"{name} {COMMANDS[name]} --device cpu --batch-size 4 {flags}".split()


def result(args, capsys):
    main(args)
    return json.loads(capsys.readouterr().out)


def same_weights(one, other):
    first, second = (load_file(f"{folder}/model.safetensors") for folder in (one, other))
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def losses(folder):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["tokens"], line["loss"]) for line in lines]


@each_command
def test_killed_at_random_moments_the_same_line_reaches_the_same_weights(name):
    args = line(name, "--steps 6 --save-every 2 --eval-every 2 --keep 1 --resume")
    whole, touches = killing.start(args, "whole")
    whole.join()
    assert whole.exitcode == 0
    draw, span = random.Random(name), touches.value
    for moment in (draw.randrange(1, span // 6), draw.randrange(span // 4, span // 2), draw.randrange(1, span // 3)):
        process, _ = killing.start(args, "killed", moment)
        process.join()
        assert process.exitcode == -signal.SIGKILL
    main([*args, "--out", "killed"])
    assert same_weights("killed/model", "whole/model") and losses("killed") == losses("whole")
    assert {path.name for path in Path("killed").iterdir()} == {path.name for path in Path("whole").iterdir()}
    if name in ("ppo", "grpo"):
        assert Path("killed/samples.jsonl").read_text() == Path("whole/samples.jsonl").read_text()


@each_command
def test_a_run_keeps_to_its_plan_and_its_config_file_repeats_it(name, capsys):
    args, before = line(name, "--tokens 70"), set(Path().glob("*"))
    with mock.patch.object(report, "dry_run", wraps=report.dry_run) as planned:
        plan = result([*args, "--dry-run"], capsys)
    assert max(planned.call_args.args[0].model.parameters(), key=torch.numel).is_meta
    assert set(Path().glob("*")) - {Path("__pycache__")} == before and plan["documents"] and plan["train_tokens"]
    assert plan["tokens"] * (plan["steps"] - 1) / plan["steps"] < 70 <= plan["tokens"]

    main([*args, "--out", "first"])
    out, err = capsys.readouterr()
    assert all(json.loads(out)[key] == plan[key] for key in ("parameters", "steps", "passes"))
    assert f"Plan: {plan['parameters']:,} parameters" in err and "on cpu" in err and "Path: attention" in err
    main([name, "--config", "first/config.toml", "--out", "second"])
    assert same_weights("first/model", "second/model")


@each_command
def test_epochs_are_passes_over_the_data_except_in_rl(name, capsys):
    plan = result(line(name, "--epochs 2 --dry-run"), capsys)
    expected = {"pretrain": -(-2 * plan["train_tokens"] // (4 * 16))}
    expected |= {"ppo": PPOConfig.train.steps, "grpo": GRPOConfig.train.steps}
    assert plan["steps"] == expected.get(name, 2 * -(-plan["documents"] // 4))


def test_prompts_named_like_the_runs_samples_stay(capsys):
    Path("mine").mkdir()
    Path("mine/samples.jsonl").write_text(prompts := Path("pairs.jsonl").read_text())
    main(line("ppo", "--steps 1 --prompts mine/samples.jsonl --out mine"))
    assert Path("mine/samples.jsonl").read_text() == prompts and '"after"' in Path("mine/samples-2.jsonl").read_text()
    assert "samples-2.jsonl" in capsys.readouterr().err


def test_validating_on_the_training_file_earns_a_warning(capsys):
    main(line("sft", "--dry-run --valid ./pairs.jsonl"))
    assert "warning: --valid" in capsys.readouterr().err


def test_a_diverged_run_is_refused_by_every_command():
    with pytest.raises(SystemExit, match="diverged"):
        main(line("pretrain", "--lr 1e6 --muon-lr 1e6 --save-every 2 --out dead"))
    for command in ("eval --data text.txt", "generate", "export --out exported"):
        with pytest.raises(SystemExit, match="diverged"):
            main([*command.split(), "--model", "dead"])
