"""The `palm-flash` command. Results go to standard output, and progress to standard error."""

import gc
import importlib
import sys

import palm_flash

COMMANDS = {  # the module that has run_COMMAND, imported only to run it
    "pretrain": ("pretrain", "train a PaLM on a corpus"),
    "sft": ("tuning", "supervised fine-tuning: learn to write the responses in a file"),
    "reward": ("tuning", "train a reward model on preference pairs or ratings"),
    "dpo": ("tuning", "tune a model on preference pairs, with no reward model"),
    "ppo": ("tuning", "tune a model towards a reward, with a value head"),
    "grpo": ("tuning", "tune a model towards a reward, by comparing groups of samples"),
    "judge": ("feedback", "measure how often a judge prefers one model's responses to another's"),
    "label": ("feedback", "choose between two responses by hand, to make pairs for reward or dpo"),
    "compare": ("compare", "show the settings that differ between runs, their results, and a chart"),
    "generate": ("generate", "continue a prompt"),
    "chat": ("chat", "talk to a tuned model"),
    "eval": ("evaluate", "measure bits per byte on text, or accuracy on questions"),
    "score": ("tuning", "score each record of a file with a reward model, classifier or function"),
    "inspect": ("inspect", "show each record of a file as training sees it"),
    "tokenizer": ("tokenizer", "train a byte-level BPE tokenizer"),
    "quantize": ("quantize", "write a model with int8 weights"),
    "export": ("export", "write a folder for transformers, or a GGUF file"),
    "doctor": ("doctor", "show versions, the GPU, and which kernels would run here"),
}


def main(args: list[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if args is None else args) or ["--help"]
    if name in ("-h", "--help"):
        lines = (f"  {command:11}{about}" for command, (_, about) in COMMANDS.items())
        print("usage: palm-flash COMMAND [--help] [FLAGS]\n       palm-flash --version\n", *lines, sep="\n")
    elif name == "--version":
        print("palm-flash", palm_flash.__version__)
    elif name not in COMMANDS:
        sys.exit(f"error: no command {name!r}; choose from {', '.join(COMMANDS)}")
    else:
        from palm_flash.cli.flags import plain_errors

        with plain_errors(name):
            module = importlib.import_module(f"palm_flash.cli.{COMMANDS[name][0]}")
            if args is None:  # the process is ours alone, so the collector need not search PyTorch's objects again
                gc.freeze()
            getattr(module, f"run_{name}")(rest)
