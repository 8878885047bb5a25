"""SFT, reward models, DPO, PPO and GRPO on two processes against one."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from processes import run_ranks
from support import needs_fsdp, relative_error, small_palm

from palm_flash import RewardModel
from palm_flash.checkpoint.folder import read_model
from palm_flash.runs.monitor import Monitor
from palm_flash.tasks.dpo import DPOConfig, dpo
from palm_flash.tasks.reward import RewardConfig, train_reward
from palm_flash.tasks.rl.grpo import GRPOConfig
from palm_flash.tasks.rl.ppo import PPOConfig
from palm_flash.tasks.rl.rollout import Rollouts
from palm_flash.tasks.rl.trainer import rlhf
from palm_flash.tasks.sft import SFTConfig, sft
from palm_flash.training.config import TrainConfig

COMMANDS = {SFTConfig: sft, RewardConfig: train_reward, DPOConfig: dpo, PPOConfig: rlhf, GRPOConfig: rlhf}


def run_all(configs):
    sampled = Rollouts.roll_out

    def scripted(self, prompts, samples=1, *args, **options):
        """The model does sample, but ranks draw differently. These responses depend on the prompt, as do their ends."""
        rows = enumerate(sampled(self, prompts, samples, *args, **options))
        return [(p, [(sum(p) + i % samples) * 7 % 256] * (1 + (sum(p) + i % samples) % 4)) for i, (p, _) in rows]

    with (
        mock.patch.object(Rollouts, "roll_out", scripted),
        mock.patch.object(Monitor, "draw_curves"),
        mock.patch("palm_flash.tasks.sft.SAMPLE_TOKENS", 2),
    ):
        for config in configs:
            COMMANDS[type(config)](config)


def figures(config):
    lines = map(json.loads, Path(config.train.out, "metrics.jsonl").read_text().splitlines())
    found = {(line["step"], name): value for line in lines for name, value in line.items() if isinstance(value, float)}
    return {key: value for key, value in found.items() if "second" not in key[1]}


def weights(config):
    return torch.cat([t.flatten() for _, t in sorted(read_model(Path(config.train.out)).tensors.items())])


@pytest.mark.distributed
@needs_fsdp
def test_two_processes_tune_as_one_does(tmp_path):
    palm = small_palm(num_tokens=256, depth=1)
    palm.save_pretrained(tmp_path / "palm")
    RewardModel(palm).save_pretrained(tmp_path / "reward")
    pairs = ({"prompt": f"{n}:" * (1 + n % 5), "chosen": "ab" * (1 + n % 9), "rejected": f"z{n}"} for n in range(30))
    (data := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))

    train = TrainConfig(steps=2, batch_size=4, lr=1e-3, warmup_steps=0, log_every=1, eval_every=2, device="cpu")
    records = {"model": str(tmp_path / "palm"), "data": str(data)}
    rollouts = {"model": str(tmp_path / "palm"), "prompts": str(data), "reward": str(tmp_path / "reward")}
    rollouts |= {"max_new_tokens": 4, "minibatches": 2, "epochs": 1, "eval_samples": 3}
    cases = [
        SFTConfig(**records, train=replace(train, batch_size=3, accumulate=2)),  # one micro-batch is empty
        RewardConfig(**records, dropout=0.0, lora=True, train=train),
        DPOConfig(**records, train=replace(train, optimizer="muon")),
        DPOConfig(**records, lora=True, train=replace(train, activation_checkpointing=True)),
        PPOConfig(**rollouts, train=train),
        GRPOConfig(**rollouts, group_size=2, lora=True, train=train),
    ]
    alone, ddp, fsdp = (
        [replace(c, train=replace(c.train, out=f"{tmp_path}/{name}-{i}", parallel=way)) for i, c in enumerate(cases)]
        for name, way in (("alone", "ddp"), ("ddp", "ddp"), ("fsdp", "fsdp"))
    )
    run_all(alone)
    run_ranks(run_all, 2, ddp + fsdp)
    for run, reference in zip(ddp + fsdp, alone * 2):
        assert figures(run) == pytest.approx(figures(reference), rel=1e-4, abs=1e-5), run.train.out
        assert relative_error(weights(run), weights(reference)) < 2e-5, run.train.out  # training moves them by 1e-3
