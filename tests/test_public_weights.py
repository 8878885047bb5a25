"""The real SmolLM2-135M and its Instruct model, from the Hub. These tests skip where it cannot be reached."""

import pytest
import torch

from palm_flash import PaLM
from palm_flash.data import chat
from palm_flash.generation.conversation import Conversation
from palm_flash.generation.sampling import Sampling

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
def test_smollm2_gives_the_ids_and_logits_of_transformers(name):
    try:
        palm = PaLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    theirs, question = transformers.AutoTokenizer.from_pretrained(name), "What is the capital of France? Say 1 word."
    assert palm.metadata["base"] == {"model": name, "license": "apache-2.0", "context_length": 8192}
    if name.endswith("Instruct"):
        rows = [{"role": "user", "content": question}]
        ids = theirs.apply_chat_template(rows, add_generation_prompt=True, return_dict=True).input_ids
        assert ids == chat.prompt_ids([chat.Message("user", question)], palm.tokenizer)
        talk = Conversation(palm, sampling=Sampling(temperature=0), max_new_tokens=20)
        assert "Paris" in "".join(talk.reply(question)) and talk.ended
    else:
        ids = theirs(question).input_ids
        assert ids == chat.prompt_ids([chat.Message("text", question)], palm.tokenizer)
    expected = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(torch.tensor([ids])).logits
    assert (palm(torch.tensor([ids])) - expected).abs().max() < 1e-4
