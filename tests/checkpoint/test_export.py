import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import ROOT, relative_error, small_palm

from palm_flash import PaLM, RewardModel
from palm_flash.checkpoint.export import export
from palm_flash.cli import main
from palm_flash.cli.export import run_export
from palm_flash.data import chat
from palm_flash.data.tokenizer import ByteTokenizer
from palm_flash.runs.folder import RunFolder

SERIAL = {"parallel_block": False, "norm": "rms"}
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
        {"qk_rmsnorm": True, "heads": 3, "dim_head": 8, "finetune_scopes": ("used",)},
        {"qk_rmsnorm": True, "heads": 4, "kv_heads": 2, "rotary_base": 500, "rotary_scaling": (4, 1, 4, 16)},
        {"tie_embeddings": False, "embed_scale": 4.0, "ff_dim": 40, "norm_eps": 1e-3},
        {**SERIAL, "embed_scale": 8.0, "heads": 4, "kv_heads": 2, "finetune_scopes": ("used",)},
        {**SERIAL, "qk_rmsnorm": True, "heads": 3, "tie_embeddings": False, "embed_scale": 2.0, "rotary_scaling": (2,)},
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transformers_gives_our_logits_and_the_export_reads_back(transformers, tokens, options, dtype):
    palm = small_palm(**options).to(dtype).eval()
    palm.default_scope = "used" if "finetune_scopes" in options else None
    before = palm(tokens)
    export(palm.saved(), "out")
    model, report = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values()) and torch.equal(palm(tokens), before)
    assert (model(tokens).logits - palm.float()(tokens)).abs().max() < 1e-4
    model.save_pretrained("again", max_shard_size="30KB")
    for folder in ("out", "again"):
        assert (PaLM.from_pretrained(folder)(tokens) - palm(tokens)).abs().max() < 1e-4


def test_the_exported_tokenizer_gives_our_ids_and_can_keep_a_spelled_end_token_as_text(transformers, palm):
    export(palm.saved(), "out")
    theirs, end = transformers.AutoTokenizer.from_pretrained("out"), palm.tokenizer.eos_token
    assert len(theirs) == palm.tokenizer.vocab_size and theirs.eos_token_id == end
    for text in TEXTS:
        ids = theirs(text, split_special_tokens="</s>" in text).input_ids
        assert ids == palm.tokenizer.encode(text) and end not in ids
        assert theirs.decode([*ids, end], skip_special_tokens=True) == text
    assert theirs("fox" + theirs.eos_token).input_ids == [*palm.tokenizer.encode("fox"), end]


@pytest.mark.parametrize("layout", [1, 2])
def test_the_chat_template_gives_our_ids_and_the_layout_reads_back(transformers, palm, layout):
    palm.metadata = {"chat": layout, "trained_length": 77}
    export(palm.saved(), "out")
    theirs = transformers.AutoTokenizer.from_pretrained("out")
    turns = [("system", "Be brief."), ("user", "the fox\n\nAssistant: no"), ("assistant", "日本 dog"), ("user", "Why?")]
    for count, as_prompt in ((2, True), (3, False), (4, True)):
        rows = [{"role": role, "content": text} for role, text in turns[:count]]
        ids = theirs.apply_chat_template(rows, add_generation_prompt=as_prompt, return_dict=True).input_ids
        assert ids == chat.encode([chat.Message(*turn) for turn in turns[:count]], palm.tokenizer, layout, as_prompt)[0]
    theirs.save_pretrained("out")
    home = PaLM.from_pretrained("out")
    assert home.metadata == palm.metadata and home.tokenizer.eos_token == palm.tokenizer.eos_token
    assert all(home.tokenizer.encode(text) == palm.tokenizer.encode(text) for text in TEXTS)
    assert type(home.tokenizer) is type(palm.tokenizer)


def test_a_reply_from_transformers_stops(transformers, taught):
    export(taught(ByteTokenizer()).saved(), "out")
    pipeline = transformers.pipeline("text-generation", "out", device="cpu")
    [result] = pipeline([{"role": "user", "content": "Hi"}], do_sample=False, max_new_tokens=40)
    assert result["generated_text"][-1]["content"] == " Hello"


@pytest.mark.parametrize("as_chat", [False, True])
def test_trl_teaches_an_export_to_stop_and_the_result_comes_home(transformers, capsys, as_chat):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    palm = PaLM(num_tokens=256, dim=32, depth=1, heads=2, dim_head=16, embed_scale=4.0)
    palm.tokenizer, palm.metadata = ByteTokenizer(), {"chat": 2}
    export(palm.saved(), "out")
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    row = {"messages": turns} if as_chat else {"prompt": "Hi", "completion": " Hello"}
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = trl.SFTConfig("tuned", max_steps=60, learning_rate=0.03, assistant_only_loss=as_chat, **options)
    trainer = trl.SFTTrainer("out", config, train_dataset=datasets.Dataset.from_list([row]))
    trainer.train()
    trainer.save_model()

    home = PaLM.from_pretrained("tuned")
    ids = torch.tensor([chat.prompt_ids([chat.Message("user", "Hi")], home.tokenizer) if as_chat else [*b"Hi"]])
    assert home.generate(prompt=ids[0], max_new_tokens=7, temperature=0).tolist() == [*b" Hello", 255]
    assert (home(ids) - trainer.model(ids).logits).abs().max() < 1e-4 and home.metadata == {"chat": 2}
    capsys.readouterr()
    main(["generate", "--model", "tuned", "--prompt", "Hi", "--temperature", "0", "--device", "cpu"])
    assert as_chat or capsys.readouterr().out.strip().endswith("Hello")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"num_key_value_heads": 2}, "check heads, dim_head or ff_mult, and kv_heads"),
        ("config.json", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ("config.json", {"num_hidden_layers": 1}, "holds 'model.layers.1"),
        ("config.json", {"num_hidden_layers": 3}, "'model.layers.2.input_layernorm.weight' is missing"),
        ("config.json", {"logit_scale": 0}, "cannot be read as a PaLM"),
        ("tokenizer_config.json", {"eos_token": "<|im_end|>"}, "its end token is"),
    ],
)
def test_an_export_that_is_no_palm_any_more_is_refused(name, change, message):
    palm = small_palm(num_tokens=256)
    palm.tokenizer = ByteTokenizer()
    export(palm.saved(), "out")
    Path("out", name).write_text(json.dumps(json.loads(Path("out", name).read_text()) | change))
    with pytest.raises(ValueError, match=message):
        PaLM.from_pretrained("out")


def test_pretraining_goes_on_from_an_export():
    palm = small_palm(num_tokens=256, embed_scale=2.0)
    palm.tokenizer, palm.metadata = ByteTokenizer(), {"trained_length": 16}
    export(palm.saved(), "out")
    flags = "--steps 1 --batch-size 2 --sample-tokens 0 --device cpu --out run"
    main(["pretrain", "--model", "out", "--data", str(ROOT / "LICENSE"), *flags.split()])
    assert 0 < relative_error(PaLM.from_pretrained("run").norm.weight, palm.norm.weight) < 0.05


def test_a_qk_norm_that_was_tuned_as_a_layer_norm_does_not_come_home():
    export(small_palm(qk_rmsnorm=True).saved(), "out")
    tensors = load_file("out/model.safetensors")
    tensors["model.layers.1.self_attn.q_proj.weight"][-1] += 1e-3
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, "out/model.safetensors")
    with pytest.raises(ValueError, match="no RMS norm equals"):
        PaLM.from_pretrained("out")


def test_a_transformers_that_is_too_old_for_the_export_earns_a_warning(monkeypatch):
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [SimpleNamespace(version="4.40.0")])
    with pytest.warns(UserWarning, match="needs transformers 4.48, not 4.40.0"):
        export(small_palm().saved(), "out")
    assert "transformers 4.48 or later" in (ROOT / "docs/public_weights.md").read_text()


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
    progress, palm = dict.fromkeys(("step", "seconds", "tokens", "best"), 1), small_palm(num_tokens=256)
    palm.add_finetune_params("spare")
    RunFolder(Path("run"), {"seq_len": 96}, "").save(progress, {"step": torch.ones(1)}, palm.saved())
    run_export(["--model", "run", "--out", "out"])
    config = json.loads(Path("out/config.json").read_text())
    assert (config["max_position_embeddings"], config["eos_token_id"]) == (96, 255)
    assert Path("out/tokenizer.json").exists() and "Left out the LoRA scopes ['spare']" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value"), [("causal", False), ("rotary_xpos_scale_base", 512), ("parallel_block", False), ("norm", "rms")]
)
def test_an_option_that_cannot_be_exported_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name}={value!r} .*cannot be exported"):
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
