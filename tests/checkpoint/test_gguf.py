"""GGUF files, run by the real llama-server on loopback. Those tests skip unless it is on PATH."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from support import ROOT, small_palm

from palm_flash.checkpoint.export import export
from palm_flash.checkpoint.vocabulary import NFC, PRE_TOKENIZERS, byte_definition
from palm_flash.cli import main
from palm_flash.data import chat
from palm_flash.data.bpe import save_bpe, train_bpe
from palm_flash.data.tokenizer import ByteTokenizer, SubwordTokenizer, load_tokenizer

gguf = pytest.importorskip("gguf")
PROSE = (ROOT / "README.md").read_text(encoding="utf-8")
TEXTS = ["ÿ aÿ Ā þþ", " the  fox , isn't WE'LL\r\n\t", "12345 + 67.890 = ٣", "日本語 🙂", "a\x00b\n\n\n c  ", PROSE]
END = byte_definition()["added_tokens"][0] | {"id": 280}
MASK = END | {"id": 281, "content": "<mask>", "special": False}
SERIAL = {"parallel_block": False, "norm": "rms"}
EXACT = "--cache-type-k f32 --cache-type-v f32 --flash-attn off"  # by default it rounds keys and values to fp16


@pytest.fixture
def serve():
    """Exports a model, starts a server on it, and gives a function that posts to that server."""
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def start(palm):
        palm.save_pretrained("model")
        main(["export", "--model", "model", "--out", "model.gguf", "--seq-len", "256"])
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = f"llama-server -m model.gguf --host 127.0.0.1 --port {port} --threads 1 --parallel 1 {EXACT}"
        log = stack.enter_context(Path("server.log").open("w"))  # noqa: SIM115
        server = stack.enter_context(subprocess.Popen(command.split(), stdout=log, stderr=log))
        stack.callback(server.kill)

        def post(route, **body):
            with opener.open(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode(), timeout=60) as reply:
                return json.load(reply)

        for _ in range(1200):
            assert server.poll() is None, Path("server.log").read_text(errors="replace")
            try:
                post("tokenize", content="")
                return post
            except OSError:
                time.sleep(0.05)
        pytest.fail("llama-server did not start")

    with ExitStack() as stack:
        yield start


def make_tokenizer(name):
    if name == "bytes":
        return ByteTokenizer()
    Path("bpe").mkdir()
    save_bpe(train_bpe([PROSE], 600), Path("bpe"))
    return load_tokenizer("bpe")


@pytest.mark.parametrize("name", ["bytes", "bpe"])
def test_the_server_gives_our_ids_and_a_chat_reply_that_stops(serve, taught, name):
    tokenizer = make_tokenizer(name)
    post = serve(taught(tokenizer))
    for text in TEXTS:
        assert post("tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text)
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?")]
    sent = [{"role": role, "content": " " * (role == "assistant") + text} for role, text in turns]  # as it was received
    prompt = post("apply-template", messages=sent)["prompt"]
    ours = chat.prompt_ids([chat.Message(*turn) for turn in turns], tokenizer)
    assert post("tokenize", content=prompt, add_special=True)["tokens"] == ours
    reply = post("v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], temperature=0, max_tokens=40)
    (choice,) = reply["choices"]
    assert (choice["message"]["content"].strip(), choice["finish_reason"]) == ("Hello", "stop")


@pytest.mark.parametrize(
    "options",
    [
        {"embed_scale": 3.3, "finetune_scopes": ("used",)},
        {"heads": 1, "dim_head": 8, "num_tokens": 300},  # heads narrower than the stream, and spare tokens
        {"heads": 3, "dim_head": 24},  # wider, and no divisor of it
        {"qk_rmsnorm": True, "heads": 3},
        {"qk_rmsnorm": True, "heads": 6, "kv_heads": 2, "dim_head": 4, "tie_embeddings": False, "rotary_base": 300},
        {**SERIAL, "heads": 4, "kv_heads": 2, "ff_dim": 40, "embed_scale": 2.0, "rotary_scaling": (4, 1, 4, 32)},
        {**SERIAL, "qk_rmsnorm": True, "heads": 3, "kv_heads": 3, "tie_embeddings": False, "norm_eps": 1e-3},
    ],
)
def test_the_server_gives_our_greedy_tokens_and_probabilities(serve, options):
    palm = small_palm(**{"num_tokens": 256} | options).eval()
    palm.tokenizer, palm.default_scope = ByteTokenizer(), "used" if "finetune_scopes" in options else None
    with torch.no_grad():
        palm.output_layer().weight[127:] = 0  # the server holds back tokens that are no whole characters
    prompt = "The quick brown fox jumps over"
    reply = serve(palm)("completion", prompt=prompt, n_predict=24, temperature=0, n_probs=5, return_tokens=True)
    ids = torch.tensor(palm.tokenizer.encode(prompt))
    new = palm.generate(prompt=ids, max_new_tokens=24, temperature=0)
    assert reply["tokens"] == new.tolist() and reply["content"] == palm.tokenizer.decode(new)
    ours = palm(torch.cat((ids, new))[None])[0, len(ids) - 1 : -1].log_softmax(dim=-1)
    for row, step in zip(ours, reply["completion_probabilities"], strict=True):
        assert max(abs(row[top["id"]] - top["logprob"]) for top in step["top_logprobs"]) < 1e-4


@pytest.mark.parametrize(("cuts", "whole_words"), [key for key, name in PRE_TOKENIZERS.items() if name != "gpt-2"])
def test_the_server_cuts_words_as_each_other_known_tokenizer_does(serve, cuts, whole_words):
    tokenizers = pytest.importorskip("tokenizers")
    steps, by_digits = tokenizers.pre_tokenizers, cuts[0] == "Digits"
    first = steps.Digits(individual_digits=True) if by_digits else steps.Split(tokenizers.Regex(cuts[0]), "isolated")
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=whole_words))
    bpe.pre_tokenizer = steps.Sequence([first, steps.ByteLevel(add_prefix_space=False, use_regex=by_digits)])
    options = {"vocab_size": 900, "initial_alphabet": steps.ByteLevel.alphabet(), "special_tokens": ["<|endoftext|>"]}
    bpe.train_from_iterator(TEXTS * 3, tokenizers.trainers.BpeTrainer(**options))
    bpe.save("tokenizer.json")
    palm = small_palm(num_tokens=900)
    palm.tokenizer = load_tokenizer("tokenizer.json")
    post = serve(palm)
    assert all(post("tokenize", content=text)["tokens"] == palm.tokenizer.encode(text) for text in TEXTS)


def test_the_server_follows_a_sentencepiece_tokenizer_with_its_start_token_and_template(serve):
    tokenizers = pytest.importorskip("tokenizers")
    pieces = ["▁", *"abefhotx", "▁t", "he", "▁the", "th", "ox", "▁f", "fo", "▁fox", "▁▁", "at", "▁a"]
    vocabulary = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    merges = [(p[:i], p[i:]) for p in pieces for i in range(1, len(p)) if p[:i] in pieces and p[i:] in pieces]
    model = tokenizers.models.BPE({text: i for i, text in enumerate(vocabulary)}, merges, byte_fallback=True)
    bpe, steps = tokenizers.Tokenizer(model), tokenizers.normalizers
    bpe.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    bpe.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    bpe.add_special_tokens(vocabulary[:3])
    bpe.save("tokenizer.json")
    template = "{% for m in messages %}{{ '[' + m.role + ']' + m.content + eos_token }}{% endfor %}[assistant]"
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    palm = small_palm(num_tokens=len(vocabulary), **SERIAL)
    palm.tokenizer, palm.metadata = SubwordTokenizer(Path("tokenizer.json"), config), {"chat": 2}
    post = serve(palm)
    for text in [*TEXTS[:-1], "the fox  at a path"]:
        assert post("tokenize", content=text, add_special=True)["tokens"] == [1, *palm.tokenizer.encode(text)]
    prompt = post("apply-template", messages=[{"role": "user", "content": "the fox"}])["prompt"]
    assert post("tokenize", content=prompt)["tokens"] == chat.prompt_ids(
        [chat.Message("user", "the fox")], palm.tokenizer
    )
    assert bytes(gguf.GGUFReader("model.gguf").fields["general.description"].parts[-1]).startswith(b"---\npipeline_tag")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "changes a text"),
        *(({"added_tokens": [END, MASK | {way: True}]}, "finds") for way in ("lstrip", "rstrip", "single_word")),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "is no byte-level BPE"),
        (
            {
                "pre_tokenizer": {
                    "type": "ByteLevel",
                    "add_prefix_space": False,
                    "trim_offsets": True,
                    "use_regex": False,
                }
            },
            "cuts words in a way",
        ),
    ],
)
def test_a_tokenizer_that_the_server_would_not_follow_is_refused(subwords, change, cause):
    Path("tokenizer.json").write_text(json.dumps(json.loads(subwords.backend.to_str()) | change))
    palm = small_palm(num_tokens=subwords.vocab_size)
    palm.tokenizer = load_tokenizer("tokenizer.json")
    with pytest.raises(ValueError, match=f"its tokenizer {cause}"):
        export(palm.saved(), "model.gguf")
    assert not Path("model.gguf").exists()


def test_no_file_is_replaced_and_a_failed_write_leaves_none(monkeypatch):
    palm = small_palm(num_tokens=256)
    palm.tokenizer = ByteTokenizer()
    Path("mine.GGUF").write_text("mine")
    with pytest.raises(FileExistsError, match="export to another file"):
        export(palm.saved(), "mine.GGUF")
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensors_to_file", lambda self: Path("no/room").write_text(""))
    with pytest.raises(FileNotFoundError):
        export(palm.saved(), "new.gguf")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("mine.GGUF", "mine")]


def test_a_full_disk_is_named(monkeypatch):
    def short_write(writer):
        raise OSError("8192 requested and 1000 written")  # all that NumPy says

    palm = small_palm(num_tokens=256)
    palm.tokenizer = ByteTokenizer()
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensors_to_file", short_write)
    with pytest.raises(OSError, match=r"could not write new\.gguf: the disk or your quota is full"):
        export(palm.saved(), "new.gguf")


def test_a_tokenizer_that_normalizes_to_nfc_is_exported_with_a_warning(serve, capsys, recwarn):
    Path("tokenizer.json").write_text(
        json.dumps(json.loads(make_tokenizer("bpe").backend.to_str()) | {"normalizer": NFC})
    )
    palm = small_palm(num_tokens=600)
    palm.tokenizer = load_tokenizer("tokenizer.json")
    post = serve(palm)
    assert "send it NFC" in capsys.readouterr().err + "".join(str(warning.message) for warning in recwarn)
    assert all(post("tokenize", content=text)["tokens"] == palm.tokenizer.encode(text) for text in TEXTS)
