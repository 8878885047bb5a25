"""Which format version is written, and stored folders of versions 2 and 3. Never remake the fixtures."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import ROOT, relative_error, small_palm

from palm_flash import PaLM
from palm_flash.data import chat

FIXTURES = ROOT / "tests/fixtures"


def test_a_version_2_model_with_int8_weights_adapters_and_a_chat_layout_gives_its_stored_logits():
    palm, expected = PaLM.from_pretrained(FIXTURES / "model-v2"), load_file(FIXTURES / "expected-model-v2.safetensors")
    assert palm.metadata == {"trained_length": 48, "chat": 2, "end_token_trained": True}
    ids = chat.prompt_ids([chat.Message("user", "3?")], palm.tokenizer, chat.layout_of(palm.metadata))
    assert [ids] == expected["tokens"].tolist()
    assert relative_error(palm(expected["tokens"])[:, -4:], expected["logits"]) < 1e-5


def test_a_model_stays_version_1_until_it_needs_more():
    palm = small_palm()
    for metadata, version in (({}, 1), ({"chat": 2}, 2)):
        palm.metadata = metadata
        palm.save_pretrained("model")
        assert json.loads(Path("model/config.json").read_text())["format_version"] == version
    small_palm(rotary_base=500).save_pretrained("model")
    assert json.loads(Path("model/config.json").read_text())["format_version"] == 3


def test_a_version_3_model_with_serial_blocks_and_a_chat_template_gives_its_stored_logits():
    pytest.importorskip("tokenizers")
    palm, expected = PaLM.from_pretrained(FIXTURES / "model-v3"), load_file(FIXTURES / "expected-model-v3.safetensors")
    assert (palm.tokenizer.start, palm.tokenizer.stop_tokens, palm.metadata["base"]["license"]) == ([0], [1, 2], "mit")
    assert [chat.prompt_ids([chat.Message("user", "a bad cab")], palm.tokenizer)] == expected["tokens"].tolist()
    assert relative_error(palm(expected["tokens"]), expected["logits"]) < 1e-5
