"""Faster code that computes what a part of the plain model does. `chooser` decides when it may run."""

from palm_flash.fast.chooser import choose, cross_entropy, describe, dtype_of, logprobs

__all__ = ["choose", "cross_entropy", "describe", "dtype_of", "logprobs"]
