"""`label`: a person's choices become pairs, and none is lost or asked for twice."""

import io
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from support import small_palm

from palm_flash.cli import main
from palm_flash.data.records import read_records

LABEL = "label --model a --prompts prompts.jsonl --out pairs.jsonl --max-new-tokens 6"
PROMPTS = ["One", "Two \x1b[2J", "Three", "Four"]


@pytest.fixture
def label(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, letters in ("a", b"abc"), ("x", b"xyz"):  # each model writes these alone
        palm = small_palm(num_tokens=256, depth=1)
        with torch.no_grad():
            palm.reset_parameters(output_scale=0)
            palm.token_emb.weight[:, 0] = 1
            palm.token_emb.weight[list(letters), 0] = 9
        palm.save_pretrained(name)
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))

    def run(answers, flags=""):
        monkeypatch.setattr(sys, "stdin", answers if hasattr(answers, "readline") else io.StringIO(answers))
        main(f"{LABEL} {flags}".split())
        return capsys.readouterr()

    return run


def pairs():
    return [json.loads(line) for line in Path("pairs.jsonl").read_text().splitlines()]


def test_choices_become_pairs_and_a_second_start_asks_only_the_rest(label):
    printed = label("what?\n B \nt\ns\nq\n")
    first, second = re.findall(r"\[[ab]\] (.*)", printed.err)[:2]
    assert pairs() == [{"prompt": "One", "chosen": second, "rejected": first}]
    assert json.loads(printed.out) == {"out": "pairs.jsonl", "pairs": 1, "ties": 1, "skipped": 1, "left": 2}
    assert "\x1b" not in printed.err and "Two \\x1b[2J" in printed.err
    label("a\na\na\n")
    assert [pair["prompt"] for pair in pairs()] == ["One", "Three", "Four"]
    for name in "reward", "dpo":
        main([name, "--model", "a", "--data", "pairs.jsonl", "--steps", "1", "--out", "None"])


def test_two_models_come_in_random_order_and_the_pair_names_the_winner(label):
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": f"No. {n}"}) + "\n" for n in range(12)))
    label("a\n" * 12, "--against x --seed 0")
    assert {pair["model"] for pair in pairs()} == {"a", "x"}
    assert all(set(pair["chosen"]) <= set({"a": "abc", "x": "xyz"}[pair["model"]]) for pair in pairs())
    assert len(read_records("pairs.jsonl")) == 12


def test_a_chat_stays_a_chat(label):
    turns = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    Path("prompts.jsonl").write_text(json.dumps({"messages": turns}))
    label("a\n")
    (record,) = read_records("pairs.jsonl")
    assert [m.content for m in record.context] == ["Be brief", "Hi"] and record.replies[0][0].role == "assistant"
    assert json.loads(label("a\n").out)["pairs"] == 0


def test_an_answer_is_in_the_file_before_the_next_question(label):
    class Killed:
        def readline(self):
            if pairs():
                raise KeyboardInterrupt
            return "a\n"

    with pytest.raises(SystemExit):
        label(Killed())
    with Path("pairs.jsonl").open("a") as file:
        file.write('{"prompt": "Tw')  # as a full disk would leave it
    assert "cut short" in label("a\n").err and [pair["prompt"] for pair in pairs()] == PROMPTS[:2]


def test_equal_responses_are_never_offered(label):
    assert json.loads(label("a\n", "--temperature 0").out)["skipped"] == 4 and pairs() == []


@pytest.mark.parametrize(("out", "message"), [("prompts.jsonl", "1 is not a pair"), ("pairs.csv", "ends in .jsonl")])
def test_a_file_of_something_else_is_left_alone(label, out, message):
    before = Path("prompts.jsonl").read_text()
    with pytest.raises(SystemExit, match=message):
        label("a\n", f"--out {out}")
    assert Path("prompts.jsonl").read_text() == before
