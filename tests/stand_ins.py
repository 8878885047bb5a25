"""Small stand-ins for what the manual's examples take as given: data sets, public weights and earlier runs."""

import bz2
import gzip
import json
import re
import shutil
from array import array
from pathlib import Path

import pytest
import torch
from support import ROOT

from palm_flash import PaLM, RewardModel
from palm_flash.cli import main

DOCUMENTS = [f"{n}. {(ROOT / 'LICENSE').read_text()}" for n in range(8)]
PROSE = "\f".join(DOCUMENTS)


def lines(row):
    return "".join(json.dumps(row(n)) + "\n" for n in range(24))


def exchange(n, answer):
    return f"\n\nHuman: {n} and 1?\n\nAssistant: {answer}"


TEXTS = "".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS)
RATED = lines(lambda n: {"text": f"Film {chr(65 + n)} is quite fine.", "rating": 1 + n % 5})
CHOICES = lines(lambda n: {"query": f"{n} and 1?", "choices": [str(n), str(n + 1)], "gold": 1})
IDS = array("H", list(PROSE.encode())).tobytes()
FILES = {  # a page gets those whose first part it names
    "LICENSE": (ROOT / "LICENSE").read_text(),
    "DATA/enwik8-head.gz": PROSE,
    "DATA/novels.txt.bz2": PROSE,
    "DATA/letters/1.txt": PROSE,
    "DATA/arc_easy.jsonl.gz": CHOICES,
    "DATA/blimp-100.jsonl.gz": lines(
        lambda n: {"sentence_good": f"{n} sit.", "sentence_bad": f"{n} sits.", "UID": "a"}
    ),
    "DATA/evals/gsm8k_train.jsonl.gz": lines(lambda n: {"question": f"{n} and 1?", "answer": f"#### {n + 1}"}),
    "DATA/hh-rlhf/helpful-base.jsonl.gz": lines(lambda n: {"chosen": exchange(n, n + 1), "rejected": exchange(n, n)}),
    "novels.txt": PROSE,
    "novels.txt.bz2": PROSE,
    "reviews/1.jsonl": TEXTS,
    "held-out.jsonl": TEXTS,
    "train.bin": IDS,
    "val.bin": IDS[:1000],
    "answers.jsonl": lines(lambda n: {"prompt": f"{n} and 1 make", "response": f" {n + 1}"}),
    "dolly-15k.jsonl.bz2": lines(lambda n: {"instruction": f"{n} and 1?", "context": "", "response": str(n + 1)}),
    "sst5/train.jsonl": RATED,
    "sst5/dev.jsonl": RATED,
    "piqa.jsonl.gz": CHOICES,
    "arc_easy.jsonl.gz": CHOICES,
    "ratings.csv": (ROOT / "examples/ratings.csv").read_text(),
    "new.csv": (ROOT / "examples/ratings.csv").read_text(),
    "prompts.txt": (ROOT / "examples/prompts.txt").read_text(),
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HUB_IDS = {  # with their chat templates. A local folder of the same name is read in place of the Hub
    "HuggingFaceTB/SmolLM2-135M": None,
    "HuggingFaceTB/SmolLM2-135M-Instruct": CHAT_TEMPLATE,
    "openai-community/gpt2": None,
}
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TINY_PALM = {"num_tokens": 99, "dim": 32, "depth": 1}


def write_readers_files(page):
    """Fill the current folder with the files that a page's text speaks of."""
    shutil.copytree(ROOT / "examples", "examples")
    for name, content in FILES.items():
        if (path := Path(name)).parts[0] in page:
            path.parent.mkdir(parents=True, exist_ok=True)
            pack = {".bz2": bz2.compress, ".gz": gzip.compress}.get(path.suffix, bytes)
            path.write_bytes(pack(content if isinstance(content, bytes) else content.encode()))
    for name, template in HUB_IDS.items():
        if name in page:
            write_llama(name, template)
    if JUDGE in page:
        write_llama(JUDGE, None, "LlamaForSequenceClassification")
    if "palm.pt" in page:
        peer = pytest.importorskip("palm_rlhf_pytorch")
        torch.save(peer.PaLM(**TINY_PALM).state_dict(), "palm.pt")
        torch.save(peer.RewardModel(peer.PaLM(**TINY_PALM, causal=False)).state_dict(), "reward_model.pt")


def write_llama(folder, template, architecture="LlamaForCausalLM"):
    """A random Llama and its tokenizer, as `transformers` saves them."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    bpe, steps = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    bpe.pre_tokenizer, bpe.decoder = steps(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    options = {"initial_alphabet": steps.alphabet(), "special_tokens": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]}
    bpe.train_from_iterator([PROSE], tokenizers.trainers.BpeTrainer(vocab_size=300, **options))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|endoftext|>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=300, bos_token_id=0, eos_token_id=0, **sizes)
    getattr(transformers, architecture)(config).save_pretrained(folder)


def train_earlier_runs(folder):
    data = ["--data", str(ROOT / "LICENSE")]
    short = ["--preset", "tiny", "--steps", "2", "--batch-size", "4", "--sample-tokens", "0"]
    main(["pretrain", *data, *short, "--out", str(folder / "base")])
    RewardModel(PaLM.from_pretrained(folder / "base")).save_pretrained(folder / "reward")


def supply_runs(code, earlier_runs):
    """A run that an example opens, and that its page has not made, is the reader's from another page."""
    for run in re.findall(r"""(?:--model |--reward |\.py |from_pretrained\(")(runs/[\w/-]+)""", code):
        if not Path(run).exists():
            shutil.copytree(earlier_runs / ("reward" if "reward" in run else "base"), run)
