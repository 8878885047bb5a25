"""From raw text to a model that you can talk to: a tokenizer, pretraining, SFT, GRPO, a last SFT, and a report.

    python examples/ten_minutes.py --data novels.txt.bz2 --out runs/ten                 # on a GPU
    python examples/ten_minutes.py --data novels.txt.bz2 --out runs/tiny --size tiny    # on a CPU

Every stage is a palm-flash command, printed as it starts. They share this process, so that kernels compile once.
Started again, the script skips the stages that have finished and resumes the one that has not.
The task is synthetic: this file draws the problems and works out their answers.
"""

import argparse
import contextlib
import io
import json
import random
import shlex
import shutil
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

from ten_minutes_report import SCORED, TUNED, eval_record, read, read_lines, report

from palm_flash.cli import main as palm_flash
from palm_flash.cli.flags import plain_errors
from palm_flash.data.corpus import load_corpus
from palm_flash.data.corpus.documents import Reading
from palm_flash.data.files import find_files
from palm_flash.data.tokenizer import ByteTokenizer


@dataclass(frozen=True)
class Size:
    excerpt: int | None  # bytes to use from the start of the corpus, or all
    vocabulary: int
    kinds: tuple[str, ...]  # of problem
    problems: int  # to train on
    tests: int
    longest: int  # a word or a list has from 2 to this many letters or digits
    sft_steps: int
    text_bytes: int  # in each stretch of the corpus that the last stage trains on
    pretrain: str  # other flags of each command
    sft: str
    grpo: str
    chat: str


SIZES = {
    "full": Size(
        excerpt=None, vocabulary=16_384, kinds=("largest", "spell", "sort", "add"),
        problems=50_000, tests=2000, longest=10, sft_steps=90, text_bytes=1000,
        pretrain="--preset books --depth 12 --batch-size 32 --weight-decay 0.4 --seconds {seconds}",
        sft="--batch-size 128 --lr 3e-4",
        grpo="--batch-size 256 --minibatches 2 --optimizer muon --muon-lr 3e-4 --lr 5e-5 --warmup-steps 9 --seconds 45",
        chat="--batch-size 128 --lr 3e-4 --steps 400",
    ),
    "tiny": Size(  # this model is too small to sort or add
        excerpt=1_000_000, vocabulary=512, kinds=("largest", "spell"),
        problems=5000, tests=500, longest=7, sft_steps=200, text_bytes=150,
        pretrain="--preset cpu --steps 200",
        sft="--batch-size 24 --lr 3e-3 --optimizer muon",
        grpo="--batch-size 32 --minibatches 2 --lr 5e-4 --optimizer muon --muon-lr 0.002 --steps 120",
        chat="--batch-size 24 --lr 3e-3 --optimizer muon --steps 200",
    ),
}  # fmt: skip


def stages(out: Path, size: Size, corpus: str, evals: list[str]) -> None:
    at = shlex.quote(str(out))

    # A vocabulary, and a base model that continues text.
    if not (out / "tokenizer/stage.json").exists():
        shutil.rmtree(out / "tokenizer", ignore_errors=True)  # the command never replaces what a killed one left
    run(out / "tokenizer/stage.json", f"tokenizer {corpus} --vocab-size {size.vocabulary} --out {at}/tokenizer")
    seconds = min(read(out / "task/stage.json")["used"] // 400_000 + 1, 200)  # a short text would be learned by heart
    train(out / "pretrain", f"pretrain {corpus} --tokenizer {at}/tokenizer {size.pretrain.format(seconds=seconds)}")

    # A short SFT teaches it to chat, and to get some problems right: GRPO learns only from answers that it samples.
    worked = f"--data {at}/task/sft.jsonl --valid {at}/task/valid.jsonl {size.sft}"
    train(out / "sft", f"sft --model {at}/pretrain {worked} --steps {size.sft_steps}")

    # GRPO is told only whether each of its own answers is right.
    checked = f"--reward {Path(__file__).stem}:correct --max-new-tokens {2 * size.longest + 2}"
    prompts = f"--prompts {at}/task/train.jsonl --valid {at}/task/valid.jsonl"
    updates = f"{size.grpo} --epochs 1 --kl-weight 0.01 --decay-share 0.5 --eval-samples {size.tests}"
    train(out / "grpo", f"grpo --model {at}/sft {prompts} {checked} {updates}")

    # For comparison, the same start and the same seconds with more SFT, which is shown the answers to those problems.
    seconds = read(out / "grpo/summary.json")["train_seconds"]
    train(out / "more-sft", f"sft --model {at}/sft {worked} --seconds {seconds:.3f}")

    # So narrow a task wears away the model's grammar. A last SFT restores it with text from the corpus, and keeps the
    # task alive with the answers that the GRPO model gets right by itself.
    own = f"generate --model {at}/grpo --prompts {at}/task/train.jsonl {checked} --batch-size 1000 --temperature 0"
    run(out / "grpo/own.json", own)
    save(out / "grpo/solved.jsonl", solved(out / "task", read(out / "grpo/own.json")["lines"]))
    mixed = f"--data {at}/grpo/solved.jsonl {at}/task/text.jsonl --mix 1 1 --valid {at}/task/valid.jsonl"
    train(out / "chat", f"sft --model {at}/grpo {mixed} {size.chat}")

    # The test problems, which no stage has seen; then the corpus and the benchmarks, and samples for the report.
    for name in TUNED:
        test = f"generate --model {at}/{name} --prompts {at}/task/test.jsonl {checked} --batch-size 250"
        run(out / name / "greedy.json", f"{test} --temperature 0")
        run(out / name / "sampled.json", f"{test} --seed 0")
    scoring = "--default-context . --batch-size 256"  # in the corpus, a sentence follows a full stop
    for name in SCORED:
        model, prompts = f"--model {at}/{name}", "openings" if name == "pretrain" else "talk"
        run(out / name / "corpus.json", f"eval {model} {corpus} --split valid")
        for file in evals:
            run(eval_record(out / name, file), f"eval {model} --data {shlex.quote(file)} {scoring}")
        writing = "--max-new-tokens 48 --temperature 0.8 --seed 0"
        run(out / name / "samples.json", f"generate {model} --prompts {at}/task/{prompts}.jsonl {writing}")


def train(folder: Path, command: str) -> None:
    run(folder / "stage.json", f"{command} --out {shlex.quote(str(folder))} --resume")


def run(record: Path, command: str) -> None:
    """Run a command unless `record` exists, and keep there its time and the JSON lines that it printed."""
    print(f"\n{'# done:' if record.exists() else '$'} palm-flash {command}", file=sys.stderr)
    if not record.exists():
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            palm_flash(shlex.split(command))
        lines = [json.loads(line) for line in printed.getvalue().splitlines()]
        save(record, [{"command": command, "seconds": time.perf_counter() - start, "lines": lines}])


def save(path: Path, rows: list[dict]) -> None:
    """As JSON lines, whole or not at all."""
    partial = path.with_suffix(".partial")
    partial.write_text("".join(json.dumps(row) + "\n" for row in rows))
    partial.replace(path)


# The task


def correct(completions: list[str], answer: list[str], **columns: list) -> list[float]:
    """The reward. `answer` is that column of the prompts file."""
    return [float(text.strip() == wanted) for text, wanted in zip(completions, answer)]


def draw_problem(kind: str, length: int, rng: random.Random) -> tuple[list[str], str, str]:
    """What the problem is made of, the question and the answer."""
    if kind == "spell":
        word = "".join(rng.choice(("bdfghklmnprstvw", "aeiou")[place % 2]) for place in range(length))
        return [word], f"Spell {word}.", " ".join(word)
    if kind == "add":
        terms = [str(rng.randrange(100)) for _ in range(2)]
        return terms, f"What is {' + '.join(terms)}?", str(sum(map(int, terms)))
    digits = rng.choices("0123456789"[: rng.randint(2, 10)], k=length)  # else the largest is mostly 9
    if kind == "sort":
        return digits, f"Sort {' '.join(digits)}.", " ".join(sorted(digits))
    return digits, f"Largest of {' '.join(digits)}?", max(digits)


def draw_problems(size: Size, rng: random.Random) -> list[dict]:
    """No two are made of the same, even in another order. Lengths vary, so that some are within a model's reach."""
    problems: dict[tuple[str, ...], dict] = {}
    while len(problems) < size.problems + 2 * size.tests:
        kind = rng.choice(size.kinds)
        parts, question, answer = draw_problem(kind, rng.randint(2, size.longest), rng)
        problems.setdefault(tuple(sorted(parts)), chat(question, answer) | {"answer": answer, "kind": kind})
    return rng.sample(list(problems.values()), len(problems))  # the short ones are all drawn early


def draw_passages(text: memoryview, count: int, rng: random.Random) -> list[tuple[str, str]]:
    """A few words of the corpus, and the words that follow them."""
    starts = (rng.randrange(max(len(text) - 600, 1)) for _ in range(count))
    wrapped = (textwrap.wrap(bytes(text[start : start + 600]).decode(errors="ignore"), 40) for start in starts)
    return [(lines[1], " ".join(lines[2:4])) for lines in wrapped if len(lines) > 3]


def draw_texts(text: memoryview, count: int, length: int, rng: random.Random) -> list[dict]:
    """Stretches of about `length` bytes of the corpus, less the word that is cut at each end."""
    starts = (rng.randrange(max(len(text) - length, 1)) for _ in range(count))
    stretches = (bytes(text[start : start + length]).decode(errors="ignore") for start in starts)
    return [{"text": stretch.split(" ", 1)[-1].rsplit(" ", 1)[0]} for stretch in stretches]


def chat(*turns: str) -> dict:
    return {"messages": [{"role": role, "content": text} for role, text in zip(("user", "assistant"), turns)]}


def conversations(exchanges: list[dict], rng: random.Random) -> list[dict]:
    """Chats of one to three exchanges each: a model that has only seen first turns cannot answer a second."""
    left, chats = rng.sample(exchanges, len(exchanges)), []
    while left:
        taken = [left.pop() for _ in range(min(rng.choice((1, 1, 2, 3)), len(left)))]
        chats.append({"messages": [message for exchange in taken for message in exchange["messages"]]})
    return chats


def solved(task: Path, replies: list[dict]) -> list[dict]:
    """The chats of sft.jsonl, less every problem that a model got wrong. `replies` are its own, to train.jsonl."""
    problems = zip(read_lines(task / "train.jsonl"), replies, strict=True)
    missed = {problem["messages"][0]["content"] for problem, reply in problems if not reply["reward"]}
    chats = []
    for row in read_lines(task / "sft.jsonl"):
        exchanges = zip(row["messages"][::2], row["messages"][1::2])
        if kept := [message for exchange in exchanges if exchange[0]["content"] not in missed for message in exchange]:
            chats.append({"messages": kept})
    return chats


def prepare(args: argparse.Namespace, size: Size) -> str:
    """Write the task's files, and return the flags that name the corpus."""
    start, task, rng = time.perf_counter(), args.out / "task", random.Random(0)
    if not (task / "made.json").exists() and args.out.exists() and any(args.out.iterdir()):
        raise FileExistsError(f"{args.out} holds other files; choose a new or empty --out")
    if args.evals:
        find_files(args.evals)  # a mistyped name stops the script now, and not at its end
    corpus = load_corpus(args.data, ByteTokenizer(), Reading(separator=args.separator, text_column=args.text_column))
    made = {"size": args.size, "corpus": corpus.sha256}
    if (task / "made.json").exists() and read(task / "made.json") != made:
        raise ValueError(f"{args.out} was begun with another corpus or --size; give the same, or choose another --out")
    task.mkdir(parents=True, exist_ok=True)
    save(task / "made.json", [made])

    about = {"name": corpus.name, "bytes": corpus.whole.num_bytes}
    flags = ["--data", *args.data, "--text-column", args.text_column]
    flags += [f"--separator={args.separator}"] if args.separator else []
    if size.excerpt and corpus.whole.num_bytes > size.excerpt:
        documents = bytes(corpus.whole.tokens[: size.excerpt]).split(b"\xff")  # the byte tokenizer's end token
        save(task / "excerpt.jsonl", [{"text": text.decode(errors="ignore")} for text in documents if text])
        corpus, flags = load_corpus(task / "excerpt.jsonl", ByteTokenizer()), ["--data", str(task / "excerpt.jsonl")]
        print(f"--size {args.size} uses only the first {size.excerpt:,} bytes of {about['name']}", file=sys.stderr)

    texts = draw_texts(corpus.train.tokens.data, size.problems // 2, size.text_bytes, random.Random(0))
    save(task / "text.jsonl", texts)
    if not (task / "stage.json").exists():
        problems = draw_problems(size, rng)
        test, valid, rest = problems[: size.tests], problems[size.tests : 2 * size.tests], problems[2 * size.tests :]
        # Passages keep the tuned model writing the corpus's language, which the problems alone would train away.
        passages = draw_passages(corpus.train.tokens.data, size.problems // 20, rng)
        talk = [chat(f"Go on: {opening}", text) for opening, text in passages]
        talk += [chat(word, "Hello! Ask me to spell a word.") for word in ("Hello", "Hi") * (size.problems // 100)]
        openings = [opening for opening, _ in draw_passages(corpus.valid.tokens.data, 3, rng)] or ["The"]
        files = {"test": test, "valid": valid, "train": rest, "sft": conversations(rest + talk, rng)}
        files["openings"] = [{"prompt": opening} for opening in openings]
        files["talk"] = [chat("Hello"), *(chat(f"Go on: {opening}") for opening in openings)]
        for name, rows in files.items():
            save(task / f"{name}.jsonl", rows)
        save(task / "stage.json", [about | {"used": corpus.whole.num_bytes, "seconds": time.perf_counter() - start}])
    return shlex.join(flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, nargs="+", help="the corpus, as palm-flash pretrain takes it")
    parser.add_argument("--out", required=True, type=Path, help="gets a folder for each stage, and report.md")
    parser.add_argument("--size", choices=SIZES, default="full", help="full is for a GPU, and tiny for a CPU")
    parser.add_argument("--separator", help="text that ends a document, such as '\\f'")
    parser.add_argument("--text-column", default="text", help="the field of JSON lines or Parquet to train on")
    parser.add_argument("--evals", nargs="+", default=[], help="benchmarks for palm-flash eval, such as BLiMP")
    args = parser.parse_args()
    out, size = args.out, SIZES[args.size]
    with plain_errors():
        corpus = prepare(args, size)
    stages(out, size, corpus, args.evals)
    (out / "report.md").write_text(report(out, size.kinds, args.evals), encoding="utf-8")
    print(f"Read {out / 'report.md'}, then try: palm-flash chat --model {shlex.quote(str(out / 'chat'))}")


if __name__ == "__main__":
    main()
