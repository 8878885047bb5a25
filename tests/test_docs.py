"""The manual's examples run in order, page by page. Only their data, run lengths and sizes are cut down.

Some commands are only checked for their flags: those that need a download or several processes, the recipes behind
measured figures, which write to out/, and those in a block of plain text.
"""

import bz2
import gzip
import io
import json
import re
import runpy
import shlex
import shutil
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import ROOT

from palm_flash import PaLM, RewardModel
from palm_flash.cli import main
from palm_flash.cli.arguments import from_args
from palm_flash.runs.monitor import Monitor

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_MORE = re.compile(r"^torchrun |enwik8|hf://|HuggingFaceTB/|openai-community/|runs/ten/|dolly|sst5/|\bout/")
SMALLER = {
    "range(1, 401)": "range(1, 3)",
    "num_episodes=100": "num_episodes=1",
    "--vocab-size 8192": "--vocab-size 300",
    "--steps 40 --stop-after 20": "--steps 2 --stop-after 1",
    "num_tokens=20000, dim=512, depth=12": "num_tokens=99, dim=32, depth=1",
}
SHORT = ["--steps", "2", "--eval-every", "2", "--batch-size", "4"]
ROLLOUTS = ["--batch-size", "8", "--minibatches", "1", "--max-new-tokens", "4", "--eval-samples", "8"]
TINY = ["--preset", "tiny", "--sample-tokens", "0", *SHORT]


def write_stand_in(path):
    """A few kilobytes in place of a data set, in the shape that its name suggests."""
    text = "\f".join(f"{n}. {(ROOT / 'LICENSE').read_text()}" for n in range(8))
    if "blimp" in path.name:
        rows = [{"sentence_good": f"{n} cats sit.", "sentence_bad": f"{n} cats sits.", "UID": "a"} for n in range(8)]
    elif "arc" in path.name:
        rows = [{"question": f"{n} and 1?", "choices": [str(n), str(n + 1)], "answer": 1} for n in range(8)]
    else:
        rows = [{"text": part} for part in text.split("\f")]
    text = "".join(json.dumps(row) + "\n" for row in rows) if ".jsonl" in path.suffixes else text
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes({".bz2": bz2.compress, ".gz": gzip.compress}.get(path.suffix, bytes)(text.encode()))


def users_files(folder, text):
    """The files that the pages speak of as the reader's own."""
    if "palm.pt" in text:
        peer = pytest.importorskip("palm_rlhf_pytorch")
        shape = {"num_tokens": 99, "dim": 32, "depth": 1}
        torch.save(peer.PaLM(**shape).state_dict(), "palm.pt")
        torch.save(peer.RewardModel(peer.PaLM(**shape, causal=False)).state_dict(), "reward_model.pt")
    for name in set(re.findall(r"\bDATA/[\w./-]*[\w/]", text)):
        write_stand_in(Path(name, "text.txt") if name.endswith("/") else Path(name))
    shutil.copytree(ROOT / "examples", "examples")
    for name, source in {"ratings.csv": "ratings.csv", "new.csv": "ratings.csv", "prompts.txt": "prompts.txt"}.items():
        shutil.copy(ROOT / "examples" / source, name)
    shutil.copy(ROOT / "LICENSE", folder)
    answers = (json.dumps({"prompt": f"{n} and 1 make", "response": f" {n + 1}"}) for n in range(12))
    (folder / "answers.jsonl").write_text("\n".join(answers))


def our_command(line):
    """The arguments of the line's `palm-flash` command, if it has one."""
    command = re.search(r"(?:^|&& |\| )(?:palm-flash |(?:python|torchrun) .*?(?:(train)\.py|-m palm_flash ))(.*)", line)
    return command and ["pretrain"] * bool(command[1]) + shlex.split(re.split(r" [<>|] ", command[2])[0], comments=True)


def run_command(line):
    """Run a line if it is one of ours, and say whether it was."""
    if not (args := our_command(line)) or NEEDS_MORE.search(line):
        return False
    for length in {"--epochs", "--seconds", "--tokens"} & set(args):  # SHORT gives the length
        del args[args.index(length) : args.index(length) + 2]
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


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda p: p.stem)
def test_a_pages_examples_run(page, earlier_runs, tmp_path, monkeypatch):
    if any("transformers" in code for _, code in examples(page)):
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("an example touched the network"))
    monkeypatch.setattr(Monitor, "draw_curves", lambda self: None)
    monkeypatch.setattr("palm_flash.data.corpus.builtin_file", lambda: ROOT / "LICENSE")
    users_files(tmp_path, page.read_text())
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
            if language == "python" and "HuggingFaceTB/" not in piece:
                exec(compile(piece, page.name, "exec"), scope)
            ran += language == "python" or run_command(piece)
    assert ran


class Parsed(Exception):
    pass


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_commands_have_real_flags_and_its_scripts_exist(page, tmp_path, monkeypatch):
    def stop_once_parsed(*args, **options):
        from_args(*args, **options)
        raise Parsed

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("palm_flash.cli.flags.from_args", stop_once_parsed)
    monkeypatch.setattr("palm_flash.cli.pretrain.continuing", lambda config, source: config)
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        assert all((ROOT / script).exists() for script in re.findall(r"\b(?:examples|benchmarks)/\w+\.py", code))
        for line in code.replace("\\\n", "").splitlines():
            is_run = language in ("python", "bash", "sh") and not NEEDS_MORE.search(line)
            if not is_run and (args := our_command(line)):
                with pytest.raises(Parsed):
                    main(args)


def test_the_example_loop_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["training_loop.py", str(ROOT / "docs/model.md"), "20"])
    runpy.run_path(str(ROOT / "examples/training_loop.py"))
    result, sample = capsys.readouterr().out.splitlines()
    assert float(result.split()[2]) < 6 and len(sample) > 40  # a new model takes 8 bits a byte


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
