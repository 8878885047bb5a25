"""Whatever a file holds, reading it gives a working model or one line of explanation."""

import json
import os
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import small_palm

from palm_flash import PaLM, RewardModel

ODD_VALUES = [None, True, -1, 0, 1, 3, 2**24, 10**30, 0.5, float("nan"), "", "x\ny", [], ["a", 1], {}, {"a": 1}]


def edit_header(edit):
    header = json.loads(Path("model/config.json").read_text())
    edit(header)
    Path("model/config.json").write_text(json.dumps(header))


def refused(read):
    try:
        read()
    except (ValueError, OSError) as error:
        assert "\n" not in str(error)
        return True
    return False


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield value, key
        yield from places(inner)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_or_truncated_file_is_named(subwords, name):
    palm = small_palm()
    palm.tokenizer = subwords
    palm.save_pretrained("model")
    whole = (path := Path("model") / name).read_bytes()
    for length in (0, 5, len(whole) // 2, len(whole) - 2):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=name):
            PaLM.from_pretrained("model")
    path.unlink()
    with pytest.raises(FileNotFoundError, match=name):
        PaLM.from_pretrained("model")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header: header.update(format_version=99), "format_version 99; upgrade"),
        (lambda header: header.update(padding=" " * 2**24), "over 16 MiB"),
        (lambda header: header["config"].update(dim=2**22, num_tokens=2**24), "check num_tokens or dim"),
        (lambda header: header["config"].update(depth=1024), "more layers than there are tensors"),
        (lambda header: header["config"].update(finetune_scopes={f"s{i}": 1 for i in range(10**4)}), "more layers"),
        (lambda header: header.update(metadata={"trained_length": "long"}), "invalid metadata trained_length"),
        (lambda header: header.update({"class": 3}), "invalid class"),
        (lambda header: header["config"].update(experts=8), "experts"),
        (lambda header: header["config"].pop("depth"), "'depth' is missing"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_before_anything_is_built(edit, message):
    small_palm().save_pretrained("model")
    edit_header(edit)
    with pytest.raises(ValueError, match=message):
        PaLM.from_pretrained("model")


def test_deeply_nested_json_is_refused():
    Path("config.json").write_text("[" * 10**6)
    with pytest.raises(ValueError, match="not valid JSON"):
        PaLM.from_pretrained(".")


@pytest.mark.parametrize(
    ("tensor", "message"),
    [(torch.ones(31), r"is \(31,\) in"), (torch.ones(32).int(), "torch.int32"), (None, "is absent in")],
)
def test_a_wrong_tensor_is_named(tensor, message):
    (palm := small_palm()).save_pretrained("model")
    tensors = palm.state_dict() | {"norm.weight": tensor}
    save_file({key: t for key, t in tensors.items() if t is not None}, "model/model.safetensors")
    for read in (PaLM.from_pretrained, palm.load):
        with pytest.raises(ValueError, match=f"'norm.weight'.* {message}"):
            read("model")


def test_code_in_a_pickle_never_runs():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"token_emb.weight": Payload()}, "state.pt")
    with pytest.raises(ValueError, match="holds more than tensors"):
        PaLM.from_pretrained("state.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        torch.ones(1),
        {},
        {"model": {"token_emb.weight": torch.ones(1)}, "step": 1},
        {1: torch.ones(1)},
        {"wte.weight": torch.ones(1)},
        {"norm.gamma": torch.ones(1).expand(2**20, 2**20)},
        {"norm.gamma": torch.ones(2**20, 2**20, device="meta")},
        {"norm.gamma": torch.ones(2).to_sparse()},
    ],
)
def test_a_foreign_file_is_refused(content):
    torch.save(content, "state.pt")
    with pytest.raises(ValueError, match=r"is not a state dict|holds no PaLM"):
        small_palm().load("state.pt")


def test_any_value_in_any_setting_gives_a_working_model_or_one_line(tokens):
    RewardModel(small_palm(depth=1), num_binned_output=2).save_pretrained("model")
    header = json.loads(Path("model/config.json").read_text())
    for owner, key in list(places(header)):
        original, scores = owner[key], []
        for owner[key] in ODD_VALUES:
            Path("model/config.json").write_text(json.dumps(header))
            refused(lambda: scores.append(RewardModel.from_pretrained("model").score(tokens[:1, :2])))  # noqa: B023
            assert all(score.shape == (1,) and score.isfinite().all() for score in scores), (key, owner[key])
        assert len(scores) < len(ODD_VALUES), f"{key} takes any value"
        owner[key] = original


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch remarks on odd pickles
@pytest.mark.parametrize("name", ["model/config.json", "model/model.safetensors", "zipped.pt", "legacy.pt"])
def test_scrambled_bytes_load_or_give_one_line(name):
    palm, generator, path = small_palm(dim=4, depth=1, dim_head=2), random.Random(0), Path(name)
    palm.save_pretrained("model")
    torch.save(palm.state_dict(), "zipped.pt")
    torch.save(palm.state_dict(), "legacy.pt", _use_new_zipfile_serialization=False)
    whole, refusals = path.read_bytes(), 0
    for _ in range(150):
        damaged = bytearray(whole[: generator.randrange(1, len(whole))] if generator.random() < 0.2 else whole)
        for _ in range(generator.randint(1, 3)):
            damaged[generator.randrange(min(len(damaged), 800))] = generator.randrange(256)
        path.write_bytes(damaged)
        refusals += refused(lambda: palm.load(path.parts[0]))
    assert refusals > 75
