"""SFT, reward models, DPO and GRPO in real tokens a second, beside TRL on our export of the same weights.

    python benchmarks/tuning.py PAIRS.jsonl [--tokenizer openai-community/gpt2] [--shapes 30m 1b] [--only ours trl]

PAIRS is a file of hh-rlhf. Its records of under 512 tokens come in batches of 16, and padding is never counted. Ours
runs the same 100 steps twice: while it captures their graphs, and warm. GRPO samples 64 responses of 128 tokens to 8
of the prompts, and counts those tokens, with scoring and updates. TRL runs in bf16 with fused AdamW and no gradient
checkpointing. A shape is a preset, or `smollm2` or `llama-1b`; all have random weights. SFT also runs with
--accumulate 4, on batches of 16 and of 64: choose those with --only sft/ours 64/ours "accumulate 4".
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import SHAPES, Contender, save, seconds_per_call, take_turns

from palm_flash import PaLM, RLHFTrainer
from palm_flash.checkpoint.export import export
from palm_flash.data.examples import Example
from palm_flash.data.records import read_records
from palm_flash.data.tokenizer import load_tokenizer
from palm_flash.tasks.dpo import DPO, DPOConfig
from palm_flash.tasks.reward import RewardConfig, RewardTraining
from palm_flash.tasks.rl.limit import DEFAULT_LIMIT
from palm_flash.tasks.sft import SFT, SFTConfig
from palm_flash.tasks.shared.dataset import Dataset
from palm_flash.tasks.shared.policy import make_tunable
from palm_flash.training.loop import Loop
from palm_flash.training.precision import pick_device

LONGEST, BATCH, ROLLOUTS, NEW = 512, 16, 64, 128
TRL_WARMUP, TRL_STEPS = 8, 24
Figures = Iterator[dict[str, float] | None]


def model_and_examples(args: argparse.Namespace, shape: str, pairs: bool, **changes: Any) -> tuple[PaLM, list[Example]]:
    tokenizer, examples = load_tokenizer(args.tokenizer), []
    for record in read_records(args.data):
        prompt, *sides = (tokenizer.encode(text) for text in (record.prompt, record.response, record.rejected))
        if prompt and sides[0] != sides[1] and len(prompt) + max(map(len, sides)) + 1 < LONGEST:
            ended = [[*side, tokenizer.eos_token] for side in sides[: 1 + pairs]]
            examples.append(Example(record, prompt, ended, False))
    torch.manual_seed(0)
    config = SHAPES[shape]  # a public model keeps its vocabulary, unless the tokenizer needs more
    num_tokens = max(-(-tokenizer.vocab_size // 128) * 128, 0 if config.parallel_block else config.num_tokens)
    with pick_device():
        palm = PaLM.from_config(replace(config, num_tokens=num_tokens, **changes))
    palm.tokenizer, palm.metadata = tokenizer, {"end_token_trained": True}  # as after pretraining on documents
    return palm, examples


def our_loop(args: argparse.Namespace, shape: str, method: str, lora: bool, train: dict, **changes: Any) -> Loop:
    palm, examples = model_and_examples(args, shape, pairs=method != "sft", **changes)
    config = {"sft": SFTConfig, "dpo": DPOConfig, "reward": RewardConfig}[method](lora=lora, seq_len=LONGEST)
    config = replace(config, train=replace(config.train, lr=1e-5, **{"batch_size": BATCH} | train))
    data = Dataset("pairs", examples, examples[:1], {})
    if method == "reward":
        return Loop(RewardTraining(palm, data, config), config.train)
    task = SFT(make_tunable(palm, config), data, config) if method == "sft" else DPO(palm, data, config)
    return Loop(task, config.train)


def ours(args: argparse.Namespace, shape: str, method: str, lora: bool, **train: int) -> Figures:
    loop = our_loop(args, shape, method, lora, train, depth=2)  # a shallow model compiles the kernels in less memory
    for _ in range(3):
        loop.train_step(0.5)
    del loop
    yield None
    loop, speeds = our_loop(args, shape, method, lora, train), []
    loop.task.model.train()
    for _ in range(2):  # the same steps twice
        loop.step, loop.task.tokens = 0, 0
        seconds = args.steps * seconds_per_call(partial(loop.train_step, 0.5), args.steps, 1)
        speeds.append(loop.task.tokens / seconds)
    memory = {"graphs": len(loop.stepper.graphs), "peak_gib": torch.cuda.max_memory_reserved() / 2**30}
    yield {"tokens_per_second": speeds[1], "while_capturing": speeds[0], **memory}


def even_share(tokens: torch.Tensor, *, mask: torch.Tensor, prompt_mask: torch.Tensor) -> torch.Tensor:
    return ((tokens % 2 == 0) & mask & ~prompt_mask).sum(dim=1) / NEW


def our_grpo(args: argparse.Namespace, shape: str, lora: bool, **options: Any) -> Figures:
    palm, examples = model_and_examples(args, shape, pairs=False)
    prompts = [example.record.prompt for example in examples]
    options |= {"algorithm": "grpo", "actor_lora": lora, "max_new_tokens": NEW}
    trainer = RLHFTrainer(palm=palm, reward_model=even_share, prompts=prompts, **options)
    trainer.train(args.steps)
    yield None
    trainer.loop.step = 0  # the same prompts again, whose shapes have their graphs
    before, seconds = trainer.task.tokens, seconds_per_call(partial(trainer.train, args.steps // 2), 1, 1)
    yield {"tokens_per_second": (trainer.task.tokens - before) / seconds}


def theirs(args: argparse.Namespace, shape: str, method: str, lora: bool, **options: Any) -> Figures:
    import datasets
    import peft
    import transformers
    import trl

    palm, examples = model_and_examples(args, shape, pairs=method == "dpo")
    with tempfile.TemporaryDirectory() as folder:
        export(palm.saved(), folder, 2 * LONGEST)
        del palm
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        records = [example.record for example in examples]
        columns = {"sft": {"completion": "response"}, "dpo": {"chosen": "response", "rejected": "rejected"}, "grpo": {}}
        names = {"prompt": "prompt", **columns[method]}
        data = datasets.Dataset.from_dict({name: [getattr(r, field) for r in records] for name, field in names.items()})
        warmup, steps = (1, 2) if method == "grpo" else (TRL_WARMUP, TRL_STEPS)
        options = {"per_device_train_batch_size": BATCH, "bf16": torch.cuda.is_available(), **options}
        pieces = 1 if method == "sft" else args.trl_accumulate
        options["per_device_train_batch_size"] //= pieces
        options |= {
            "gradient_accumulation_steps": pieces,
            "max_steps": warmup + steps,
            "learning_rate": 1e-5,
            "optim": "adamw_torch_fused",
        }
        options |= {"gradient_checkpointing": False, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
        name, extra = method.upper(), {}
        if method == "grpo":
            extra = {
                "reward_funcs": lambda completion_ids, **_: [sum(i % 2 == 0 for i in r) / NEW for r in completion_ids]
            }
        if lora:
            extra["peft_config"] = peft.LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
        elif method != "sft":  # the reference is loaded from the folder, which must still be there
            model.config._name_or_path = folder
        config = getattr(trl, f"{name}Config")(folder, logging_steps=1000, **options)
        build = partial(getattr(trl, f"{name}Trainer"), args=config, train_dataset=data, processing_class=tokenizer)
        yield None

        trainer = build(model, **extra)  # only now does it take the GPU's memory
        counts, times, training_step = [], [], trainer.training_step

        def counted(model: Any, inputs: Any, *rest: Any) -> Any:
            if len(counts) == warmup * pieces:
                times.append(_now())
            mask = None if method == "grpo" else inputs.get("attention_mask")
            sampled = ROLLOUTS * NEW // pieces
            counts.append(sampled if method == "grpo" else inputs["input_ids"].numel() if mask is None else mask.sum())
            return training_step(model, inputs, *rest)

        trainer.training_step = counted
        trainer.train()
        yield {"tokens_per_second": float(sum(counts[warmup * pieces :])) / (_now() - times[0])}


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def contenders(args: argparse.Namespace, shape: str) -> Iterator[tuple[str, Contender]]:
    for lora, suffix in (False, ""), (True, " lora"):
        for method in ("sft", "dpo", *["reward"] * (not lora)):
            yield f"{method}{suffix}/ours", partial(ours, args, shape, method, lora)
        for method in ("sft", "dpo"):
            yield f"{method}{suffix}/trl", partial(theirs, args, shape, method, lora, max_length=LONGEST)
        one_update = {"batch_size": ROLLOUTS, "minibatches": 1, "epochs": 1}
        yield f"grpo{suffix}/ours", partial(our_grpo, args, shape, lora, **one_update)
        sampling = {"per_device_train_batch_size": ROLLOUTS, "max_completion_length": NEW, "beta": 0.05}
        yield f"grpo{suffix}/trl", partial(theirs, args, shape, "grpo", lora, **sampling)
    yield "sft/ours, accumulate 4", partial(ours, args, shape, "sft", False, accumulate=4)
    yield "sft batch 64/ours", partial(ours, args, shape, "sft", False, batch_size=64)
    yield "sft batch 64/ours, accumulate 4", partial(ours, args, shape, "sft", False, batch_size=64, accumulate=4)
    yield "grpo/ours, 8 updates", partial(our_grpo, args, shape, False)
    yield "grpo/ours, KL limit", partial(our_grpo, args, shape, False, **one_update, kl_limit=DEFAULT_LIMIT)
    # 6 packed rows hold about as many tokens as 16 records.
    packed = {"packing": True, "max_length": LONGEST, "per_device_train_batch_size": 6}
    yield "sft/trl packed", partial(theirs, args, shape, "sft", False, **packed)
    liger = {"use_liger_kernel": True, "max_length": LONGEST}  # needs liger-kernel, and the shape of a Llama
    yield "sft/trl packed, liger", partial(theirs, args, shape, "sft", False, **packed | liger)
    yield "dpo/trl liger", partial(theirs, args, shape, "dpo", False, **liger)
    continuous = sampling | {"use_transformers_continuous_batching": True}
    yield "grpo/trl continuous", partial(theirs, args, shape, "grpo", False, **continuous)
    yield "sft/trl padding-free", partial(theirs, args, shape, "sft", False, padding_free=True, max_length=None)
    sorted_rows = {"train_sampling_strategy": "group_by_length", "max_length": LONGEST}
    yield "sft/trl by length", partial(theirs, args, shape, "sft", False, **sorted_rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--shapes", nargs="+", default=["30m", "1b"])
    parser.add_argument("--only", nargs="+", default=[""], help="endings of names, such as ours or 1b, sft/trl")
    parser.add_argument("--steps", type=int, default=100, help="of ours. GRPO warms up on these, and times half")
    parser.add_argument("--trl-accumulate", type=int, default=1, help="micro-batches of its DPO and GRPO, to fit")
    parser.add_argument("--out", type=Path, default=Path("runs/tuning.json"))
    args = parser.parse_args()
    results: dict[str, dict[str, Any]] = {}
    for shape in args.shapes:
        chosen = {f"{shape}, {name}": contender for name, contender in contenders(args, shape)}
        results |= take_turns({name: each for name, each in chosen.items() if name.endswith(tuple(args.only))})
        save(args.out, results)


if __name__ == "__main__":
    main()
