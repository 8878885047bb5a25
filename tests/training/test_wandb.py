import json
import signal
from pathlib import Path
from unittest import mock

import pytest

from palm_flash.runs.folder import read_metrics
from palm_flash.runs.monitor import Wandb
from palm_flash.tasks.pretrain import pretrain, pretraining_loop


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}
    for name, value in (settings | dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    yield (module := pytest.importorskip("wandb"))
    module.teardown()


def records(path):
    """A 7-byte header, then records with 7-byte headers of their own. None spans blocks in a file this small."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place = path.read_bytes(), 7
    while place < len(data):
        end = place + 7 + int.from_bytes(data[place + 4 : place + 6], "little")
        yield Record.FromString(data[place + 7 : end])
        place = end


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_the_real_client_gets_the_settings_and_every_line_under_one_id(wandb, config, capsys):
    pretrain(config(wandb=True, stop_after=5, sample_tokens=2))
    pretrain(config(wandb=True, resume=True, sample_tokens=2))
    wandb.teardown()
    files = sorted(Path(config().train.out).glob("wandb/offline-run-*/*.wandb"))
    found = [record for path in files for record in records(path)]
    logged = [values(record.history.item) for record in found if record.HasField("history")]
    expected = read_metrics(Path(config().train.out))
    by_step = {}
    for row in logged:
        by_step.setdefault(row["step"], {}).update({name: row[name] for name in row if not name.startswith("_")})
    assert list(by_step.values()) == expected
    assert any(record.metric.step_metric == "step" for record in found)
    assert any(values(record.config.update).get("batch_size") == 4 for record in found)
    assert any("test_bpb" in values(record.summary.update) for record in found)
    out, err = capsys.readouterr()
    assert len({path.name for path in files}) == 1 and not out and "failed" not in err


@pytest.mark.parametrize("call", ["side_effect", "return_value.log.side_effect", "return_value.finish.side_effect"])
def test_a_logger_that_fails_ends_no_run(wandb, config, call, monkeypatch, capsys):
    monkeypatch.setattr(wandb, "init", mock.MagicMock(**{call: ConnectionError("the service is down")}))
    assert pretrain(config(wandb=True))["steps"] == 10
    assert capsys.readouterr().err.count("wandb failed") == 1


def test_a_planned_stop_is_no_failure_and_the_run_keeps_a_chosen_id(wandb, config, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "chosen")
    pretrain(config(wandb=True, stop_after=4, log_every=1))
    monkeypatch.delenv("WANDB_RUN_ID")
    wandb.teardown()
    loop = pretraining_loop(config(wandb=True, resume=True, log_every=1))
    monkeypatch.setattr(loop.task, "report", lambda: signal.raise_signal(signal.SIGTERM) or {})
    with pytest.raises(SystemExit):
        loop.run()
    wandb.teardown()
    files = sorted(Path(config().train.out).glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in files} == {"run-chosen.wandb"}
    found = list(records(files[-1]))
    assert [record.exit.exit_code for record in found if record.HasField("exit")] == [0]


def test_steps_that_are_logged_again_after_a_kill_are_not_dropped(wandb, tmp_path):
    logger = Wandb({}, tmp_path)
    for step in (1, 2, 3, 2, 3):
        logger.log({"step": step, "loss": 1.0})
    logger.close({})
    wandb.teardown()
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    logged = [values(record.history.item) for record in records(file) if record.HasField("history")]
    assert [row["step"] for row in logged] == [1, 2, 3, 2, 3]
