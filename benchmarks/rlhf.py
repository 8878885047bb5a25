"""PPO rollout tokens a second, with scoring and updates, beside the peer's `RLHFTrainer`.

    python benchmarks/rlhf.py [--shape 30m] [--out runs/rlhf.json]

Every contender samples 64 tokens after prompts of 32, scores them with a reward model of the policy's shape, and is
timed warm. The peer samples one response at a time, so its speed does not depend on how many there are. It gets one
pass over them in one update, and flash_attn=False, with which it samples fastest. Without a GPU the shape is tiny.
"""

import argparse
import contextlib
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import Contender, peer_model, save, seconds_per_call, take_turns

from palm_flash import PRESETS, PaLM, RewardModel, RLHFTrainer
from palm_flash.training.precision import pick_device

PROMPT, NEW = 32, 64
EPISODES, PEER_ROLLOUTS = 20, 4


def prompts(shape: str) -> torch.Tensor:
    return torch.randint(PRESETS[shape].num_tokens, (256, PROMPT), device=pick_device())


def ours(shape: str, **options: Any) -> Iterator[dict[str, float] | None]:
    palm = PaLM.from_preset(shape).to(pick_device())
    reward = RewardModel(palm, num_binned_output=5, use_lora=options.get("actor_lora", True))
    trainer = RLHFTrainer(palm=palm, reward_model=reward, prompt_token_ids=prompts(shape), **options)
    trainer.train(1, PROMPT + NEW)
    yield None
    before = trainer.task.tokens
    seconds = seconds_per_call(lambda: trainer.train(EPISODES, PROMPT + NEW), calls=1, rounds=1)
    tokens = trainer.task.tokens - before
    yield {"tokens_per_second": tokens / seconds, "tokens": tokens, "seconds": seconds}


def peer(shape: str, lora: bool) -> Iterator[dict[str, float] | None]:
    import palm_rlhf_pytorch as theirs

    palm = peer_model(PRESETS[shape], flash_attn=False)
    reward = theirs.RewardModel(palm, num_binned_output=5, use_lora=lora).to(pick_device())
    options = {"actor_lora": lora, "critic_lora": lora, "epochs": 1, "minibatch_size": PEER_ROLLOUTS}
    trainer = theirs.RLHFTrainer(palm=palm, reward_model=reward, prompt_token_ids=prompts(shape), **options)
    sampled: list[int] = []  # counted as the reward model receives them
    reward.register_forward_pre_hook(lambda _, inputs: sampled.append(inputs[0][:, PROMPT:].numel()))

    def train(rollouts: int, length: int) -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            trainer.train(num_episodes=1, max_timesteps=rollouts, update_timesteps=rollouts, max_seq_len=length)

    train(2, PROMPT + 8)
    yield None
    sampled.clear()
    seconds = seconds_per_call(lambda: train(PEER_ROLLOUTS, PROMPT + NEW), calls=1, rounds=1)
    yield {"tokens_per_second": sum(sampled) / seconds, "tokens": sum(sampled), "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=PRESETS, default="30m" if torch.cuda.is_available() else "tiny")
    parser.add_argument("--out", type=Path, default=Path("runs/rlhf.json"))
    args = parser.parse_args()
    contenders: dict[str, Contender] = {
        "ours, defaults (LoRA, 64 rollouts)": partial(ours, args.shape),
        "ours, all weights, 256 rollouts": partial(ours, args.shape, actor_lora=False, batch_size=128, minibatches=2),
        "peer, LoRA": partial(peer, args.shape, lora=True),
        "peer, all weights": partial(peer, args.shape, lora=False),
    }
    results = take_turns({f"PPO, {args.shape}/{name}": contender for name, contender in contenders.items()})
    save(args.out, results)
    best_peer = max(figures.get("tokens_per_second", 0) for name, figures in results.items() if "/peer" in name)
    for name, figures in results.items():
        if best_peer and (speed := figures.get("tokens_per_second")):
            print(f"{name}: {speed:,.0f} tokens a second, {speed / best_peer:.1f} times the peer's best")


if __name__ == "__main__":
    main()
