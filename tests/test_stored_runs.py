"""What a released version wrote must open in every later one. Add fixtures for a new format; never remake these."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, relative_error

from palm_flash import PaLM, RewardModel
from palm_flash.cli import main
from palm_flash.data import records
from palm_flash.runs.folder import read_metrics, stored_progress
from palm_flash.runs.monitor import Monitor

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def expected():
    return load_file(FIXTURES / "expected-v1.safetensors")


def test_a_version_1_run_gives_its_stored_logits(expected):
    palm = PaLM.from_pretrained(FIXTURES / "run-v1")
    assert palm.tokenizer.encode("3 and 4 make") == expected["tokens"][0].tolist()
    assert relative_error(palm(expected["tokens"]), expected["logits"]) < 1e-5


def test_a_version_1_run_resumes_to_the_weights_of_an_unbroken_one(expected, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    main(["pretrain", "--out", "run-v1", "--resume"])
    assert relative_error(expected["logits"], expected["resumed_logits"]) > 0.05
    assert relative_error(PaLM.from_pretrained("run-v1")(expected["tokens"]), expected["resumed_logits"]) < 1e-4


def test_a_version_1_reward_model_gives_its_stored_score(expected):
    reward = RewardModel.from_pretrained(FIXTURES / "reward-v1")
    score = reward.score(expected["tokens"], prompt_mask=torch.arange(12)[None] < 5)
    assert relative_error(score, expected["score"]) < 1e-5


def test_a_version_1_run_stays_version_1_and_still_owns_its_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    Path("run-v1/summary.json").write_text('{"data_sha256": ""}')
    Path("run-v1/curves.png").write_text("mine")
    main(["pretrain", "--out", "run-v1", "--resume"])
    assert stored_progress("run-v1")["format_version"] == 1 and Path("run-v1/curves.png").read_text() == "mine"
    assert json.loads(Path("run-v1/summary.json").read_text())["tokens"] == 12 * 4 * 16


@pytest.fixture
def version_2(tmp_path, monkeypatch):
    """Runs of the second release, each stopped at step 2 of 4. expected.json is how that release went on."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "runs-v2", tmp_path / "copy"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(Monitor, "draw_curves", lambda self: None)
    yield json.loads(Path("expected.json").read_text())
    sys.modules.pop("mine_v2", None)


@pytest.mark.parametrize("name", ["pretrain", "sft", "reward", "dpo", "ppo", "grpo"])
def test_a_version_2_run_opens_and_goes_on(name, version_2, capsys):
    (RewardModel if name == "reward" else PaLM).from_pretrained(name)
    main(["compare", name])
    assert json.loads(capsys.readouterr().out)["status"] == "unfinished"
    history, before = read_metrics(Path(name)), Path(name, "state/state.safetensors").read_bytes()
    main([name, "--out", name, "--resume"])
    assert "starts from" not in capsys.readouterr().err
    *earlier, last = read_metrics(Path(name))
    assert earlier[: len(history)] == history and stored_progress(name)["step"] == last["step"] == 4
    assert Path(name, "state/state.safetensors").read_bytes() != before
    expected = version_2.get(name, {})  # the arithmetic of PPO and GRPO has been corrected since
    assert {figure: last[figure] for figure in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["pretrain", "sft", "reward", "dpo", "ppo", "grpo"])
def test_a_version_2_config_file_still_starts_a_run(name, version_2, capsys):
    main([name, "--config", f"{name}/config.toml", "--dry-run"])
    assert json.loads(capsys.readouterr().out)["steps"] == 4


@pytest.mark.parametrize("name", ["pretrain", "sft", "reward", "dpo", "ppo", "grpo"])
def test_a_version_2_run_that_has_ended_prints_its_results_again(name, version_2, capsys):
    model = Path(name, "model/model.safetensors").read_bytes()
    main([name, "--out", name, "--resume", "--steps", "2"])
    assert json.loads(capsys.readouterr().out)["steps"] == 2
    assert Path(name, "model/model.safetensors").read_bytes() == model


def test_a_run_whose_records_are_now_read_more_fully_goes_on_unless_they_changed(version_2, monkeypatch, capsys):
    def write(reply):
        turns = [("user", "Hi", 1), ("assistant", "No", 0), ("user", "Again", 1), ("assistant", reply, 1)]
        chats = (
            [{"role": role, "content": f"{text} {n}", "loss_weight": weight} for role, text, weight in turns]
            for n in range(8)
        )
        Path("weighted.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))

    write("Yes")
    flags = "--model pretrain --data weighted.jsonl --seq-len 128 --steps 3 --stop-after 1 --out weighted"
    with monkeypatch.context() as earlier:  # that version ignored loss_weight
        earlier.setattr(records, "read_file", records.read_file_as_version_2)
        main(["sft", *flags.split()])
    main(["sft", "--out", "weighted", "--resume", "--stop-after", "2"])
    assert "read more completely" in capsys.readouterr().err and stored_progress("weighted")["step"] == 2
    write("Never")
    with pytest.raises(SystemExit, match="other data"):
        main(["sft", "--out", "weighted", "--resume"])
