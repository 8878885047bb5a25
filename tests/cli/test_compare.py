import json
import re
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from support import ROOT

from palm_flash.cli import main
from palm_flash.runs.comparison import Run, table
from palm_flash.runs.folder import read_metrics
from palm_flash.runs.monitor import Monitor

LINE = ["pretrain", "--preset=tiny", "--device=cpu", "--seq-len=16", "--sample-tokens=0", f"--data={ROOT}/LICENSE"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Monitor, "draw_curves", lambda self: None)
        main([*LINE, "--steps", "5", "--batch-size", "2", "--out", str(folder / "_a$")])
        main([*LINE, "--steps", "5", "--batch-size", "3", "--stop-after", "3", "--out", str(folder / "b$")])
    return folder


@pytest.fixture(autouse=True)
def inside(runs, monkeypatch):
    monkeypatch.chdir(runs)


def test_only_the_settings_that_differ_stand_beside_the_results(capsys):
    main(["compare", "_a$", "b$"])
    out, err = capsys.readouterr()
    first, second = map(json.loads, out.splitlines())
    assert (first["settings"], second["settings"]) == ({"batch_size": 2}, {"batch_size": 3})
    assert first["test_bpb"] == json.loads(Path("_a$/summary.json").read_text())["test_bpb"]
    assert (second["status"], second["steps"], second["tokens"]) == ("unfinished", 3, 3 * 3 * 16)
    assert second["valid_bpb"] == read_metrics(Path("b$"))[-1]["valid_bpb"]
    assert ["batch_size", "2", "3"] in [row.split() for row in err.splitlines()]


@pytest.mark.parametrize("by", ["step", "tokens", "seconds"])
def test_the_chart_has_each_runs_curve(by, monkeypatch, tmp_path):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *args, **options: drawn.append(figure))
    main(["compare", "_a$", "b$", "--by", by, "--out", str(tmp_path / "chart.png")])
    assert [panel.get_title() for panel in drawn[0].axes] == ["loss", "valid_bpb"]
    for curve, name in zip(drawn[0].axes[0].lines, ("_a$", "b$"), strict=True):
        assert curve.get_xydata().tolist() == [[line[by], line["loss"]] for line in read_metrics(Path(name))]
    assert drawn[0].axes[0].get_xlim() == drawn[0].axes[1].get_xlim()
    assert list(map(drawn[0].axes[1].xaxis.get_major_formatter(), (0.5, 150_000, 2e9))) == ["0.5", "150k", "2B"]
    assert [text.get_text().strip() for text in drawn[0].legends[0].texts] == ["_a$: batch_size=2", "b$: batch_size=3"]


@pytest.mark.parametrize("name", ["chart.png", "chart.svg", "chart.pdf"])
def test_a_chart_replaces_only_an_earlier_chart(name, tmp_path):
    args = ["compare", "_a$", "b$", "--metrics", "loss", "--out", str(tmp_path / name)]
    main(args)
    first = (tmp_path / name).read_bytes()
    main([*args, "--by", "tokens"])
    assert (tmp_path / name).read_bytes() != first
    (tmp_path / name).write_text("mine")
    with pytest.raises(SystemExit, match="did not write it"):
        main(args)
    assert (tmp_path / name).read_text() == "mine"


def test_a_version_1_run_can_be_compared(tmp_path, capsys):
    old = shutil.copytree(ROOT / "tests/fixtures/run-v1", tmp_path / "old")
    main(["compare", str(old), "b$"])
    first = json.loads(capsys.readouterr().out.splitlines()[0])
    assert (first["tokens"], first["settings"]["dim"]) == (384, 16) and "keep" not in first["settings"]


def made_up(name, bpb, status="finished", **settings):
    return Run(name, {"seed": 0, "lr": 1, **settings}, {"status": status, "steps": 5, "valid_bpb": bpb}, [])


def rows(runs):
    return [re.split(r"  +", line) for line in table(runs).splitlines()]


def test_runs_that_differ_only_in_their_seed_share_a_column():
    runs = [
        made_up("a", 3.0),
        made_up("c", 2.5, lr=2),
        made_up("b", 3.2, seed=1),
        made_up("d", 9.0, "diverged", seed=2),
    ]
    found = rows(runs)
    assert found[0] == ["", "a, b", "c", "d"] and ["seed", "0, 1", "0", "2"] in found
    assert ["valid_bpb", "3.1 ± 0.14", "2.5", "9"] in found and ["steps", "5", "5", "5"] in found


def test_other_data_parts_two_runs_unless_the_seed_drew_the_split():
    for settings, header in ({}, ["", "a", "b"]), ({"valid_share": 0.1, "valid": None}, ["", "a, b"]):
        runs = [made_up(name, 3.0, seed=seed, data_hash=name, **settings) for seed, name in enumerate("ab")]
        assert rows(runs)[0] == header


def test_the_table_fits_100_columns_and_loses_no_run():
    runs = [made_up(f"runs/a-rather-long-name-{n}", n + 0.5, lr=n, path="own code; " * 20 + str(n)) for n in range(9)]
    text = table(runs)
    assert max(map(len, text.splitlines())) <= 100
    assert all(run.name in text and f" {run.results['valid_bpb']}" in text for run in runs)


def test_a_repeated_seed_does_not_narrow_the_spread():
    assert rows([made_up("a", 3.0), made_up("b", 3.2, seed=1), made_up("again", 3.0)])[0] == ["", "a, b", "again"]
