"""What a run says of itself: its plan, its opening line and its summary."""

from typing import Any

import torch

from palm_flash.distributed import world
from palm_flash.training import precision
from palm_flash.training.clock import Clock
from palm_flash.training.config import TrainConfig
from palm_flash.training.machine import attention_backend, paths, versions
from palm_flash.training.step import Stepper
from palm_flash.training.task import Task


def steps_of(task: Task, config: TrainConfig) -> int | None:
    """None for a timed run."""
    if task.size is None and config.steps is None and config.seconds is None:
        raise ValueError("this task does not give the size of its data; give the length in steps or seconds")
    return config.steps if task.size is None else task.size.steps(config)


def plan(task: Task, config: TrainConfig) -> dict[str, Any]:
    """It needs the model's shapes alone. What a timed run will get through is None."""
    weights, steps, size = list(task.model.parameters()), steps_of(task, config), task.size
    figures: dict[str, Any] = {
        "data": task.data_name,
        "parameters": sum(weight.numel() for weight in weights),
        "trained_parameters": sum(weight.numel() for weight in weights if weight.requires_grad),
        "steps": steps,
        "seconds": config.seconds,
    }
    if size is not None:
        figures |= {"documents": size.documents, "train_tokens": size.tokens}
        figures |= {
            "tokens": steps and round(steps * size.step_tokens),
            "passes": steps and steps / size.steps_per_pass,
        }
    return figures | task.plan(steps)


def dry_run(task: Task, config: TrainConfig) -> tuple[dict[str, Any], str]:
    """The plan with its device, and the same in words. The path is left open: a kernel's trial needs weights."""
    device = precision.pick_device(config.device)
    dtype, figures = precision.pick_dtype(config.precision, device), plan(task, config)
    machine = {"device": versions(device)["device"], "dtype": _name(dtype), "processes": world.size()}
    return figures | machine, _in_words(figures, device, dtype)


def path(task: Task, stepper: Stepper) -> dict[str, str]:
    """All processes ask together, from inside a pass: outside one, a sharded embedding would look like an edit."""
    ask = torch.enable_grad()(paths)
    with torch.no_grad():
        return stepper.parallel.infer(lambda: ask(task.model, stepper.device, stepper.dtype))


def opening(task: Task, config: TrainConfig, stepper: Stepper, settings: dict[str, Any], path: dict[str, str]) -> str:
    path = {"attention": _attention(task, stepper, settings)} | path
    parts = "; ".join(f"{part}: {way}" for part, way in path.items())
    return f"{_in_words(plan(task, config), stepper.device, stepper.dtype)}\nPath: {parts}"


def summary(
    task: Task, stepper: Stepper, settings: dict[str, Any], path: dict[str, str], clock: Clock, step: int, tokens: int
) -> dict[str, Any]:
    return {
        "config": settings,
        "data": task.data_name,
        "data_sha256": task.data_hash,
        "versions": versions(stepper.device),
        "attention_backend": _attention(task, stepper, settings),
        "path": path | {"step": stepper.describe()},
        "dtype": _name(stepper.dtype),
        "processes": world.size(),
        "parameters": sum(weight.numel() for weight in task.model.parameters()),
        "steps": step,
        "tokens": tokens,
        "passes": task.size and step / task.size.steps_per_pass,
        "setup_seconds": stepper.setup_seconds,
        "train_seconds": clock.seconds,
        "tokens_per_second": clock.tokens / clock.seconds if clock.tokens else 0.0,
    }


def _in_words(figures: dict[str, Any], device: torch.device, dtype: torch.dtype) -> str:
    model = f"{figures['parameters']:,} parameters"
    if figures["trained_parameters"] != figures["parameters"]:
        model += f", {figures['trained_parameters']:,} of them trained"
    length = f"{figures['steps']:,} steps" if figures["steps"] else f"as many passes as fit in {figures['seconds']:g} s"
    length = "1 step" if figures["steps"] == 1 else length
    if figures.get("tokens"):
        length += f", {figures['tokens']:,} tokens, {figures['passes']:,.{1 if figures['passes'] >= 1 else 3}f} passes"
    data = figures["data"] + (f" ({figures['train_tokens']:,} tokens)" if "train_tokens" in figures else "")
    processes = f", {world.size()} processes" * (world.size() > 1)
    name = f"{device}, {versions(device)['device']}," if device.type == "cuda" else device
    return f"Plan: {model}; {length} over {data}; on {name} in {_name(dtype)}{processes}"


def _attention(task: Task, stepper: Stepper, settings: dict[str, Any]) -> str:
    return attention_backend(task.model, stepper.dtype, settings.get("seq_len") or 0)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
