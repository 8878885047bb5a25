from dataclasses import asdict, dataclass
from typing import Literal

import pytest

from palm_flash.cli.flags import parse, parse_run
from palm_flash.cli.pretrain import pretrain_config
from palm_flash.runs.settings import as_toml, flatten
from palm_flash.tasks.sft import SFTConfig

DRY = ["--dry-run", "--device", "cpu"]


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "run.toml").write_text(text, encoding="utf-8", newline="")
        return ["--config", str(tmp_path / "run.toml"), *DRY]

    return write


def test_flags_win_over_the_file_and_the_file_over_its_preset(file):
    args = file(
        '\ufeffpreset = "1m"\r\nlr = 1\r\nseed = 3\r\nseconds = 5\r\nqk-rmsnorm = true\r\ndata = ["a", "b"]\r\n'
    )
    config = pretrain_config(["--seed", "4", *args])
    assert (config.model.dim, config.model.qk_rmsnorm, config.data) == (128, True, ("a", "b"))
    assert (config.train.lr, config.train.seed, config.train.seconds, config.train.steps) == (1.0, 4, 5.0, None)
    config = pretrain_config([*args, "--tokens", "2e9", "--no-qk-rmsnorm", "--preset", "tiny", "--data", "c"])
    assert (config.model.dim, config.model.qk_rmsnorm, config.data) == (64, False, "c")
    assert (config.train.tokens, config.train.seconds) == (2_000_000_000, None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("batchsize = 3", "unknown key 'batchsize'; did you mean batch_size"),
        ("[train]\nsteps = 3", "in no table"),
        ("steps = 1.5", "steps must be a whole number"),
        ("steps = true", "steps must be a whole number"),
        ("steps = [1, 2]", "steps takes one value"),
        ('fp8 = "no"', "fp8 must be true or false"),
        pytest.param("data = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="deep"),
        ("data = book.txt", "not TOML.*line 1"),
    ],
)
def test_a_mistake_in_the_file_is_named(file, text, cause):
    with pytest.raises(ValueError, match=rf"run\.toml.*{cause}"):
        pretrain_config(file(text))


@pytest.mark.parametrize("text", ["---", "-x", "--no-such-flag", 'a "b" \\ \f\x7f\n😀', "a=b"])
def test_any_text_passes_through_flags_and_the_config_file(file, text):
    config = pretrain_config([*DRY, "--separator", text])
    assert flatten(asdict(config))["separator"] == text and pretrain_config([*DRY, f"--separator={text}"]) == config
    assert pretrain_config(file(as_toml(asdict(config)))) == config


def test_released_spellings_still_work():
    config = parse_run(SFTConfig(seq_len=9), [*DRY, "--batch_size=3", "--seq-len", "None", "--no-cuda-graphs"], "sft")
    assert (config.train.batch_size, config.seq_len, config.train.cuda_graphs) == (3, None, False)


@pytest.mark.parametrize("line", ["--data a b c", "--data a --seed 1 --data b c", "--data=a b --data=c"])
def test_a_flag_of_several_values_may_be_repeated(line):
    assert pretrain_config([*line.split(), *DRY]).data == ("a", "b", "c")


def test_the_config_file_repeats_a_setting_that_was_unset(file):
    config = pretrain_config([*DRY, "--preset", "sprint", "--dropout", "None"])
    assert pretrain_config([*file(as_toml(asdict(config))), "--preset", "sprint"]).dropout is None


@dataclass
class Limited:
    limit: float | Literal["auto"] | None = 1.0
    """A 5% limit."""


def test_a_union_takes_each_of_its_members(capsys):
    limits = [parse(Limited, ["--limit", text], "x").limit for text in ("0.5", "-1e-3", "auto", "None")]
    assert limits == [0.5, -0.001, "auto", None]
    with pytest.raises(ValueError, match="--limit must be a number or auto, not 'often'"):
        parse(Limited, ["--limit", "often"], "x")
    with pytest.raises(SystemExit):
        parse(Limited, ["-h"], "x")
    assert "--limit X|auto A 5% limit. (default: 1.0)" in " ".join(capsys.readouterr().out.split())
