"""What a run says of itself before it trains: its plan, and the code that it will train on."""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from palm_flash.distributed import world
from palm_flash.training import precision
from palm_flash.training.config import TrainConfig
from palm_flash.training.machine import attention_backend, paths, versions
from palm_flash.training.step import Stepper
from palm_flash.training.task import Task
from palm_flash.waiting import waiting_for


def steps_of(task: Task, config: TrainConfig) -> int | None:
    """None for a timed run."""
    if task.size is None and config.steps is None and config.seconds is None:
        raise ValueError("this task does not give the size of its data; give the length in steps or seconds")
    return config.steps if task.size is None else task.size.steps(config)


def plan(task: Task, config: TrainConfig, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Print the plan and return it. It needs the model's shapes alone. What a timed run will get through is None."""
    weights, steps, size = list(task.model.parameters()), steps_of(task, config), task.size
    figures: dict[str, Any] = {
        "data": task.data_name,
        "parameters": sum(weight.numel() for weight in weights),
        "trained_parameters": sum(weight.numel() for weight in weights if weight.requires_grad),
        "steps": steps,
        "seconds": config.seconds,
        "device": versions(device)["device"],
        "dtype": str(dtype).removeprefix("torch."),
        "processes": world.size(),
    }
    if size is not None:
        figures |= {"documents": size.documents, "train_tokens": size.tokens}
        figures["tokens"] = steps and round(steps * size.step_tokens)
        figures["passes"] = steps and steps / size.steps_per_pass
    _say(_in_words(figures, device))
    return figures | task.plan(steps)


def dry_run(task: Task, config: TrainConfig) -> dict[str, Any]:
    """The plan alone, since a kernel's trial needs weights."""
    device = precision.pick_device(config.device)
    return plan(task, config, device, precision.pick_dtype(config.precision, device))


def opening(task: Task, config: TrainConfig, stepper: Stepper, settings: dict[str, Any]) -> dict[str, Any]:
    """Print the plan and the kernels, and return the part of the summary that is known by then."""
    device, dtype = stepper.device, stepper.dtype
    figures, ask = plan(task, config, device, dtype), torch.enable_grad()(paths)
    # All processes ask together, from inside a pass: outside one, a sharded embedding would look like an edit.
    with waiting_for("the kernels to be compiled and tried"), ThreadPoolExecutor(1) as pool:
        if stepper.optimizer.muon is not None:  # Triton compiles mostly without the GIL. A fault recurs in the step
            pool.submit(stepper.optimizer.muon.compile_kernels)
        with torch.no_grad():
            path = stepper.parallel.infer(lambda: ask(task.model, device, dtype))
        attention = attention_backend(task.model, dtype, settings.get("seq_len") or 0)
    _say("Path: " + "; ".join(f"{part}: {way}" for part, way in ({"attention": attention} | path).items()))
    return {
        "config": settings,
        "data_sha256": task.data_hash,
        "versions": versions(device),
        **{name: figures[name] for name in ("data", "parameters", "dtype", "processes")},
        "attention_backend": attention,
        "path": path,
    }


def _in_words(figures: dict[str, Any], device: torch.device) -> str:
    model = f"{figures['parameters']:,} parameters"
    if figures["trained_parameters"] != figures["parameters"]:
        model += f", {figures['trained_parameters']:,} of them trained"
    length = f"{figures['steps']:,} steps" if figures["steps"] else f"as many passes as fit in {figures['seconds']:g} s"
    length = "1 step" if figures["steps"] == 1 else length
    if figures.get("tokens"):
        length += f", {figures['tokens']:,} tokens, {figures['passes']:,.{1 if figures['passes'] >= 1 else 3}f} passes"
    data = figures["data"] + (f" ({figures['train_tokens']:,} tokens)" if "train_tokens" in figures else "")
    processes = f", {world.size()} processes" * (world.size() > 1)
    name = f"{device}, {figures['device']}," if device.type == "cuda" else device
    return f"Plan: {model}; {length} over {data}; on {name} in {figures['dtype']}{processes}"


def _say(text: str) -> None:
    if world.rank() == 0:
        print(text, file=sys.stderr)
