"""`--mix` in the tuning commands."""

import json
from pathlib import Path

import pytest
from support import small_palm

from palm_flash.cli import main
from palm_flash.runs.monitor import Monitor

RUN = "--model base --device cpu --batch-size 8 --steps 4 --eval-every 4 --data pairs.jsonl"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Monitor, "draw_curves", lambda self: None)
    small_palm(num_tokens=256, depth=1).save_pretrained("base")
    pairs = [{"prompt": f"{n} is", "chosen": " good", "rejected": " bad"} for n in range(40)]
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in pairs))
    Path("more.csv").write_text("prompt,chosen,rejected\n" + "".join(f"Is {n}?, yes, no\n" for n in range(10)))
    Path("texts.csv").write_text("text,rating\n" + "".join(f"Tale {n},{n % 2}\n" for n in range(10)))

    def command(words):
        main(words.split())
        return json.loads(capsys.readouterr().out)

    return command


@pytest.mark.parametrize(("name", "other"), [("sft", "texts.csv"), ("reward", "more.csv"), ("dpo", "more.csv")])
def test_each_source_has_its_share_and_its_figures_and_a_resume_is_exact(run, name, other):
    flags = f"{name} {RUN} {other} --mix 3 1"
    assert run(f"{flags} --dry-run")["sources"] == [
        {"data": "pairs.jsonl", "share": 0.75, "passes": 24 / 36},
        {"data": other, "share": 0.25, "passes": 8 / 9},
    ]
    whole = run(f"{flags} --out whole")
    low, high = sorted(whole[f"valid_loss/{source}"] for source in ("pairs.jsonl", other))
    assert low < whole["valid_loss"] < high and whole["valid_records"] == 5
    run(f"{flags} --out parts --stop-after 2")
    assert run(f"{name} --out parts --resume")["valid_loss"] == whole["valid_loss"]


def test_a_valid_file_serves_all_sources(run):
    summary = run(f"sft {RUN} more.csv --mix 1 1 --valid texts.csv --out None")
    assert (summary["train_records"], summary["valid_records"]) == (50, 10) and "valid_loss/more.csv" not in summary


@pytest.mark.parametrize(
    ("flags", "message"),
    [("more.csv --mix 1", "1 weights and --data has 2"), ("texts.csv --mix 1 1", "either pairs or ratings")],
)
def test_a_wrong_mix_is_refused_before_any_work(run, flags, message):
    with pytest.raises(SystemExit, match=message):
        run(f"reward {RUN} {flags}")
    assert not Path("runs").exists()
