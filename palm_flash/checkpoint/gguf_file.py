"""A GGUF file that llama.cpp runs, with the tokenizer and the chat template in it.

It is written as llama.cpp's `stablelm`, which is PaLM's block when it has no second norm and its biases are 0. That
architecture wants the heads to be as wide as the residual stream. Heads of zeros fill a gap; and where the heads are
the wider, the stream is written several times over, which a LayerNorm does not notice.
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

from palm_flash.checkpoint.folder import Saved
from palm_flash.checkpoint.portable import split
from palm_flash.checkpoint.vocabulary import definition, pre_tokenizer_name
from palm_flash.data import chat
from palm_flash.data.tokenizer import Tokenizer
from palm_flash.extras import require

READERS = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "up": "ffn_up", "gate": "ffn_gate"}
WRITERS = {"out": "attn_output", "down": "ffn_down"}
NO_MERGE = "þ þ"  # the loader insists on a merge, and UTF-8 never holds this byte


def write_gguf(saved: Saved, path: Path, seq_len: int) -> None:
    if path.exists() or path.is_symlink():
        raise FileExistsError(f"{path} exists; export to another file")
    if saved.tokenizer is None:
        raise ValueError("a GGUF file holds a tokenizer, and this model has none; set palm.tokenizer")
    gguf, config = require("gguf", "Exporting a GGUF file"), saved.config
    writer = gguf.GGUFWriter(None, "stablelm")
    _add_tokenizer(writer, gguf.TokenType, saved.tokenizer, config["num_tokens"])
    writer.add_chat_template(chat.template(chat.layout_of(saved.metadata)))
    tensors = _tensors(saved)
    width, head = len(tensors["output_norm.weight"]), len(tensors["blk.0.attn_k.weight"])
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(seq_len)
    writer.add_embedding_length(width)
    writer.add_block_count(config["depth"])
    writer.add_feed_forward_length(config["ff_mult"] * config["dim"])
    writer.add_head_count(width // head)
    writer.add_head_count_kv(1)
    writer.add_rope_dimension_count(config["dim_head"])
    writer.add_rope_freq_base(10_000.0)
    writer.add_layer_norm_eps(1e-5)
    writer.add_parallel_residual(True)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.contiguous().numpy())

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


def _tensors(saved: Saved) -> dict[str, Tensor]:
    embedding, blocks, last_norm = split(saved)
    dim, head, attn_width = len(last_norm), len(blocks[0]["k"]), len(blocks[0]["q"])
    width = math.ceil(attn_width / (unit := math.lcm(dim, head))) * unit
    copies, spare = width // dim, width - attn_width

    def norm(name: str, gain: Tensor) -> dict[str, Tensor]:
        return {f"{name}.weight": gain.repeat(copies), f"{name}.bias": torch.zeros(width)}

    tensors = {"token_embd.weight": (embedding * saved.config["embed_scale"]).repeat(1, copies)}
    tensors |= {"output.weight": F.pad(embedding, (0, width - dim))} | norm("output_norm", last_norm)
    for i, block in enumerate(blocks):
        block = block | {"q": F.pad(block["q"], (0, 0, 0, spare)), "out": F.pad(block["out"], (0, spare))}
        own = {name: F.pad(block[key], (0, width - dim)) for key, name in READERS.items()}  # each reads the first copy
        own |= {name: block[key].repeat(copies, 1) for key, name in WRITERS.items()}
        if "q_norm" in block:
            own |= {"attn_q_norm": F.pad(block["q_norm"], (0, 0, 0, spare // head)), "attn_k_norm": block["k_norm"]}
        tensors |= norm(f"blk.{i}.attn_norm", block["norm"]) | {f"blk.{i}.{name}.weight": t for name, t in own.items()}
    return tensors


def _add_tokenizer(writer: Any, kinds: Any, tokenizer: Tokenizer, num_tokens: int) -> None:
    described = definition(tokenizer)[0]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer_name(described))
    if described.get("normalizer"):
        warnings.warn("llama.cpp does not normalize text to NFC as this tokenizer does; send it NFC", stacklevel=1)
    tokens = {i: (text, kinds.NORMAL) for text, i in described["model"]["vocab"].items()}
    for token in described["added_tokens"]:
        tokens[token["id"]] = token["content"], kinds.CONTROL if token["special"] else kinds.USER_DEFINED
    if max(tokens) >= num_tokens:
        raise ValueError(f"the tokenizer has {max(tokens) + 1} tokens, and the model only {num_tokens}")
    texts, types = zip(*(tokens.get(i, (f"[UNUSED{i}]", kinds.UNUSED)) for i in range(num_tokens)))
    writer.add_token_list(texts)
    writer.add_token_types(types)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in described["model"]["merges"]]
    writer.add_token_merges(merges or [NO_MERGE])
    writer.add_bos_token_id(tokenizer.eos_token)
    writer.add_eos_token_id(tokenizer.eos_token)
    writer.add_add_bos_token(False)
