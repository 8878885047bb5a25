"""`palm-flash eval` beside lm-evaluation-harness, on the same local files, in total and question by question.

    python benchmarks/lm_eval_agreement.py runs/novels blimp.jsonl piqa.jsonl lambada.jsonl
    python benchmarks/lm_eval_agreement.py HuggingFaceTB/SmolLM2-135M piqa.jsonl.gz arc_easy.jsonl.gz --limit 150

The harness loads public weights by itself, and is given an export of any other model.
"""

import argparse
import contextlib
import io
import json
import tempfile
from itertools import islice
from pathlib import Path
from unittest import mock

import fsspec
import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from palm_flash.checkpoint.foreign import is_foreign
from palm_flash.checkpoint.hub import locate
from palm_flash.cli import evaluate
from palm_flash.cli import main as palm_flash

CHOICE = {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
TASKS = {
    "choice": CHOICE | {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "pair": CHOICE | {"doc_to_text": "", "doc_to_choice": "{{[sentence_good, sentence_bad]}}", "doc_to_target": 0},
    "context_choice": {  # as in the harness's WinoGrande: if the text is a number, the choices are contexts
        "output_type": "multiple_choice",
        "doc_to_text": "gold",
        "doc_to_choice": "context_options",
        "doc_to_target": "continuation",
        "metric_list": [{"metric": "acc"}],
    },
    "last_word": {
        "output_type": "loglikelihood",
        "doc_to_text": "context",
        "doc_to_target": "{{' ' + continuation}}",
        "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
    },
}
NAMES = {"accuracy": "acc", "accuracy_norm": "acc_norm", "perplexity": "perplexity"}


def ours(*args):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        palm_flash(list(args))
    return printed.getvalue()


def by_question(questions, answers, samples):
    """How many questions the two judge differently, and the largest gap in a right answer's log-probability."""
    differing, gap = 0, 0.0
    for question, answer, sample in zip(questions, answers, sorted(samples, key=lambda s: s["doc_id"]), strict=True):
        differing += answer.plain != sample["acc"] or answer.normalised != sample.get("acc_norm", answer.normalised)
        gap = max(gap, abs(answer.logprob - sample["filtered_resps"][question.gold][0]))
    return {"differing": int(differing), "logprob_gap": gap}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", nargs="+", help="JSON lines")
    parser.add_argument("--seq-len", type=int, default=128, help="the harness refuses an answer that is longer")
    parser.add_argument("--limit", type=int, help="take only the first so many questions of each file")
    args = parser.parse_args()
    flags = ["--batch-size", "16", "--seq-len", str(args.seq_len)]
    with tempfile.TemporaryDirectory() as folder:
        if not is_foreign(weights := locate(args.model)):
            ours("export", "--model", args.model, "--out", weights := str(Path(folder, "export")))
        peer = HFLM(str(weights), device="cpu", dtype="float32", batch_size=16, max_length=args.seq_len)
        manager = TaskManager(include_defaults=False)
        for source in args.files:
            file = Path(folder, Path(source).name.partition(".")[0] + ".jsonl")
            with fsspec.open(source, compression="infer") as lines:
                file.write_bytes(b"".join(islice(lines, args.limit)))
            with mock.patch.object(evaluate, "summary", wraps=evaluate.summary) as summary:
                result = json.loads(ours("eval", "--model", args.model, "--data", str(file), *flags))
            data = {"data_files": {"test": str(file)}, "cache_dir": folder}
            task = {"task": "local", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
            tasks = [task | TASKS[result["task"]]]
            theirs = lm_eval.simple_evaluate(peer, tasks=tasks, task_manager=manager, bootstrap_iters=0)
            totals = theirs["results"]["local"]
            pairs = {name: [result[name], totals[f"{NAMES[name]},none"]] for name in NAMES if name in result}
            pairs |= by_question(*summary.call_args.args[:2], theirs["samples"]["local"])
            print(json.dumps({"data": file.name, "records": result["records"], **pairs}), flush=True)


if __name__ == "__main__":
    main()
