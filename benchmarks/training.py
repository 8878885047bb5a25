"""One training step (forward, backward, clipping, optimizer on fp32 weights) beside the peers.

    python benchmarks/training.py [--shapes 30m 55m d12 290m 1b] [--out runs/training.json]

`ours` is train.py's own step with AdamW and no dropout, the arithmetic that the peers do. `ours-recipe` is the preset
just as train.py runs it, Muon included. `ours-compiled` has torch.compile in place of the Triton kernels.
`ours-gelu` has an edited block, and `ours-ddp` and `ours-fsdp` run as the one rank of an NCCL group.
`ours-window` and `ours-experts` are the two architectures in examples/. `ours-serial` and `ours-multi-head` are the
paper's two ablations. The MFU of `ours-experts` leaves out the experts.
`ours-own-loop` is the model in a plain PyTorch loop, as the peers are. `ours-own-loop-graphed` calls `graphed_loss`.
Without a GPU it times forward and backward of one small shape.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import (
    EXAMPLES,
    Contender,
    edit_block_to_gelu,
    peer_model,
    save,
    seconds_per_call,
    take_turns,
    transformers_model,
)

from palm_flash import PaLM, PaLMConfig, ParallelBlock
from palm_flash.tasks.pretrain import PretrainConfig, pretraining_loop
from palm_flash.tasks.pretrain.config import with_model_class
from palm_flash.tasks.pretrain.recipes import RECIPES
from palm_flash.training.precision import peak_flops, pick_device

Step = Callable[[], object]
ADAMW = {"optimizer": "adamw", "lr": 1e-4}
SHAPES = {name: RECIPES[name] for name in ("30m", "55m", "1b")}
SHAPES["290m"] = replace(SHAPES["1b"], model=replace(SHAPES["1b"].model, dim=1024, heads=8))  # to see where fp8 pays
D12 = {"num_tokens": 32_768, "dim": 768, "heads": 6, "dim_head": 128}
SHAPES["d12"] = replace(SHAPES["55m"], model=replace(SHAPES["55m"].model, **D12))


def ours(config: PretrainConfig, **train: Any) -> Step:
    loop = pretraining_loop(replace(config, dropout=0.0, train=replace(config.train, weight_decay=0.1, **train)))
    return lambda: loop.train_step(0.5)


def ablated(config: PretrainConfig, **options: Any) -> Step:
    return ours(replace(config, model=replace(config.model, **options)), **ADAMW)


def example(config: PretrainConfig, model_class: str) -> Step:
    return ours(replace(with_model_class(config, model_class), model_class=model_class), **ADAMW)


def own_loop(config: PretrainConfig, lora: bool = False, graphed: bool = False) -> Step:
    with pick_device():
        palm = PaLM(**asdict(config.model), finetune_scopes=("default",) * lora).requires_grad_(not lora)
    palm.finetune_modules.requires_grad_()
    loss_of = palm.graphed_loss if graphed else partial(palm, return_loss=True)
    return plain_step(palm, config, partial(loss_of, finetune_scope="default" if lora else None), 1)


def on_one_rank(config: PretrainConfig, parallel: str) -> Step:
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(
            "cpu:gloo,cuda:nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
    step = ours(config, **ADAMW, parallel=parallel)
    for _ in range(12):  # DDP's first steps cannot be captured
        step()
    return step


def edited(config: PretrainConfig) -> Step:
    if "silu" in ParallelBlock.forward.__code__.co_names:
        edit_block_to_gelu()
    return ours(config, **ADAMW)


def theirs(config: PretrainConfig, library: str, compiled: bool) -> Step:
    is_peer = library == "peer"
    model = peer_model(config.model, flash_attn=True) if is_peer else transformers_model(config.model)
    for block in (model.layers if is_peer else model.model.layers) if compiled else ():
        block.compile()
    if is_peer:
        return plain_step(model, config, lambda tokens: model(tokens, return_loss=True), 1)
    return plain_step(model, config, lambda tokens: model(tokens, labels=tokens, use_cache=False).loss, 0)


def plain_step(model: torch.nn.Module, config: PretrainConfig, loss_of: Callable, dropped: int) -> Step:
    """A user's own loop. A model is given as many more tokens as it drops from the end of a row."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4, fused=True)
    shape = (8, config.train.batch_size, config.seq_len + dropped)
    batches = itertools.cycle(torch.randint(1, config.model.num_tokens, shape, device=pick_device()))

    def step() -> None:
        tokens = next(batches)
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = loss_of(tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


CONTENDERS: dict[str, tuple[Callable[[PretrainConfig], Step], tuple[str, ...]]] = {
    "ours": (partial(ours, **ADAMW), ("30m", "55m", "290m", "1b")),
    "ours-recipe": (ours, ("30m", "55m", "d12")),  # the recipe of 1b is AdamW
    "ours-fp8": (partial(ours, **ADAMW, fp8=True), ("55m", "290m", "1b")),
    "ours-compiled": (partial(ours, **ADAMW, compile="blocks"), ("30m", "1b")),
    "ours-own-loop": (own_loop, ("30m", "1b")),
    "ours-own-loop-graphed": (partial(own_loop, graphed=True), ("30m",)),
    "ours-own-loop-lora": (partial(own_loop, lora=True), ("30m", "1b")),
    "ours-gelu": (edited, ("30m",)),
    **{name: (partial(example, model_class=kind), ("30m",)) for name, kind in EXAMPLES.items()},
    "ours-serial": (partial(ablated, parallel_block=False), ("30m",)),
    "ours-multi-head": (partial(ablated, kv_heads=SHAPES["30m"].model.heads), ("30m",)),
    "ours-ddp": (partial(on_one_rank, parallel="ddp"), ("30m",)),
    "ours-fsdp": (partial(on_one_rank, parallel="fsdp"), ("30m",)),
    "peer": (partial(theirs, library="peer", compiled=False), ("30m", "55m")),
    "peer-compiled": (partial(theirs, library="peer", compiled=True), ("30m", "55m", "1b")),
    "transformers-compiled": (partial(theirs, library="transformers", compiled=True), ("30m", "55m", "1b")),
}


def on_gpu(make: Callable[[PretrainConfig], Step], config: PretrainConfig) -> Iterator[dict[str, float] | None]:
    # All blocks share their compiled code, so a shallow model warms up a deep one in far less memory.
    make(replace(config, model=replace(config.model, depth=2, num_tokens=256)))()
    yield None
    torch.cuda.reset_peak_memory_stats()
    step = make(config)
    pace = min(seconds_per_call(step, 1, 1) for _ in range(4))
    tokens = config.train.batch_size * config.seq_len
    speed = tokens / seconds_per_call(step, max(round(0.5 / pace), 2))
    mfu = speed * config.model.flops_per_token(config.seq_len) / (peak_flops(pick_device()) or torch.nan)
    yield {"tokens_per_second": speed, "mfu": mfu, "peak_gib": torch.cuda.max_memory_allocated() / 2**30}


def on_cpu(library: str, flash_attn: bool) -> Iterator[dict[str, float] | None]:
    config = PaLMConfig(20_000, dim=256, depth=4)
    model = peer_model(config, flash_attn) if library == "peer" else PaLM(num_tokens=20_000, dim=256, depth=4)
    tokens = torch.randint(1, 20_000, (2, 513))
    model(tokens, return_loss=True).backward()
    yield None
    yield {"tokens_per_second": 1024 / seconds_per_call(lambda: model(tokens, return_loss=True).backward(), 2, 5)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--only", nargs="+", default=list(CONTENDERS), choices=list(CONTENDERS))
    parser.add_argument("--out", type=Path, default=Path("runs/training.json"))
    args = parser.parse_args()
    contenders: dict[str, Contender] = {
        f"{shape}/{name}": partial(on_gpu, make, SHAPES[shape])
        for shape in args.shapes
        for name, (make, shapes) in CONTENDERS.items()
        if shape in shapes and name in args.only
    }
    if not torch.cuda.is_available():
        kinds = {"ours": ("ours", True), "peer": ("peer", False), "peer-flash": ("peer", True)}
        contenders = {f"cpu/{name}": partial(on_cpu, *kind) for name, kind in kinds.items()}
    results = take_turns(contenders)
    save(args.out, results)

    print(f"{'':28}{'tokens/s':>10}{'MFU':>6}{'GiB':>7}{'x peer':>8}{'x transformers':>16}")
    for name, row in results.items():
        if "error" in row:
            print(f"{name:28}{row['error']}")
            continue
        rivals = [f"{name.partition('/')[0]}/{library}" for library in ("peer", "transformers")]
        best = [[r.get("tokens_per_second", 0) for n, r in results.items() if n.startswith(rival)] for rival in rivals]
        peer, transformers = (row["tokens_per_second"] / (max(speeds, default=0) or torch.nan) for speeds in best)
        mfu, memory = row.get("mfu", torch.nan), row.get("peak_gib", torch.nan)
        print(f"{name:28}{row['tokens_per_second']:10,.0f}{mfu:6.0%}{memory:7.1f}{peer:8.2f}{transformers:16.2f}")


if __name__ == "__main__":
    main()
