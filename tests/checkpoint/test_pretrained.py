import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import ROOT, randomized, small_palm

from palm_flash import PaLM, RewardModel
from palm_flash.checkpoint.export import export
from palm_flash.data.tokenizer import ByteTokenizer, hub_file
from palm_flash.runs.folder import RunFolder


def small_reward(palm=None, **options):
    return randomized(RewardModel(palm or small_palm(), **options)).eval()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_palm_comes_back_with_its_settings_scopes_and_tokenizer(tokens, subwords):
    options = {"embed_scale": 8.0, "qk_rmsnorm": True, "rotary_xpos_scale_base": 64, "finetune_scopes": ("a", "b")}
    palm, built = small_palm(**options), small_palm(**options, ff_dropout=0.5, flash_attn=True).eval()
    palm.default_scope, palm.tokenizer = "b", subwords
    palm.save_pretrained("model")
    built.load("model")
    for loaded in (PaLM.from_pretrained("model"), built):
        assert torch.equal(loaded(tokens), palm(tokens)) and loaded.tokenizer == subwords and not loaded.training
    assert PaLM.from_pretrained("model").settings() == palm.settings()


def test_a_reward_model_comes_back_with_its_scale_and_frozen_weights(tokens):
    reward, built = small_reward(), small_reward()
    reward.offset, reward.scale = 3.0, 2.0
    reward.save_pretrained("model")
    built.load("model")
    for loaded in (RewardModel.from_pretrained("model"), built):
        assert torch.equal(loaded(tokens), reward(tokens))
        assert [w.requires_grad for w in loaded.parameters()] == [w.requires_grad for w in reward.parameters()]


def test_changes_override_the_settings_of_a_reward_model_and_of_its_palm():
    small_reward().save_pretrained("model")
    reward = RewardModel.from_pretrained("model", dropout=0.3, flash_attn=False)
    assert reward.dropout == 0.3 and not reward.palm.config.flash_attn
    for changes, message in (({"dropuot": 0}, "no setting 'dropuot'"), ({"dim": 64}, "check num_tokens or dim")):
        with pytest.raises(ValueError, match=message):
            RewardModel.from_pretrained("model", **changes)


@pytest.mark.parametrize("write", [torch.save, save_file])
@pytest.mark.parametrize("make", [small_palm, small_reward])
def test_load_takes_a_bare_state_dict_of_ours(tokens, make, write):
    model, built, path = make(), make(), "state.pt" if write is torch.save else "state.safetensors"
    write({"module." + key: tensor for key, tensor in model.state_dict().items()}, path)
    built.load(path)
    assert torch.equal(built(tokens), model(tokens))
    with pytest.raises(ValueError, match=r"no settings.*load\(\)"):
        type(model).from_pretrained(path)


def test_load_keeps_the_parameters_and_their_dtype():
    palm, built = small_palm(), small_palm().double()
    weight = built.token_emb.weight
    palm.save_pretrained("model")
    built.load("model")
    assert built.token_emb.weight is weight and torch.equal(weight, palm.token_emb.weight.double())


SHAPES = {"num_tokens": 60, "dim": 16, "depth": 3, "heads": 4, "dim_head": 8, "ff_mult": 2, "qk_rmsnorm": True}
UNSEEN = {"embed_scale": 8.0, "causal": False, "rotary_xpos_scale_base": 512}


@pytest.mark.parametrize(("name", "value"), [*SHAPES.items(), *UNSEEN.items(), ("finetune_scopes", ("a",))])
def test_load_names_the_argument_that_differs_and_changes_nothing(tokens, name, value):
    palm, built = small_palm(**{name: value}), small_palm()
    palm.save_pretrained("model")
    torch.save(palm.state_dict(), "state.pt")
    before = built(tokens)
    for path in ["model"] if name in UNSEEN else ["model", "state.pt"]:
        with pytest.raises(ValueError, match=rf"(check|with) .*\b{name}\b"):
            built.load(path)
    assert torch.equal(built(tokens), before)


@pytest.mark.parametrize(
    "options", [{"num_binned_output": 4}, {"use_lora": False}, {"lora_r": 2}, {"bin_values": [1, 5]}]
)
def test_load_names_a_reward_models_argument(options):
    small_reward(**{"num_binned_output": 2} | options).save_pretrained("model")
    with pytest.raises(ValueError, match=f"(check|with) .*{min(options)}"):
        small_reward(num_binned_output=2).load("model")


def test_the_wrong_kind_is_named():
    small_palm().save_pretrained("palm")
    torch.save(small_reward().state_dict(), "reward.pt")
    with pytest.raises(ValueError, match="holds a PaLM, and a RewardModel is needed"):
        RewardModel.from_pretrained("palm")
    with pytest.raises(ValueError, match="holds a RewardModel, and a PaLM is needed"):
        small_palm().load("reward.pt")


def test_loaded_weights_do_not_follow_the_file(tokens):
    palm = small_palm()
    palm.save_pretrained("model")
    loaded = PaLM.from_pretrained("model")
    with open("model/model.safetensors", "r+b") as file:
        file.write(bytes(Path(file.name).stat().st_size))
    assert torch.equal(loaded(tokens), palm(tokens))


def test_loading_draws_no_random_number_and_leaves_the_compiler_unimported():
    small_reward().save_pretrained("model")
    program = f"""import sys, torch; sys.path.insert(0, {str(ROOT)!r}); from palm_flash import RewardModel
state, modules = torch.get_rng_state(), set(sys.modules)
RewardModel.from_pretrained("model")
assert torch.equal(state, torch.get_rng_state()) and "torch._dynamo" not in set(sys.modules) - modules"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_compiled_models_save_plain_keys_and_load():
    palm, other = small_palm(), small_palm()
    keys = set(palm.state_dict())
    palm.layers[0].compile(backend="eager")
    palm.layers[1] = torch.compile(palm.layers[1], backend="eager")
    compiled = torch.compile(palm, backend="eager")
    compiled.save_pretrained("model")
    assert set(load_file("model/model.safetensors")) == keys
    other.save_pretrained("other")
    compiled.load("other")
    assert torch.equal(palm.layers[1].proj_in.weight, other.layers[1].proj_in.weight)


def test_a_save_replaces_our_own_model_and_keeps_other_files(tokens, subwords):
    first, second = small_palm(), small_palm(depth=1)
    first.tokenizer, second.tokenizer = subwords, ByteTokenizer()
    Path("out").mkdir()
    subwords.save(Path("out"))
    Path("out/notes.txt").write_text("mine")
    first.save_pretrained("out")
    second.save_pretrained("out")
    loaded = PaLM.from_pretrained("out")
    assert torch.equal(loaded(tokens), second(tokens)) and loaded.tokenizer == ByteTokenizer()
    assert Path("out/notes.txt").read_text() == "mine"
    assert Path("out/model.safetensors").stat().st_mode == Path("out/config.json").stat().st_mode


@pytest.mark.parametrize("folder", ["run", "run/model"])
def test_a_save_never_shadows_or_replaces_a_runs_model(tokens, folder):
    palm = small_palm()
    RunFolder(Path("run"), {}, "").save({}, {"step": torch.ones(1)}, palm.saved())
    before = contents("run")
    with pytest.raises(FileExistsError, match="belongs to a run"):
        small_palm().save_pretrained(folder)
    assert contents("run") == before and torch.equal(PaLM.from_pretrained(folder)(tokens), palm(tokens))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", {"model_type": "gpt2"}),
        ("config.json", {"format_version": 99, "kind": "palm", "config": {}, "tokenizer": None}),
        ("model.safetensors", {}),
        ("tokenizer.json", {"model": {"type": "BPE", "vocab": {"</s>": 0}, "merges": []}}),
    ],
)
def test_a_save_never_replaces_what_is_not_its_own(subwords, name, content):
    palm = small_palm()
    palm.tokenizer = subwords
    Path(name).write_text(json.dumps(content))
    before = contents(".")
    with pytest.raises(FileExistsError, match="save to another folder"):
        palm.save_pretrained(".")
    assert contents(".") == before


@pytest.fixture
def fetched(monkeypatch):
    """Stands in for the Hub, serving hub/OWNER/NAME. It lists the files that were asked for."""
    requests = []

    def download(repository, name, revision):
        requests.append((name, revision))
        (cached := Path("cache/snapshots/abc123") / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(Path("hub") / repository / name, cached)

    monkeypatch.setattr("palm_flash.checkpoint.hub.hub_file", hub_file)
    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=download))
    return requests


@pytest.mark.parametrize("source", ["owner/name", "owner/name/model"])
def test_a_hub_id_fetches_every_file_from_one_commit(tokens, subwords, fetched, source):
    palm = small_palm()
    palm.tokenizer = subwords
    palm.save_pretrained(f"hub/{source}")
    loaded = PaLM.from_pretrained(source)
    assert torch.equal(loaded(tokens), palm(tokens)) and loaded.tokenizer == subwords
    assert [revision for _, revision in fetched] == [None, "abc123", "abc123"]


def test_an_export_on_the_hub_loads(tokens, subwords, fetched):
    palm = small_palm()
    palm.tokenizer = subwords
    export(palm.saved(), "hub/owner/name")
    loaded = PaLM.from_pretrained("owner/name")
    assert torch.equal(loaded(tokens), palm(tokens)) and loaded.tokenizer.eos_token == subwords.eos_token


def test_shards_come_from_the_hub_and_no_code_does(tokens, fetched):
    palm = small_palm(parallel_block=False, norm="rms")
    export(palm.saved(), repository := Path("hub/owner/name"))
    tensors = load_file((repository / "model.safetensors").rename("whole.safetensors"))
    shards = {key: f"part-{i % 2}.safetensors" for i, key in enumerate(tensors)}
    for name in set(shards.values()):
        save_file({key: tensors[key] for key in tensors if shards[key] == name}, repository / name)
    (repository / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (repository / "modeling.py").write_text("")
    assert torch.equal(PaLM.from_pretrained("owner/name")(tokens), palm(tokens))
    assert not list(Path("cache").rglob("*.py"))


def test_a_file_on_the_hub_loads_and_a_foreign_repository_costs_one_small_file(tokens, fetched):
    palm, built = small_palm(), small_palm()
    (repository := Path("hub/owner/name")).mkdir(parents=True)
    (repository / "config.json").write_text('{"model_type": "gpt2"}')
    torch.save(palm.state_dict(), repository / "palm.pt")
    with pytest.raises(ValueError, match=r"'gpt2', .* takes are llama, qwen3, cohere"):
        PaLM.from_pretrained("owner/name")
    built.load("owner/name/palm.pt")
    assert torch.equal(built(tokens), palm(tokens)) and [name for name, _ in fetched] == ["config.json", "palm.pt"]
    with pytest.raises(OSError, match="owner/typo is not a local path, and the Hub gave no"):
        PaLM.from_pretrained("owner/typo")


@pytest.mark.parametrize("source", ["typo", "runs/typo", "weights/palm.pt", "./a/b", "/a/b", Path("a/b"), "runs"])
def test_a_mistaken_path_is_not_sent_to_the_hub(source):
    Path("runs").mkdir()
    with pytest.raises(FileNotFoundError, match="give a"):
        PaLM.from_pretrained(source)
