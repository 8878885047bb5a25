import io
import json
import math
import re
import socket
import sys

import killing
import pytest
import torch
from support import ROOT

from palm_flash.cli import COMMANDS, main

TINY = ["pretrain", "--preset", "tiny", "--device", "cpu", "--batch-size", "4", "--sample-tokens", "8"]
TEXT = ["--data", str(ROOT / "LICENSE")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli") / "run"
    main([*TINY, *TEXT, "--steps", "10", "--out", str(folder)])
    return folder


def test_with_no_data_it_trains_offline_and_fills_the_run_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it touched the network"))
    main([*TINY, "--steps", "30", "--eval-every", "30", "--dim", "32", "--depth", "1", "--batch-size", "16"])
    out, err = capsys.readouterr()
    folder = tmp_path / json.loads(out)["out"]
    summary = json.loads((folder / "summary.json").read_text())
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert "--data enwik8" in err and summary["data"].startswith("built-in") and summary["data"] in err
    assert summary["valid_bpb"] < 6 and summary["test_bpb"] < 6 and summary["attention_backend"] == "flash"
    assert summary["train_seconds"] > 0 and summary["tokens_per_second"] > 0
    assert "tok/s" in err and "\r" not in err and "warning" not in err  # as a cluster's log file would hold it
    assert lines[-1]["loss"] < lines[0]["loss"] and lines[-1]["sample"]
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_resumes_exactly_in_a_new_process_from_the_folder_alone(run, tmp_path):
    main([*TINY, *TEXT, "--steps", "10", "--stop-after", "5", "--out", str(tmp_path)])
    process, _ = killing.start(["pretrain", "--resume"], str(tmp_path))
    process.join()
    assert process.exitcode == 0
    assert (tmp_path / "model/model.safetensors").read_bytes() == (run / "model/model.safetensors").read_bytes()


def test_out_none_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main([*TINY, *TEXT, "--steps", "1", "--out", "None", "--model", "None", "--"])
    assert json.loads(capsys.readouterr().out)["out"] is None and not list(tmp_path.iterdir())


def test_generate_streams_a_repeatable_continuation(run, capsys):
    texts = []
    for seed in "112":
        main(["generate", "--model", str(run), "--prompt", "Größe", "--seed", seed, "--max-new-tokens", "30"])
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != texts[2] and texts[0].startswith("Größe")


def test_generate_stays_within_the_trained_length_unless_told(run, capsys):
    main(["generate", "--model", str(run), "--prompt", "x" * 60, "--temperature", "0"])
    assert len(capsys.readouterr().out) == 64 + len("\n")


def test_eval_scores_the_whole_file_at_the_trained_length(run, capsys):
    main(["eval", "--model", str(run), *TEXT])
    result = json.loads(capsys.readouterr().out)
    assert (result["bytes"], result["seq_len"]) == ((ROOT / "LICENSE").stat().st_size, 64)
    assert 0 < result["bpb"] < math.log2(256)


def test_doctor_gives_each_case_a_kernel_and_a_reason(capsys):
    main(["doctor", "--device", "cpu"])
    out = capsys.readouterr().out
    assert torch.__version__ in out and "not flash: the CPU kernel has no dropout" in out


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["fly"], "no command 'fly'"),
        (["pretrain", "--preset", "huge"], "no preset 'huge'"),
        (["pretrain", "--preset", "540b", *TEXT, "--seq-len", "8"], "540.35 billion parameters"),
        ([*TINY, "--stepz", "3"], "did you mean --steps?"),
        ([*TINY, "--steps", "many"], "--steps"),
        ([*TINY, "--steps", "3", "--seconds", "3"], "either steps or seconds"),
        ([*TINY, "--lr", "-1"], "lr must be"),
        ([*TINY, "--device", "gpu"], "device must be"),
        ([*TINY, "--data", "missing.txt"], "missing.txt"),
        ([*TINY, *TEXT, "--seq-len", "5000"], "too short"),
        ([*TINY, "--epochs", "1", "--tokens", "9"], "only one"),
        ([*TINY, "--batch-size", "1000000000000"], "--batch-size"),
        ([*TINY, "--batch-size", "1e20"], "--batch-size"),
        ([*TINY, "--out", ""], "--out"),
        ([*TINY, "--out", str(ROOT / "LICENSE/run")], "LICENSE is a file; --out"),
        ([*TINY, "--num-tokens", "10"], "--num-tokens 10"),
        ([*TINY, "--epochs", "1e300"], "and under"),
        ([*TINY, "--steps"], "--steps: expected one argument"),
        ([*TINY, "--optimizer", "sgd"], "muon, adamw"),
        ([*TINY, "--fp8=yes"], "--fp8"),
        ([*TINY, "stray"], "unknown argument 'stray'"),
        ([*TINY, "--config", "missing.toml"], "missing.toml"),
        (["generate", "--model", "x", "--prompt", "caf\udce9"], "--prompt is not UTF-8"),
        (["compare", "missing"], "no run folder"),
        (["generate"], "--model"),
        (["generate", "--model", "./missing"], "missing"),
    ],
)
def test_a_mistake_ends_in_one_line_and_leaves_nothing(args, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        main(args)
    assert cause in stop.value.code and "\n" not in stop.value.code
    assert not list(tmp_path.iterdir())


def test_running_out_of_memory_says_what_to_change(monkeypatch, tmp_path):
    monkeypatch.setattr("palm_flash.training.step.Stepper._update", lambda *_: torch.empty(2**55))
    with pytest.raises(SystemExit, match=r"out of memory.*--accumulate"):
        main([*TINY, *TEXT, "--out", str(tmp_path)])


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_written_for_the_user(name, capsys):
    with pytest.raises(SystemExit) as stop:
        main([name, "--help"])
    text = capsys.readouterr().out
    assert stop.value.code == 0 and "noqa" not in text and "Config(" not in text
    assert name == "doctor" or f"example:\n  palm-flash {name} " in text
    if "--resume" in text:
        first = text.split("common flags:\n")[1].split("\n\n")[0]
        assert 10 <= first.count("\n  --") + 1 <= 13 and "--out" in first and "\n  --muon-lr" not in first
        assert "speed and memory:" in text and text.count("\n  --epochs") == 1


def test_version(capsys):
    main(["--version"])
    assert re.fullmatch(r"palm-flash \d+\.\d+\.\d+\n", capsys.readouterr().out)


def test_any_text_prints_on_a_cp1252_output(run, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    main(["generate", "--model", str(run), "--prompt", "日本語", "--max-new-tokens", "3"])
    sys.stdout.flush()
    assert written.getvalue().decode().startswith("日本語")


def test_an_error_in_the_users_code_keeps_its_traceback(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = "import palm_flash\nclass Mine(palm_flash.PaLM):\n    def forward(self, *a, **k):\n        int('one')\n"
    (tmp_path / "faulty_model.py").write_text(source)
    with pytest.raises(ValueError, match="invalid literal") as raised:
        main([*TINY, *TEXT, "--model-class", "faulty_model:Mine"])
    assert raised.traceback[-1].path.name == "faulty_model.py"
    with pytest.raises(SystemExit, match="has no class Other"):
        main([*TINY, *TEXT, "--model-class", "faulty_model:Other"])
