import pytest
import torch

from palm_flash import PaLM
from palm_flash.data import chat
from palm_flash.data.tokenizer import load_tokenizer


@pytest.fixture(autouse=True)
def own_folder_and_no_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("palm_flash.runs.monitor.Monitor.draw_curves", lambda self: None)
    monkeypatch.setattr("palm_flash.checkpoint.hub.hub_file", lambda *_: pytest.fail("the Hub was asked"))


@pytest.fixture
def tokens():
    return torch.randint(50, (2, 40))


@pytest.fixture
def taught():
    """Makes a model that has learned to answer "Hi" with "Hello", and then to stop."""

    def teach(tokenizer):
        palm = PaLM(num_tokens=tokenizer.vocab_size, dim=32, depth=1, heads=2, dim_head=16, embed_scale=4.0)
        palm.tokenizer, palm.metadata = tokenizer, {"chat": 2}
        ids = chat.encode([chat.Message("user", "Hi"), chat.Message("assistant", "Hello")], tokenizer)[0]
        optimizer = torch.optim.Adam(palm.parameters(), 0.02)
        for _ in range(200):
            if (loss := palm(torch.tensor([ids]), return_loss=True)) * len(ids) < 0.6:  # every token is the likeliest
                break
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return palm.eval()

    return teach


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
