"""The generate command."""

import json
import sys
from dataclasses import dataclass

from palm_flash.cli.flags import parse
from palm_flash.cli.model_flags import SamplingFlags
from palm_flash.data import chat
from palm_flash.data.records import read_file
from palm_flash.generation.text import prompt_tokens
from palm_flash.layers.config import MAX_SIZE, check_range
from palm_flash.tasks.complete import complete, default_length
from palm_flash.tasks.shared.tuning import check_uses_template

MAX_SAMPLES = 2**16  # of one prompt, which are drawn in one batch


@dataclass(frozen=True, kw_only=True)
class Generate(SamplingFlags):
    """Continue a prompt and stream the text. --prompts, --num-samples, --logprobs and --reward print JSON lines."""

    prompt: str = ""
    """The text to continue. Unset, the model starts a text from scratch."""
    prompts: str | tuple[str, ...] | None = None
    """A file of prompts: one a line, or records."""
    columns: tuple[str, ...] = ()
    """Map the columns of --prompts to the expected fields, as FIELD=COLUMN. For example: prompt=title."""
    max_new_tokens: int | None = None
    """The maximum tokens to generate. Unset: 256, or fewer to stay within the length the model was trained at."""
    eos_token: tuple[int, ...] = ()
    """Ids of the tokens that end a text. Unset: the tokenizer's end token."""
    num_samples: int = 1
    """The number of completions to print for each prompt."""
    logprobs: bool = False
    """Also print the generated tokens and their log-probabilities."""
    best_of: int | None = None
    """Sample this many completions of each prompt, and keep the --num-samples that --reward scores highest."""
    reward: str | tuple[str, ...] = ()
    """Scores each completion: a reward model's folder, a Hugging Face classifier or MODULE:FUNCTION, as for grpo."""
    reward_weights: tuple[float, ...] = ()
    """One weight for each reward. Unset, the rewards are added with a weight of 1 each."""
    reward_messages: bool = False
    """Give reward functions their prompts and completions as lists of messages."""
    batch_size: int = 64
    """The number of completions that are sampled together."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "num_samples best_of", 1, MAX_SAMPLES, whole=True)
        check_range(self, "batch_size", 1, MAX_SIZE, whole=True)
        if self.prompt and self.prompts is not None:
            raise ValueError("give either --prompt or --prompts")
        if self.columns and self.prompts is None:
            raise ValueError("--columns names the columns of a file; give it as --prompts")
        if not self.reward and (self.best_of or self.reward_weights or self.reward_messages):
            raise ValueError("--best-of, --reward-weights and --reward-messages need --reward")


def run_generate(args: list[str]) -> None:
    flags = parse(Generate, args, "generate")
    if file := flags.prompts is not None and read_file(flags.prompts, flags.columns, replies=False):
        print(file.describe(others="for reward functions" if flags.reward else "unused"), file=sys.stderr)
    palm, tokenizer, autocast = flags.load()
    check_uses_template(tokenizer, file.records if file else ())
    ends, generator = flags.eos_token or None, flags.generator()
    with autocast:
        if file or flags.num_samples > 1 or flags.logprobs or flags.reward:
            for line in complete(
                palm, file.records if file else [flags.prompt], max_new_tokens=flags.max_new_tokens,
                sampling=flags.sampling, stop=flags.stops(), eos_token=ends, num_samples=flags.num_samples,
                logprobs=flags.logprobs, best_of=flags.best_of, reward=flags.reward or None,
                reward_weights=flags.reward_weights, reward_messages=flags.reward_messages,
                batch_size=flags.batch_size, generator=generator,
            ):  # fmt: skip
                print(json.dumps(line), flush=True)
            return
        ids = prompt_tokens(tokenizer, flags.prompt, chat.layout_of(palm.metadata))
        pieces = palm.stream(
            prompt=flags.prompt, max_new_tokens=flags.max_new_tokens or default_length(palm, ids),
            eos_token=ends, stop=flags.stops(), generator=generator, **vars(flags.sampling),
        )  # fmt: skip
        print(tokenizer.decode(ids) + next(pieces, ""), end="", flush=True)  # after a refusal, nothing is printed
        for text in pieces:
            print(text, end="", flush=True)
    print()
