import json
import signal
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from palm_flash import PaLM
from palm_flash.checkpoint.atomic import replacing
from palm_flash.runs.folder import stored_progress
from palm_flash.tasks.pretrain import pretrain, pretraining_loop
from palm_flash.training.loop import Diverged
from palm_flash.training.step import seed_step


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

    fill = lambda: monkeypatch.setattr("palm_flash.runs.folder.write_model", full_disk)  # noqa: E731
    with pytest.raises(OSError, match="No space"):
        at_step(pretraining_loop(config(save_every=3)), 4, fill).run()
    assert pretraining_loop(config(resume=True)).step == 3


def test_a_run_is_never_overwritten_or_resumed_as_another(config, tmp_path):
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


def test_finite_weights_that_give_no_finite_loss_are_not_saved(config):
    loop = pretraining_loop(config(save_every=2, eval_every=10))
    step, gain = loop.train_step, loop.task.model.norm.weight

    def spoiling(progress):
        rate = step(progress)
        if loop.step == 4:
            gain.data.fill_(1e15)
        return rate

    loop.train_step = spoiling
    with pytest.raises(Diverged, match="by step 4"):
        loop.run()
    assert weights(config()).abs().max() < 10


def test_a_run_whose_gradients_stay_unusable_has_diverged(config):
    loop = pretraining_loop(config(steps=70, depth=1, optimizer="adamw"))
    loop.task.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(Diverged, match="gradients up to step 56"):
        loop.run()


def test_a_run_that_ends_worse_than_it_began_says_so_also_after_a_resume(config, capsys):
    assert "warning" not in pretrain(config("good"))
    pretrain(config(lr=100, stop_after=5))
    for _ in range(2):
        assert "worse than it began: the loss rose from 5.5" in pretrain(config(lr=100, resume=True))["warning"]
        assert "warning: the run ended worse" in capsys.readouterr().err


def test_one_hard_batch_is_no_decline_while_the_held_out_loss_is_low(config):
    task = pretraining_loop(config()).task
    assert task.decline(0.5, 2.0, {"valid_loss": 0.07}) is None and task.decline(0.5, 2.0, {"valid_loss": 1.9})


def test_a_failing_sample_or_evaluation_costs_no_save(config, capsys):
    loop = pretraining_loop(config())
    loop.task.sample = lambda: 1 / 0
    assert loop.run()["steps"] == 10 and pretraining_loop(config(resume=True)).step == 10
    assert capsys.readouterr().err.count("the sample failed") == 1
    loop = pretraining_loop(config("other", eval_every=4))
    loop.task.evaluate = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        loop.run()
    assert pretraining_loop(config("other", resume=True)).step == 4


def test_a_step_seeds_its_own_device(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.mps, "manual_seed", seeds.append)
    seed_step(0, 5, torch.device("mps"))
    assert seeds == [torch.initial_seed()]


def test_a_cpus_clock_is_not_misled_by_one_slow_step(config, monkeypatch):
    loop = pretraining_loop(config(steps=None, seconds=12))
    clock = type("Time", (), {"perf_counter": lambda: loop.step + 6.0 * (loop.step > 0)})
    monkeypatch.setattr("palm_flash.training.clock.time", clock)
    assert loop.run()["train_seconds"] == 12


def test_an_estimate_that_is_corrected_downwards_repeats_no_evaluation(config):
    loop = pretraining_loop(config())
    loop._progress = iter([0.0, 0.21, 0.19, 0.22, 1.0]).__next__
    loop.run()
    assert [line["step"] for line in history(config()) if "valid_bpb" in line] == [1, 4]


def ranking(loop, merits):
    """The loop's task ranks its evaluations by `merits`, and describes each in a file."""
    loop.task.best_by, loop.task.evaluate = "merit", lambda: {"merit": merits[loop.step - 1]}
    loop.task.files = lambda: {"about.json": json.dumps(loop.task.model.norm.weight.tolist())}
    return loop


def test_every_commit_leaves_the_model_its_evaluation_and_its_files_in_agreement(config, monkeypatch):
    """A kill leaves the folder as one of its commits did."""
    out, described = Path(config().train.out), {}
    loop = ranking(pretraining_loop(config(steps=5, eval_every=1, save_every=1, keep=1)), [1, 3, 2, 4, 0])

    @contextmanager
    def checked(folder):
        with replacing(folder) as staging:
            yield staging
        gain = PaLM.from_pretrained(out).norm.weight.tolist()
        assert json.loads((out / "about.json").read_text()) == gain
        described.setdefault(loop.step, loop.task.model.norm.weight.tolist())
        assert described[stored_progress(out)["best"]["best_step"]] == gain

    monkeypatch.setattr("palm_flash.runs.ownership.replacing", checked)
    assert loop.run()["best_step"] == 4 and list(described) == [1, 2, 3, 4, 5]


def test_a_best_model_that_could_not_be_saved_is_not_reported_as_saved(config):
    loop = ranking(pretraining_loop(config(steps=3, eval_every=1)), [1, 3, 0])
    full_disk = mock.patch("palm_flash.runs.folder.write_model", side_effect=OSError("No space left"))
    try:
        with pytest.raises(OSError, match="No space"):
            at_step(loop, 1, full_disk.start).run()
    finally:
        full_disk.stop()
    assert loop.run()["best_step"] == stored_progress(config().train.out)["best"]["best_step"] == 1


def test_a_task_resumes_its_count_of_tokens(config):
    pretrain(config(stop_after=2))
    assert pretraining_loop(config(resume=True)).task.tokens == 2 * 4 * 16


def test_out_may_be_a_path(config, tmp_path):
    run = config(steps=1)
    summary = pretrain(replace(run, train=replace(run.train, out=tmp_path / "path")))
    assert summary["config"]["train"]["out"] == str(tmp_path / "path")


def test_only_a_wait_that_lasts_is_explained(config, monkeypatch, capsys):
    def until_announced():
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join()
        return {}

    monkeypatch.setattr("palm_flash.waiting.PATIENCE", 1000)
    loop = pretraining_loop(config(None, steps=2, eval_every=2))
    loop.run()
    assert "Waiting" not in capsys.readouterr().err
    monkeypatch.setattr("palm_flash.waiting.PATIENCE", 0)
    loop = pretraining_loop(config(None, steps=2, eval_every=2))
    loop.task.evaluate = until_announced
    at_step(loop, 0, until_announced).run()
    err = capsys.readouterr().err
    assert err.count("Waiting for the first step ...") == err.count("Waiting for the evaluation ...") == 1
