"""The one training loop. Pretraining, SFT, reward models, DPO, PPO and GRPO are all tasks that it runs."""

import sys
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
from palm_flash.training.step import Stepper, own_random_state, seed_step
from palm_flash.training.stopping import Diverged, Health, exit_for, noting_signals
from palm_flash.training.task import Batch, Task

Result = TypeVar("Result")
SAVE_SECONDS = 300


class Loop:
    def __init__(self, task: Task, config: TrainConfig, settings: dict[str, Any] | None = None) -> None:
        """`settings` is the command's whole config, for the summary and to check a resume against."""
        for logger in ("tensorboard", "wandb"):
            if getattr(config, logger):
                require(logger, f"--{logger}")
        self.task, self.config, self.settings = task, config, settings or {"train": asdict(config)}
        classes = {kind for module in task.model.modules() for kind in type(module).__mro__}
        code = user_code.digests([*classes, *config.own_functions().values()])
        if config.dry_run:
            return
        if config.resume and config.out is None:
            raise ValueError("resume needs out, the folder of the run")
        self.stepper = Stepper(task, config)
        self.folder = None
        progress: dict[str, Any] = {"step": 0, "seconds": 0.0, "tokens": 0, "best": None}
        if config.out is not None:
            self.folder = RunFolder(Path(config.out), self.settings, task.data_hash, task.sources, code)
            progress |= self.folder.open(config.resume, self.stepper.optimizer.state())
            if progress["step"] and (own := self.stepper.optimizer.own):
                own.restore(self.folder.stored_state())
        self.step, self.best = progress["step"], progress["best"]  # best: the evaluation of the model that is kept
        self.best_weights: dict[str, torch.Tensor] = {}  # where there is no folder to keep them in
        task.rate_scale = progress.get("rate_scale", task.rate_scale)
        self.clock = Clock(progress["seconds"], progress["tokens"])
        self.tokens = progress.get("trained_tokens", progress["tokens"])  # the clock's leave out steps that compiled
        self.batch: Batch | None = None  # the latest
        self.loss: float | None = progress.get("loss")  # of the latest checkpoint's weights
        self.path: dict[str, str] = {}  # the code that each part of the model trains on
        self.health = Health(progress.get("first_loss"))

    def run(self) -> dict[str, Any]:
        """Train until the config's length is reached, and return the summary. A longer config can be run next."""
        task, config = self.task, self.config
        if config.dry_run:
            plan, words = report.dry_run(task, config)
            _say(words)
            return {"config": self.settings, **plan}
        folder, stepper = self.folder, self.stepper
        with folder.held() if folder else nullcontext(), own_random_state(stepper.device), stepper.releasing_graphs():
            self.path = report.path(task, stepper)
            _say(report.opening(task, config, stepper, self.settings, self.path))
            wandb = self.settings if config.wandb else None
            with closing(Monitor(folder, task.data_name, config.tensorboard, wandb)) as monitor:
                try:
                    monitor.results = self._train(monitor)
                except Diverged as error:
                    if monitor.folder is not None:
                        monitor.folder.summarize(self._summary({"diverged": str(error)}))
                    raise
                return monitor.results

    def _train(self, monitor: Monitor) -> dict[str, Any]:
        task, config = self.task, self.config
        self.clock = Clock(self.clock.seconds, self.clock.tokens, queued=self.stepper.device.type != "cpu")
        progress, saved_at, results = world.on_first(self._progress), time.monotonic(), None
        task.model.train()
        with noting_signals() as signals:
            while progress < 1:
                rate = self.train_step(progress)
                before, step = progress, self.step
                progress, overdue, signalled = self._agreed(saved_at, signals)
                progress = max(progress, before)  # a reading can correct the clock's estimate downwards
                stopping = bool(signalled) or step == config.stop_after
                is_due = int(progress * task.evaluations) > int(before * task.evaluations)
                evaluates = step % config.eval_every == 0 if config.eval_every else is_due
                saves = step % config.save_every == 0 if config.save_every else overdue
                evaluates, saves = evaluates or progress >= 1, saves or stopping or progress >= 1
                if not (evaluates or saves or step == 1 or step % config.log_every == 0):
                    continue

                line = self._measure() | {"lr": float(config.lr * rate)}
                with self.clock.paused():
                    results = self._evaluate(monitor, line) if evaluates else None
                    improved = results is not None and self._is_best(results)
                    monitor.log(line, progress)
                    if saves or improved:
                        self._save(with_model=improved or self.best is None)
                        saved_at = time.monotonic()
                    if improved:
                        self._keep_best(monitor)
                    if evaluates and (progress >= 1 or self.folder is not None):
                        with monitor.optional("the sample"):  # after the save, which a GPU's fault would prevent
                            if (sample := self._held_out(task.sample)) is not None:
                                monitor.show_sample(sample, step)
                if stopping and progress < 1:
                    monitor.draw_curves()
                    if self.folder is not None:
                        monitor.say(f"Saved step {step}. To go on: --out {config.out} --resume")
                    monitor.results = self._summary({})  # to the loggers, a planned stop is no failure
                    if signalled:
                        raise exit_for(signalled)
                    return monitor.results
            return self._finish(monitor, self.best or results or self._held_out(task.evaluate))

    def _finish(self, monitor: Monitor, results: dict[str, Any]) -> dict[str, Any]:
        results = results | self._held_out(self.task.finish)
        self.health.check(results, self.step)
        first = self.health.first_loss
        if first is not None and self.loss is not None and (cause := self.task.decline(first, self.loss, results)):
            results["warning"] = f"the run ended worse than it began: {cause}; try a lower learning rate"
            monitor.say(f"warning: {results['warning']}")
        summary = self._summary(results)
        if monitor.folder is not None:
            monitor.folder.summarize(summary)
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
        self.step, self.tokens = self.step + 1, self.tokens + task.tokens - tokens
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
        means = self.stepper.take_means()
        self.health.check(means, self.step)
        speed = self.clock.read()
        line = {"step": self.step, **means, **self.task.report(), "seconds": self.clock.seconds, "tokens": self.tokens}
        if speed is not None:
            line["tokens_per_second"] = speed
            if self.task.flops_per_token and (peak := precision.peak_flops(self.stepper.device)):
                line["mfu"] = speed * self.task.flops_per_token / (peak * world.size())
        return line

    def _evaluate(self, monitor: Monitor, line: dict[str, Any]) -> dict[str, Any]:
        try:
            results = self._held_out(self.task.evaluate)
        except Exception:
            if world.size() == 1:  # several processes would wait for each other in different places
                with monitor.optional("the save"):
                    self._save(with_model=self.best is None)
            raise
        self.health.check(results, self.step)
        line |= results | {"data": self.task.data_name}
        if figures := ", ".join(f"{name} {value:.4f}" for name, value in results.items() if isinstance(value, float)):
            monitor.say(f"step {self.step} on {self.task.data_name}: {figures}")
        return results

    def _is_best(self, results: dict[str, Any]) -> bool:
        merit = self.task.merit(results)
        if merit is None or (self.best is not None and merit <= self.task.merit(self.best)):
            return False
        self.best = results | {"best_step": self.step}
        return True

    def _keep_best(self, monitor: Monitor) -> None:
        if self.folder is None:
            weights = self.stepper.optimizer.weights
            self.best_weights = {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}
        elif monitor.folder is not None:
            for name, text in self.task.files().items():
                monitor.folder.ledger.write(name, text)

    def _save(self, with_model: bool) -> None:
        """Every logged loss is of the weights before an update, so those to be saved get a pass of their own."""
        optimizer, batch = self.stepper.optimizer, self.batch
        assert batch is not None
        total, terms, _ = self._held_out(lambda: self.task.loss(batch))
        sums = world.total(torch.stack((total.float(), terms.float().to(total.device)))).tolist()
        self.loss, norm = sums[0] / max(sums[1], 1), shards.norm(list(optimizer.weights.values())).item()
        self.health.check({"loss": self.loss, "the weights' norm": norm}, self.step)
        if self.folder is not None:
            progress = {"step": self.step, "seconds": self.clock.seconds, "tokens": self.clock.tokens}
            progress |= {"best": self.best, "trained_tokens": self.tokens, "loss": self.loss}
            progress |= {"rate_scale": self.task.rate_scale}
            self.folder.save(progress, optimizer.state(), self.task.saved() if with_model else None, self.config.keep)

    def _summary(self, results: dict[str, Any]) -> dict[str, Any]:
        summary = report.summary(self.task, self.stepper, self.settings, self.path, self.clock, self.step, self.tokens)
        return summary | results


def _say(text: str) -> None:
    if world.rank() == 0:
        print(text, file=sys.stderr)
