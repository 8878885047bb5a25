"""The report of ten_minutes.py: times, scores, samples and curves, from the records that its stages leave."""

import importlib.util
import json
import re
import statistics
import textwrap
from pathlib import Path

from palm_flash.tasks.shared.accuracy import wilson_interval

TUNED = ("sft", "grpo", "more-sft", "chat")
SCORED = ("pretrain", "grpo", "chat")  # on the corpus and the benchmarks


def eval_record(model: Path, file: str) -> Path:
    return model / ("eval-" + re.sub(r"\W+", "-", file)[-100:] + ".json")


def read(path: Path) -> dict:
    return json.loads(path.read_text())


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def report(out: Path, kinds: tuple[str, ...], evals: list[str]) -> str:
    task, device = read(out / "task/stage.json"), read(out / "pretrain/summary.json")["versions"]["device"]
    records = {name: read(out / name / "stage.json") for name in ("tokenizer", "pretrain", *TUNED)}
    runs = {name: record["lines"][0] for name, record in records.items()}
    base, tests = runs["pretrain"], read_lines(out / "task/test.jsonl")
    answers = {(name, way): read(out / name / f"{way}.json") for way in ("greedy", "sampled") for name in TUNED}
    scores = {(name, file): read(eval_record(out / name, file)) for file in evals for name in SCORED}
    samples, corpus = ({name: read(out / name / file) for name in SCORED} for file in ("samples.json", "corpus.json"))

    seconds = {name: record["seconds"] for name, record in ({"task": task} | records).items()}
    seconds["chat"] += read(out / "grpo/own.json")["seconds"]
    groups = answers, scores, samples, corpus
    seconds["evaluation"] = sum(record["seconds"] for group in groups for record in group.values())
    times = [["Stage", "Seconds", "Of those, training", "Steps", "Tokens"]]
    for name, took in (seconds | {"all": sum(seconds.values())}).items():
        figures = (took, *(runs.get(name, {}).get(key) for key in ("train_seconds", "steps", "tokens")))
        times.append([name, *("" if figure is None else f"{figure:,.0f}" for figure in figures)])

    given = {kind: [test["answer"] for test in tests if test["kind"] == kind] for kind in kinds}
    guess = {kind: statistics.mode(texts) for kind, texts in given.items()}
    hits = {("each kind's commonest answer", ""): [test["answer"] == guess[test["kind"]] for test in tests]}
    hits |= {key: [line["reward"] for line in record["lines"]] for key, record in answers.items()}
    accuracy = [["Model", "Decoding", "Accuracy (95% interval)", *(f"{kind} ({len(given[kind])})" for kind in given)]]
    for (name, way), right in hits.items():
        shares = (statistics.fmean(hit for hit, test in zip(right, tests) if test["kind"] == kind) for kind in given)
        accuracy.append([name, way, with_interval(statistics.fmean(right), len(right)), *map("{:.1%}".format, shares)])

    language = [["Model", "Validation bits per byte"]]
    language += [[name, f"{record['lines'][0]['bpb']:.3f}"] for name, record in corpus.items()]
    benchmarks = [["Benchmark", "Model", "Accuracy (95% interval)", "Chance"]]
    for (name, _), record in scores.items():
        (line,) = record["lines"]
        score = with_interval(line["accuracy"], line["records"]) if "accuracy" in line else f"{line['bpb']:.3f} bpb"
        benchmarks.append([line["data"], name, score, f"{line['chance']:.1%}" if "chance" in line else ""])

    replies = [["Problem", "Answer", *TUNED]]
    for place, test in enumerate(tests[:10]):
        written = (answers[name, "greedy"]["lines"][place]["completion"] for name in TUNED)
        replies.append([test["messages"][0]["content"], test["answer"], *written])

    parts = [
        f"# From {escaped(task['name'])} to a chat model",
        f"{base['parameters']:,} parameters and a vocabulary of {runs['tokenizer']['vocab_size']:,}, from "
        f"{task['used']:,} of the corpus's {task['bytes']:,} bytes, on {device}.",
        "## Times",
        table(times),
        "The rest of a stage is loading, compiling, validating and saving. One that was resumed counts its last start.",
        "## Scores",
        f"The base model takes {base['valid_bpb']:.3f} bits per byte on the validation split, and "
        f"{base['test_bpb']:.3f} on the test split. It made {base['passes']:.1f} passes over the training split.",
        f"The task is synthetic, and no stage trained on its {len(tests):,} test problems. `grpo` and `more-sft` "
        "each go on from `sft` for the same seconds, on the same problems. Sampling is at temperature 1.",
        table(accuracy),
        "`chat` goes on from `grpo`, on the answers that this model got right, mixed with text from the corpus. "
        "This is how well each model still predicts the corpus:",
        table(language),
        *([table(benchmarks), "A record with no context, as in BLiMP, is scored after a full stop."] if evals else []),
        "## Samples",
        "They are not cherry-picked. These are the first ten test problems, decoded greedily:",
        table(replies),
    ]
    for name, record in samples.items():
        rows = [[line["prompt"], line["completion"]] for line in record["lines"]]
        parts += [f"`{name}`, at temperature 0.8:", table([["Prompt", "Completion"], *rows])]
    if importlib.util.find_spec("matplotlib"):
        draw_curves(out, {name: statistics.fmean(hits[name, "greedy"]) for name in TUNED})
        parts += ["## Curves", "![Curves](curves.png)", "Each stage's folder has a `curves.png` of all its figures."]
    commands = "\n".join(f"palm-flash {record['command']}" for record in records.values())
    return "\n\n".join([*parts, "## Commands", textwrap.indent(commands, "    ")]) + "\n"


def draw_curves(out: Path, accuracy: dict[str, float]) -> None:
    from matplotlib.figure import Figure

    panels = Figure(figsize=(12, 2.8), layout="constrained").subplots(1, 4)
    curves = [
        ("pretrain", "loss", "Pretraining: loss"),
        ("pretrain", "valid_bpb", "Validation bits per byte"),
        ("grpo", "reward", "GRPO: share of samples right"),
    ]
    for panel, (stage, name, title) in zip(panels, curves):
        points = [(line["seconds"], line[name]) for line in read_lines(out / stage / "metrics.jsonl") if name in line]
        panel.plot(*zip(*points), marker="o" if len(points) < 10 else "", linewidth=1.2)
        panel.set(title=title, xlabel="training seconds")
    bars = panels[3].bar(list(accuracy), list(accuracy.values()), color=["tab:gray", "tab:blue"] * 2)
    panels[3].bar_label(bars, fmt="{:.0%}")
    panels[3].set(title="Test problems right, greedy", ylim=(0, 1.12))
    panels[0].figure.savefig(out / "curves.png", dpi=90)


def with_interval(share: float, count: int) -> str:
    return "{:.1%} ({:.1%} to {:.1%})".format(share, *wilson_interval(share, count))


def table(rows: list[list[str]]) -> str:
    head, *body = ("| " + " | ".join(map(escaped, row)) + " |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def escaped(text: str) -> str:
    """On one line, and with nothing that Markdown would take for markup."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))
