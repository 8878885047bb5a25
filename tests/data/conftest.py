import pytest


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PALM_FLASH_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def tokenizer_file(tmp_path):
    """Makes a small tokenizer.json in the style of GPT-2, Llama or T5."""
    tokenizers = pytest.importorskip("tokenizers")
    from tokenizers import decoders, models, pre_tokenizers, processors, trainers

    def make(style="gpt2", end="<|endoftext|>", extra=0):
        letters = sorted(set("▁<>|/abcdefghijklmnopqrstuvwxyz"))
        if style == "gpt2":
            tokenizer = tokenizers.Tokenizer(models.BPE())
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            tokenizer.decoder = decoders.ByteLevel()
            alphabet = pre_tokenizers.ByteLevel.alphabet()
            trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
            tokenizer.train_from_iterator(["the quick brown fox jumps over the lazy dog"], trainer)
        elif style == "llama":
            names = [f"<0x{byte:02X}>" for byte in range(256)] + letters
            tokenizer = tokenizers.Tokenizer(models.BPE({n: i for i, n in enumerate(names)}, [], byte_fallback=True))
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
            steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
            tokenizer.decoder = decoders.Sequence(steps)
        else:
            pieces = [("<unk>", 0.0), (end, 0.0)] + [(letter, -1 - i / 7) for i, letter in enumerate(letters)]
            tokenizer = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=0))
            tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        tokenizer.add_tokens([f"word{i}" for i in range(extra)])
        tokenizer.add_special_tokens([end])
        special = [(end, tokenizer.token_to_id(end))]
        tokenizer.post_processor = processors.TemplateProcessing(single=["$A", end], special_tokens=special)
        tokenizer.enable_truncation(4)
        tokenizer.enable_padding(length=64)
        tokenizer.save(str(path := tmp_path / f"{style}.json"))
        return path

    return make
