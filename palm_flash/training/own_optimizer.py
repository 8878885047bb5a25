"""An optimizer of the user's, from `--optimizer MODULE:FUNCTION`. Any `torch.optim.Optimizer` serves."""

import io
import pickle

import torch
from torch import Tensor, nn

from palm_flash.distributed import shards
from palm_flash.runs.folder import OWN_OPTIMIZER
from palm_flash.training import user_code
from palm_flash.training.config import TrainConfig


class OwnOptimizer:
    def __init__(self, model: nn.Module, config: TrainConfig) -> None:
        self.flag = f"--optimizer {config.optimizer}"
        self.optimizer = user_code.find(config.optimizer, "--optimizer", "function")(model, config.lr)
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            raise ValueError(f"{self.flag} must return a torch.optim.Optimizer, not {type(self.optimizer).__name__}")
        self.weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        self.peak_rates = [float(group["lr"]) for group in self.optimizer.param_groups]

    def set_rates(self, share: float) -> None:
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates):
            group["lr"] = peak * share

    def step(self, gradients: dict[Tensor, Tensor], divisor: Tensor) -> None:
        """It sees the gradient of the mean loss, clipped. A `divisor` that is not finite skips the update."""
        if not divisor.isfinite():
            return
        for weight, gradient in gradients.items():
            shards.local(gradient).div_(divisor)
            weight.grad = gradient
        self.optimizer.step()
        for weight in gradients:
            weight.grad = None

    def state(self) -> dict[str, Tensor]:
        """Its `state_dict` as tensors. Those shaped like a weight may be sharded, and all the rest is one pickle."""
        whole, tensors = self.optimizer.state_dict(), {}
        for index, entries in whole["state"].items():
            whole["state"][index] = rest = {}
            for key, value in entries.items():
                if isinstance(value, Tensor) and value.shape == self.weights[index].shape:
                    tensors[f"{OWN_OPTIMIZER}{index}/{key}"] = value
                elif shards.is_sliced(value):
                    raise ValueError(f"{self.flag} keeps a {key} that fsdp cannot save; use --parallel ddp")
                else:
                    rest[key] = value
        torch.save(whole, pickled := io.BytesIO())
        return tensors | {OWN_OPTIMIZER: torch.frombuffer(bytearray(pickled.getvalue()), dtype=torch.uint8)}

    def restore(self, stored: dict[str, list[Tensor]]) -> None:
        """An optimizer makes its state in its first step, so on a resume there are no tensors to fill yet."""
        try:
            whole = torch.load(io.BytesIO(stored[OWN_OPTIMIZER][0].numpy().tobytes()), "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"the state of {self.flag} holds an object that is neither a tensor nor a plain value; "
                "allow its class with torch.serialization.add_safe_globals in your module"
            ) from error
        for index, entries in whole["state"].items():
            prefix = f"{OWN_OPTIMIZER}{index}/"
            for name in (name for name in stored if name.startswith(prefix)):
                tensor = torch.empty_like(self.weights[index], dtype=stored[name][0].dtype)
                shards.fill(tensor, stored[name])
                entries[name.removeprefix(prefix)] = tensor
        self.optimizer.load_state_dict(whole)
