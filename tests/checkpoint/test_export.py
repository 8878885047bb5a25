import json
import sys
from pathlib import Path

import pytest
import torch
from support import small_palm

from palm_flash import RewardModel
from palm_flash.checkpoint.export import export
from palm_flash.cli.export import run_export
from palm_flash.data.tokenizer import ByteTokenizer
from palm_flash.training.run_folder import RunFolder

TEXTS = ["ÿ aÿ Ā", " the  fox , isn't\r\n\t", "<|endoftext|> and </s>", "日本語 🙂", "".join(map(chr, range(0x900)))]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(params=["bytes", "subwords"])
def palm(request):
    tokenizer = ByteTokenizer() if request.param == "bytes" else request.getfixturevalue("subwords")
    palm = small_palm(num_tokens=tokenizer.vocab_size, embed_scale=0.5).eval()
    palm.tokenizer = tokenizer
    return palm


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"embed_scale": 8.0, "ff_dropout": 0.5, "attn_dropout": 0.5, "residual_dropout": 0.5, "z_loss": 0.1},
        {"embed_scale": 3.3, "heads": 3, "dim_head": 8, "ff_mult": 1},
        {"finetune_scopes": ("unused", "used")},
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transformers_gives_our_logits(transformers, tokens, options, dtype):
    palm = small_palm(**options).to(dtype).eval()
    palm.default_scope = "used" if "finetune_scopes" in options else None
    before = palm(tokens)
    export(palm.saved(), "out")
    model, report = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values()) and torch.equal(palm(tokens), before)
    assert (model(tokens).logits - palm.float()(tokens)).abs().max() < 1e-4


def test_the_exported_tokenizer_gives_our_ids_and_text_stays_text(transformers, palm):
    export(palm.saved(), "out")
    theirs, end = transformers.AutoTokenizer.from_pretrained("out"), palm.tokenizer.eos_token
    assert len(theirs) == palm.tokenizer.vocab_size and theirs.eos_token_id == end
    for text in TEXTS:
        ids = theirs(text).input_ids
        assert ids == palm.tokenizer.encode(text) and end not in ids
        assert theirs.decode([*ids, end], skip_special_tokens=True) == text


def test_the_pipeline_continues_a_padded_batch_as_we_do(transformers, palm):
    palm.save_pretrained("model")
    run_export(["--model", "model", "--out", "out"])
    prompts, tokenizer = ["the quick brown fox", "ÿ"], palm.tokenizer
    pipeline = transformers.pipeline("text-generation", "out", device="cpu")
    results = pipeline(prompts, batch_size=2, do_sample=False, max_new_tokens=8)
    for prompt, [result] in zip(prompts, results):
        ids = torch.tensor(tokenizer.encode(prompt))
        new = palm.generate(prompt=ids, max_new_tokens=8, temperature=0, eos_token=tokenizer.eos_token)
        assert result["generated_text"] == prompt + tokenizer.decode(new)


def test_the_command_exports_a_run_with_its_length_and_needs_no_extra(monkeypatch, capsys):
    for package in ("transformers", "tokenizers", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, package, None)
    progress, palm = dict.fromkeys(("step", "seconds", "tokens", "best")), small_palm(num_tokens=256)
    palm.add_finetune_params("spare")
    RunFolder(Path("run"), {"seq_len": 96}, "").save(progress, {"step": torch.ones(1)}, palm.saved())
    run_export(["--model", "run", "--out", "out"])
    config = json.loads(Path("out/config.json").read_text())
    assert (config["max_position_embeddings"], config["eos_token_id"]) == (96, 255)
    assert Path("out/tokenizer.json").exists() and "Left out the LoRA scopes ['spare']" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "value"), [("causal", False), ("qk_rmsnorm", True), ("rotary_xpos_scale_base", 512)])
def test_an_option_that_cannot_be_exported_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name}={value} cannot be exported"):
        export(small_palm(**{name: value}).saved(), "out")
    assert not Path("out").exists()


def test_a_reward_model_is_refused():
    with pytest.raises(ValueError, match="reward model cannot be exported"):
        export(RewardModel(small_palm()).saved(), "out")


@pytest.mark.parametrize("out", ["out", "out/notes.txt"])
def test_export_overwrites_nothing(out):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not an empty folder"):
        export(small_palm().saved(), out)
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]
