"""Two ways into PPO and GRPO: `rlhf` from files, and `RLHFTrainer` from models and prompts in memory."""

import functools
import hashlib
import inspect
import json
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, fields, replace
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from palm_flash.data.tokenizer import Tokenizer
from palm_flash.palm import PaLM
from palm_flash.tasks.rl.grpo import GRPO, GRPOConfig
from palm_flash.tasks.rl.ppo import PPO, PPOConfig
from palm_flash.tasks.rl.prompts import Prompt, as_examples, columns_of
from palm_flash.tasks.rl.rollout import Rollouts
from palm_flash.tasks.rl.samples import Samples, as_text
from palm_flash.tasks.rl.scoring import Reward, Scorer
from palm_flash.tasks.shared.dataset import Dataset, load_prompts
from palm_flash.tasks.shared.policy import copy_of
from palm_flash.tasks.shared.tuning import fingerprint, open_model, resumed_settings
from palm_flash.tasks.trainers import run_in_memory
from palm_flash.training.config import TrainConfig
from palm_flash.training.loop import Loop

Method = TypeVar("Method", bound=Callable[..., None])
RL, TRAIN = PPOConfig, PPOConfig.train  # where the defaults come from
OWN_OPTIONS = {"ppo": ("gae_lambda", "value_weight", "value_clip"), "grpo": ("group_size",)}


def rlhf(config: PPOConfig | GRPOConfig) -> dict[str, Any]:
    """Run or resume PPO or GRPO, and return the summary."""
    palm, config = open_model(config)
    data = load_prompts(config.prompts, palm, config)
    task = _task(palm, config.reward, config.judge, data, config)
    if not config.train.dry_run:
        task.data_hash = _hash(data.sha256, task.scorer.fingerprint())
    return Loop(task, config.train, asdict(task.config)).run()


def _naming_unknown_options(init: Method) -> Method:
    @functools.wraps(init)
    def checked(self: Any, **options: Any) -> None:
        algorithm = options.get("algorithm", "ppo")
        if algorithm not in OWN_OPTIONS:
            raise ValueError(f"algorithm must be ppo or grpo, not {algorithm!r}")
        others = {name for kind, names in OWN_OPTIONS.items() if kind != algorithm for name in names}
        known = inspect.signature(init).parameters.keys() - others - {"self"}
        if unknown := sorted(options.keys() - known):
            raise ValueError(f"{algorithm} has no option {unknown[0]}; it has {', '.join(sorted(known))}")
        init(self, **options)

    return cast(Method, checked)


class RLHFTrainer:
    """Tunes its own copy of `palm`, on that model's device, and keeps it in `policy`.

    `reward_model` is one reward or a list: a `RewardModel`, a classifier of `transformers`, a function
    (prompts, completions, **columns) or (tokens, *, mask, prompt_mask), or a name as `--reward` takes it.
    The prompts are `prompt_token_ids`, with a `prompt_mask` if they are padded, or `prompts`: texts, chats, or rows
    with a "prompt" and columns for the rewards. `tokenizer` is a `Tokenizer`, or a function from the list of texts to
    their ids; unset, it is the model's. `PPOConfig`, `GRPOConfig` and `TrainConfig` explain the other options.

    `valid_prompts` are held out: the verdict rests on them, `judge` scores the responses to them, and `train` leaves
    the policy that was best on them in `policy`. Without them, the verdict is never "improved".
    """

    @_naming_unknown_options
    def __init__(
        self, *, palm: PaLM, reward_model: Reward | Sequence[Reward], algorithm: Literal["ppo", "grpo"] = "ppo",
        reward_weights: Sequence[float] = (), reward_messages: bool = False,
        prompt_token_ids: Tensor | None = None, prompt_mask: Tensor | None = None,
        prompts: Iterable[Prompt] | None = None, tokenizer: Tokenizer | Callable | None = None,
        valid_prompts: Iterable[Prompt] | None = None, judge: Reward | None = None,
        eval_samples: int | None = None, allow_repetition: bool = False,
        actor_lora: bool = True, actor_lora_r: int = RL.lora_r, actor_lr: float | None = None,
        kl_div_loss_weight: float = RL.kl_weight, kl_limit: float | Literal["auto", "off"] | None = "auto",
        max_new_tokens: int = RL.max_new_tokens, temperature: float = RL.temperature,
        batch_size: int = TRAIN.batch_size, minibatches: int = RL.minibatches, epochs: int = RL.epochs,
        clip_ratio: float = RL.clip_ratio, group_size: int = GRPOConfig.group_size,
        gae_lambda: float = RL.gae_lambda, value_weight: float = RL.value_weight, value_clip: float = RL.value_clip,
        optimizer: str = TRAIN.optimizer, muon_lr: float = TRAIN.muon_lr, muon_equalize: bool = False,
        weight_decay: float | None = None, embedding_decay: float = TRAIN.embedding_decay,
        warmup_steps: int = TRAIN.warmup_steps, decay_share: float = TRAIN.decay_share, clip: float = TRAIN.clip,
        lr_schedule: str = TRAIN.lr_schedule,
        accumulate: int = 1, precision: str = "auto", fp8: bool = False, compile: str = "auto",
        cuda_graphs: bool = True, activation_checkpointing: bool = False, timeout: float = TRAIN.timeout,
        seed: int = 0, out: str | None = None, resume: bool = False, stop_after: int | None = None,
        log_every: int = TRAIN.log_every, eval_every: int = 0, save_every: int = 0, keep: int = 0,
        tensorboard: bool = False, wandb: bool = False,
    ) -> None:  # fmt: skip
        given = {name: value for name, value in locals().items() if name not in ("prompts", "tokenizer", "judge")}
        if not isinstance(palm, PaLM):
            raise ValueError(f"palm must be a PaLM, not {type(palm).__name__}; see PaLM.from_pretrained")
        given |= {"lora": actor_lora, "lora_r": actor_lora_r, "kl_weight": kl_div_loss_weight}
        given |= {} if actor_lr is None else {"lr": actor_lr}
        schedule = {f.name: given[f.name] for f in fields(TrainConfig) if f.name in given and f.name != "epochs"}
        given["train"], kind = replace(TRAIN, **schedule), PPOConfig if algorithm == "ppo" else GRPOConfig
        config = kind(**{f.name: given[f.name] for f in fields(kind) if f.name in given})

        self.policy = copy_of(palm)
        if isinstance(tokenizer, Tokenizer):
            self.policy.tokenizer = tokenizer
        self._tokenizer = tokenizer or palm.tokenizer
        examples = as_examples(palm, prompt_token_ids, prompt_mask, prompts, self._tokenizer)
        held_out = [] if valid_prompts is None else as_examples(palm, None, None, valid_prompts, self._tokenizer)
        self.task = _task(self.policy, reward_model, judge, Dataset("prompts", examples, held_out, {}), config)
        if out:
            columns = [example.record.row for example in examples if len(example.record.row) > 1]
            parts = fingerprint(palm), self.task.scorer.fingerprint(), [e.prompt for e in examples + held_out]
            self.task.data_hash = _hash(*parts, *columns)
        self.loop = Loop(self.task, config.train, asdict(self.task.config))
        self.history = self.task.history  # each episode's rewards, KL a token and response length

    def train(
        self,
        num_episodes: int = 100,
        max_seq_len: int | None = None,
        eos_token: int | None = None,
        temperature: float | None = None,
    ) -> dict[str, Any]:
        """Run that many more episodes, and return the summary. The other arguments also hold for later calls.

        `max_seq_len` counts the longest prompt, and replaces `max_new_tokens`. `eos_token` is the tokenizer's if unset.
        """
        task, loop = self.task, self.loop
        if not isinstance(num_episodes, int) or num_episodes < 1:
            raise ValueError(f"num_episodes must be a whole number of at least 1, not {num_episodes!r}")
        changes: dict[str, Any] = {} if temperature is None else {"temperature": temperature}
        if max_seq_len is not None:
            changes["max_new_tokens"] = _room(max_seq_len, max(example.length for example in task.data.train))
        sampling = task.config.temperature, task.config.max_new_tokens, task.eos_token
        task.config = replace(task.config, train=replace(loop.config, steps=loop.step + num_episodes), **changes)
        task.eos_token = task.eos_token if eos_token is None else eos_token
        if sampling != (task.config.temperature, task.config.max_new_tokens, task.eos_token):
            task.evaluator.forget_start()
            loop.best = None
        loop.config, loop.settings = task.config.train, asdict(task.config)
        return run_in_memory(loop, self.policy) | self.history[-1]

    @torch.no_grad()
    def generate(self, max_seq_len: int, *, prompt: Tensor | Prompt, num_samples: int = 4, **options: Any) -> Any:
        """The best of `num_samples` by reward, prompt included: tokens for a row of tokens, and otherwise text.

        `options` are those of `PaLM.generate`.
        """
        if isinstance(prompt, Tensor) and (prompt.ndim != 1 or not len(prompt)):
            raise ValueError(f"prompt must be one row of token ids, not of shape {tuple(prompt.shape)}")
        ids, prompts = (prompt[None], None) if isinstance(prompt, Tensor) else (None, [prompt])
        (example,) = as_examples(self.policy, ids, None, prompts, self._tokenizer)
        room = _room(max_seq_len, len(example.prompt))
        with self.loop.stepper.autocast():
            rows = self.task.roll_out([example.prompt], num_samples, max_new_tokens=room, **options)
            rewards = self.task.scorer(rows, [example.record] * num_samples if prompts else ())
        best = rows[int(rewards.nan_to_num(-torch.inf).argmax())]
        if prompts and self.policy.tokenizer:
            return "".join(as_text(best, self.policy.tokenizer))
        return torch.tensor(best[0] + best[1], device=self.task.device)


def _task(
    palm: PaLM, reward: Reward | Sequence[Reward], judge: Reward | None, data: Dataset, config: PPOConfig | GRPOConfig
) -> Rollouts:
    options: dict[str, Any] = {"messages": config.reward_messages, "model_class": config.model_class}
    options["columns"] = columns_of(example.record for example in data.train + data.valid)
    scorer = Scorer(reward, palm, weights=config.reward_weights, **options)
    second = None if judge is None else Scorer(judge, palm, flag="--judge", **options)
    if second is not None and not config.train.dry_run:
        _check_judge(second, scorer, data)
    if config.kl_limit == "auto":
        config = replace(config, kl_limit=resumed_settings(config).get("kl_limit", "auto"))
    kind: Any = PPO if isinstance(config, PPOConfig) else GRPO
    return kind(palm, scorer, data, config, second)


def _check_judge(judge: Scorer, scorer: Scorer, data: Dataset) -> None:
    """Let it score something now, so that a mistake in it costs no training."""
    if not data.valid:
        raise ValueError("a judge scores the responses to held-out prompts; give valid_prompts")
    examples = data.valid[:2]
    trial = Samples([(e.prompt, e.prompt[-8:]) for e in examples], judge.tokenizer, [e.record for e in examples])
    if judge.score(trial).isnan().all():
        warnings.warn(
            "the judge gave None for a trial input; the comparison leaves out responses it does not score", stacklevel=1
        )
    if judge.fingerprint() and judge.fingerprint() in scorer.fingerprint().split(" "):
        warnings.warn("the judge is also a reward that is trained on, so it gives no second opinion", stacklevel=1)


def _room(max_seq_len: int, prompt_length: int) -> int:
    if max_seq_len <= prompt_length:
        raise ValueError(f"max_seq_len={max_seq_len} counts the prompt, which has {prompt_length} tokens; raise it")
    return max_seq_len - prompt_length


def _hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()
