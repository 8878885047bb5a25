"""The quantize command."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from palm_flash.checkpoint.folder import check_empty, int8_names
from palm_flash.cli.export import Conversion
from palm_flash.cli.flags import parse
from palm_flash.palm import PaLM
from palm_flash.reward import RewardModel, merge_default_scope
from palm_flash.runs.folder import trained_length
from palm_flash.tasks.shared.loading import load_for_text, saved_header
from palm_flash.tasks.shared.quantization import dequantize, quantize
from palm_flash.waiting import waiting_for


@dataclass(frozen=True, kw_only=True)
class Quantize(Conversion):
    """Write a copy of a model or a reward model with int8 weights. Give it to other commands as --model."""

    def __post_init__(self) -> None:
        if self.out.lower().endswith(".gguf"):
            raise ValueError("quantize writes a folder; for a GGUF file, run export and then llama-quantize")


def run_quantize(args: list[str]) -> None:
    flags = parse(Quantize, args, "quantize")
    check_empty(Path(flags.out).expanduser())
    kind = RewardModel if saved_header(flags.model).get("kind") == "reward" else PaLM
    model, _ = load_for_text(kind, flags.model, flags.tokenizer, torch.device("cpu"), flags.model_class)
    before, palm = model.state_dict(), next(module for module in model.modules() if isinstance(module, PaLM))
    if palm is model and palm.default_scope is not None:
        others = [scope for scope in palm.scope_ranks() if scope != palm.default_scope]
        left_out = f", and left out {others}, which the model does not use by default" if others else ""
        print(f"Merged the LoRA scope {palm.default_scope!r}{left_out}", file=sys.stderr)
        merge_default_scope(dequantize(palm))
    if length := trained_length(flags.model):  # an older run has it in its state alone
        model.metadata = {"trained_length": length, **model.metadata}
    with waiting_for("the weights to be quantized and written"):
        quantize(palm)
        model.save_pretrained(flags.out)
    after = model.state_dict()
    sizes = {name: sum(t.nbytes for t in side.values()) for name, side in (("bytes_before", before), ("bytes", after))}
    print(json.dumps({"out": flags.out, "int8_layers": len(int8_names(after)), **sizes}))
