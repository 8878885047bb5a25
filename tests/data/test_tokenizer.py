import json
import random
from pathlib import Path

import pytest
import torch
from support import small_palm

from palm_flash import PaLM
from palm_flash.cli import main
from palm_flash.data.tokenizer import ByteTokenizer, load_tokenizer
from palm_flash.tasks.shared.loading import load_for_text


@pytest.fixture(params=["bytes", "gpt2", "llama", "t5"])
def tokenizer(request):
    if request.param == "bytes":
        return load_tokenizer()
    return load_tokenizer(request.getfixturevalue("tokenizer_file")(request.param))


def test_bytes_are_utf8_and_255_ends_a_text():
    tokenizer = ByteTokenizer()
    assert (tokenizer.vocab_size, tokenizer.eos_token) == (256, 255)
    assert tokenizer.encode("é\0") == [0xC3, 0xA9, 0]
    assert tokenizer.decode([0x61, 0xC3, 0x62, 0xE2]) == "a\ufffdb\ufffd"


def test_text_that_spells_the_end_token_stays_text_and_is_neither_cut_nor_padded(tokenizer):
    text = "the dog<|endoftext|> jumps over"
    ids = tokenizer.encode(text)
    assert tokenizer.eos_token not in ids
    assert tokenizer.decode(ids) == text
    assert tokenizer.encode("") == []


def test_the_end_token_and_ids_outside_the_vocabulary_give_no_text(tokenizer):
    assert tokenizer.decode([*tokenizer.encode("fox"), tokenizer.eos_token, tokenizer.vocab_size, 2**40, -1]) == "fox"


def test_a_stream_of_any_ids_joins_to_decode(tokenizer):
    rng = random.Random(0)
    for _ in range(300):
        ids = tokenizer.encode("a é 🙂 the")
        for _ in range(rng.randrange(6)):
            ids.insert(rng.randrange(len(ids) + 1), rng.randrange(tokenizer.vocab_size + 5))
        assert "".join(tokenizer.stream(ids)) == tokenizer.decode(ids)


def test_a_stream_is_lazy_and_keeps_characters_whole(tokenizer):
    ids = iter(tokenizer.encode("a 🙂 é and so on"))
    pieces = tokenizer.stream(ids)
    assert next(pieces) == "a"
    assert ids.__length_hint__() > 5
    assert "\ufffd" not in "".join(pieces)


def test_a_saved_tokenizer_loads_equal(tokenizer, tmp_path):
    name = tokenizer.save(tmp_path)
    again = load_tokenizer(name if name == "bytes" else tmp_path)
    assert again == tokenizer and hash(again) == hash(tokenizer)
    assert again.encode("the fox") == tokenizer.encode("the fox")


def test_different_tokenizers_differ(tokenizer_file):
    assert len({ByteTokenizer(), load_tokenizer(tokenizer_file("gpt2")), load_tokenizer(tokenizer_file("t5"))}) == 3


def test_a_bad_tokenizer_file_is_named(tokenizer_file):
    with pytest.raises(ValueError, match="no end token"):
        load_tokenizer(tokenizer_file(end="<stop>"))
    for content in ['{"model": ', "[]", '{"model": {"vocab": 3}}']:
        Path("cut.json").write_text(content)
        with pytest.raises(ValueError, match=r"cut\.json is not a readable"):
            load_tokenizer("cut.json")


@pytest.fixture
def named(tokenizer_file):
    """Writes the eos_token of a tokenizer in the folder `own`, which also has the usual end token."""
    Path("own").mkdir()
    tokenizer_file(extra=1).rename("own/tokenizer.json")
    return lambda end: Path("own/tokenizer_config.json").write_text(json.dumps({"eos_token": end}))


def test_the_end_token_is_the_one_that_the_config_names(named):
    plain = load_tokenizer("own")
    for usual in (None, "<|endoftext|>"):
        named(usual)
        assert load_tokenizer("own") == plain
    for end in ("word0", {"content": "word0"}):
        named(end)
        for tokenizer in map(load_tokenizer, ("own", "own/tokenizer.json")):
            assert (tokenizer.special_tokens[tokenizer.eos_token], tokenizer.start) == ("word0", ())
            assert tokenizer != plain
    named("<absent>")
    with pytest.raises(ValueError, match="lacks '<absent>'"):
        load_tokenizer("own")
    Path("own/tokenizer_config.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer_config\.json is not a readable"):
        load_tokenizer("own")


def test_a_run_keeps_its_end_token_when_the_config_names_another(named):
    plain = load_tokenizer("own")
    Path("a.jsonl").write_text("".join(json.dumps({"text": f"the dog {n} " * 4}) + "\n" for n in range(60)))
    Path("b.jsonl").write_text("".join(json.dumps({"prompt": f"{n}", "response": "a"}) + "\n" for n in range(20)))
    small_palm(num_tokens=plain.vocab_size).save_pretrained("bare")
    shared = ["--tokenizer", "own", "--steps", "2", "--batch-size", "2", "--seq-len", "8"]
    pretrain = ["pretrain", "--preset", "tiny", "--data", "a.jsonl", *shared]
    main([*pretrain, "--out", "pretrained", "--stop-after", "1"])
    main(["sft", "--model", "bare", "--data", "b.jsonl", *shared, "--out", "tuned", "--stop-after", "1"])
    named("word0")
    for command, run in (("pretrain", "pretrained"), ("sft", "tuned")):
        main([command, "--out", run, "--resume"])
        assert load_for_text(PaLM, run, "own", torch.device("cpu"))[1] == plain
    main([*pretrain, "--out", "new"])
    assert PaLM.from_pretrained("new").tokenizer == load_tokenizer("new/model") == load_tokenizer("own") != plain


def test_only_a_name_goes_to_the_hub(tokenizer_file, monkeypatch):
    path = tokenizer_file()

    def download(name, file, revision):
        if name != "org/model":
            raise RuntimeError("404\nwith details")
        if file != "tokenizer.json":
            raise FileNotFoundError(file)
        return str(path)

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", download)
    assert load_tokenizer("org/model") == load_tokenizer(path)
    with pytest.raises(OSError, match="org/other is not a local path, and the Hub gave no"):
        load_tokenizer("org/other")
    for missing in ["run/tokenizer.json", "./org/model", ".", Path("org/model")]:
        with pytest.raises(FileNotFoundError, match="does not exist"):
            load_tokenizer(missing)


def test_byte_lengths_add_up_to_the_text_and_batches_equal_single_calls(tokenizer, request):
    text = "the dog" if "t5" in request.node.name else "the café 🙂\n語"
    ids, lengths = tokenizer.encode(f"a {text}"), tokenizer.byte_lengths()
    assert sum(lengths[token] for token in ids[len(tokenizer.encode("a")) :]) == len(f" {text}".encode())
    assert lengths[tokenizer.eos_token] == 0
    assert tokenizer.encode_batch([f"a {text}", ""]) == [ids, []]
    assert tokenizer.decode_batch([[*ids, tokenizer.eos_token, -1, 2**40], []]) == [f"a {text}", ""]


@pytest.mark.parametrize("style", ["gpt2", "llama"])
@pytest.mark.parametrize("word", ["Zürich", "naïve café", "語", "Ā"])
def test_an_added_token_decodes_to_its_text(tokenizer_file, style, word):
    library = pytest.importorskip("tokenizers").Tokenizer.from_file(str(path := tokenizer_file(style)))
    library.add_tokens([word + "s"])
    library.save(str(path))
    tokenizer, text = load_tokenizer(path), f"in {word}s, é"
    ids = tokenizer.encode(text)
    assert tokenizer.vocab_size - 1 in ids and tokenizer.byte_lengths()[-1] == len(word.encode()) + 1
    assert tokenizer.decode(ids) == "".join(tokenizer.stream(ids)) == tokenizer.decode_batch([ids])[0] == text
