"""What `palm_flash.generation.graph` had, and `fast.decode` has no use for."""

from typing import Any

from palm_flash.fast import chooser


def applies(model: Any, config: Any, request: Any) -> bool:
    prompt = request.prompt
    return prompt.is_cuda and not chooser.decoding_fallback(model, prompt.device)
