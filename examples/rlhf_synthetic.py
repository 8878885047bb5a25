"""The whole chain on a CPU: pretraining, supervised tuning, a reward model, PPO, GRPO, DPO and best of n.

    python examples/rlhf_synthetic.py [--out runs/synthetic]

The data is synthetic. Reviews are drawn from a few words and rated by a rule, so the same rule can tell whether
tuning worked. No person labelled anything here.
"""

import argparse
import itertools
import json
import random
from pathlib import Path

import torch

from palm_flash import PaLM, RewardModel, RLHFTrainer
from palm_flash.cli import main as palm_flash

OWNERS = ("My", "Your", "His", "Her", "Our", "Their", "This", "That")
THINGS = ("film", "book", "song", "meal", "play", "trip", "game", "show")
GOOD, BAD = ("great", "lovely", "fun", "warm"), ("dull", "awful", "poor", "slow")
PROMPTS = [f"{owner} {thing} was" for owner, thing in itertools.product(OWNERS, THINGS)]


def review() -> str:
    return " {} and {}.".format(*random.choices(GOOD + BAD, k=2))


def rating(text: str) -> int:
    """1 for two bad words, up to 5 for two good ones."""
    return 3 + sum((word in GOOD) - (word in BAD) for word in text.replace(".", " ").split())


def write_data(out: Path) -> None:
    reviews = [(random.choice(PROMPTS), review()) for _ in range(2000)]
    ranked = [(prompt, *sorted((text, review()), key=rating)) for prompt, text in reviews]
    files = {
        "reviews": [{"prompt": prompt, "response": text} for prompt, text in reviews],
        "ratings": [{"text": prompt + text, "rating": rating(text)} for prompt, text in reviews],
        "pairs": [{"prompt": p, "chosen": hi, "rejected": lo} for p, lo, hi in ranked if rating(hi) > rating(lo)],
    }
    for name, rows in files.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (out / "corpus.txt").write_text("".join(f"{prompt}{text}\n" for prompt, text in reviews))
    (out / "prompts.txt").write_text("\n".join(PROMPTS))


def show(folder: Path) -> None:
    """The mean rating, by the rule, of what a model writes."""
    prompts = PROMPTS * 4
    written = PaLM.from_pretrained(folder).generate(prompt=prompts, max_new_tokens=24)
    texts = [prompt + text for prompt, text in zip(prompts, written)]
    print(f"{folder.name:5} mean rating {sum(map(rating, texts)) / len(texts):.2f}, such as {texts[0]!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/synthetic"))
    out = parser.parse_args().out
    if out.exists() and any(out.iterdir()):
        parser.error(f"{out} is not empty; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    random.seed(0)
    torch.manual_seed(0)
    write_data(out)

    towards_reward = "--model @sft --reward @reward --prompts @prompts.txt --steps 30 --lr 3e-4"
    for command in (
        "pretrain --preset tiny --data @corpus.txt --steps 150 --sample-tokens 0",
        "sft --model @pretrain --data @reviews.jsonl --steps 150 --lr 3e-3",
        "reward --model @sft --data @ratings.jsonl --steps 150 --lr 3e-3",
        f"ppo {towards_reward} --max-new-tokens 24",
        f"grpo {towards_reward} --max-new-tokens 24",
        "dpo --model @sft --data @pairs.jsonl --steps 100 --lr 2e-4 --beta 1",
    ):
        words = [str(out / word[1:]) if word.startswith("@") else word for word in command.split()]
        palm_flash([*words, "--device", "cpu", "--out", str(out / words[0])])

    print("\nOn synthetic reviews, rated from 1 to 5 by the rule:")
    for name in ("sft", "ppo", "grpo", "dpo"):
        show(out / name)
    palm, reward = PaLM.from_pretrained(out / "sft"), RewardModel.from_pretrained(out / "reward")
    trainer = RLHFTrainer(palm=palm, reward_model=reward, prompts=PROMPTS)
    print(f"the best of 16 from sft: {trainer.generate(40, prompt=PROMPTS[0], num_samples=16, top_p=0.95)!r}")


if __name__ == "__main__":
    main()
