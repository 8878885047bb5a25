"""The one training loop. Pretraining, SFT, reward models, DPO, PPO and GRPO are all tasks that it runs."""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch

from palm_flash.distributed import shards, world
from palm_flash.extras import require
from palm_flash.runs.folder import RunFolder
from palm_flash.runs.monitor import Monitor
from palm_flash.runtime.modules import evaluating
from palm_flash.training import precision, report, user_code
from palm_flash.training.clock import Clock
from palm_flash.training.config import TrainConfig
from palm_flash.training.step import Stepper, seed_step
from palm_flash.training.stopping import LOWER_RATE, Diverged, Health, exit_for, noting_signals
from palm_flash.training.task import Batch, Task
from palm_flash.waiting import waiting_for

Result = TypeVar("Result")
SAVE_SECONDS = 300


class Loop:
    def __init__(self, task: Task, config: TrainConfig, settings: dict[str, Any] | None = None) -> None:
        """`settings` is the command's whole config, for the summary and to check a resume against."""
        for logger in ("tensorboard", "wandb"):
            if getattr(config, logger):
                require(logger, f"--{logger}")
        self.task, self.config, self.settings = task, config, settings or {"train": asdict(config)}
        if config.dry_run:
            return
        if config.resume and config.out is None:
            raise ValueError("resume needs out, the folder of the run; name it with --out")
        with waiting_for("the optimizer to be set up"):
            self.stepper = Stepper(task, config)
        self.folder = None
        progress: dict[str, Any] = {"step": 0, "seconds": 0.0, "tokens": 0, "best": None}
        if config.out is not None:
            classes = {kind for module in task.model.modules() for kind in type(module).__mro__}
            code = user_code.digests([*classes, *config.own_functions().values()])
            self.folder = RunFolder(Path(config.out), self.settings, task.data_hash, task.sources, code)
            with waiting_for(f"the run in {config.out} to be opened"):
                progress |= self.folder.open(config.resume, self.stepper.optimizer.state())
                if progress["step"] and (own := self.stepper.optimizer.own):
                    own.restore(self.folder.stored_state())
        self.step, self.best = progress["step"], progress["best"]  # best: the evaluation of the model that is saved
        self.best_weights: dict[str, torch.Tensor] = {}  # where there is no folder to keep them in
        task.rate_scale = progress.get("rate_scale", task.rate_scale)
        self.clock = Clock(progress["seconds"], progress["tokens"])
        task.tokens = progress.get("trained_tokens", progress["tokens"])  # the clock's leave out steps that compiled
        self.batch: Batch | None = None  # the latest
        self.loss: float | None = progress.get("loss")  # of the latest checkpoint's weights
        self.health = Health(progress.get("first_loss"))

    def run(self) -> dict[str, Any]:
        """Train until the config's length is reached, and return the summary. A longer config can be run next."""
        task, config = self.task, self.config
        if config.dry_run:
            return {"config": self.settings, **report.dry_run(task, config)}
        folder, stepper = self.folder, self.stepper
        with folder.training() if folder else nullcontext(), stepper.running():
            self.opening = report.opening(task, config, stepper, self.settings)
            wandb = self.settings if config.wandb else None
            with closing(Monitor(folder, task.data_name, config.tensorboard, wandb)) as monitor:
                try:
                    with noting_signals() as signals:
                        monitor.results = self._train(monitor, signals)
                except Diverged as error:
                    monitor.summarize(self._summary() | {"diverged": str(error)})
                    raise
                return monitor.results

    def _train(self, monitor: Monitor, signals: list[int]) -> dict[str, Any]:
        task, config = self.task, self.config
        self.clock = Clock(self.clock.seconds, self.clock.tokens, queued=self.stepper.device.type != "cpu")
        progress, saved_at, results = world.on_first(self._progress), time.monotonic(), None
        task.model.train()
        while progress < 1:
            rate = self.train_step(progress)

            # What is due after this step? Most often nothing, and then the host does not wait for the GPU.
            before, step = progress, self.step
            progress, overdue, signalled = self._agreed(saved_at, signals)
            progress = max(progress, before)  # a reading can correct the clock's estimate downwards
            ends = progress >= 1
            pauses = not ends and (bool(signalled) or step == config.stop_after)
            is_time = int(progress * task.evaluations) > int(before * task.evaluations)
            evaluates = ends or (step % config.eval_every == 0 if config.eval_every else is_time)
            saves = ends or pauses or (step % config.save_every == 0 if config.save_every else overdue)
            if not (evaluates or saves or step == 1 or step % config.log_every == 0):
                continue

            # Evaluate, log, save and sample, with the clock stopped.
            line = self._measure() | {"lr": float(config.lr * rate)}
            with self.clock.paused():
                results = self._evaluate(monitor, line) if evaluates else None
                best = self._as_best(results) if results else None
                monitor.log(line, progress)
                if saves or best:
                    self._save(best)
                    saved_at = time.monotonic()
                if evaluates and (ends or self.folder is not None):
                    with monitor.optional("the sample"):  # after the save, which a GPU's fault would prevent
                        if (sample := self._held_out(task.sample)) is not None:
                            monitor.show_sample(sample, step)

            if pauses:
                monitor.draw_curves()
                if self.folder is not None:
                    monitor.say(f"Saved step {step}. To go on: --out {config.out} --resume")
                monitor.results = self._summary()  # to the loggers, a planned stop is no failure
                if signalled:
                    raise exit_for(signalled)
                return monitor.results
        return self._finish(monitor, results)

    def _finish(self, monitor: Monitor, latest: dict[str, Any] | None) -> dict[str, Any]:
        """Describe the saved model. There is no `latest` evaluation if the run had ended before it was resumed."""
        with waiting_for("the final evaluation"):
            results = self.best or latest or self._held_out(self.task.evaluate)
            results = (self._as_best(results) or results) | self._held_out(self.task.finish)
        self.health.check(results, self.step)
        first = self.health.first_loss
        if first is not None and self.loss is not None and (cause := self.task.decline(first, self.loss, results)):
            results["warning"] = f"the run ended worse than it began: {cause}; {LOWER_RATE}"
            monitor.say(f"warning: {results['warning']}")
        summary = self._summary() | results
        monitor.summarize(summary)
        monitor.draw_curves()
        if conclusion := self.task.conclusion(results):
            monitor.say(conclusion)
        return summary

    def _progress(self) -> float:
        if (steps := report.steps_of(self.task, self.config)) is not None:
            return self.step / steps
        assert self.config.seconds is not None
        return max(self.clock.estimate() / self.config.seconds, 0.0) if self.step else 0.0

    def _agreed(self, saved_at: float, signals: list[int]) -> tuple[float, bool, int]:
        """The progress and whether a save is due, by the first process's clock, and a signal to any process, or 0."""
        views = world.gather(lambda: (self._progress(), time.monotonic() > saved_at + SAVE_SECONDS, signals[:1]))
        return views[0][0], views[0][1], next((number for view in views for number in view[2]), 0)

    def train_step(self, progress: float) -> float:
        """Queue one step, and return its share of the peak learning rate."""
        task, stepper = self.task, self.stepper
        seed_step(self.config.seed, self.step, stepper.device)
        rate = self.config.schedule(self.step, progress) * task.rate_scale
        tokens, setup_seconds = task.tokens, stepper.setup_seconds
        stepper.optimizer.set_rates(self.step, rate)
        with stepper.whole_step():
            updates = iter(task.updates(self.step, progress))
            while (batches := self._inference(lambda: next(updates, None))) is not None:
                stepper(batches)
                self.batch = batches[-1]
        self.step += 1
        self.clock.count(task.tokens - tokens, stepper.setup_seconds - setup_seconds)
        return rate

    def _inference(self, work: Callable[[], Result]) -> Result:
        """Run what is not a training pass."""
        with torch.no_grad(), self.stepper.autocast():
            return self.stepper.parallel.infer(work)

    def _held_out(self, work: Callable[[], Result]) -> Result:
        with evaluating(self.task.model):
            return self._inference(work)

    def _measure(self) -> dict[str, Any]:
        task, means = self.task, self.stepper.take_means()
        self.health.check(means, self.step)
        speed = self.clock.read()
        line = {"step": self.step, **means, **task.report(), "seconds": self.clock.seconds, "tokens": task.tokens}
        if speed is not None:
            line["tokens_per_second"] = speed
            if task.flops_per_token and (peak := precision.peak_flops(self.stepper.device)):
                line["mfu"] = speed * task.flops_per_token / (peak * world.size())
        return line

    def _evaluate(self, monitor: Monitor, line: dict[str, Any]) -> dict[str, Any]:
        try:
            with waiting_for("the evaluation"):
                results = self._held_out(self.task.evaluate)
        except Exception:
            if world.size() == 1:  # several processes would wait for each other in different places
                with monitor.optional("the save"):
                    self._save()
            raise
        self.health.check(results, self.step)
        line |= results | {"data": self.task.data_name}
        if figures := ", ".join(f"{name} {value:.4f}" for name, value in results.items() if isinstance(value, float)):
            monitor.say(f"step {self.step} on {self.task.data_name}: {figures}")
        return results

    def _as_best(self, results: dict[str, Any]) -> dict[str, Any] | None:
        """`results` with their step, if the task ranks its evaluations and this one beats the saved model's."""
        merit = self.task.merit(results)
        if merit is None or (self.best is not None and merit <= self.task.merit(self.best)):
            return None
        return results | {"best_step": self.step}

    @waiting_for("the checkpoint to be saved")
    def _save(self, best: dict[str, Any] | None = None) -> None:
        """Save the state. The model goes with it if it is the new `best`, or if no model has been ranked."""
        task, optimizer, batch = self.task, self.stepper.optimizer, self.batch
        assert batch is not None
        # Every logged loss is of the weights before an update, so those to be saved get a pass of their own.
        total, terms, _ = self._held_out(lambda: task.loss(batch))
        sums = world.total(torch.stack((total.float(), terms.float().to(total.device)))).tolist()
        self.loss, norm = sums[0] / max(sums[1], 1), shards.norm(list(optimizer.weights.values())).item()
        self.health.check({"loss": self.loss, "the weights' norm": norm}, self.step)
        if self.folder is not None:
            progress = {"step": self.step, "seconds": self.clock.seconds, "tokens": self.clock.tokens}
            progress |= {"best": best or self.best, "trained_tokens": task.tokens, "loss": self.loss}
            progress |= {"rate_scale": task.rate_scale}
            model = task.saved() if best or self.best is None else None
            self.folder.save(progress, optimizer.state(), model, self.config.keep, task.files() if best else None)
        elif best:
            self.best_weights = {name: w.detach().to("cpu", copy=True) for name, w in optimizer.weights.items()}
        self.best = best or self.best  # only now: a save that failed has left the earlier best in place

    def _summary(self) -> dict[str, Any]:
        return self.opening | {
            "path": self.opening["path"] | {"step": self.stepper.describe()},
            "steps": self.step,
            "tokens": self.task.tokens,
            "passes": self.task.size and self.step / self.task.size.steps_per_pass,
            "setup_seconds": self.stepper.setup_seconds,
            "train_seconds": self.clock.seconds,
            "tokens_per_second": self.clock.tokens / self.clock.seconds if self.clock.tokens else 0.0,
        }
