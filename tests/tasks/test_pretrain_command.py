import json
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from processes import run_ranks
from safetensors.torch import load_file
from support import ROOT, relative_error

from palm_flash import PaLM
from palm_flash.checkpoint.export import to_cohere
from palm_flash.cli import main
from palm_flash.cli.pretrain import pretrain_config
from palm_flash.data import corpus
from palm_flash.data.tokenizer import load_tokenizer
from palm_flash.distributed import world
from palm_flash.tasks.pretrain import start
from palm_flash.tasks.pretrain.recipes import recipe

SMALL = ["--device", "cpu", "--batch-size", "4", "--sample-tokens", "0", "--steps", "4"]
NEW = ["--preset", "tiny", "--dim", "16", "--seq-len", "16", *SMALL]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("palm_flash.runs.monitor.Monitor.draw_curves", lambda self: None)
    Path("a.jsonl").write_text("".join(json.dumps({"text": f"{n} is the next"}) + "\n" for n in range(100)))
    Path("b.txt").write_text("a plain text, " * 100)


@pytest.fixture
def run(capsys):
    def run(*args):
        main(list(args))
        return json.loads(capsys.readouterr().out)

    return run


def weights(folder):
    return torch.cat([weight.flatten() for weight in PaLM.from_pretrained(folder).parameters()])


def test_a_model_trained_on_documents_stops(run):
    run("pretrain", *NEW, "--dim", "32", "--steps", "60", "--warmup-steps", "1", "--data", "a.jsonl", "--out", "base")
    palm = PaLM.from_pretrained("base")
    assert palm(torch.tensor([list(b"7 is the next")]))[0, -1].argmax() == 255
    assert (palm.metadata["end_token_trained"], palm.metadata["trained_length"]) == (True, 16)


def test_going_on_from_a_model_keeps_its_weights_shape_and_tokenizer(run):
    pytest.importorskip("tokenizers")
    run("tokenizer", "--data", "b.txt", "--vocab-size", "260", "--out", "bpe")
    run("pretrain", *NEW, "--data", "b.txt", "--tokenizer", "bpe", "--out", "base")
    assert PaLM.from_pretrained("base").metadata["end_token_trained"] is False
    more = ["pretrain", "--model", "base", "--data", "a.jsonl", *SMALL]
    run(*more, "--lr", "0", "--muon-lr", "0", "--seq-len", "8", "--out", "still")
    palm = PaLM.from_pretrained("still")
    assert torch.equal(weights("still"), weights("base")) and palm.tokenizer == load_tokenizer("bpe")
    assert (palm.metadata["end_token_trained"], palm.metadata["trained_length"]) == (True, 16)
    for flags, cause in ((["--depth", "5"], "depth=2, not 5"), (["--tokenizer", "bytes"], "another tokenizer")):
        with pytest.raises(SystemExit, match=cause):
            main([*more, *flags])
    run(*more, "--out", "whole")
    run(*more, "--out", "paused", "--stop-after", "2")
    run("pretrain", "--config", "whole/config.toml", "--out", "repeated")
    assert not torch.equal(weights("whole"), weights("base"))
    shutil.rmtree("base")
    run("pretrain", "--out", "paused", "--resume")
    assert torch.equal(weights("paused"), weights("whole")) and torch.equal(weights("repeated"), weights("whole"))


def test_a_version_1_run_on_a_folder_resumes_with_its_files_joined(run):
    shutil.copytree(ROOT / "tests/fixtures/run-v1", "old")
    Path("folder").mkdir()
    for name, text in zip("ab", (ROOT / "tests/fixtures/counting.txt").read_bytes().split(b"\n", 1)):
        Path("folder", name).write_bytes(text)
    for flags in (["--stop-after", "9"], []):
        run("pretrain", "--out", "old", "--resume", "--data", "folder", *flags)
    expected = load_file(ROOT / "tests/fixtures/expected-v1.safetensors")
    assert relative_error(PaLM.from_pretrained("old")(expected["tokens"]), expected["resumed_logits"]) < 1e-4


def test_a_plan_counts_documents_and_tokens_and_valid_replaces_the_split(run):
    flags = ["pretrain", *NEW[:-2], "--data", "a.jsonl", "a.jsonl", "--valid", "b.txt", "--out", "run"]
    plan = run(*flags, "--epochs", "2", "--dry-run")
    tokens = 2 * sum(len(f"{n} is the next") + 1 for n in range(100))
    assert (plan["documents"], plan["train_tokens"], plan["steps"]) == (200, tokens, -(-2 * tokens // 64))
    assert not Path("run").exists()
    summary = run(*flags, "--tokens", "128")
    assert summary["steps"] == 2 and "test_bpb" not in summary
    assert run("eval", "--model", "run", "--data", "b.txt")["bpb"] == pytest.approx(summary["valid_bpb"], 1e-2)
    assert run(*flags, "--tokens", "192", "--resume")["steps"] == 3


def test_too_few_tokens_for_the_tokenizer_are_refused():
    with pytest.raises(SystemExit, match="--num-tokens 10 cannot hold the tokenizer's 256"):
        main(["pretrain", *NEW, "--data", "b.txt", "--num-tokens", "10"])


def test_a_depth_preset_grows_in_step_and_can_be_exported():
    recipes = [recipe(f"d{depth}") for depth in range(1, 41)]
    for depth, config in enumerate(recipes, 1):
        model = config.model
        assert model.depth == depth and model.heads * model.dim_head == model.dim and model.dim % 128 == 0
    for sizes in zip(*((c.model.dim, c.train.batch_size, c.train.tokens) for c in recipes)):
        assert list(sizes) == sorted(sizes) and sizes[0] < sizes[-1]
    assert to_cohere(PaLM.from_config(recipes[0].model).saved())[0]["hidden_size"] == 128
    with pytest.raises(ValueError, match="depth"):
        recipe("d0")


def encode_slowly(folder):
    """How often this rank encoded, and its tokens. Encoding ends only if the ranks meet while it is under way."""
    os.chdir(folder)
    os.environ["PALM_FLASH_CACHE"] = "cache"
    encode, encoded = corpus.encode, []

    def slow(*args):
        while meetings.call_count < 3:
            time.sleep(0.01)
        encoded.append(1)
        yield from encode(*args)

    config, tokenizer = replace(recipe("tiny"), data="a.jsonl"), load_tokenizer("bpe")
    with mock.patch.object(corpus, "encode", slow), mock.patch.object(world, "gather", wraps=world.gather) as meetings:
        tokens = start.open_corpora(config, tokenizer)[1][0].whole.tokens.tolist()
    with pytest.raises(ValueError, match=r"bad\.jsonl:2"):
        start.open_corpora(replace(config, data="bad.jsonl"), tokenizer)
    return len(encoded), tokens


@pytest.mark.distributed
def test_one_process_encodes_while_all_keep_meeting(run, tmp_path):
    pytest.importorskip("tokenizers")
    run("tokenizer", "--data", "a.jsonl", "--vocab-size", "260", "--out", "bpe")
    Path("bad.jsonl").write_text('{"text": "a"}\n{oops')
    (first, tokens), (second, same) = run_ranks(encode_slowly, 2, tmp_path)
    assert (first, second) == (1, 0) and tokens == same


def test_dropout_says_when_it_replaces_a_rate(capsys):
    main(["pretrain", *NEW, "--data", "b.txt", "--dry-run", "--dropout", "0", "--ff-dropout", "0.2"])
    assert "replaces ff_dropout=0.2" in capsys.readouterr().err


@pytest.mark.parametrize(("share", "length", "warns"), [("0.5", "7", True), ("0.5", "8", False), ("0", "7", False)])
def test_short_share_says_when_it_has_no_effect(capsys, share, length, warns):
    main(["pretrain", *NEW, "--data", "b.txt", "--dry-run", "--short-share", share, "--short-len", length])
    assert (f"short_len={length} does not divide" in capsys.readouterr().err) == warns


def test_the_sample_stays_within_the_trained_length(capsys, recwarn):
    main(["pretrain", *NEW, "--data", "b.txt", "--sample-tokens", "99", "--eval-every", "4", "--out", "run"])
    assert "sample" in capsys.readouterr().err and not [w for w in recwarn if "trained at" in str(w.message)]


def test_a_mix_is_planned_scored_and_resumed_by_source(tmp_path, monkeypatch, capsys):
    def printed(flags):
        line = "pretrain --preset tiny --device cpu --dim 16 --depth 1 --seq-len 8 --batch-size 4 --sample-tokens 0"
        main(f"{line} --steps 12 --warmup-steps 0 --lr 0.03 --data a.txt --data b.txt {flags}".split())
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("ab" * 500)
    (tmp_path / "b.txt").write_text("xyz." * 1000)
    assert printed("--dry-run")["unvalidated"] == ["a.txt"]
    first, second = printed("--mix 3 1 --dry-run")["sources"]
    assert first == {"data": "a.txt", "share": 0.75, "passes": pytest.approx(0.75 * 12 * 4 * 8 / 900)}
    assert (second["data"], second["share"]) == ("b.txt", 0.25)

    mostly_a, mostly_b = printed("--mix 3 1 --out a"), printed("--mix 1 20 --out b")
    assert mostly_a["valid_bpb"] == pytest.approx(
        0.75 * mostly_a["valid_bpb/a.txt"] + 0.25 * mostly_a["valid_bpb/b.txt"]
    )
    assert mostly_a["test_bpb/a.txt"] < mostly_b["test_bpb/a.txt"]
    assert mostly_a["test_bpb/b.txt"] > mostly_b["test_bpb/b.txt"]
    printed("--mix 3 1 --out parts --stop-after 5")
    assert printed("--out parts --resume")["test_bpb"] == mostly_a["test_bpb"]


def test_an_earlier_run_on_a_tables_bytes_goes_on_reading_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("id,text\n" + "".join(f"{n},row number {n}\n" for n in range(99)))
    line = "pretrain --preset tiny --device cpu --dim 16 --seq-len 8 --sample-tokens 0 --steps 4 --data rows.csv --raw"
    main([*line.split(), "--out", "whole"])
    main([*line.split(), "--out", "old", "--stop-after", "2"])
    progress = json.loads((file := tmp_path / "old/state/progress.json").read_text())
    progress["config"]["reading"]["raw"] = False  # as the second release stored it, which had no mix either
    del progress["config"]["mix"]
    file.write_text(json.dumps(progress))
    main(["pretrain", "--out", "old", "--resume", "--stop-after", "3"])
    main(["pretrain", "--out", "old", "--resume"])
    whole, *_, old = map(json.loads, capsys.readouterr().out.splitlines())
    assert old["test_bpb"] == whole["test_bpb"]


@pytest.mark.parametrize(
    ("flags", "preset"),
    [
        ("--data enwik8", "enwik8-1min"),
        ("--data b.txt", "30m"),
        ("--data enwik8 --preset 55m", "55m"),
        ("--config old.toml", "30m"),
    ],
)
def test_on_a_gpu_enwik8_has_a_default_of_its_own(flags, preset, monkeypatch):
    monkeypatch.setattr("palm_flash.tasks.pretrain.recipes.pick_device", lambda name: torch.device("cuda"))
    Path("old.toml").write_text('data = "enwik8"')
    config = pretrain_config([*flags.split(), "--dry-run"])
    assert (config.model, config.seq_len) == (recipe(preset).model, recipe(preset).seq_len)
