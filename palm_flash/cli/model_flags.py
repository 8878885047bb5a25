"""The flags of every command that uses a trained PaLM, and of those that sample from one."""

from dataclasses import dataclass

import torch

from palm_flash.data.tokenizer import Tokenizer
from palm_flash.generation.sampling import Sampling
from palm_flash.generation.text import as_strings
from palm_flash.layers.config import MAX_SIZE, check_range
from palm_flash.palm import PaLM
from palm_flash.runs.folder import trained_length
from palm_flash.tasks.shared.loading import load_for_text
from palm_flash.training import precision


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    model: str
    """A run folder, a model folder or a Hugging Face Hub id."""
    tokenizer: str | None = None
    """Only for a model saved without a tokenizer: bytes, a tokenizer.json, its folder or a Hugging Face Hub id."""
    model_class: str | None = None
    """Your own subclass of PaLM, as MODULE:CLASS."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto uses a GPU if there is one."""

    def load(self) -> tuple[PaLM, Tokenizer, torch.autocast]:
        device = precision.pick_device(self.device)
        palm, tokenizer = load_for_text(PaLM, self.model, self.tokenizer, device, self.model_class)
        if "trained_length" not in palm.metadata and (length := trained_length(self.model)):
            palm.metadata = {**palm.metadata, "trained_length": length}  # format version 1 has it in the run alone
        return palm, tokenizer, precision.autocast(device, precision.pick_dtype("auto", device))


@dataclass(frozen=True, kw_only=True)
class SamplingFlags(ModelFlags):
    max_new_tokens: int | None = None
    sampling: Sampling = Sampling()  # noqa: RUF009 - it is frozen
    stop: str | tuple[str, ...] = ()
    r"""Stop at any of these strings, which are left out of the output. \n and \t also match a newline and a tab."""
    seed: int | None = None
    """Seed that makes the samples repeatable. Unset, they differ on every call."""

    def __post_init__(self) -> None:
        check_range(self, "max_new_tokens", 1, MAX_SIZE, whole=True)
        check_range(self, "seed", 0, 2**63, whole=True)

    def stops(self) -> list[str]:
        typed = as_strings(self.stop, "--stop")
        return list(dict.fromkeys([*typed, *(text.replace(r"\n", "\n").replace(r"\t", "\t") for text in typed)]))

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(torch.seed() if self.seed is None else self.seed)
