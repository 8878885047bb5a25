"""The doctor command."""

from dataclasses import dataclass

from palm_flash.cli.flags import parse
from palm_flash.tasks.shared.loading import saved_class
from palm_flash.training import precision
from palm_flash.training.machine import diagnosis
from palm_flash.training.user_code import palm_class


@dataclass(frozen=True)
class Doctor:
    """Versions, the GPU, the code that a model runs on here, and which attention kernel each case gets and why."""

    device: str = "auto"
    dim_head: int = 64
    """The head size, without --model."""
    model: str | None = None
    """A run folder, a model folder or a Hugging Face Hub id. By default, a new model as `pretrain` would build."""
    model_class: str | None = None
    """MODULE:CLASS, your own subclass of PaLM."""


def run_doctor(args: list[str]) -> None:
    flags = parse(Doctor, args, "doctor")
    device, kind = precision.pick_device(flags.device), palm_class(flags.model_class)
    if flags.model is None:
        palm = kind.from_preset("30m" if device.type == "cuda" else "tiny", dim_head=flags.dim_head)
    elif flags.model_class is None and (name := saved_class(flags.model)):
        raise ValueError(f"{flags.model} was saved from the class {name}; if you trust it, add --model-class {name}")
    else:
        palm = kind.from_pretrained(flags.model)
    for line in diagnosis(device, palm.config.dim_head, palm.to(device)):
        print(line, flush=True)
