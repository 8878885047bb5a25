"""The run folder: the model, the state that a resume needs, the metrics and the summary.

All processes must see the same folder. The first writes it, except that each writes its own slices of a sharded state.
"""

import json
import os
import re
import sys
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from palm_flash.checkpoint.atomic import WRITING, current
from palm_flash.checkpoint.folder import FORMAT_VERSION, Saved, read_header, read_tensors, write_model, write_tensors
from palm_flash.data.terminal import warn
from palm_flash.distributed import shards, world
from palm_flash.runs.ownership import STATE_FILE, Ledger, check_free, check_open, has_checkpoint, held, this_process
from palm_flash.runs.settings import as_toml, changed, flatten, read_toml

OWN_OPTIMIZER = "optimizer/"  # begins the names of a state that the user's own optimizer restores for itself


def stored_progress(folder: str | Path) -> dict[str, Any]:
    """How far the run in `folder` has come, with its settings under "config"."""
    if not has_checkpoint(folder):
        raise FileNotFoundError(f"{folder} has no checkpoint; name the folder of a run that has saved")
    path = current(Path(folder) / "state") / "progress.json"
    progress = read_header(path, ("step", "seconds", "tokens", "best", "config", "data_hash"))
    if not isinstance(progress["config"], dict) or not isinstance(progress["step"], int):
        raise ValueError(f"{path} is damaged; restore it from a copy")
    return progress


def stored_settings(folder: Path) -> dict[str, Any]:
    """A run's settings by their flags' names, also if it has not saved yet. Empty if no run began in `folder`."""
    if has_checkpoint(folder):
        return flatten(stored_progress(folder)["config"])
    file = Ledger(folder).find("config.toml")
    return {name: None if value == "None" else value for name, value in read_toml(file).items()} if file else {}


def trained_length(folder: str | Path) -> int | None:
    """The sequence length of the run in `folder`, or of the run that kept this model, if it is either."""
    path = Path(folder)
    run = path.parent if re.fullmatch(r"step-[\d-]+", path.name) and not has_checkpoint(path) else path
    return stored_progress(run)["config"].get("seq_len") if has_checkpoint(run) else None


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The whole lines of metrics.jsonl: a kill may have cut the last one short."""
    path = current(folder / "metrics.jsonl")
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    with suppress(ValueError, RecursionError):
        metrics = list(map(json.loads, lines))
        if all(isinstance(line, dict) and isinstance(line.get("step"), int) for line in metrics):
            return metrics
    raise ValueError(f"{path} has a line that is not a logged step; remove that line, or restore the file from a copy")


class RunFolder:
    def __init__(
        self, path: Path, settings: dict[str, Any], data_hash: str, sources: Mapping[str, str] | None = None,
        code: Mapping[str, str] | None = None,
    ) -> None:  # fmt: skip
        """`sources` and `code` are hashes by name. A resume refuses changed sources, and warns of changed code."""
        self.path, self.metrics = path, path / "metrics.jsonl"
        self.identity: dict[str, Any] = {"config": json.loads(json.dumps(settings)), "data_hash": data_hash}
        self.identity |= {"sources": dict(sources or {}), "code": dict(code or {})}
        self.version = FORMAT_VERSION

    def open(self, resume: bool, state: dict[str, Tensor]) -> dict[str, Any]:
        """The checkpoint's progress, or nothing if the run starts. A run that never saved is resumed by starting it."""
        world.on_first(lambda: check_open(self.path, resume))  # before the lock's file is made
        with world.first_enters(held(self.path)):
            if not world.on_first(lambda: resume and has_checkpoint(self.path)):
                world.on_first(lambda: self.create(restart=resume))
                return {}
            progress = self.resume(state)
            return progress | {"first_loss": world.on_first(lambda: next(iter(self.history()), {}).get("loss"))}

    @contextmanager
    def training(self) -> Iterator[None]:
        """Hold the lock again. A loop holds none while it is idle, so another process may have come since `open`."""
        with world.first_enters(held(self.path)):
            if world.on_first(lambda: Ledger(self.path).writer != this_process()):
                raise BlockingIOError(f"another process has taken over the run in {self.path}; resume it to go on")
            yield

    def create(self, restart: bool = False) -> None:
        check_free(self.path, restart)
        if restart:
            print(f"{self.path} has no checkpoint yet, so the run starts from its first step", file=sys.stderr)
        ledger = Ledger(self.path)
        ledger.id = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:16]
        self._begin_after(0, ledger)
        if ledger.is_ours("summary.json"):  # of an attempt that diverged
            (self.path / "summary.json").unlink()

    def resume(self, state: dict[str, Tensor]) -> dict[str, Any]:
        """Fill the live tensors in `state` from the checkpoint, and return its progress."""
        progress = world.gather(lambda: self._read(state))[0]
        self.version = progress["format_version"]
        world.on_first(lambda: self._begin_after(progress["step"], Ledger(self.path)))
        return progress

    def _read(self, state: dict[str, Tensor]) -> dict[str, Any]:
        progress = stored_progress(self.path)
        if difference := changed(progress["config"], self.identity["config"]):
            raise ValueError(f"{self.path} was trained with {difference}; a resume keeps it, so omit that flag")
        for name, digest in progress.get("sources", {}).items():
            if self.identity["sources"].get(name) != digest:
                raise ValueError(f"{name} has changed since {self.path} began; restore it, or choose another --out")
        if progress["data_hash"] != self.identity["data_hash"]:
            raise ValueError(
                f"{self.path} was trained on other data, or with another starting model, reward or command; "
                "resume with the same, or choose another --out"
            )
        for module, digest in progress.get("code", {}).items():
            if self.identity["code"].get(module, digest) != digest:
                warn(f"the code in {module} has changed since {self.path} was saved; the run goes on with the new code")
        stored = self.stored_state()
        state = {name: tensor for name, tensor in state.items() if not name.startswith(OWN_OPTIMIZER)}
        shared = state.keys() & stored.keys()
        other_weights = any(name.startswith("weight/") for name in state.keys() ^ stored.keys())
        if other_weights or any(shards.joined_shape(stored[name]) != state[name].shape for name in shared):
            raise ValueError(
                f"the checkpoint in {self.path} is of another model or task, or lacks a file; choose another --out"
            )
        for name in shared:
            shards.fill(state[name], stored[name])
        if fresh := sorted({name.partition("/")[2] or name for name in state.keys() - stored.keys()}):
            # An earlier release sorted the weights of a user's own blocks between Muon and AdamW in another way.
            warn(f"{self.path} has no optimizer state that fits {', '.join(fresh)}, so theirs starts from zero")
        return progress

    def stored_state(self) -> dict[str, list[Tensor]]:
        """The checkpoint's tensors by name, each in as many pieces as there were processes to write its rows."""
        folder, stored = current(self.path / "state"), defaultdict(list)
        slices = sorted(path for path in folder.glob("state-*") if STATE_FILE.fullmatch(path.name))
        for path in slices or [folder / "state.safetensors"]:
            for name, piece in read_tensors(path).items():
                stored[name].append(piece)
        return dict(stored)

    def _begin_after(self, step: int, ledger: Ledger) -> None:
        """Later steps will be logged again."""
        kept = "".join(json.dumps(line) + "\n" for line in self.history() if line["step"] <= step)
        with ledger.committing():
            (ledger.staging / self.metrics.name).write_text(kept)
            ledger.write("config.toml", as_toml(self.identity["config"]))

    def save(
        self, progress: dict[str, Any], state: dict[str, Tensor], model: Saved | None, keep: int = 0,
        files: Mapping[str, str] | None = None,
    ) -> None:  # fmt: skip
        """Replace the state, and the model and the `files` about it if they are given, in one commit."""
        model = model and replace(model, tensors=shards.collect(model.tensors))
        with world.first_enters(self._committing(keep if model else 0, files or {})):
            world.gather(lambda: self._stage(progress, state, model))

    @contextmanager
    def _committing(self, keep: int, files: Mapping[str, str]) -> Iterator[None]:
        with Ledger(self.path).committing() as ledger:
            yield
            ledger.carry_over()
            for name, text in files.items():
                ledger.write(name, text)
            if keep and has_checkpoint(self.path):
                before = stored_progress(self.path)
                ledger.keep_model(before["best"]["best_step"] if before["best"] else before["step"])
        if keep:
            with ledger.committing():
                ledger.drop_models(keep)

    def _stage(self, progress: dict[str, Any], state: dict[str, Tensor], model: Saved | None) -> None:
        first, staging, folder = world.rank() == 0, self.path / WRITING, self.path / WRITING / "state"
        if not staging.is_dir():
            raise FileNotFoundError(f"rank {world.rank()} does not see {self.path}; put --out on a shared file system")
        folder.mkdir(exist_ok=True)
        if any(map(shards.is_sliced, state.values())):
            path = folder / f"state-{world.rank():05}-of-{world.size():05}.safetensors"
            write_tensors(path, {name: shards.local(t) for name, t in state.items() if first or shards.is_sliced(t)})
            with path.open("r+b") as file:
                os.fsync(file.fileno())  # the commit cannot flush another machine's cache
        elif first:
            write_tensors(folder / "state.safetensors", state)
        if first:
            header = {"format_version": self.version, **progress, **self.identity}
            (folder / "progress.json").write_text(json.dumps(header, indent=2) + "\n")
            if model is not None:
                write_model(staging / "model", model)

    def log(self, line: dict[str, Any]) -> None:
        with self.metrics.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def amend(self, figures: dict[str, Any]) -> None:
        """Add to the latest line, by writing over its closing brace."""
        with self.metrics.open("r+b") as file:
            file.seek(-len("}" + os.linesep), os.SEEK_END)
            file.write(f", {json.dumps(figures)[1:]}{os.linesep}".encode())

    def history(self) -> list[dict[str, Any]]:
        return read_metrics(self.path)

    def write(self, name: str, content: str | bytes) -> None:
        with Ledger(self.path).committing() as ledger:
            ledger.write(name, content)

    def summarize(self, summary: dict[str, Any]) -> None:
        self.write("summary.json", json.dumps(summary, indent=2) + "\n")
