"""The manual's examples run in order, page by page. Only their corpus, run lengths and sizes are cut down."""

import json
import re
import shlex
import shutil

import pytest
import torch
from support import ROOT

from palm_flash.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALLER = {
    "num_episodes=100": "num_episodes=1",
    "num_tokens=20000, dim=512, depth=12": "num_tokens=99, dim=32, depth=1",
}
SHORT = ["--steps", "2", "--eval-every", "2", "--batch-size", "8"]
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
        args += [] if "tiny" in args or "--resume" in args else TINY
    elif args[0] in ("sft", "reward", "dpo", "ppo", "grpo"):
        args += SHORT
    main(args)
    return True


def examples(page):
    return re.findall(r"^```(python|bash|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", ["README", "model", "training", "rlhf", "formats", "migrating"])
def test_a_pages_examples_run(name, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("palm_flash.training.monitor.Monitor.draw_curves", lambda self: None)
    monkeypatch.setattr("palm_flash.data.corpus.builtin_file", lambda: ROOT / "LICENSE")
    users_files(tmp_path)
    if start := {"rlhf": "runs/base", "formats": "runs/pretrain-1"}.get(name):
        main(["pretrain", *TINY, "--data", "LICENSE", "--out", start])
    scope, ran = {}, 0
    for language, code in examples(next(page for page in PAGES if page.stem == name)):
        for large, small in SMALLER.items():
            code = code.replace(large, small)
        if language == "python":
            exec(compile(code, name, "exec"), scope)
        ran += 1 if language == "python" else sum(map(run_command, code.replace("\\\n", "").splitlines()))
    assert ran >= 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
