"""Running contenders side by side: each in its own process, all compiling at once, then timed one at a time."""

import gc
import inspect
import json
import multiprocessing
import statistics
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from palm_flash import PRESETS, PaLMConfig, ParallelBlock
from palm_flash.training.machine import versions
from palm_flash.training.precision import pick_device

EXAMPLES = {
    "ours-window": "examples.sliding_window:SlidingPaLM",
    "ours-experts": "examples.mixture_of_experts:MixturePaLM",
}
LLAMA: dict[str, Any] = {"dim_head": 64, "parallel_block": False, "norm": "rms"}
SHAPES = PRESETS | {  # and those of SmolLM2-135M and Llama-3.2-1B
    "smollm2": PaLMConfig(49_152, dim=576, depth=30, heads=9, kv_heads=3, ff_dim=1536, **LLAMA),
    "llama-1b": PaLMConfig(128_256, dim=2048, depth=16, heads=32, kv_heads=8, ff_dim=8192, **LLAMA),
}

# A generator that yields once when it is warmed up, and a second time with its figures.
Contender = Callable[[], Iterator[dict[str, float] | None]]


def take_turns(contenders: dict[str, Contender]) -> dict[str, dict[str, Any]]:
    """Each contender's figures, or its error. While one is timed the others are idle."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, contender in contenders.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=_serve, args=(contender, theirs)).start()
        theirs.close()
    results = {name: pipe.recv() for name, pipe in pipes.items()}
    for name, pipe in pipes.items():
        if results[name] is None:
            pipe.send("go")
            results[name] = pipe.recv()
        print(name, results[name], file=sys.stderr, flush=True)
    return results


def _serve(contender: Contender, pipe: Connection) -> None:
    try:
        stages = contender()
        next(stages)
        _release()
        pipe.send(None)
        pipe.recv()
        result: Any = next(stages)
        stages.close()  # type: ignore[attr-defined]
    except Exception as error:
        result = {"error": f"{type(error).__name__}: {str(error)[:500]}"}
    _release()
    pipe.send(result)


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def seconds_per_call(work: Callable[[], object], calls: int, rounds: int = 3) -> float:
    """The median over `rounds` of the mean over `calls`, waiting for the GPU before and after each round."""
    means = []
    for _ in range(rounds):
        _wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        _wait()
        means.append((time.perf_counter() - start) / calls)
    return statistics.median(means)


def _wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def edit_block_to_gelu() -> None:
    """For this process, as if the user had changed the activation in `layers/block.py`."""
    source, made = textwrap.dedent(inspect.getsource(ParallelBlock.forward)), {}
    exec(source.replace("F.silu", "F.gelu"), ParallelBlock.forward.__globals__, made)
    ParallelBlock.forward = made["forward"]


def peer_model(config: PaLMConfig, flash_attn: bool) -> Any:
    from palm_rlhf_pytorch import PaLM

    shape = {name: getattr(config, name) for name in ("num_tokens", "dim", "depth", "heads", "dim_head")}
    with pick_device():
        return PaLM(**shape, flash_attn=flash_attn)


def transformers_model(config: PaLMConfig) -> Any:
    """Cohere's architecture with one key/value head is PaLM's. Llama's has serial blocks and RMS norm."""
    from transformers import AutoModelForCausalLM, CohereConfig, LlamaConfig

    settings = (partial(CohereConfig, logit_scale=1.0) if config.parallel_block else LlamaConfig)(
        vocab_size=config.num_tokens,
        hidden_size=config.dim,
        intermediate_size=config.ff_width,
        num_hidden_layers=config.depth,
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        tie_word_embeddings=config.tie_embeddings,
        bos_token_id=None,
        eos_token_id=None,
    )
    with pick_device():
        return AutoModelForCausalLM.from_config(settings)


def save(path: Path, results: dict[str, dict[str, Any]]) -> None:
    """Write the figures as JSON, and beside it a chart with a panel for each name before a slash."""
    from matplotlib.figure import Figure

    machine = versions(pick_device())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, "results": results}, indent=2) + "\n")
    panels: dict[str, dict[str, float]] = {}
    for name, figures in results.items():
        if "tokens_per_second" in figures:
            panel, _, contender = name.partition("/")
            panels.setdefault(panel, {})[contender] = figures["tokens_per_second"]
    figure = Figure(figsize=(8, 1.9 * max(len(panels), 1)), layout="constrained")
    figure.suptitle(f"Tokens a second, {machine['device']}")
    for place, (title, speeds) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(len(panels), 1, place, title=title, xticks=[])
        colours = ["tab:blue" if name.startswith("ours") else "tab:gray" for name in speeds]
        axes.bar_label(axes.barh(list(speeds), list(speeds.values()), color=colours), fmt="{:,.0f}", padding=3)
        axes.margins(x=0.15)
        axes.invert_yaxis()
    figure.savefig(path.with_suffix(".png"), dpi=80)
