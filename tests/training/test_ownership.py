import errno
import json
import os
import shutil
import signal
import time
from pathlib import Path

import killing
import pytest
import torch
from processes import run_ranks
from support import ROOT

from palm_flash import PaLM
from palm_flash.cli import main
from palm_flash.cli.pretrain import pretrain_config
from palm_flash.runs.folder import trained_length
from palm_flash.runs.ownership import ENTRIES, held
from palm_flash.tasks.pretrain import pretrain, pretraining_loop

LINE = ["pretrain", "--preset=tiny", "--device=cpu", "--seq-len=16", "--sample-tokens=0", f"--data={ROOT}/LICENSE"]
LINE += ["--dim=16", "--depth=1", "--batch-size=2"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ENTRIES)
def test_a_folder_with_one_of_a_runs_names_is_refused(config, tmp_path, name, resume):
    (tmp_path / name).write_text('{"step": 1, "mine": true}\n')
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=name):
        pretrain(config(".", resume=resume))
    assert contents(tmp_path) == before


def test_a_model_whose_state_was_deleted_is_not_started_over(config, tmp_path):
    pretrain(config(steps=1))
    shutil.rmtree(tmp_path / "run/state")
    with pytest.raises(FileExistsError, match="no checkpoint"):
        pretrain(config(resume=True))


@pytest.mark.parametrize("inner", ["state", "model", "model/deeper", "../run/state"])
def test_no_run_starts_where_another_saves(config, inner):
    pretraining_loop(config())
    with pytest.raises(FileExistsError, match="where the run"):
        pretrain(config(f"run/{inner}"))


def test_files_of_the_users_outlast_saves_whenever_they_came(config, tmp_path, monkeypatch, capsys):
    monkeypatch.undo()  # the curves are written
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **options: None)
    run = tmp_path / "run"
    (run / "step-2").mkdir(parents=True)
    for name in ("curves.png", "step-2/config.json"):
        (run / name).write_text("mine")
    pretrain(config(stop_after=2, keep=1))
    for name in ("config.toml", "summary.json", "model/README.md", "model/tokenizer.json", "state/notes.txt"):
        (run / name).write_text("mine")
    mine = {path: text for path, text in contents(run).items() if text == b"mine"}
    pretrain(config(resume=True, keep=1, save_every=4))
    assert len(mine) == 7 and mine.items() <= contents(run).items()
    assert sorted(path.name for path in run.glob("*-2.*")) == ["config-2.toml", "curves-2.png", "summary-2.json"]
    main(["compare", str(run)])
    assert json.loads(capsys.readouterr().out)["status"] == "finished"


def test_keep_leaves_the_last_models_beside_the_latest(config, tmp_path):
    pretrain(config("paused", stop_after=6))
    pretrain(config(keep=2, save_every=2, stop_after=4))
    pretrain(config(keep=2, save_every=2, resume=True))
    assert sorted(path.name for path in (tmp_path / "run").glob("step-*")) == ["step-6", "step-8"]
    kept, paused = (PaLM.from_pretrained(tmp_path / name).state_dict() for name in ("run/step-6", "paused"))
    assert all(torch.equal(kept[key], paused[key]) for key in paused) and trained_length(tmp_path / "run/step-6") == 16


def test_a_running_job_refuses_a_second_until_it_is_killed(tmp_path, capsys):
    out, args = str(tmp_path / "run"), [*LINE, "--steps", "8", "--save-every", "1", "--resume"]
    first, touches = killing.start(args, out, 150, signal.SIGSTOP)
    try:
        while touches.value < 150 and first.is_alive():
            time.sleep(0.02)
        before = contents(out)
        with pytest.raises(SystemExit, match="still going in another process"):
            main([*args, "--out", out])
        assert contents(out) == before
    finally:
        first.kill()
        first.join()
    main([*args, "--out", out])
    assert json.loads(capsys.readouterr().out)["steps"] == 8


def refusal(config):
    with pytest.raises(BlockingIOError) as raised:
        pretrain(config)
    return str(raised.value)


@pytest.mark.distributed
def test_every_rank_is_refused_a_held_run(config, tmp_path):
    pretrain(config(stop_after=1))
    with held(tmp_path / "run"):
        assert all("still going" in text for text in run_ranks(refusal, 2, config(resume=True)))


def test_an_idle_loop_yields_to_another_process_but_not_to_its_own(config, tmp_path):
    loop = pretraining_loop(config(stop_after=2))
    loop.run()
    pretraining_loop(config(resume=True))
    assert loop.run()["steps"] == 10
    other, _ = killing.start(["pretrain", "--resume", "--steps", "11"], str(tmp_path / "run"))
    other.join()
    with pytest.raises(BlockingIOError, match="taken over"):
        loop.run()


def test_runs_that_start_together_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [pretrain_config(LINE[1:]).train.out for _ in range(2)] == ["runs/pretrain-1", "runs/pretrain-2"]


def test_a_run_that_never_saved_starts_again_with_its_own_settings(config, tmp_path, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.toml").write_text("steps = 1")  # the user's, which flags may have overridden
    pretraining_loop(config(steps=3))
    main(["pretrain", "--out", str(tmp_path / "run"), "--resume"])
    out, err = capsys.readouterr()
    assert json.loads(out)["tokens"] == 3 * 4 * 16 and "starts from its first step" in err


@pytest.mark.parametrize("touch", ["edited", "added", "linked"])
def test_keep_leaves_alone_an_earlier_model_that_the_user_has_touched(config, tmp_path, touch):
    pretrain(config(keep=1, save_every=2, stop_after=4))
    old = tmp_path / "run/step-2"
    if touch == "linked":
        old.symlink_to(old.rename(tmp_path / "elsewhere"))
    else:
        (old / ("config.json" if touch == "edited" else "notes.txt")).write_text("mine")
    before = contents(old.resolve())
    pretrain(config(keep=1, save_every=2, resume=True))
    assert contents(old.resolve()) == before and len(before) >= 2
    assert sorted(path.name for path in (tmp_path / "run").glob("step-*")) == ["step-2", "step-8"]


def test_a_copy_of_the_state_is_ignored_and_kept(config, tmp_path):
    expected = pretrain(config("whole"))["test_bpb"]
    pretrain(config(stop_after=2))
    backup = Path(
        shutil.copy(tmp_path / "run/state/state.safetensors", tmp_path / "run/state/state-backup.safetensors")
    )
    before = backup.read_bytes()
    pretrain(config(stop_after=4, resume=True))
    assert pretrain(config(resume=True))["test_bpb"] == expected and backup.read_bytes() == before


@pytest.mark.parametrize("part", ["model", "state"])
def test_a_linked_part_is_refused_before_training(config, tmp_path, part):
    pretrain(config(stop_after=2))
    (tmp_path / "run" / part).symlink_to((tmp_path / "run" / part).rename(tmp_path / "elsewhere"))
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"{part} is a link"):
        pretraining_loop(config(resume=True))
    assert contents(tmp_path) == before


@pytest.fixture
def permissions(monkeypatch):
    """Read-only modes hold, even if the tests run as root."""
    real_open = Path.open

    def writable(path, mode=os.W_OK):
        return mode != os.W_OK or not os.path.exists(path) or bool(os.stat(path).st_mode & 0o200)

    def checked_open(path, mode="r", *args, **options):
        if set(mode) & set("wa+") and not writable(path):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real_open(path, mode, *args, **options)

    monkeypatch.setattr(os, "access", writable)
    monkeypatch.setattr(Path, "open", checked_open)


def test_a_read_only_file_is_saved_along_and_a_read_only_folder_refused(config, tmp_path, permissions):
    pretrain(config(stop_after=2))
    (card := tmp_path / "run/model/README.md").write_text("mine")
    for path in card.parent.iterdir():
        path.chmod(0o444)
    assert pretrain(config(resume=True, keep=1))["steps"] == 10
    assert card.read_text() == "mine" and card.stat().st_mode & 0o777 == 0o444
    card.parent.chmod(0o555)
    with pytest.raises(PermissionError, match="model is read-only"):
        pretraining_loop(config(resume=True, steps=11))


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_earns_a_warning(config, monkeypatch, number):
    def flock(*args):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.warns(UserWarning, match="lock"):
        assert pretrain(config(steps=2))["steps"] == 2


def test_a_resume_removes_what_a_killed_save_left(config, tmp_path):
    pretrain(config(steps=2))
    (tmp_path / "run/.writing/state").mkdir(parents=True)
    pretrain(config(steps=2, resume=True))
    assert not (tmp_path / "run/.writing").exists()


@pytest.mark.parametrize("text", ["{}\n", "[]\n", "[" * 100_000 + "\n"], ids=["object", "list", "deep"])
@pytest.mark.parametrize("name", [".palm-flash.json", "state/progress.json", "metrics.jsonl", "model/config.json"])
def test_an_emptied_file_of_a_run_is_named_in_one_line(config, tmp_path, name, text):
    pretrain(config(steps=1))
    (tmp_path / "run" / name).write_text(text)
    commands = ["generate --model"] if "model" in name else ["pretrain --resume --out", "compare"]
    for command in commands:
        with pytest.raises(SystemExit, match=Path(name).name):
            main([*command.split(), str(tmp_path / "run")])
