"""The commands that use a trained model: generate, eval and doctor."""

import itertools
import json
from dataclasses import dataclass

import torch

from palm_flash.cli.flags import parse
from palm_flash.data.corpus import load_corpus
from palm_flash.data.tokenizer import Tokenizer
from palm_flash.generation.sampling import Sampling
from palm_flash.layers.config import check_range
from palm_flash.palm import PaLM
from palm_flash.tasks.loading import load_for_text
from palm_flash.tasks.windows import bits_per_byte
from palm_flash.training import precision
from palm_flash.training.machine import diagnosis
from palm_flash.training.run_folder import trained_length


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    model: str
    """A run folder, a model folder or a Hugging Face Hub id."""
    tokenizer: str | None = None
    """For a model that was saved without one."""
    device: str = "auto"

    def load(self) -> tuple[PaLM, Tokenizer, torch.autocast]:
        device = precision.pick_device(self.device)
        palm, tokenizer = load_for_text(PaLM, self.model, self.tokenizer, device)
        return palm, tokenizer, precision.autocast(device, precision.pick_dtype("auto", device))


@dataclass(frozen=True, kw_only=True)
class Generate(ModelFlags):
    """Continue a prompt, streaming to standard output."""

    prompt: str = ""
    max_new_tokens: int | None = None
    """Unset: 256, or fewer to stay within the length that the run was trained at."""
    sampling: Sampling = Sampling()  # noqa: RUF009 - it is frozen
    seed: int | None = None
    """Makes the sample repeatable."""

    def __post_init__(self) -> None:
        check_range(self, "max_new_tokens", 1, whole=True)
        check_range(self, "seed", 0, 2**63, whole=True)


@dataclass(frozen=True, kw_only=True)
class Evaluate(ModelFlags):
    """Bits per byte of a model on a whole file or folder."""

    data: str
    seq_len: int | None = None
    """Tokens in a window. Unset: the length the run was pretrained at, else 1024."""
    batch_size: int = 8

    def __post_init__(self) -> None:
        check_range(self, "seq_len batch_size", 1, 2**24, whole=True)


@dataclass(frozen=True)
class Doctor:
    """Versions, the GPU, and which attention kernel each case gets and why."""

    device: str = "auto"
    dim_head: int = 64


def run_generate(args: list[str]) -> None:
    flags = parse(Generate, args, "generate")
    palm, tokenizer, autocast = flags.load()
    prompt = tokenizer.encode(flags.prompt)
    room = (trained_length(flags.model) or 0) - len(prompt)
    generator = torch.Generator().manual_seed(torch.seed() if flags.seed is None else flags.seed)
    with autocast:
        chunks = palm.stream(
            prompt=torch.tensor(prompt or [tokenizer.eos_token]),
            max_new_tokens=flags.max_new_tokens or (room if 0 < room < 256 else 256),
            eos_token=tokenizer.eos_token,
            generator=generator,
            **vars(flags.sampling),
        )
        # The prompt is decoded along with the new tokens, since their text can depend on it.
        tokens = itertools.chain(prompt, (token for chunk in chunks for token in chunk.tolist()))
        for text in tokenizer.stream(tokens):
            print(text, end="", flush=True)
    print()


def run_eval(args: list[str]) -> None:
    flags = parse(Evaluate, args, "eval")
    palm, tokenizer, autocast = flags.load()
    if not palm.config.causal:
        raise ValueError(f"{flags.model} is not causal, so it sees the tokens it would be scored on")
    corpus, length = load_corpus(flags.data, tokenizer), flags.seq_len or trained_length(flags.model) or 1024
    with autocast:
        bits = bits_per_byte(palm, corpus.whole, length, flags.batch_size, tokenizer.eos_token)
    print(json.dumps({"data": corpus.name, "bytes": corpus.whole.num_bytes, "seq_len": length, "bpb": bits}))


def run_doctor(args: list[str]) -> None:
    flags = parse(Doctor, args, "doctor")
    print(*diagnosis(precision.pick_device(flags.device), flags.dim_head), sep="\n")
