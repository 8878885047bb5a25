"""A public model's own chat template: Jinja that turns messages into a text, which spells out the special tokens.

The template runs in Jinja's sandbox, with the options and functions that `transformers` gives it.
"""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

# Some templates print the date. With the real one, a run's data would change overnight and could not be resumed.
DATE = datetime(2024, 7, 26)  # what Llama 3's template prints when it has no clock


def render(config: Mapping[str, Any], turns: Sequence[tuple[str, str]], as_prompt: bool = False) -> str:
    """The text of (role, content) turns. `config` holds the template and the names of the special tokens."""
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        template = _compiled(config["chat_template"])
        return template.render(config, messages=messages, add_generation_prompt=as_prompt, tools=None, documents=None)
    except (TemplateError, TypeError, ArithmeticError, RecursionError) as error:
        roles = ", ".join(role for role, _ in turns)
        raise ValueError(f"the model's chat template fails on a chat of {roles:.100}: {error}") from error


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    def refuse(message: str) -> None:
        raise TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals.update(raise_exception=refuse, strftime_now=DATE.strftime)
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    # The `generation` block of `transformers` only marks the replies, which we find without it.
    source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
    return sandbox.from_string(re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source))
