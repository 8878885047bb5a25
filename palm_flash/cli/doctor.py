"""The doctor command."""

from dataclasses import dataclass

from palm_flash.cli.flags import parse
from palm_flash.tasks.shared.loading import saved_class
from palm_flash.training import precision
from palm_flash.training.machine import diagnosis
from palm_flash.training.user_code import palm_class


@dataclass(frozen=True)
class Doctor:
    """Show versions, the GPU, the code path that a model takes here, and which attention kernel is chosen and why."""

    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto uses a GPU if there is one."""
    dim_head: int = 64
    """The attention head size to check. With --model, that model's head size is used."""
    model: str | None = None
    """A run folder, a model folder or a Hugging Face Hub id. Unset, a small new model is checked."""
    model_class: str | None = None
    """Your own subclass of PaLM, as MODULE:CLASS."""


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
