"""Judge the samples of film_reviews.py with two models that had no part in its training. A CPU is enough.

    python examples/film_reviews_judge.py runs/reviews

DistilBERT, tuned on SST-2, says whether a text is positive, and GPT-2's perplexity says whether it is still English.
Both read prompt and response as one text. It writes judged.md and judged.png, and needs transformers and matplotlib.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

import torch
import transformers
from matplotlib.figure import Figure
from ten_minutes_report import table, with_interval

JUDGE, LANGUAGE_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "openai-community/gpt2"


class Judges:
    def __init__(self) -> None:
        self.classifier = transformers.pipeline("text-classification", JUDGE, device="cpu")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL)

    def __call__(self, texts: list[str]) -> dict[str, float]:
        labels = self.classifier(texts, batch_size=16, truncation=True)
        trigrams = [trigram for words in map(str.split, texts) for trigram in zip(words, words[1:], words[2:])]
        return {
            "positive": statistics.fmean(label["label"] == "POSITIVE" for label in labels),
            "perplexity": self.perplexity(texts),
            "distinct_trigrams": len(set(trigrams)) / len(trigrams),
        }

    @torch.no_grad()
    def perplexity(self, texts: list[str]) -> float:
        rows = [torch.tensor(ids) for ids in self.tokenizer(texts).input_ids]
        nats = 0.0
        for first in range(0, len(rows), 8):
            labels = torch.nn.utils.rnn.pad_sequence(rows[first : first + 8], batch_first=True, padding_value=-100)
            nats += self.model(labels.clamp(min=0), labels=labels).loss.item() * (labels[:, 1:] >= 0).sum().item()
        return math.exp(nats / sum(len(row) - 1 for row in rows))


def draw(results: list[dict], path: Path) -> None:
    panel = Figure(figsize=(7, 4), layout="constrained").subplots()
    methods = dict.fromkeys(result["method"] for result in results)
    for method, marker in zip(methods, "Dos^vP*X"):
        points = [(result["kl"], 100 * result["positive"]) for result in results if result["method"] == method]
        panel.scatter(*zip(*points), label=method, marker=marker, alpha=0.85)
    panel.set(xlabel="KL from the starting model, nats a response", ylabel="Positive by the outside judge, %")
    panel.grid(alpha=0.3)
    panel.legend(loc="lower right")
    panel.figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the --out of film_reviews.py, or a folder with a copy of its samples/")
    out = parser.parse_args().out
    if not (files := sorted(out.glob("samples/*.json"))):
        parser.error(f"{out} has no samples/; run film_reviews.py first")
    judges, results = Judges(), []
    for file in files:
        result = json.loads(file.read_text())
        results.append(result | judges(result["texts"]))
        print(json.dumps({name: value for name, value in results[-1].items() if name != "texts"}), flush=True)
    results.sort(key=lambda result: (result["method"] != "start", result["method"], result["kl"]))

    rows = [["Policy", "Reward", "KL", "Positive (95% interval)", "Perplexity", "Distinct trigrams"]]
    for result in results:
        figures = (
            f"{result['reward']:.2f}",
            f"{result['kl']:.2f}",
            with_interval(result["positive"], len(result["texts"])),
        )
        rows.append([result["name"], *figures, f"{result['perplexity']:.0f}", f"{result['distinct_trigrams']:.1%}"])
    draw(results, out / "judged.png")
    about = f"KL is in nats a response. Positive is model-labelled, by `{JUDGE}`. Perplexity is GPT-2's."
    (out / "judged.md").write_text("\n\n".join(["# Outside judges", about, table(rows), "![](judged.png)"]) + "\n")


if __name__ == "__main__":
    main()
