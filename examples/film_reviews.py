"""RLHF from start to finish: teach a small model to write favourable film reviews.

    python examples/film_reviews.py --train train.jsonl --unrated unsup.jsonl --test test.jsonl --out runs/reviews

It pretrains a model on the reviews, trains a reward model on their ratings, and tunes with PPO and with GRPO at their
defaults. Each file has a review as "text", and --train and --test also a "rating" from 1 to 10. On a CPU, add
--size tiny. Started again, it goes on where it stopped.

The reward that was trained on cannot say whether the result is better. So the script writes out samples, and
film_reviews_judge.py shows them to models that had no part in the training.
"""

import argparse
import contextlib
import io
import json
import math
import shlex
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from ten_minutes_report import read_lines, table
from torch import Tensor

from palm_flash import PaLM, RewardModel
from palm_flash.cli import main as palm_flash
from palm_flash.cli.flags import plain_errors
from palm_flash.data.records import read_records
from palm_flash.tasks.complete import complete
from palm_flash.tasks.objectives import kl_divergence

PROMPT_WORDS, NEW_TOKENS = 5, 48
SIZES = {
    "full": {
        "reviews": None,  # all of them
        "tests": 256,
        "tokenizer": "--vocab-size 16384",
        "pretrain": "--preset books --depth 12 --batch-size 32 --weight-decay 0.4 --seconds 120",
        "reward": "--epochs 2 --lr 1e-4 --valid-share 0.04",
        "rl": "",
    },
    "tiny": {
        "reviews": 4000,
        "tests": 64,
        "tokenizer": "--vocab-size 2048",
        "pretrain": "--preset tiny --steps 400",
        "reward": "--steps 300 --lr 2e-3",
        "rl": "--steps 30 --lr 1e-3",
    },
}


def train(out: Path, size: dict, rated: str, corpus: str) -> None:
    at = shlex.quote(str(out))
    if not (out / "tokenizer").exists():
        run(f"tokenizer --data {corpus} {size['tokenizer']} --out {at}/tokenizer")
    run(f"pretrain --data {corpus} --tokenizer {at}/tokenizer {size['pretrain']} --out {at}/start --resume")
    run(f"reward --model {at}/start --data {rated} {size['reward']} --out {at}/reward --resume")
    for algorithm in "ppo", "grpo":
        run(f"{tuning_command(algorithm, out)} {size['rl']} --out {at}/{algorithm} --resume")


def tuning_command(algorithm: str, out: Path) -> str:
    at = shlex.quote(str(out))
    files = f"--model {at}/start --reward {at}/reward --prompts {at}/prompts.jsonl"
    return f"{algorithm} {files} --max-new-tokens {NEW_TOKENS}"


def run(command: str) -> list[dict]:
    """Run a palm-flash command in this process, and return the JSON lines that it printed."""
    print(f"\n$ palm-flash {command}", file=sys.stderr)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        palm_flash(shlex.split(command))
    return [json.loads(line) for line in printed.getvalue().splitlines()]


class Sampler:
    """Writes what a policy makes of the test prompts to samples/NAME.json, with its reward and its KL."""

    def __init__(self, out: Path) -> None:
        self.out, self.device = out, torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.start = PaLM.from_pretrained(out / "start").to(self.device)
        self.reward = RewardModel.from_pretrained(out / "reward").to(self.device)
        self.prompts = read_lines(out / "test-prompts.jsonl")

    def policy(self, name: str, method: str, folder: Path) -> dict:
        policy = PaLM.from_pretrained(folder).to(self.device)
        return self.measured(name, method, policy, self.sample(policy, logprobs=True))

    def measured(self, name: str, method: str, policy: Callable[[Tensor], Tensor], lines: list[dict]) -> dict:
        """`policy` turns tokens into logits, and `lines` are its samples."""
        kl = sum(self.divergence(policy, lines[first : first + 32]) for first in range(0, len(lines), 32))
        return self.save(name, method, kl / len(lines), lines)

    def best_of(self, count: int) -> dict:
        """Its KL is at most log n - (n - 1) / n (Beirami et al. 2024)."""
        lines = self.sample(self.start, best_of=count, batch_size=1024)
        return self.save(f"best of {count}", "best of n", math.log(count) - (count - 1) / count, lines)

    def sample(self, palm: PaLM, **options: object) -> list[dict]:
        options |= {"max_new_tokens": NEW_TOKENS, "reward": self.reward, "generator": torch.Generator().manual_seed(0)}
        with torch.autocast("cuda", torch.bfloat16, enabled=self.device.type == "cuda"):
            return list(complete(palm, self.prompts, **options))

    @torch.no_grad()
    def divergence(self, policy: Callable[[Tensor], Tensor], lines: list[dict]) -> float:
        """KL(policy, start), summed over every token of these responses."""
        prompts = [self.start.tokenizer.encode(line["prompt"]) for line in lines]
        rows = [torch.tensor(prompt + line["tokens"][:-1]) for prompt, line in zip(prompts, lines)]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self.device)
        kl = kl_divergence(policy(tokens), self.start(tokens)).cpu()
        return sum(each[len(prompt) - 1 : len(row)].sum().item() for each, prompt, row in zip(kl, prompts, rows))

    def save(self, name: str, method: str, kl: float, lines: list[dict]) -> dict:
        result = {"name": name, "method": method, "kl": kl, "reward": statistics.fmean(x["reward"] for x in lines)}
        result["texts"] = [line["prompt"] + line["completion"] for line in lines]
        (self.out / "samples").mkdir(exist_ok=True)
        (self.out / "samples" / f"{name}.json").write_text(json.dumps(result))
        return result


def prepare(args: argparse.Namespace, size: dict) -> tuple[str, str, str]:
    """Write the prompts, which are the reviews' first words. Return the rated file, the corpus and the test file."""
    if not (args.out / "prompts.jsonl").exists() and args.out.exists() and any(args.out.iterdir()):
        raise FileExistsError(f"{args.out} holds other files; choose a new or empty --out")
    rated, test = (read_records(path)[: size["reviews"]] for path in (args.train, args.test))
    if rated[0].rating is None or test[0].rating is None:
        raise ValueError("the reviews of --train and --test each need a rating")
    files = {
        name: [{"prompt": " ".join(record.response.split()[:PROMPT_WORDS])} for record in records]
        for name, records in (("prompts", rated[:8000]), ("test-prompts", test[: size["tests"]]))
    }
    files["test"] = [{"text": record.response, "rating": record.rating} for record in test]
    files["rated"] = [{"text": record.response, "rating": record.rating} for record in rated]
    args.out.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (args.out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    rated_file, test_file = (shlex.quote(str(args.out / f"{name}.jsonl")) for name in ("rated", "test"))
    return (
        rated_file,
        shlex.join([str(args.out / "rated.jsonl"), *([] if size["reviews"] else args.unrated)]),
        test_file,
    )


def report(out: Path, results: list[dict], polarity: float, seconds: float) -> str:
    base = json.loads((out / "start/summary.json").read_text())
    figures = [["Policy", "Reward", "KL, nats a response"]]
    figures += [[result["name"], f"{result['reward']:.2f}", f"{result['kl']:.2f}"] for result in results]
    parts = [
        "# RLHF on film reviews",
        f"This run of the script took {seconds:.0f} seconds on {base['versions']['device']}. The model has "
        f"{base['parameters']:,} parameters, and takes {base['valid_bpb']:.3f} bits per byte. The reward model puts "
        f"{polarity:.1%} of the test reviews on the right side of 5.5.",
        table(figures),
        "## Samples",
        "The first eight test prompts, sampled at temperature 1. They are not cherry-picked.",
        *(table([[result["name"]], *([text] for text in result["texts"][:8])]) for result in results[:3]),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", required=True, help="rated reviews, for every stage")
    parser.add_argument("--unrated", nargs="*", default=[], help="more reviews, for pretraining at the full size")
    parser.add_argument("--test", required=True, help="rated reviews that are used for the report alone")
    parser.add_argument("--out", required=True, type=Path, help="gets a folder for each stage, samples/ and report.md")
    parser.add_argument("--size", choices=SIZES, default="full", help="full is for a GPU, and tiny for a CPU")
    args, began = parser.parse_args(), time.perf_counter()
    out, size = args.out, SIZES[args.size]
    with plain_errors():
        rated, corpus, test = prepare(args, size)
    train(out, size, rated, corpus)

    scores = run(f"score --model {shlex.quote(str(out / 'reward'))} --data {test}")
    sides = zip(scores, read_lines(out / "test.jsonl"))
    polarity = statistics.fmean((line["reward"] > 5.5) == (row["rating"] > 5.5) for line, row in sides)
    sampler = Sampler(out)
    results = [sampler.policy(name, name, out / name) for name in ("start", "ppo", "grpo")]
    results += [sampler.best_of(count) for count in (2, 4, 16)]
    (out / "report.md").write_text(report(out, results, polarity, time.perf_counter() - began), encoding="utf-8")
    print(f"Read {out / 'report.md'}, then judge the samples: python examples/film_reviews_judge.py {out}")


if __name__ == "__main__":
    main()
