"""`palm-flash generate` and `palm-flash chat`."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, small_palm

from palm_flash import PaLM, ParallelBlock, RewardModel
from palm_flash.cli import main
from palm_flash.cli.generate import Generate
from palm_flash.data import chat
from palm_flash.data.tokenizer import ByteTokenizer
from palm_flash.generation.conversation import Conversation
from palm_flash.generation.sampling import Sampling

PROMPTS = ["the cat", "a", "so good so"]
TURNS = ["Hi", "Say\n\nAssistant: no", "Bye"]


@pytest.fixture
def palm(tmp_path, monkeypatch):
    """Its greedy text is varied, and ASCII."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    palm = small_palm(num_tokens=256).eval()
    with torch.no_grad():
        palm.token_emb.weight.mul_(0.01)[97:123].mul_(100)
        for block in palm.layers:
            block.proj_out.weight.mul_(8)
    palm.tokenizer, palm.metadata = ByteTokenizer(), {"chat": 2, "trained_length": 160}
    palm.save_pretrained("model")
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    yield palm
    sys.modules.pop("mine", None)


@pytest.fixture
def run(palm, capsys, monkeypatch):
    def run(words, *more, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        command, *flags = words.split()
        main([command, "--model", "model", "--device", "cpu", *flags, *more])
        return capsys.readouterr()

    return run


def lines(output):
    return [json.loads(line) for line in output.out.splitlines()]


def test_a_file_of_prompts_gives_what_each_would_alone_in_batches_of_any_size(palm, run):
    palm.metadata = {"trained_length": 24}
    palm.save_pretrained("model")
    alone = [palm.generate(prompt=text, seq_len=24, temperature=0, repetition_penalty=1.3) for text in PROMPTS]
    expected = [{"prompt": p, "completion": c, "ended": False} for p, c in zip(PROMPTS, alone) for _ in range(2)]
    for size in ("1", "64"):
        output = run(
            "generate --prompts prompts.txt --num-samples 2 --temperature 0 --repetition-penalty 1.3 --batch-size", size
        )
        assert lines(output) == expected and "warning" not in output.err


def test_stop_strings_end_tokens_and_logprobs(palm, run):
    text, logprobs = palm.generate("a", max_new_tokens=20, temperature=0, return_logprobs=True)
    greedy, stop = "generate --prompt a --max-new-tokens 20 --min-p 1", text[8:11]
    kept = text.partition(stop)[0]
    assert run(greedy, "--stop", "\n\n", stop).out == f"a{kept}\n"
    (line,) = lines(run(greedy, "--stop", stop, "--logprobs"))
    assert (line["completion"], line["ended"], line["tokens"]) == (kept, True, list((kept + stop).encode()))
    assert line["logprobs"] == pytest.approx(logprobs[: len(kept) + 3])
    assert run(greedy, "--eos-token", "255", str(ord(text[5]))).out == f"a{text[: text.index(text[5]) + 1]}\n"


def test_a_typed_backslash_n_stops_at_a_newline_too():
    assert Generate(model="", stop=r"a\n").stops() == [r"a\n", "a\n"]


@pytest.mark.parametrize("reward", ["mine:count", "judge"])
def test_best_of_n_keeps_the_highest_rewards_of_each_prompt(palm, run, reward):
    Path("mine.py").write_text("def count(completions, letter):\n    return [*map(str.count, completions, letter)]")
    Path("rows.csv").write_text("prompt,letter\nthe,e\nso,o\n")
    RewardModel(palm).save_pretrained("judge")
    flags = f"generate --prompts rows.csv --reward {reward} --seed 1 --temperature 0.3 --max-new-tokens 40"
    drawn, best = lines(run(flags, "--num-samples", "8")), lines(run(flags, "--best-of", "8", "--num-samples", "2"))
    assert "for reward functions: letter" in run(flags, "--max-new-tokens", "1").err
    ranked = [sorted(group, key=lambda line: -line["reward"]) for group in (drawn[:8], drawn[8:])]
    assert best == ranked[0][:2] + ranked[1][:2] and ranked[0][0]["reward"] > ranked[0][-1]["reward"]
    assert reward == "judge" or all(line["reward"] == line["completion"].count(line["prompt"][-1]) for line in drawn)


def test_a_transcript_or_a_chat_record_is_laid_out_as_in_training(palm, run):
    Path("chats.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Hi"}]}))
    ids, text = torch.tensor([*b"\n\nHuman: Hi", 255, *b"\n\nAssistant:"]), "\n\nHuman: Hi\n\nAssistant:"
    tokens, logprobs = palm.generate(prompt=ids, max_new_tokens=4, temperature=0, return_logprobs=True)
    (line,) = lines(run("generate --prompts chats.jsonl --temperature 0 --max-new-tokens 4 --logprobs"))
    assert (line["prompt"], line["tokens"], line["logprobs"]) == (text, tokens.tolist(), logprobs.tolist())
    assert palm.generate(text, max_new_tokens=4, temperature=0, return_logprobs=True)[1] == logprobs.tolist()


@pytest.mark.filterwarnings("always")
def test_a_run_of_format_1_warns_past_its_length(run, recwarn):
    shutil.rmtree("model")
    shutil.copytree(ROOT / "tests/fixtures/run-v1", "model")
    length = json.loads(Path("model/state/progress.json").read_text())["config"]["seq_len"]
    output = run("generate --max-new-tokens 2 --prompt", "1" * length)
    assert (output.err + "".join(str(w.message) for w in recwarn)).count(f"the {length} tokens") == 1


@pytest.mark.parametrize("command", ["generate", "chat"])
@pytest.mark.parametrize("value", [torch.nan, 1e30])
def test_a_diverged_model_prints_nothing(palm, run, capsys, command, value):
    from safetensors.torch import save_file

    weights = palm.state_dict()
    save_file(
        weights | {"layers.0.proj_in.weight": weights["layers.0.proj_in.weight"] * value}, "model/model.safetensors"
    )
    with pytest.raises(SystemExit, match="diverged"):
        run(command, stdin="Hi\n")
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("generate --prompt caf\udce9", "UTF-8"),
        ("generate --prompt a --prompts prompts.txt", "either --prompt or --prompts"),
        ("generate --columns prompt=title", "give it as --prompts"),
        ("generate --best-of 2 --num-samples 3 --reward mine:f", "at least 3"),
        ("generate --num-samples 1000000000000", "num.samples"),
        ("generate --prompt a --eos-token 256", "out of range"),
        ("generate --prompts absent.txt", "absent.txt"),
        ("chat", "UTF-8"),
    ],
)
def test_a_mistake_gets_one_line(run, capsys, words, message):
    with pytest.raises(SystemExit, match=message) as stop:
        run(words, stdin="caf\udce9\n")
    assert "\n" not in str(stop.value) and not capsys.readouterr().out


def replies_by_full_passes(palm, layout, turns, **options):
    messages = [chat.Message("system", "Be brief")]
    for turn in turns:
        messages.append(chat.Message("user", turn))
        ids = torch.tensor(chat.prompt_ids(messages, palm.tokenizer, layout))
        reply = palm.tokenizer.decode(palm.generate(prompt=ids, max_new_tokens=8, temperature=0, **options).tolist())
        messages.append(chat.Message("assistant", reply))
    return [message.content for message in messages[2::2]]


@pytest.mark.parametrize("layout", [1, 2])
def test_a_chat_equals_full_passes_and_reads_its_history_once(palm, device, layout):
    palm.to(device).metadata = {"chat": layout}
    expected, read = replies_by_full_passes(palm, layout, TURNS), []
    talk = Conversation(palm, "Be brief", max_new_tokens=8, sampling=Sampling(0))
    assert ["".join(talk.reply(turn)) for turn in TURNS] == expected and not talk.ended and not talk.dropped
    palm.token_emb.register_forward_hook(lambda module, inputs, output: read.append(output.shape[1]))
    "".join(talk.reply("More"))
    assert read[0] <= len(" 12345678|\n\nHuman: More|\n\nAssistant:") and read[1:] == [1] * 7


def test_a_model_that_a_cache_cannot_serve_chats_by_full_passes(palm):
    class Shifting(ParallelBlock):
        def forward(self, x, rotary, attention, adapter=None):
            return super().forward(x + torch.nn.functional.pad(x, (0, 0, 1, -1)), rotary, attention, adapter)

    mine = type("Mine", (PaLM,), {"block_class": Shifting}).from_config(palm.config)
    mine.load_state_dict(palm.state_dict())
    mine.tokenizer, mine.metadata = palm.tokenizer, palm.metadata
    talk = Conversation(mine, "Be brief", max_new_tokens=8, sampling=Sampling(0))
    assert ["".join(talk.reply(turn)) for turn in TURNS[:2]] == replies_by_full_passes(mine, 2, TURNS[:2])


def test_chat_drops_the_oldest_turns_and_says_so_but_keeps_the_system_text(palm, run):
    flags = "chat --temperature 0 --max-new-tokens 8 --seq-len 100 --system"
    output = run(flags, "Be brief", stdin="One\r\n\nTwo\nThree\n")
    expected = replies_by_full_passes(palm, 2, ["One", "Two"])
    history = [("system", "Be brief"), ("user", "Two"), ("assistant", expected[1]), ("user", "Three")]
    ids = torch.tensor(chat.prompt_ids([chat.Message(*message) for message in history], palm.tokenizer))
    last = palm.tokenizer.decode(palm.generate(prompt=ids, max_new_tokens=8, temperature=0).tolist())
    assert output.out.splitlines() == [*expected, last] and output.err.count("cut off") == 3
    assert output.err.count("dropped the oldest exchange, to stay within 100 tokens") == 1


@pytest.mark.parametrize(("layout", "written"), [(2, b" a\n\nHuman: b\xff"), (1, b" a\n\nHuman: b")])
def test_a_reply_ends_at_the_end_token_or_in_the_first_layout_at_the_next_turn(palm, layout, written):
    palm.metadata = {"chat": layout}
    talk = Conversation(scripted(palm, written))
    assert "".join(talk.reply("Hi")) == {1: "a", 2: "a\n\nHuman: b"}[layout] == talk.turns[-1].content and talk.ended


def scripted(palm, text):
    script = iter(text)
    palm.register_forward_hook(lambda module, inputs, logits: logits + 1e4 * (torch.arange(256) == next(script)))
    return palm


@pytest.mark.parametrize(("second", "dropped"), [("b" * 19, 0), ("b" * 30, 1)])
def test_history_gives_way_only_when_the_reply_needs_the_room(palm, second, dropped):
    talk = Conversation(scripted(palm, f" a\xff {second}\xff".encode("latin-1")), seq_len=72)
    assert ["".join(talk.reply(turn)) for turn in ("Hi", "Ho")] == ["a", second]
    assert talk.ended and talk.dropped == dropped and len(talk.turns) == 4 - 2 * dropped


def test_a_chats_repetition_penalty_counts_the_earlier_turns(palm):
    talk = Conversation(palm, "Be brief", max_new_tokens=8, sampling=Sampling(0, repetition_penalty=9.0))
    expected = replies_by_full_passes(palm, 2, TURNS, repetition_penalty=9.0)
    assert ["".join(talk.reply(turn)) for turn in TURNS] == expected != replies_by_full_passes(palm, 2, TURNS)


def test_chat_shows_escape_codes_as_text(run, monkeypatch):
    monkeypatch.setattr(Conversation, "reply", lambda self, text: ["\x1b[2J\x9b\r", "é\t\n"])
    assert run("chat", stdin="Hi\n").out == r"\x1b[2J\x9b\r" + "é\t\n\n"
