import importlib.util
import json
import sys
from pathlib import Path

import pytest
from support import ROOT

pytest.importorskip("tokenizers")
SIZE = {
    "reviews": 40,
    "tests": 6,
    "tokenizer": "--vocab-size 270",
    "pretrain": "--preset tiny --dim 16 --depth 1 --seq-len 96 --steps 2 --batch-size 2 --sample-tokens 0",
    "reward": "--steps 2 --batch-size 4",
    "rl": "--steps 3 --batch-size 8 --minibatches 1 --eval-samples 4",
}


def load(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / f"examples/{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_the_example_runs_every_stage_and_its_samples_can_be_judged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("palm_flash.runs.monitor.Monitor.draw_curves", lambda self: None)
    rows = (
        {"text": f"Film {n} is, I think, a {'fine' if n % 2 else 'dull'} one.", "rating": 2 + 7 * (n % 2)}
        for n in range(50)
    )
    Path("reviews.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    script = load("film_reviews")
    monkeypatch.setitem(script.SIZES, "tiny", SIZE)
    monkeypatch.setattr(script, "NEW_TOKENS", 6)
    flags = ["--train", "reviews.jsonl", "--test", "reviews.jsonl", "--out", "my run", "--size", "tiny"]
    monkeypatch.setattr(sys, "argv", ["film_reviews.py", *flags])
    script.main()
    samples = {path.stem: json.loads(path.read_text()) for path in Path("my run/samples").iterdir()}
    assert samples["start"]["kl"] == 0 < samples["ppo"]["kl"] and len(samples["grpo"]["texts"]) == 6
    assert samples["best of 16"]["reward"] > samples["start"]["reward"]
    assert "Film 0 is, I think," in Path("my run/report.md").read_text("utf-8")

    pytest.importorskip("transformers")
    pytest.importorskip("matplotlib")
    judge = load("film_reviews_judge")
    figures = {"positive": 0.5, "perplexity": 99.0, "distinct_trigrams": 1.0}
    monkeypatch.setattr(judge, "Judges", lambda: lambda texts: figures)  # the real ones are two downloads
    monkeypatch.setattr(sys, "argv", ["film_reviews_judge.py", "my run"])
    judge.main()
    assert Path("my run/judged.md").read_text().count("| 99 |") == 6 and Path("my run/judged.png").exists()


def test_the_published_archive_becomes_three_files_and_replaces_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ratings = {"train/pos": 10, "train/neg": 1, "train/unsup": 0, "test/pos": 7, "test/neg": 4}
    for folder, rating in ratings.items():
        Path("aclImdb", folder).mkdir(parents=True)
        for n in range(3):
            Path("aclImdb", folder, f"{n}_{rating}.txt").write_text(f"Café.<br /><br />{folder}", "utf-8")
    script = load("film_reviews_convert")
    monkeypatch.setattr(script, "TEST_REVIEWS", 4)
    with pytest.raises(FileNotFoundError, match="has no train/pos"):
        script.convert(Path("aclImdb/train"))
    monkeypatch.setattr(sys, "argv", ["film_reviews_convert.py", "aclImdb"])
    script.main()
    train, unsup, test = (list(map(json.loads, Path(name).read_text().splitlines())) for name in script.FOLDERS)
    assert unsup == [{"text": "Café.\n\ntrain/unsup"}] * 3
    assert sorted(row["rating"] for row in train) == [1, 1, 1, 10, 10, 10]
    assert len(test) == 4 and {(row["text"][-8:], row["rating"]) for row in test} == {("test/pos", 7), ("test/neg", 4)}
    with pytest.raises(SystemExit, match="exists already"):
        script.main()
