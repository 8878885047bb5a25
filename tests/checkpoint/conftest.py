import pytest
import torch

from palm_flash.data.tokenizer import load_tokenizer


@pytest.fixture(autouse=True)
def own_folder_and_no_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("palm_flash.checkpoint.hub.require", lambda *_: pytest.fail("the Hub was asked"))


@pytest.fixture
def tokens():
    return torch.randint(50, (2, 40))


@pytest.fixture
def subwords(tmp_path_factory):
    """A small BPE whose file would add a token to each text, and does not mark its end token as special."""
    tokenizers = pytest.importorskip("tokenizers")
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer, bpe.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=280, initial_alphabet=byte_level.alphabet())
    bpe.train_from_iterator(["the quick brown fox jumps over the lazy dog"], trainer)
    bpe.add_tokens(["</s>"])
    special = [("</s>", bpe.token_to_id("</s>"))]
    bpe.post_processor = tokenizers.processors.TemplateProcessing(single="</s> $A", special_tokens=special)
    bpe.save(str(path := tmp_path_factory.mktemp("subwords") / "tokenizer.json"))
    return load_tokenizer(path)
