"""A GGUF file that llama.cpp runs, with the tokenizer and the chat template in it.

Llama and Qwen3 are written as themselves. A parallel block is written as llama.cpp's `stablelm`, which is that block
when it has no second norm and its biases are 0.
"""

import math
import warnings
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from palm_flash.checkpoint.families import FAMILIES, WEIGHTS, family_of
from palm_flash.checkpoint.folder import Saved
from palm_flash.checkpoint.portable import Parts, interleaved, split
from palm_flash.checkpoint.vocabulary import NFC, definition, is_sentencepiece, pre_tokenizer_name
from palm_flash.data import chat
from palm_flash.data.tokenizer import Tokenizer
from palm_flash.extras import require
from palm_flash.layers.config import PaLMConfig
from palm_flash.layers.rotary import scaled_frequencies

NO_MERGE = "þ þ"  # the loader insists on a merge, and UTF-8 never holds this byte


def write_gguf(saved: Saved, path: Path, seq_len: int, card: str) -> None:
    if path.exists() or path.is_symlink():
        raise FileExistsError(f"{path} exists; export to another file")
    if saved.tokenizer is None:
        raise ValueError("a GGUF file holds a tokenizer, and this model has none; set palm.tokenizer")
    gguf, (config, outer, blocks) = require("gguf", "Exporting a GGUF file"), split(saved)
    architecture = FAMILIES[family_of(config)].gguf
    writer = gguf.GGUFWriter(None, architecture)
    _add_tokenizer(writer, gguf.TokenType, saved.tokenizer, config.num_tokens)
    writer.add_chat_template(chat.template_of(saved.tokenizer, chat.layout_of(saved.metadata)))
    outer["last_norm"] = outer["last_norm"] / config.embed_scale
    if architecture == "stablelm":
        outer, blocks = _as_stablelm(config, outer, blocks)
        writer.add_parallel_residual(True)
    elif architecture == "llama":
        blocks = [interleaved(block, config.dim_head) for block in blocks]
    tensors = {WEIGHTS[part][1]: tensor for part, tensor in outer.items()} | _rotary_factors(config, architecture)
    tensors |= {f"blk.{i}.{WEIGHTS[part][1]}": t for i, block in enumerate(blocks) for part, t in block.items()}
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor.contiguous().numpy())
        if architecture == "stablelm" and name.endswith(("attn_norm", "output_norm")):
            writer.add_tensor(f"{name}.bias", torch.zeros_like(tensor).numpy())

    head = len(blocks[0]["k"]) // config.kv_heads
    writer.add_name(path.stem)
    writer.add_description(card)
    if licence := saved.metadata.get("base", {}).get("license"):
        writer.add_license(licence)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(seq_len)
    writer.add_embedding_length(len(outer["last_norm"]))
    writer.add_block_count(config.depth)
    writer.add_feed_forward_length(config.ff_width)
    writer.add_head_count(len(blocks[0]["q"]) // head)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(config.dim_head)
    writer.add_rope_freq_base(config.rotary_base)
    (writer.add_layer_norm_rms_eps if config.norm == "rms" else writer.add_layer_norm_eps)(config.norm_eps)

    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".writing-", dir=path.parent) as staging:
        try:
            with closing(writer):
                writer.write_header_to_file(whole := Path(staging) / "model.gguf")
                writer.write_kv_data_to_file()
                writer.write_tensors_to_file()
        except OSError as error:  # NumPy reports a full disk only as a short write
            cause = error.strerror or "the disk or your quota is full"
            raise type(error)(f"could not write {path}: {cause}; free some space, or export elsewhere") from error
        path.touch(exist_ok=False)  # nor is a file replaced that appeared meanwhile
        whole.replace(path)


def _rotary_factors(config: PaLMConfig, architecture: str) -> dict[str, Tensor]:
    """What llama.cpp divides each rotary frequency by."""
    if config.rotary_scaling is None:
        return {}
    if architecture != "llama":
        raise ValueError("rotary_scaling can be exported as GGUF only for the Llama family; export to a folder")
    plain = config.rotary_base ** -(torch.arange(0, config.dim_head, 2) / config.dim_head)
    return {"rope_freqs": plain / scaled_frequencies(plain, config.rotary_scaling)}


def _as_stablelm(config: PaLMConfig, outer: Parts, blocks: list[Parts]) -> tuple[Parts, list[Parts]]:
    """That architecture wants the heads to be as wide as the residual stream. Heads of zeros fill a gap; and where
    the heads are the wider, the stream is written several times over, which a LayerNorm does not notice."""
    attn_width = len(blocks[0]["q"])
    width = math.ceil(attn_width / (unit := math.lcm(config.dim, len(blocks[0]["k"])))) * unit
    copies, first_copy = width // config.dim, (0, width - config.dim)

    def filled(rows: Tensor) -> Tensor:
        groups = rows.unflatten(0, (config.kv_heads, -1))  # each key/value head gets as many heads of zeros
        return F.pad(groups, (0, 0, 0, groups.shape[1] * (width - attn_width) // attn_width)).flatten(0, 1)

    def widened(block: Parts) -> Parts:
        block = block | {part: filled(block[part]) for part in block.keys() & {"q", "q_norm"}}
        block |= {"norm": block["norm"].repeat(copies), "out": filled(block["out"].T).T}
        block |= {part: F.pad(block[part], first_copy) for part in ("q", "k", "v", "up", "gate")}
        return block | {part: block[part].repeat(copies, 1) for part in ("out", "down")}

    wide = {"embedding": outer["embedding"].repeat(1, copies), "last_norm": outer["last_norm"].repeat(copies)}
    return wide | {"head": F.pad(outer.get("head", outer["embedding"]), first_copy)}, list(map(widened, blocks))


def _add_tokenizer(writer: Any, kinds: Any, tokenizer: Tokenizer, num_tokens: int) -> None:
    described = definition(tokenizer)
    vocabulary, in_pieces = described["model"]["vocab"], is_sentencepiece(described)
    writer.add_tokenizer_model("llama" if in_pieces else "gpt2")
    writer.add_tokenizer_pre("default" if in_pieces else pre_tokenizer_name(described))
    if described.get("normalizer") == NFC:
        warnings.warn("llama.cpp does not normalize text to NFC as this tokenizer does; send it NFC", stacklevel=1)
    lone_bytes = {f"<0x{byte:02X}>" for byte in range(256) if in_pieces}
    tokens = {i: (text, kinds.BYTE if text in lone_bytes else kinds.NORMAL) for text, i in vocabulary.items()}
    for token in described["added_tokens"]:
        tokens[token["id"]] = token["content"], kinds.CONTROL if token["special"] else kinds.USER_DEFINED
    if max(tokens) >= num_tokens:
        raise ValueError(f"the tokenizer has {max(tokens) + 1} tokens, and the model only {num_tokens}")
    texts, types = zip(*(tokens.get(i, (f"[UNUSED{i}]", kinds.UNUSED)) for i in range(num_tokens)))
    writer.add_token_list(texts)
    writer.add_token_types(types)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in described["model"]["merges"]]
    if in_pieces:  # llama.cpp then joins the pair that makes the piece with the highest score
        scores = {"".join(merge): -float(rank) for rank, merge in reversed(list(enumerate(merges)))}
        writer.add_token_scores([scores.get(text, -1e9) for text in texts])
    else:
        writer.add_token_merges([" ".join(merge) for merge in merges] or [NO_MERGE])
    bos = {text: i for i, text in tokenizer.special_tokens.items()}.get(tokenizer.config.get("bos_token", ""))
    writer.add_bos_token_id(tokenizer.eos_token if bos is None else bos)
    writer.add_eos_token_id(tokenizer.eos_token)
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), tokenizer.stop_tokens[1:]):
        add(token)
    if more := tokenizer.stop_tokens[3:]:
        warnings.warn(f"GGUF names only three stop tokens, so llama.cpp may not stop at the ids {more}", stacklevel=1)
    writer.add_add_bos_token(bool(tokenizer.start))
