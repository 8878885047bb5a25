"""The manual's examples run in order, page by page. Only their corpus, run lengths and sizes are cut down."""

import io
import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import ROOT

from palm_flash import PaLM, RewardModel
from palm_flash.cli import main
from palm_flash.runs.monitor import Monitor

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOT_RUN = ("data", "evaluation", "scaling", "benchmarks")  # these need large files, several processes or a GPU
SMALLER = {
    "num_episodes=100": "num_episodes=1",
    "--steps 40 --stop-after 20": "--steps 2 --stop-after 1",
    "num_tokens=20000, dim=512, depth=12": "num_tokens=99, dim=32, depth=1",
}
SHORT = ["--steps", "2", "--eval-every", "2", "--batch-size", "4"]
ROLLOUTS = ["--batch-size", "8", "--minibatches", "1", "--max-new-tokens", "4", "--eval-samples", "8"]
TINY = ["--preset", "tiny", "--sample-tokens", "0", *SHORT]


def users_files(folder):
    """The files that the pages speak of as the reader's own."""
    peer = pytest.importorskip("palm_rlhf_pytorch")
    shape = {"num_tokens": 99, "dim": 32, "depth": 1}
    torch.save(peer.PaLM(**shape).state_dict(), "palm.pt")
    torch.save(peer.RewardModel(peer.PaLM(**shape, causal=False)).state_dict(), "reward_model.pt")
    shutil.copytree(ROOT / "examples", "examples")
    for name, source in {"ratings.csv": "ratings.csv", "new.csv": "ratings.csv", "prompts.txt": "prompts.txt"}.items():
        shutil.copy(ROOT / "examples" / source, name)
    shutil.copy(ROOT / "LICENSE", folder)
    answers = (json.dumps({"prompt": f"{n} and 1 make", "response": f" {n + 1}"}) for n in range(12))
    (folder / "answers.jsonl").write_text("\n".join(answers))


def run_command(line):
    """Run a line if it is one of ours, and say whether it was. Those for a benchmark's data are its own commands."""
    words = shlex.split(line.split("&&")[-1].split(" > ")[0], comments=True)
    args = ["pretrain", *words[2:]] if words[:2] == ["python", "train.py"] else words[1:]
    if (words[:1] != ["palm-flash"] and words[:2] != ["python", "train.py"]) or re.search(r"\bout/|DATA/|enwik8", line):
        return False
    if args[0] == "pretrain":
        args += [] if "--resume" in args or "--stop-after" in args else SHORT if "--model" in args else TINY
    elif args[0] in ("sft", "reward", "dpo", "ppo", "grpo"):
        args += SHORT + ROLLOUTS * (args[0] in ("ppo", "grpo"))
    main(args)
    return True


def examples(page):
    return re.findall(r"^```(python|bash|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def earlier_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    with mock.patch.object(Monitor, "draw_curves"):
        main(["pretrain", *TINY, "--data", str(ROOT / "LICENSE"), "--out", str(folder / "base")])
    RewardModel(PaLM.from_pretrained(folder / "base")).save_pretrained(folder / "reward")
    return folder


def supply_runs(code, earlier_runs):
    """A run that an example opens, and that its page has not made, is the reader's from another page."""
    for run in re.findall(r"""(?:--model |--reward |from_pretrained\(")(runs/[\w-]+)""", code):
        if not Path(run).exists():
            shutil.copytree(earlier_runs / ("reward" if "reward" in run else "base"), run)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p) and p.stem not in NOT_RUN], ids=lambda p: p.stem)
def test_a_pages_examples_run(page, earlier_runs, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(Monitor, "draw_curves", lambda self: None)
    monkeypatch.setattr("palm_flash.data.corpus.builtin_file", lambda: ROOT / "LICENSE")
    users_files(tmp_path)
    scope, ran = {}, 0
    for language, code in examples(page):
        for large, small in SMALLER.items():
            code = code.replace(large, small)
        if module := re.match(r"# (\w+)\.py\n", code):  # a file for the reader to save
            Path(f"{module[1]}.py").write_text(code)
            sys.modules.pop(module[1], None)
        for piece in [code] if language == "python" else code.replace("\\\n", "").splitlines():
            supply_runs(piece, earlier_runs)
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
            if language == "python":
                exec(compile(piece, page.name, "exec"), scope)
            ran += language == "python" or run_command(piece)
    assert ran >= 2


def test_the_example_loop_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["training_loop.py", str(ROOT / "docs/model.md"), "20"])
    runpy.run_path(str(ROOT / "examples/training_loop.py"))
    result, sample = capsys.readouterr().out.splitlines()
    assert float(result.split()[2]) < 6 and len(sample) > 40  # a new model takes 8 bits a byte


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
