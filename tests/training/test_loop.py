import json
import signal
from pathlib import Path

import pytest
import torch

from palm_flash import PaLM
from palm_flash.tasks.pretrain import pretrain, pretraining_loop
from palm_flash.training.loop import Diverged


def weights(config):
    return torch.nn.utils.parameters_to_vector(PaLM.from_pretrained(config.train.out).parameters())


def history(config):
    return [json.loads(line) for line in Path(config.train.out, "metrics.jsonl").read_text().splitlines()]


def at_step(loop, step, action):
    updates = loop.task.updates

    def watched(now, progress):
        if now == step:
            action()
        return updates(now, progress)

    loop.task.updates = watched
    return loop


@pytest.mark.parametrize(
    "options", [{}, {"optimizer": "adamw", "precision": "fp16", "short_share": 0.7, "short_len": 8}]
)
def test_a_resumed_run_ends_on_the_same_weights(config, options):
    pretrain(config("whole", **options))
    assert pretrain(config(stop_after=5, **options))["steps"] == 5
    with Path(config().train.out, "metrics.jsonl").open("a") as file:
        file.write('{"step": 6}\n{"step": 7, "lo')  # what a kill leaves
    pretrain(config(resume=True, **options))
    assert torch.equal(weights(config()), weights(config("whole")))
    assert [line["step"] for line in history(config())] == [1, 2, 4, 5, 6, 8, 10]


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_first(config, number, raised):
    handler = signal.getsignal(number)
    with pytest.raises(raised):
        at_step(pretraining_loop(config()), 2, lambda: signal.raise_signal(number)).run()
    assert signal.getsignal(number) == handler
    assert pretraining_loop(config(resume=True)).step == 3


def test_a_non_finite_loss_leaves_the_last_checkpoint(config):
    loop = pretraining_loop(config(save_every=1))
    with pytest.raises(Diverged, match="loss is nan by step 5"):
        at_step(loop, 4, lambda: loop.task.model.norm.weight.data.fill_(torch.nan)).run()
    assert weights(config()).isfinite().all()
    assert pretraining_loop(config(resume=True)).step == 4


def test_a_failed_save_leaves_the_last_checkpoint(config, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    fill = lambda: monkeypatch.setattr("palm_flash.training.run_folder.write_model", full_disk)  # noqa: E731
    with pytest.raises(OSError, match="No space"):
        at_step(pretraining_loop(config(save_every=3)), 4, fill).run()
    assert pretraining_loop(config(resume=True)).step == 3


def test_a_run_is_never_overwritten_or_resumed_as_another(config, tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        pretrain(config(resume=True))
    pretrain(config(steps=2))
    before = weights(config())
    with pytest.raises(FileExistsError, match="--resume"):
        pretrain(config())
    with pytest.raises(ValueError, match="batch_size=4, not 8"):
        pretrain(config(resume=True, batch_size=8))
    (tmp_path / "other.txt").write_text("another text " * 50)
    with pytest.raises(ValueError, match="other data"):
        pretrain(config(resume=True, data=str(tmp_path / "other.txt")))
    assert torch.equal(weights(config()), before)


def test_a_timed_run_ends_when_its_clock_says(config, monkeypatch):
    loop = pretraining_loop(config(steps=None, seconds=8))
    monkeypatch.setattr("palm_flash.training.clock.time", type("Time", (), {"perf_counter": lambda: float(loop.step)}))
    summary = loop.run()
    assert (summary["steps"], summary["train_seconds"], summary["tokens_per_second"]) == (8, 8, 4 * 16)


def test_the_callers_random_state_is_left_alone(config):
    before = torch.get_rng_state()
    pretrain(config(None, steps=2))
    assert torch.equal(torch.get_rng_state(), before)


def test_tensorboard_gets_the_logged_losses(config):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    pretrain(config(tensorboard=True))
    events = reader.EventAccumulator(f"{config().train.out}/tensorboard").Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in history(config())])
