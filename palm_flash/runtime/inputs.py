"""Checking token ids and masks, and moving padding to the right, where causal attention never reads it."""

import torch
from torch import Tensor


def check_mask(name: str, mask: Tensor | None, tokens: Tensor) -> Tensor | None:
    """A mask as bool. Tokenizers give masks of 0 and 1, so integers are taken too."""
    if mask is None:
        return None
    if mask.shape != tokens.shape or mask.is_floating_point():
        found = f"{mask.dtype} {tuple(mask.shape)}"
        raise ValueError(f"{name} must be bool with the shape of the tokens, {tuple(tokens.shape)}; not {found}")
    return mask.to(tokens.device, torch.bool)


def check_tokens(
    tokens: Tensor, mask: Tensor | None, num_tokens: int, padding: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Tokens (B, T) as int64 with 0 at padding, and their mask. `padding` marks more of it than `mask` does."""
    if tokens.ndim != 2 or tokens.numel() == 0 or tokens.is_floating_point() or tokens.dtype == torch.bool:
        raise ValueError(
            f"tokens must be integers of shape (B, T), not empty; got {tokens.dtype} {tuple(tokens.shape)}"
        )
    tokens, mask = tokens.long(), check_mask("mask", mask, tokens)
    # Looking at values waits for the GPU, which a graph cannot do. Elsewhere it is worth it: on a GPU, a bad id
    # is a device-side assert that names nothing and ends the process.
    can_look = not torch.compiler.is_compiling() and not (tokens.is_cuda and _must_not_wait())
    if padding is not None and (not can_look or padding.any()):
        mask = ~padding if mask is None else mask & ~padding
    if mask is not None:
        tokens = tokens.where(mask, 0)
    if can_look:
        for token in torch.stack(tokens.aminmax()).tolist():
            if not 0 <= token < num_tokens:
                raise ValueError(
                    f"token id {token} is out of range: num_tokens={num_tokens} allows 0 to {num_tokens - 1}"
                )
    return tokens, mask


def _must_not_wait() -> bool:
    return torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode() > 0


def real_first(mask: Tensor) -> Tensor:
    """For each row, the order that keeps its real tokens in sequence and puts its padding after them."""
    return (~mask).argsort(dim=1, stable=True)


def reorder(x: Tensor, order: Tensor) -> Tensor:
    """x (B, T) or (B, T, C) with each row's positions taken in `order` (B, T)."""
    order = order.to(x.device)
    return x.gather(1, order if x.ndim == 2 else order[..., None].expand(-1, -1, x.shape[2]))
