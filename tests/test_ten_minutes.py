import importlib.util
import json
import random
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import ROOT

pytest.importorskip("tokenizers")


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("palm_flash.runs.monitor.Monitor.draw_curves", lambda self: None)
    # Not under its own name, which is the reward's module: an error that passes through that keeps its traceback.
    spec = importlib.util.spec_from_file_location("script", ROOT / "examples/ten_minutes.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def run(script, monkeypatch):
    """The full size's own flags, with the sizes and lengths cut down."""
    full = script.SIZES["full"]
    short = {name: re.sub(r"--seconds \S+", "--steps 2", getattr(full, name)) for name in ("pretrain", "grpo")}
    small = replace(
        full, excerpt=9000, vocabulary=300, problems=100, tests=20, longest=4, sft_steps=2, sft="--batch-size 4",
        pretrain=short["pretrain"] + " --dim 16 --depth 1 --dim-head 8 --seq-len 96 --batch-size 2 --sample-tokens 0",
        grpo=short["grpo"] + " --batch-size 4 --eval-samples 4", text_bytes=40, chat=full.chat + " --steps 2",
    )  # fmt: skip
    monkeypatch.setitem(script.SIZES, "tiny", small)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    Path("my <b> book.txt").write_text("".join(f"Part {n} of a café's | tale.\n\f\n" for n in range(400)), "utf-8")
    Path("pairs.jsonl").write_text('{"sentence_good": "a tale", "sentence_bad": "tale a"}')

    def run(*flags):
        usual = ["--data", "my <b> book.txt", "--separator", r"\f", "--out", "my run", "--size", "tiny"]
        monkeypatch.setattr(sys, "argv", ["ten_minutes.py", *usual, *flags])
        script.main()

    return run


def test_every_stage_runs_once_and_is_reported(run, capsys):
    run("--evals", "pairs.jsonl")
    report = Path("my run/report.md").read_text("utf-8")
    grpo, more = (json.loads(Path("my run", name, "summary.json").read_text()) for name in ("grpo", "more-sft"))
    assert more["config"]["train"]["seconds"] == pytest.approx(grpo["train_seconds"], abs=1e-3)
    assert more["config"]["model"] == grpo["config"]["model"]
    assert r"my \<b\> book" in report and "| grpo | sampled |" in report and "| pairs.jsonl | grpo |" in report
    last = json.loads(Path("my run/chat/summary.json").read_text())
    assert last["config"]["model"] == "my run/grpo" and last["config"]["data"][1] == "my run/task/text.jsonl"
    assert "| chat | greedy |" in report and "| pairs.jsonl | chat |" in report
    assert (
        ("](curves.png)" in report)
        == Path("my run/curves.png").exists()
        == bool(importlib.util.find_spec("matplotlib"))
    )
    assert "only the first 9,000 bytes" in capsys.readouterr().err
    trained, tests = (Path("my run/task", name).read_text().splitlines() for name in ("sft.jsonl", "test.jsonl"))
    seen = "".join([*trained, *(Path("my run/task", name).read_text() for name in ("train.jsonl", "valid.jsonl"))])
    assert len(tests) == 20 and not any(json.loads(line)["messages"][0]["content"] in seen for line in tests)
    assert {len(json.loads(line)["messages"]) for line in trained} == {2, 4, 6}

    run("--evals", "pairs.jsonl")
    assert "$ palm-flash" not in capsys.readouterr().err and Path("my run/report.md").read_text("utf-8") == report
    shutil.rmtree("my run/more-sft")
    for name in ("tokenizer", "sft"):  # as a kill just after the command leaves them
        Path("my run", name, "stage.json").unlink()
    run()
    commands = re.findall(r"^\$ palm-flash (\w+)", capsys.readouterr().err, re.MULTILINE)
    assert commands == ["tokenizer", "sft", "sft", "generate", "generate"]
    with pytest.raises(SystemExit, match="another corpus"):
        run("--data", str(ROOT / "LICENSE"))


@pytest.mark.parametrize(("flags", "cause"), [(["--out", "."], "holds other files"), (["--evals", "x"], "no file")])
def test_a_mistake_stops_it_before_anything_is_written(run, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        run(*flags)
    assert sorted(path.name for path in Path().iterdir()) == ["my <b> book.txt", "pairs.jsonl"]


def test_the_last_stage_is_shown_no_answer_that_the_model_did_not_find(script):
    right, wrong, hello = (
        script.chat(*turns) for turns in (("Spell ab.", "a b"), ("Spell cd.", "c d"), ("Hi", "Hello"))
    )
    chats = [right, wrong, hello, *({"messages": hello["messages"] + last["messages"]} for last in (right, wrong))]
    script.save(Path("train.jsonl"), [right, wrong])
    script.save(Path("sft.jsonl"), chats)
    assert script.solved(Path(), [{"reward": 1.0}, {"reward": 0.0}]) == [right, hello, chats[3], hello]


def test_the_answers_are_right_and_no_problem_comes_twice_in_any_order(script):
    problems = script.draw_problems(replace(script.SIZES["full"], problems=2000, tests=0), random.Random(0))
    solve = {
        "add": lambda parts: sum(map(int, parts)),
        "largest": lambda parts: max(map(int, parts)),
        "sort": lambda parts: " ".join(sorted(parts, key=int)),
        "spell": lambda parts: " ".join(parts[0]),
    }
    seen = set()
    for problem in problems:
        question, reply = (message["content"] for message in problem["messages"])
        parts = re.findall(r"\d+|(?<=Spell )\w+", question)
        assert reply == problem["answer"] == str(solve[problem["kind"]](parts))
        seen.add(tuple(sorted(parts)))
    assert len(seen) == 2000
    assert script.correct([" 12", " 12 3", "1"], ["12"] * 3) == [1, 0, 0]
