"""Finding a model that is named by a path, or by a Hugging Face Hub id."""

import re
from contextlib import suppress
from pathlib import Path

from palm_flash.checkpoint.atomic import current
from palm_flash.checkpoint.folder import read_model_header
from palm_flash.checkpoint.foreign import INDEX, foreign_header, is_foreign, shard_names
from palm_flash.data.tokenizer import hub_file

FILE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
# What a repository of `transformers` may hold beside its config and weights. Nothing else is fetched.
OPTIONAL = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
    *("generation_config.json", "README.md", INDEX),
)


def locate(source: str | Path) -> Path:
    """A local folder or file. OWNER/NAME, perhaps followed by a folder or file inside it, is fetched from the Hub."""
    path = Path(source).expanduser()
    if current(path).exists():
        return current(path)
    match = re.fullmatch(r"((\w[\w.-]*)/\w[\w.-]*)((?:/\w[\w.-]*)*)", source) if isinstance(source, str) else None
    # runs/typo and weights/palm.pt are mistaken paths, which should not be sent anywhere.
    if match is None or Path(match[2]).exists() or match[1].endswith(FILE_SUFFIXES):
        raise FileNotFoundError(
            f"{source} does not exist; give a run folder, a model folder, a file or a Hub id (OWNER/NAME)"
        )
    repository, inside = match[1], f"{match[3]}/"[1:]
    if match[3].endswith(FILE_SUFFIXES):
        return hub_file(repository, match[3][1:])
    config = hub_file(repository, f"{inside}config.json")
    commit = config.parents[inside.count("/")].name  # the cache names a snapshot so; all files come from this one
    if is_foreign(config.parent):
        foreign_header(config.parent)  # a model that we cannot run is refused before its weights are fetched
        for name in OPTIONAL:
            with suppress(FileNotFoundError):
                hub_file(repository, f"{inside}{name}", commit)
        names = shard_names(config.parent)
    else:
        names = ["model.safetensors", *{read_model_header(config)["tokenizer"]} & {"tokenizer.json"}]
    for name in names:
        hub_file(repository, f"{inside}{name}", commit)
    return config.parent
