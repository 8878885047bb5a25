import json
import random
from pathlib import Path

import pytest

from palm_flash.cli import main
from palm_flash.data.bpe import train_bpe
from palm_flash.data.tokenizer import load_tokenizer

pytest.importorskip("tokenizers")
TRAIN = ["tokenizer", "--data", "a.txt", "--vocab-size", "400", "--out", "bpe"]


@pytest.fixture
def trained(capfd):
    Path("a.txt").write_text("the quick brown fox " * 450 + "zebra zzz " * 100)
    main(TRAIN)
    return capfd.readouterr()


def test_it_learns_the_training_split_alone_and_says_what_it_made(trained):
    tokenizer = load_tokenizer("bpe")
    assert (len(tokenizer.encode(" quick")), len(tokenizer.encode(" zzz"))) == (1, 4)
    assert json.loads(trained.out)["vocab_size"] == tokenizer.vocab_size < 400 and "only enough text" in trained.err


def test_any_text_round_trips_and_transformers_gives_the_same_ids(trained):
    ours, theirs = load_tokenizer("bpe"), pytest.importorskip("transformers").AutoTokenizer.from_pretrained("bpe")
    assert theirs.eos_token_id == ours.eos_token
    rng, parts = random.Random(0), [" ", "\r\n", "\0", "the", " fox", "e\u0301", "ﬁ", "🙂", "\ufeff", " .", "'s"]
    for _ in range(200):
        text = "".join(rng.choices([*parts, chr(rng.randrange(0xD800))], k=12))
        assert ours.decode(ours.encode(text)) == text and theirs(text).input_ids == ours.encode(text)
    assert ours.decode(ours.encode("<|endoftext|>")) == "<|endoftext|>"


@pytest.mark.parametrize(("flags", "cause"), [([], "already holds"), (["--vocab-size", "256"], "at least 257")])
def test_a_tokenizer_is_never_replaced_and_a_tiny_vocabulary_is_refused(trained, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        main([*TRAIN, *flags])


def test_with_a_mix_each_source_is_held_out_by_itself():
    Path("a.txt").write_text("the quick brown fox " * 450 + "zebra zzz " * 100)
    Path("b.txt").write_text("a lazy dog " * 900)
    for out, flags in {"joined": [], "mixed": ["--mix", "3", "1"]}.items():
        main(["tokenizer", "--data", "a.txt", "b.txt", "--vocab-size", "400", "--out", out, *flags])
        assert (len(load_tokenizer(out).encode(" zebra")) == 1) == (out == "joined")
    with pytest.raises(SystemExit, match="--mix has 1 weights"):
        main(["tokenizer", "--data", "gone.txt", "b.txt", "--mix", "3", "--out", "other"])


def test_a_version_of_tokenizers_that_cannot_train_is_named(monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(ImportError, match=r"version 1\.0\.1 is installed.*pip install tokenizers~=0\.21"):
        train_bpe(["some text"], 300)


PRETRAIN = ["pretrain", "--preset", "tiny", "--data", "a.txt", "--steps", "4", "--sample-tokens", "0"]


def tokenizer_of(run):
    return load_tokenizer(Path(run, "model"))


def test_pretraining_trains_the_tokenizer_that_the_command_would(trained):
    main([*PRETRAIN, "--tokenizer", "bpe:400", "--out", "run"])
    assert tokenizer_of("run") == load_tokenizer("bpe")


def test_with_a_validation_file_the_tokenizer_learns_all_of_the_data_and_none_of_that_file(trained):
    Path("b.txt").write_text("a lazy dog " * 100)
    main([*PRETRAIN, "--tokenizer", "bpe:400", "--valid", "b.txt", "--out", "run"])
    assert (len(tokenizer_of("run").encode(" zebra")), len(tokenizer_of("run").encode(" lazy"))) == (1, 5)


def test_a_resumed_run_keeps_its_tokenizer_and_a_new_one_finds_it_in_the_cache(trained, monkeypatch):
    main([*PRETRAIN, "--tokenizer", "bpe:400", "--out", "run", "--stop-after", "2"])
    monkeypatch.setattr("palm_flash.data.bpe.train_bpe", None)
    main([*PRETRAIN, "--tokenizer", "bpe:400", "--out", "whole"])
    monkeypatch.setenv("PALM_FLASH_CACHE", "empty")
    main(["pretrain", "--out", "run", "--resume"])
    assert Path("run/model/model.safetensors").read_bytes() == Path("whole/model/model.safetensors").read_bytes()


@pytest.mark.parametrize("spec", ["bpe:", "bpe:256", "bpe:8k", "bpe:-1", "bpe:99999999"])
def test_a_tokenizer_to_train_needs_a_possible_size(spec):
    with pytest.raises(SystemExit, match="needs a vocabulary size from 257"):
        main([*PRETRAIN, "--tokenizer", spec])
