"""More points for the chart of examples/film_reviews.py: other seeds, other KL limits, and TRL's GRPO.

    python benchmarks/rlhf_quality.py runs/reviews [--only trl] && python examples/film_reviews_judge.py runs/reviews

Each run starts from that example's model, is rewarded by its reward model, and adds a file to its samples/. TRL tunes
our export of the model on as many rollouts as our defaults take. Its two settings lie around those that gained the
most reward for their KL, among learning rates from 1e-5 to 1e-4 and KL weights from 0.05 to 0.15.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from palm_flash.checkpoint.export import export

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from film_reviews import NEW_TOKENS, Sampler, read_lines, run, tuning_command


def ours(algorithm: str, flags: str, name: str, sampler: Sampler, folder: Path, steps: int) -> dict:
    (summary,) = run(f"{tuning_command(algorithm, sampler.out)} --steps {steps} {flags} --out {folder}")
    return sampler.policy(name, algorithm, folder) | {"seconds": summary["train_seconds"]}


def theirs(lr: float, beta: float, name: str, sampler: Sampler, folder: Path, steps: int) -> dict:
    import datasets
    import trl

    def reward(prompts: list[str], completions: list[str], **columns: list) -> list[float]:
        with torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_available()):
            return sampler.reward.score(completions, prompts=prompts).tolist()

    export(sampler.start.saved(), folder, 256)
    options = {"learning_rate": lr, "beta": beta, "max_steps": steps, "num_generations": 8, "scale_rewards": "batch"}
    options |= {"per_device_train_batch_size": 64, "steps_per_generation": 4, "max_completion_length": NEW_TOKENS}
    options |= {"bf16": torch.cuda.is_available(), "optim": "adamw_torch_fused", "gradient_checkpointing": False}
    config = trl.GRPOConfig(str(folder / "log"), save_strategy="no", report_to=[], logging_steps=20, **options)
    prompts = datasets.Dataset.from_list(read_lines(sampler.out / "prompts.jsonl"))
    trainer = trl.GRPOTrainer(str(folder), reward, config, prompts)
    seconds = trainer.train().metrics["train_runtime"]
    model = trainer.model.eval()
    lines = their_samples(model, trainer.processing_class, sampler)
    scores = reward([line["prompt"] for line in lines], [line["completion"] for line in lines])
    lines = [line | {"reward": score} for line, score in zip(lines, scores)]
    return sampler.measured(name, "TRL's GRPO", lambda tokens: model(tokens).logits, lines) | {"seconds": seconds}


def their_samples(model: Any, tokenizer: Any, sampler: Sampler) -> list[dict]:
    """Sampled by transformers, since a model with QK norm that was tuned there is no longer a PaLM."""
    prompts, end = [row["prompt"] for row in sampler.prompts], tokenizer.eos_token_id
    batch = tokenizer(prompts, padding=True, padding_side="left", add_special_tokens=False, return_tensors="pt")
    inputs = {name: batch[name].to(model.device) for name in ("input_ids", "attention_mask")}
    torch.manual_seed(0)
    written = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS, use_cache=True)
    rows = [row[: row.index(end) + 1] if end in row else row for row in written[:, batch.input_ids.shape[1] :].tolist()]
    texts = sampler.start.tokenizer.decode_batch(rows)
    return [{"prompt": prompt, "completion": text, "tokens": row} for prompt, text, row in zip(prompts, texts, rows)]


def contenders() -> dict[str, Callable[..., dict]]:
    runs: dict[str, Callable[..., dict]] = {}
    for algorithm in "ppo", "grpo":
        for flags in "--seed 1", "--seed 2", "--kl-limit 0.04":
            runs[f"{algorithm} {flags}"] = partial(ours, algorithm, flags)
    for lr, beta in (3e-5, 0.15), (2e-5, 0.1):
        runs[f"trl lr {lr:g} beta {beta:g}"] = partial(theirs, lr, beta)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the --out of examples/film_reviews.py")
    parser.add_argument("--only", nargs="+", default=[""], help="beginnings of names, such as ppo or trl")
    parser.add_argument("--steps", type=int, default=200, help="episodes of 64 rollouts")
    args = parser.parse_args()
    sampler = Sampler(args.out)
    for name, tune in contenders().items():
        if name.startswith(tuple(args.only)):
            with tempfile.TemporaryDirectory() as scratch:
                result = tune(name, sampler, Path(scratch, "tuned"), args.steps)
            print(json.dumps({key: result[key] for key in ("name", "reward", "kl", "seconds")}))


if __name__ == "__main__":
    main()
