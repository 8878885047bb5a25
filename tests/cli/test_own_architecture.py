"""A user's own architecture goes through every command, with --model-class."""

import contextlib
import io
import json
import math
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from processes import run_ranks
from support import ROOT, relative_error

from palm_flash import RewardModel
from palm_flash.checkpoint.folder import read_model
from palm_flash.cli import main
from palm_flash.training.parallel import FSDP_ON_CPU
from palm_flash.training.user_code import palm_class

ADDED = {"Gated": "layers.0.gate", "Relu": "layers.0.proj_in.weight"}
SHORT = "--device cpu --batch-size 4 --steps 4 --eval-every 4"
TUNE = "--device cpu --batch-size 4 --steps 2 --eval-every 2 --warmup-steps 0 --no-lora"
PRETRAIN = (
    f"pretrain --preset tiny --dim 32 --depth 1 --data LICENSE --seq-len 32 --dropout 0 --sample-tokens 2 {SHORT}"
)
RL = "--prompts pairs.jsonl --max-new-tokens 4 --minibatches 1 --epochs 1 --eval-samples 4"
TUNING = {
    "sft": "sft --data pairs.jsonl",
    "reward": "reward --data pairs.jsonl",
    "dpo": "dpo --data pairs.jsonl",
    "ppo": f"ppo --reward judge {RL}",
    "grpo": f"grpo --reward judge {RL} --group-size 2",
}


def run(name, command):
    """What the command prints. It runs as the class `name`, or with None as the stock one."""
    with (
        mock.patch("palm_flash.runs.monitor.Monitor.draw_curves"),
        mock.patch("palm_flash.tasks.sft.SAMPLE_TOKENS", 2),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        main(command.split() + ([] if name is None else ["--model-class", f"own_models:{name}"]))
    return out.getvalue()


def load(name, folder):
    return palm_class(f"own_models:{name}").from_pretrained(folder).eval()


def stored(folder):
    return {key.removeprefix("palm."): tensor for key, tensor in read_model(Path(folder)).tensors.items()}


def distance(first, second):
    first, second = (torch.cat([t.flatten() for _, t in sorted(stored(run).items())]) for run in (first, second))
    return relative_error(first, second)


@pytest.fixture(scope="module", params=ADDED)
def name(request, tmp_path_factory):
    """The class's name, in a folder that holds its module, data, and the runs `base` and `judge`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp(request.param))
        patch.setattr(sys, "path", list(sys.path))
        for source in ("tests/fixtures/own_models.py", "LICENSE"):
            shutil.copy(ROOT / source, ".")
        pairs = ({"prompt": f"{n}:", "chosen": " good", "rejected": " bad"} for n in range(30))
        Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        run(request.param, f"{PRETRAIN} --out base")
        run(request.param, f"{TUNING['reward']} --model base {SHORT} --out judge")
        yield request.param
    del sys.modules["own_models"]


def test_it_pretrains_resumes_and_goes_on(name):
    run(name, f"{PRETRAIN} --out parts --stop-after 2")
    assert distance("parts", "base") > 1e-3
    run(name, "pretrain --resume --out parts")
    assert distance("parts", "base") == 0
    summary = json.loads(run(name, f"pretrain --model base --data LICENSE --sample-tokens 0 {SHORT} --out more"))
    assert summary["valid_bpb"] < 8 and not torch.equal(stored("more")[ADDED[name]], stored("base")[ADDED[name]])


@pytest.mark.parametrize("command", TUNING)
def test_its_own_parameters_learn_in_tuning(name, command):
    run(name, f"{TUNING[command]} --model base {TUNE} --out {command}")
    assert 0 < relative_error(stored(command)[ADDED[name]], stored("base")[ADDED[name]]) < 0.5


def test_lora_tunes_it_and_merges_into_it(name):
    run(name, f"{TUNING['sft']} --model base {SHORT} --lora --out lora")
    palm, tokens = load(name, "lora"), torch.tensor([list(b"1: good")])
    tuned = palm(tokens)
    assert relative_error(tuned, palm(tokens, disable_lora=True)) > 1e-3
    palm.merge_finetune_params("tuned")
    assert relative_error(palm(tokens), tuned) < 1e-5


def test_eval_score_and_generate_give_what_its_forward_does(name):
    palm, tokens = load(name, "base"), torch.tensor([list(b"The Software")])
    for _ in range(6):
        tokens = torch.cat((tokens, palm(tokens)[:, -1:].argmax(dim=-1)), dim=1)
    Path("prompt.txt").write_text("The Software\n")
    line = run(name, "generate --model base --device cpu --prompts prompt.txt --temperature 0 --max-new-tokens 6")
    assert json.loads(line)["completion"] == bytes(tokens[0, 12:].tolist()).decode(errors="replace")

    Path("short.txt").write_text(text := "free of charge, to any")
    tokens = torch.tensor([palm.tokenizer.eos_token, *text.encode()])
    bits = F.cross_entropy(palm(tokens[None, :-1])[0], tokens[1:]).item() / math.log(2)
    assert json.loads(run(name, "eval --model base --device cpu --data short.txt"))["bpb"] == pytest.approx(bits, 1e-4)

    scored = json.loads(run(name, "score --model judge --device cpu --data pairs.jsonl").splitlines()[0])
    judge = RewardModel.with_palm_class(type(palm)).from_pretrained("judge")
    assert type(judge.palm) is type(palm) and scored["chosen"] > scored["rejected"]


def test_the_other_commands_take_it(name, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
    assert run(name, "chat --model base --device cpu --max-new-tokens 3 --temperature 0").endswith("\n")
    assert json.loads(run(name, "inspect --model base --data pairs.jsonl").splitlines()[0])["learned"] == [" good"]
    assert f"{name}Block stands in place of ParallelBlock" in run(name, "doctor --model base --device cpu")
    run(name, "quantize --model base --out int8")
    tokens = torch.tensor([list(b"The Software")])
    assert 0 < relative_error(load(name, "int8")(tokens), load(name, "base")(tokens)) < 0.02


@pytest.mark.parametrize("out", ["exported", "exported.gguf"])
def test_export_refuses_it_by_name(name, out):
    with pytest.raises(SystemExit, match=name):
        run(None, f"export --model base --out {out}")
    assert not Path(out).exists()


@pytest.mark.parametrize("command", ["generate --prompt a", "doctor", f"{TUNING['sft']} --out never"])
def test_it_is_never_opened_as_the_stock_model(name, command):
    with pytest.raises(SystemExit, match=f"--model-class own_models:{name}"):
        run(None, f"{command} --model base")


def on_each_rank(name, folder, commands):
    os.chdir(folder)
    for command in commands:
        run(name, command)


@pytest.mark.distributed
def test_two_processes_train_and_tune_it(name):
    parallel = "fsdp" if name == "Gated" and FSDP_ON_CPU else "ddp"
    commands = [f"{PRETRAIN} --out {parallel} --stop-after 2", f"pretrain --resume --out {parallel}"]
    commands += [f"{flags} --model base {TUNE} --out {parallel}-{key}" for key, flags in TUNING.items()]
    run_ranks(on_each_rank, 2, name, os.getcwd(), [f"{command} --parallel {parallel}" for command in commands])
    assert distance(parallel, "base") < 1e-4
    for key in TUNING:
        assert 0 < relative_error(stored(f"{parallel}-{key}")[ADDED[name]], stored("base")[ADDED[name]]) < 0.5
