"""Whole warm `generate` calls in bf16 beside the peers: a prompt of 128 tokens, then 512 sampled ones.

    python benchmarks/generation.py [--shapes 30m 1b] [--out runs/generation.json]

A shape is a preset, or `smollm2` or `llama-1b`, which have random weights. For those two, pick contenders with --only.
`ours-int8` and `ours-torchao-int8` have quantized weights, and `ours-gelu` an edited block.
`ours-window` and `ours-experts` are the two architectures in examples/, with their default options.
`ours-chat` is the later turns of a chat, as text: each is a message of 128 tokens and a reply of 512.
The peer has no cache and slows as a text grows, so it is timed on its first 64 tokens, which favours it.
Without a GPU it times one small shape in fp32, from the same prompt to a length of 512.
"""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from harness import (
    EXAMPLES,
    SHAPES,
    Contender,
    edit_block_to_gelu,
    peer_model,
    save,
    seconds_per_call,
    take_turns,
    transformers_model,
)
from torch import Tensor

from palm_flash import PaLM, PaLMConfig
from palm_flash.data.tokenizer import ByteTokenizer
from palm_flash.generation.conversation import Conversation
from palm_flash.tasks.shared.quantization import quantize
from palm_flash.training.precision import pick_device
from palm_flash.training.user_code import palm_class

PROMPT, LONG_CONTEXT, TURNS = 128, 16_384, 3
BANDWIDTH = 3.0e12  # bytes a second, as an H100 measures on a large copy


def sampler(library: str, config: PaLMConfig, dtype: torch.dtype) -> Callable[..., Tensor]:
    """(prompt, count) -> that many new tokens, sampled from the whole distribution."""
    if library.startswith("ours"):
        with pick_device():
            palm = palm_class(EXAMPLES.get(library))(**asdict(config)).to(dtype)
        if library == "ours-gelu":
            edit_block_to_gelu()
        elif "int8" in library:
            quantize(palm, library.removeprefix("ours-"))
        return lambda prompt, count, **options: palm.generate(prompt=prompt, max_new_tokens=count, **options)
    if library == "peer":  # with flash_attn=True it plans a kernel for each new length, and is several times slower
        peer = peer_model(config, flash_attn=False).to(dtype)
        unfiltered = {"filter_logits_fn": lambda logits, thres: logits, "return_seq_without_prompt": True}
        return lambda prompt, count: peer.generate(PROMPT + count, prompt=prompt, **unfiltered)
    model = transformers_model(config).to(dtype).eval()
    options = {"do_sample": True, "top_k": 0, "cache_implementation": "static"}  # a static cache makes it compile
    return lambda prompt, count: model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, **options
    )[:, PROMPT:]


def throughput(library: str, config: PaLMConfig, batch: int, count: int) -> Iterator[dict[str, float] | None]:
    device = pick_device()
    generate = sampler(library, config, torch.bfloat16 if device.type == "cuda" else torch.float32)
    prompt = torch.randint(1, config.num_tokens, (batch, PROMPT), device=device)
    for _ in range(1 if library == "peer" else 2):  # one call compiles, and the next captures
        assert generate(prompt, count).shape == (batch, count)
    yield None
    seconds = seconds_per_call(lambda: generate(prompt, count), 1, 3 if library.startswith("ours") else 1)
    figures = {"tokens_per_second": batch * count / seconds}
    if device.type == "cuda" and "int8" not in library and "experts" not in library:  # reading the weights once a step
        figures["share_of_limit"] = count / seconds * 2 * config.matrix_weights / BANDWIDTH
    yield figures


class Characters(ByteTokenizer):
    """For random weights: each id is a character that encodes to it again, and none ends a reply."""

    stop_tokens: list[int] = []  # noqa: RUF012

    def encode(self, text: str) -> list[int]:
        return [ord(character) % 2**17 for character in text if character != " "]

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        return (chr(2**17 + token) for token in ids)

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.stream(ids))


def chatting(config: PaLMConfig, count: int) -> Iterator[dict[str, float] | None]:
    with pick_device() as device:
        palm = PaLM.from_config(config).to(torch.bfloat16 if device.type == "cuda" else torch.float32)
    palm.tokenizer = Characters()

    def chat() -> None:
        talk = Conversation(palm, seq_len=4096, max_new_tokens=count)
        for _ in range(TURNS):
            assert len("".join(talk.reply("a" * PROMPT))) == count

    for _ in range(2):  # as the text grows, it needs larger graphs
        chat()
    yield None
    yield {"tokens_per_second": TURNS * count / seconds_per_call(chat, 1, 1)}


def latencies(config: PaLMConfig) -> Iterator[dict[str, float] | None]:
    """At batch 1: first calls with nothing compiled, short calls, top-p, and a token after a long prompt."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        generate = sampler("ours", config, torch.bfloat16)
        prompt = torch.randint(config.num_tokens, (1, LONG_CONTEXT), device="cuda")
        short_prompt = prompt[:, :PROMPT]
        yield None
        figures = {
            f"cold_seconds_{count}_tokens": seconds_per_call(partial(generate, short_prompt, count), 1, 1)
            for count in (16, 512)
        }
        for count in (16, 17):
            figures[f"ms_for_{count}_tokens"] = 1e3 * seconds_per_call(partial(generate, short_prompt, count), 3)
        figures["top_p_0.9_tokens_a_second"] = 512 / seconds_per_call(
            partial(generate, short_prompt, 512, top_p=0.9), 1
        )
        generate(prompt, 32)
        short, long = (seconds_per_call(partial(generate, prompt, count), 1) for count in (32, 288))
        yield figures | {f"ms_per_token_at_{LONG_CONTEXT}": (long - short) / 256 * 1e3}


CONTENDERS = {  # the batch sizes, and the new tokens
    "ours": ((1, 64), 512),
    "ours-int8": ((1, 64), 512),
    "ours-torchao-int8": ((1,), 512),
    "ours-gelu": ((1,), 512),
    "ours-window": ((1,), 512),
    "ours-experts": ((1,), 512),
    "peer": ((1, 64), 64),
    "transformers": ((1, 64), 512),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["30m", "1b"])
    parser.add_argument("--only", nargs="+", default=[*CONTENDERS, "ours-chat", "latency"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 64], choices=[1, 64])
    parser.add_argument("--out", type=Path, default=Path("runs/generation.json"))
    args = parser.parse_args()
    contenders: dict[str, Contender] = {}
    for shape in args.shapes:
        for library, (batches, count) in CONTENDERS.items():
            for batch in sorted({*batches} & {*args.batches}) if library in args.only else ():
                work = partial(throughput, library, SHAPES[shape], batch, count)
                contenders[f"{shape}, batch {batch}/{library}"] = work
        if "ours-chat" in args.only:
            contenders[f"{shape}, batch 1/ours-chat"] = partial(chatting, SHAPES[shape], 512)
        if "latency" in args.only:
            contenders[f"{shape}/latency"] = partial(latencies, SHAPES[shape])
    if not torch.cuda.is_available():
        small = PaLMConfig(20_000, dim=256, depth=4)
        contenders = {f"cpu/{name}": partial(throughput, name, small, 1, 512 - PROMPT) for name in ("ours", "peer")}
    results = take_turns(contenders)
    save(args.out, results)
    for name, row in results.items():
        figures = (f"{key} {value:,.3f}" if isinstance(value, float) else value for key, value in row.items())
        print(f"{name:30}", ", ".join(figures))


if __name__ == "__main__":
    main()
