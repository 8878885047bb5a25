"""The manual's examples run in order, page by page, on stand-ins for their data and with their sizes cut down.

Commands stand in `bash` blocks, code in `python` blocks, and output in `text` blocks. A block whose first line begins
"# Needs a GPU" or "# Needs several GPUs" is checked and not run. A line that this file does not know fails.
"""

import argparse
import importlib.metadata
import io
import itertools
import json
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
import warnings
from contextlib import ExitStack, redirect_stdout
from functools import partialmethod
from pathlib import Path
from unittest import mock

import pytest
import stand_ins
from packaging.requirements import Requirement
from support import ROOT
from torch.distributed.run import get_args_parser as torchrun_parser

from palm_flash.cli import flags, main
from palm_flash.runs.monitor import Monitor

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_GPU = ("# Needs a GPU", "# Needs several GPUs")
PLACEHOLDERS = {"$NODE": "0", "FILE ...": "DATA/blimp-100.jsonl.gz"}
SMALLER_CODE = {
    "range(1, 401)": "range(1, 3)",
    "num_episodes=100": "num_episodes=1",
    "num_tokens=20000, dim=512, depth=12": "num_tokens=99, dim=32, depth=1",
}
SMALLER_FLAGS = {"--vocab-size": 300, "--dim": 32, "--depth": 1, "--seq-len": 64, "--short-len": 32, "--stride": 16}
SMALLER_FLAGS |= {"--stop-after": 1}
SHORT = "--steps 2 --eval-every 2 --batch-size 4"
ROLLOUTS = "--batch-size 8 --minibatches 1 --max-new-tokens 4 --eval-samples 8"
ADDED_FLAGS = {  # these come last, so they win. A script runs only if it is named here
    **dict.fromkeys(("sft", "reward", "dpo"), SHORT),
    **dict.fromkeys(("ppo", "grpo"), f"{SHORT} {ROLLOUTS}"),
    "pretrain": f"{SHORT} --sample-tokens 0",
    "chat": "--max-new-tokens 8",
    "benchmarks/corpus.py": "",
    "benchmarks/lm_eval_agreement.py": "--limit 2",
    "benchmarks/sweep.py": f"--depths 1 --settings lr --factors 2 --seq-len 64 {SHORT}",
    "examples/accelerate_loop.py": "--steps 2",
}
RUN_ELSEWHERE = {  # the start of a command whose flags are checked here: the file that runs it, and the words that do
    "benchmarks/compile_kernels.py": (".ci/run", "python benchmarks/compile_kernels.py"),
    "examples/accelerate_loop.py --zero3": ("tests/test_accelerate.py", "def test_it_trains_under_zero3("),
    "examples/film_reviews.py": ("tests/test_film_reviews.py", 'load("film_reviews")'),
    "examples/film_reviews_convert.py": ("tests/test_film_reviews.py", 'load("film_reviews_convert")'),
    "examples/film_reviews_judge.py": ("tests/test_film_reviews.py", 'load("film_reviews_judge")'),
    "examples/ten_minutes.py": ("tests/test_ten_minutes.py", "def test_every_stage_runs_once_and_is_reported("),
}


def blocks(text):
    return re.findall(r"^```(\w*)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def commands(code):
    """The words of each command in a bash block, without its variables and redirections."""
    for line in code.replace("\\\n", "").splitlines():
        lexer = shlex.shlex(line.removeprefix("$ "), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for is_joint, words in itertools.groupby(lexer, lambda word: word in ("&&", "||", "|", "&", ";")):
            if not is_joint:
                words = itertools.dropwhile(lambda word: re.match(r"[A-Z_]+=", word), words)
                yield list(itertools.takewhile(lambda word: word not in ("<", ">"), words))


def without_launcher(words):
    """The program that `python` or `torchrun` starts, with its arguments."""
    if words[0] == "torchrun":
        launch = torchrun_parser().parse_args(words[1:])
        words = [launch.training_script, *launch.training_script_args]
    elif words[0] == "python":
        words = words[2:] if words[1] == "-m" else words[1:]
    return {"train.py": ["palm-flash", "pretrain"], "palm_flash": ["palm-flash"]}.get(words[0], words[:1]) + words[1:]


def cut_down(name, args):
    """The arguments of a command or script, with a tiny size and length."""
    if "--resume" in args:
        return args
    args = [str(SMALLER_FLAGS.get(flag, word)) for flag, word in zip(["", *args], args)]
    for length in {"--epochs", "--seconds", "--tokens"} & set(args):  # SHORT gives the length
        del args[args.index(length) : args.index(length) + 2]
    is_new_model = name == "pretrain" and "--model" not in args
    return args + ADDED_FLAGS.get(name, "").split() + ["--preset", "tiny"] * is_new_model


def run_script(script, args):
    for library in re.findall(r"^(?:import|from) (accelerate|triton)\b", (ROOT / script).read_text(), re.MULTILINE):
        pytest.importorskip(library)
    sys.path.insert(0, str((ROOT / script).parent))
    with mock.patch.object(sys, "argv", [script, *args]), mock.patch.dict(os.environ):
        runpy.run_path(str(ROOT / script), run_name="__main__")
    if state := sys.modules.get("accelerate.state"):  # it holds one precision for the whole process
        state.AcceleratorState._reset_state(reset_partial_state=True)


class Parsed(BaseException):
    pass


def stopping_after(owner, name):
    def stop(*args, **options):
        parse(*args, **options)
        raise Parsed

    parse = getattr(owner, name)
    return mock.patch.object(owner, name, stop)


def check_flags(program, args):
    """Start one of our commands or scripts as the page wrote it, and stop once it has read its flags."""
    with mock.patch("palm_flash.cli.pretrain.continuing", lambda config, source: config), pytest.raises(Parsed):
        if program == "palm-flash":
            with stopping_after(flags, "from_args"):
                main(args)
        else:
            with stopping_after(argparse.ArgumentParser, "parse_args"), stopping_after(flags, "from_args"):
                run_script(program, args)


def check_pip(args):
    """It installs this project with extras that exist, or a package that the project is tested with."""
    parser = argparse.ArgumentParser("pip install")
    parser.add_argument("-e", "--no-deps", action="store_true")
    parser.add_argument("--target")
    parser.add_argument("packages", nargs="+")
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path(str(ROOT / "setup.py"))
    extras = setup.call_args.kwargs["extras_require"]
    assert args[0] == "install"
    for package in parser.parse_args(args[1:]).packages:
        wanted = Requirement(re.sub(r"^\.(?=\[|$)|^git\+.*/palm-flash\.git$", "palm-flash", package))
        if wanted.name == "palm-flash":
            assert wanted.extras <= set(extras)
        else:
            assert wanted.name in {"triton", *(Requirement(name).name for name in extras["dev"])}
            for extra in wanted.extras:
                assert extra in importlib.metadata.metadata(wanted.name).get_all("Provides-Extra")


class Reader:
    """Follows one page in the current folder."""

    def __init__(self, earlier_runs, stack):
        self.earlier_runs, self.stack = earlier_runs, stack
        self.scope, self.typed, self.port = {}, "Hello", None

    def follow(self, language, code):
        needs_gpu = code.startswith(NEEDS_GPU)
        for written, meant in (PLACEHOLDERS | SMALLER_CODE).items():
            code = code.replace(written, meant)
        if language == "bash":
            for words in commands(code):
                self.command(*without_launcher(words), needs_gpu=needs_gpu)
        elif language == "python":
            program = compile(code, "example", "exec")
            if module := re.match(r"# (\w+)\.py\n", code):  # a file for the reader to save
                Path(f"{module[1]}.py").write_text(code)
                sys.modules.pop(module[1], None)
            if not needs_gpu:
                stand_ins.supply_runs(code, self.earlier_runs)
                exec(program, self.scope)
        elif language == "yaml":  # a task for lm-eval
            Path("tasks").mkdir()
            Path("tasks/held_out.yaml").write_text(code)

    def command(self, program, *args, needs_gpu):
        args, line = list(args), shlex.join([program, *args])
        elsewhere = [place for start, place in RUN_ELSEWHERE.items() if f"{line} ".startswith(f"{start} ")]
        if program == "pip":
            check_pip(args)
        elif program == "pytest":
            paths = [word for flag, word in zip(["", *args], args) if word[0] != "-" and flag not in ("-n", "-m", "-k")]
            assert all((ROOT / path).exists() for path in paths)
        elif needs_gpu or elsewhere:
            check_flags(program, args)
            assert all(words in (ROOT / file).read_text() for file, words in elsewhere)
        else:
            stand_ins.supply_runs(line, self.earlier_runs)
            self.run(program, args)

    def run(self, program, args):
        if program == "echo":
            self.typed = " ".join(args)
        elif program == "palm-flash":
            check_flags(program, args)
            with mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{self.typed}\n".encode()))):
                main(cut_down(args[0], args))
        elif "lm_eval" in program:
            self.run_lm_eval(program, args)
        elif program in ADDED_FLAGS and program.endswith(".py"):
            run_script(program, cut_down(program, args))
        elif program in ("llama-cli", "llama-server", "curl"):
            self.run_llama_cpp(program, args)
        else:
            pytest.fail(f"this test does not know how to run {program}")

    def run_lm_eval(self, program, args):
        manager = pytest.importorskip("lm_eval.tasks").TaskManager
        own_tasks = partialmethod(manager.__init__, include_defaults=False)  # it ships thousands, slow to list
        with (
            mock.patch.object(manager, "__init__", own_tasks),
            mock.patch.multiple("datasets.config", HF_HUB_OFFLINE=True, HF_DATASETS_CACHE=Path("datasets")),
            mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
            mock.patch("lm_eval.evaluator.add_env_info"),  # it starts pip
            redirect_stdout(io.StringIO()) as printed,
        ):
            if program == "lm_eval":
                with mock.patch.object(sys, "argv", [program, *args, "--limit", "1"]), mock.patch.dict(os.environ):
                    runpy.run_module(program, run_name="__main__")
            else:
                run_script(program, cut_down(program, args))
        assert re.search(r'bits_per_byte *\||"differing": 0', printed.getvalue())

    def run_llama_cpp(self, program, args):
        """The server gets a free port on loopback in place of the page's."""
        if not (server := shutil.which("llama-server")) or not shutil.which("curl"):
            warnings.warn(f"{program} was not run: it needs llama.cpp and curl", stacklevel=1)
            return
        short = [Path(server).resolve().with_name(program), *args, "--threads", "1", "--temp", "0", "--n-predict", "2"]
        if program == "llama-cli":
            subprocess.run(short, stdin=subprocess.DEVNULL, check=True, timeout=60)
        elif program == "llama-server":
            with socket.create_server(("127.0.0.1", 0)) as free:
                self.port = str(free.getsockname()[1])
            short[short.index("8080")] = self.port
            self.stack.callback(self.stack.enter_context(subprocess.Popen(short)).kill)
        else:
            args = [word.replace("127.0.0.1:8080", f"127.0.0.1:{self.port}") for word in args]
            reply = subprocess.run(["curl", "--noproxy", "*", *args, "-o", "reply.json"], timeout=60)
            assert reply.returncode == 0 and json.loads(Path("reply.json").read_text())["choices"]


@pytest.fixture(scope="module")
def earlier_runs(tmp_path_factory):
    with mock.patch.object(Monitor, "draw_curves"):
        stand_ins.train_earlier_runs(folder := tmp_path_factory.mktemp("earlier"))
    return folder


@pytest.fixture
def reader(earlier_runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for owner, name in ((socket.socket, "connect"), (socket, "getaddrinfo")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("an example touched the network"))
    monkeypatch.setattr(Monitor, "draw_curves", lambda self: None)
    (prose := tmp_path / "enwik8.txt").write_text(stand_ins.PROSE)
    monkeypatch.setattr("palm_flash.data.corpus.enwik8.fetch", lambda: prose)
    monkeypatch.setattr("palm_flash.data.corpus.builtin_file", lambda: ROOT / "LICENSE")
    with ExitStack() as stack:
        yield Reader(earlier_runs, stack)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_examples_run(page, reader):
    examples = blocks(page.read_text())
    stand_ins.write_readers_files("".join(code for _, code in examples))
    for language, code in examples:
        reader.follow(language, code)


@pytest.mark.parametrize(
    "code",
    [
        "wget corpus.txt",
        "python examples/absent.py",
        'pip install ".[absent]"',
        "python -m pytest -n 2 tests/absent",
        "python examples/ten_minutes.py --data a --out b --absent",
        "# Needs a GPU\npython benchmarks/absent.py",
        "# Needs several GPUs\ntorchrun --nproc-per-node 2 train.py --absent",
    ],
)
def test_a_wrong_or_unknown_line_fails(code, reader):
    with pytest.raises((pytest.fail.Exception, AssertionError, SystemExit, FileNotFoundError)):
        reader.follow("bash", code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_example_stands_in_a_block_that_is_not_run(page):
    programs = r"palm-flash|python|torchrun|pip|pytest|conda|echo|curl|lm_eval|llama-\w+|import|from \S+ import"
    text = page.read_text()
    assert len(re.findall(r"```|~~~", text)) == 2 * len(blocks(text))
    for language, code in blocks(text):
        assert language in ("bash", "python", "text", "json", "toml", "yaml")
        if language not in ("bash", "python"):
            assert not re.search(rf"^ *(\$ |([A-Z_]+=\S+ )*({programs}) )", code, re.MULTILINE)


def test_the_example_loop_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["training_loop.py", str(ROOT / "docs/model.md"), "20"])
    runpy.run_path(str(ROOT / "examples/training_loop.py"))
    result, sample = capsys.readouterr().out.splitlines()
    assert float(result.split()[2]) < 6 and len(sample) > 40  # a new model takes 8 bits a byte


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_script_names_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    scripts = re.findall(r"\b(?:examples|benchmarks)/\w+\.py", page.read_text())
    assert [script for script in scripts if not (ROOT / script).exists()] == []


def anchors(page):
    """As GitHub names them: a heading in lower case, without its punctuation, and with hyphens for spaces."""
    prose = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_lead_to_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text())
    assert [(file, name) for file, name in links if name not in anchors(page.parent / file if file else page)] == []
