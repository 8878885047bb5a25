"""Rewards from the user's functions. The names of a function's parameters say which of two forms it has:

f(prompts, completions, **columns)    lists of strings, and a list for each other column; as in TRL
f(tokens, *, mask, prompt_mask)       the policy's token ids (B, T), padded on the right
"""

import asyncio
import hashlib
import inspect
import math
import sys
import threading
from collections.abc import Awaitable, Callable, Collection, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from palm_flash.data import chat
from palm_flash.tasks.rl.samples import Samples
from palm_flash.tasks.shared.batches import pad
from palm_flash.tasks.shared.tuning import say

TEXT_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class FunctionReward:
    def __init__(
        self, function: Callable[..., Any], device: torch.device, columns: Collection[str], spec: str, messages: bool
    ) -> None:
        """`spec` is the MODULE:FUNCTION that it was found by, if it was. `messages` gives it chats in place of text."""
        self.function, self.device, self.spec, self.messages, self.defined = function, device, spec, messages, function
        while isinstance(self.defined, partial):
            self.defined = self.defined.func
        self.name = spec.partition(":")[2] or getattr(self.defined, "__name__", type(self.defined).__name__)
        self.is_learned = isinstance(getattr(self.defined, "__self__", self.defined), nn.Module)  # as `reward.score`
        self.signature = _signature(function)
        parameters = self.signature.parameters.values()
        named = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.columns = [name for name in columns if name not in ("prompt", *TEXT_ARGUMENTS)]
        offered = [*TEXT_ARGUMENTS, *self.columns]
        self.takes = offered if any(p.kind is p.VAR_KEYWORD for p in parameters) else [*named.intersection(offered)]
        asks_for_text = named.intersection(offered) and not named & {"tokens", "mask", "prompt_mask"}
        self.reads_text = bool(asks_for_text or self._mismatch(None, mask=None, prompt_mask=None))
        if self.reads_text and (mismatch := self._mismatch(**dict.fromkeys(self.takes)) or not self.takes):
            raise ValueError(
                f"the reward function {self.name}({', '.join(self.signature.parameters)}) cannot be called"
                f"{f' ({mismatch})' * isinstance(mismatch, str)}; write f(prompts, completions, **columns) or "
                f"f(tokens, *, mask, prompt_mask). The prompts' other columns are: {', '.join(self.columns) or 'none'}"
            )

    def __call__(self, samples: Samples) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):  # a network of its own runs as it would alone
            result = self._on_text(samples) if self.reads_text else self._on_tokens(samples)
            if inspect.isawaitable(result):
                result = asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop()).result()
            result = list(result) if isinstance(result, Iterator) else result
        skipped = [value is None for value in result] if isinstance(result, list | tuple) else []
        numbers = [math.nan if skip else value for skip, value in zip(skipped, result)] if skipped else result
        try:
            rewards = torch.as_tensor(numbers, dtype=torch.float32).detach()
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"the reward function {self.name} must return numbers, not {result!r:.60}") from None
        if rewards.shape != (count := len(samples.rows),):
            raise ValueError(
                f"the reward {self.name} must have shape ({count},), one for each row, not {tuple(rewards.shape)}"
            )
        if self.reads_text:  # TRL takes NaN for None
            return rewards
        rewards = rewards.where(rewards.isfinite(), math.inf)
        return rewards.masked_fill(torch.tensor(skipped, device=rewards.device), math.nan) if any(skipped) else rewards

    def fingerprint(self) -> str:
        return self.spec

    def source_hash(self) -> str:
        """A hash of the files that it comes from. Of the running script, which a resume edits, only its own lines."""
        defined = self.defined if inspect.isroutine(self.defined) else type(self.defined)
        digest = hashlib.sha256()
        for module in dict.fromkeys((self.spec.partition(":")[0], defined.__module__)):
            if module == "__main__":
                try:
                    digest.update(inspect.getsource(defined).encode())
                except (OSError, TypeError):  # it was typed at a prompt
                    continue
            elif module and module.partition(".")[0] != "palm_flash":
                path = Path(getattr(sys.modules.get(module), "__file__", None) or "")
                digest.update(path.read_bytes() if path.is_file() else b"")
        return digest.hexdigest()

    def _on_tokens(self, samples: Samples) -> Any:
        batch = pad(samples.rows, self.device, multiple=1)
        return self.function(batch["tokens"], mask=batch["mask"], prompt_mask=batch["prompt_mask"])

    def _on_text(self, samples: Samples) -> Any:
        try:
            return self.function(**{name: _argument(name, samples, self.messages) for name in self.takes})
        except TypeError as error:
            if not self.messages and str(error).startswith("string indices"):  # as in completion[0]["content"]
                say(f"The reward function {self.name} was given strings; if it reads messages, add --reward-messages")
            raise

    def _mismatch(self, *args: Any, **kwargs: Any) -> str | None:
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as error:
            return str(error)
        return None


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """A decorator's own, if it names any parameter, and otherwise that of the function inside it."""
    try:
        outer = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # compiled code has none
        return inspect.signature(lambda tokens, *, mask, prompt_mask: None)
    passes_on = all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in outer.parameters.values())
    return inspect.signature(function) if passes_on else outer


def _argument(name: str, samples: Samples, messages: bool) -> Any:
    """A new list each time, so that one function cannot change what the next is given."""
    match name:
        case "prompts" | "completions" if messages:
            return [turns[:-1] if name == "prompts" else turns[-1:] for turns in samples.chats()]
        case "prompts" if samples.records:
            return [chat.as_text(record.question, as_prompt=True) for record in samples.records]
        case "prompts":
            return [prompt for prompt, _ in samples.texts]
        case "completions":
            return samples.completions()
        case "completion_ids":
            return [list(response) for _, response in samples.rows]
        case "trainer_state":
            return samples.state
        case "log_metric":
            return lambda name, value: samples.metrics[f"logged/{name}"].append(float(value))
        case "log_extra":
            return lambda column, values: samples.extras.setdefault(column, []).extend(values)
    return [record.row.get(name) for record in samples.records] or [None] * len(samples.rows)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client stays bound to its loop; in a thread, since a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
