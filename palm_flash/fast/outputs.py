"""How training, scoring and sampling get a model's outputs. This is the one place that asks if a model is wrapped.

They need few of the logits at a time, so they take the hidden states and apply the head themselves. That would pass
over a subclass's `forward` and any hook on the model, so such a model is called, and makes all its logits.
"""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from palm_flash.fast import edits
from palm_flash.layers.loss import logprobs_of

if TYPE_CHECKING:
    from palm_flash.palm import PaLM


def outputs_of(palm: "PaLM") -> "Outputs":
    return WrappedOutputs(palm) if edits.forward_edit(palm) else Outputs(palm)


class Outputs:
    """`logits(states(tokens))` is `palm(tokens)`, and likewise for any positions that are picked from the states."""

    def __init__(self, palm: "PaLM") -> None:
        self.palm = palm

    def hidden_states(self, tokens: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
        return self.palm.hidden_states(tokens, mask, **options)

    def states(self, tokens: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
        return self.hidden_states(tokens, mask, **options)

    def states_and_hidden(self, tokens: Tensor, mask: Tensor | None = None, **options: Any) -> tuple[Tensor, Tensor]:
        hidden = self.hidden_states(tokens, mask, **options)
        return hidden, hidden

    def logits(self, states: Tensor) -> Tensor:
        return self.palm.logits(states)

    def logprobs(self, states: Tensor, targets: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        return self.palm.logprobs(states, targets, temperature)

    def summed_loss(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The next-token loss and the number of its targets, without the auxiliary loss."""
        return self.palm.summed_loss(tokens)


class WrappedOutputs(Outputs):
    """Everything goes through a call of the model, and the states are its logits."""

    def hidden_states(self, tokens: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
        return self.states(tokens, mask, return_only_embedding=True, **options)

    def states(self, tokens: Tensor, mask: Tensor | None = None, **options: Any) -> Any:
        if options.pop("ring", None) is not None:
            raise ValueError("context_parallel would bypass this model's own forward or its hooks; leave it at 1")
        options.pop("packed", None)  # packing only saves time
        return self.palm(tokens, **options) if mask is None else self.palm(tokens, mask, **options)

    def states_and_hidden(self, tokens: Tensor, mask: Tensor | None = None, **options: Any) -> tuple[Tensor, Tensor]:
        return self.states(tokens, mask, return_logits_with_embedding=True, **options)

    def logits(self, states: Tensor) -> Tensor:
        return states

    def logprobs(self, states: Tensor, targets: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        return logprobs_of(states, targets, temperature)

    def summed_loss(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        count = (tokens[:, 1:] != self.palm.config.cross_entropy_ignore_index).sum()
        vars(self.palm)["auxiliary_loss"] = lambda: 0.0  # the user's `forward` may add it or not
        try:
            return self.palm(tokens, return_loss=True) * count, count
        finally:
            del vars(self.palm)["auxiliary_loss"]
