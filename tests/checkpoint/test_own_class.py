"""Models of the user's own class or with swapped layers, and models that have diverged."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from support import randomized, small_palm
from torch import nn

from palm_flash import PaLM, PaLMConfig, ParallelBlock, RewardModel
from palm_flash.checkpoint.export import export
from palm_flash.checkpoint.folder import write_model
from palm_flash.cli import main
from palm_flash.data.tokenizer import ByteTokenizer

SIZES = {"num_tokens": 256, "dim": 32, "depth": 2, "heads": 2, "dim_head": 16}


class Gated(ParallelBlock):
    def __init__(self, config):
        super().__init__(config)
        self.gate = nn.Parameter(torch.ones(config.dim))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("ramp", torch.linspace(0, 1, config.dim), persistent=False)
        self.tables = [torch.arange(config.dim).cos()]

    def forward(self, x, *rest):
        return super().forward(x, *rest) * self.gate + self.ramp + self.tables[0]


class Mine(PaLM):
    block_class = Gated


class Reads(PaLM):
    def __init__(self, **options):
        super().__init__(**options)
        self.factor = torch.tensor(2.0).item()  # which no meta tensor can give

    def logits(self, hidden):
        return super().logits(hidden) * self.factor


class Tied(PaLM):
    def __init__(self, **options):
        super().__init__(**options)
        self.layers[1].proj_in.weight = self.layers[0].proj_in.weight
        self.layers[2] = self.layers[0]


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("kind", [Mine, Reads])
def test_a_subclass_and_a_reward_model_on_it_come_back_with_what_their_constructor_made(tokens, kind):
    palm = randomized(kind(**SIZES)).eval()
    reward = randomized(RewardModel(palm)).eval()
    palm.save_pretrained("palm")
    reward.save_pretrained("reward")
    state = torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(kind.from_pretrained("palm")(tokens), palm(tokens))
        assert torch.equal(RewardModel.with_palm_class(kind).from_pretrained("reward")(tokens), reward(tokens))
    assert torch.equal(state, torch.get_rng_state())
    for folder in ("palm", "reward"):
        header = json.loads(Path(folder, "config.json").read_text())
        assert header["format_version"] == 2 and header["class"] == f"{__name__}:{kind.__name__}"


@dataclass(frozen=True)
class GainConfig(PaLMConfig):
    gain: float = 1.0
    windows: tuple[int, ...] = ()
    qk_rmsnorm: bool = True


class Gained(PaLM):
    config_class = GainConfig

    def logits(self, hidden):
        return super().logits(hidden) * self.config.gain

    def auxiliary_loss(self):
        return self.norm.weight.sum()


class Shifted(PaLM):
    def __init__(self, shift=0.0, squash=None, **options):
        super().__init__(**options)
        self.shift = shift

    def logits(self, hidden):
        return super().logits(hidden) + self.shift


def test_the_fields_of_a_config_class_are_options_that_are_saved(tokens):
    palm = randomized(Gained(**SIZES, gain=3.0, windows=(4, 8))).eval()
    palm.save_pretrained("palm")
    RewardModel(palm).save_pretrained("reward")
    loaded = Gained.from_pretrained("palm")
    assert loaded.config == palm.config == Gained.from_config(palm.config).config
    assert RewardModel.with_palm_class(Gained).from_pretrained("reward").palm.config == palm.config
    assert torch.equal(loaded(tokens), palm(tokens)) and Gained.from_pretrained("palm", gain=2.0).config.gain == 2
    assert Gained.from_preset("tiny", gain=2.0).config == GainConfig(256, 64, 2, heads=2, dim_head=32, gain=2.0)
    with pytest.raises(ValueError, match=r"build the model with gain=3.0, windows=\(4, 8\)"):
        Gained(**SIZES).load("palm")
    with pytest.raises(ValueError, match=r"saved from .*:Gained.*gain"):
        PaLM.from_pretrained("palm")


def test_an_option_of_a_subclass_constructor_is_restored_or_refused_by_name():
    Shifted(2.0, **SIZES).save_pretrained("shifted")
    Shifted(**SIZES).save_pretrained("default")
    assert Shifted.from_pretrained("shifted").shift == 2 and Shifted(**SIZES).settings() == PaLM(**SIZES).settings()
    with pytest.raises(ValueError, match="build the model with the default shift"):
        Shifted(shift=2.0, **SIZES).load("default")
    with pytest.raises(ValueError, match="the option squash"):
        Shifted(squash=torch.tanh, **SIZES).save_pretrained("squashed")
    write_model(Path("run"), (trained := Shifted(squash=torch.tanh, **SIZES)).saved())  # a run keeps its weights
    (again := Shifted(squash=torch.tanh, **SIZES)).load("run")
    assert torch.equal(again.token_emb.weight, trained.token_emb.weight)


def test_the_auxiliary_loss_is_added_once_to_the_mean_and_not_to_the_sum(tokens):
    palm = Gained(**SIZES)
    total, count = palm.summed_loss(tokens)
    assert palm(tokens, return_loss=True).item() == pytest.approx((total / count).item() + 32)
    assert PaLM(**SIZES).auxiliary_loss() is None
    palm.register_forward_hook(lambda module, inputs, loss: 2 * loss)  # training then has to call the model
    assert palm.outputs().summed_loss(tokens)[0].item() == pytest.approx(2 * total.item())
    assert palm.auxiliary_loss() == 32


def test_weights_that_a_subclass_ties_come_back_tied(tokens):
    (palm := randomized(Tied(**SIZES | {"depth": 3}))).save_pretrained("model")
    loaded = Tied.from_pretrained("model")
    assert torch.equal(loaded(tokens), palm(tokens)) and len(list(loaded.parameters())) == len(list(palm.parameters()))


def test_loaded_as_another_class_it_warns_or_refuses_and_names_its_own():
    for kind in (Mine, Reads, PaLM):
        kind(**SIZES).save_pretrained(kind.__name__)
    RewardModel(Reads(**SIZES)).save_pretrained("reward")
    for read, folder in (
        (PaLM.from_pretrained, "Reads"),
        (PaLM(**SIZES).load, "Reads"),
        (RewardModel.from_pretrained, "reward"),
    ):
        with pytest.warns(UserWarning, match="saved from .*:Reads, and is being loaded as palm_flash:PaLM"):
            read(folder)
    with pytest.warns(UserWarning, match="saved from palm_flash:PaLM, and is being loaded as .*:Reads"):
        Reads.from_pretrained("PaLM")
    with pytest.warns(UserWarning, match=":Mine"), pytest.raises(ValueError, match=r"layers.0.*saved from .*:Mine"):
        PaLM.from_pretrained("Mine")


def test_a_command_imports_no_class_unasked_and_export_refuses_it(monkeypatch, capsys):
    monkeypatch.syspath_prepend(".")
    source = "from palm_flash import PaLM\nopen('imported', 'w').close()\nclass Own(PaLM):\n"
    Path("own_model.py").write_text(source + "    def logits(self, hidden): return -super().logits(hidden)\n")
    palm = type("Own", (PaLM,), {"__module__": "own_model"})(**SIZES)
    palm.save_pretrained("model")
    with pytest.raises(SystemExit, match="if you trust that code, add --model-class own_model:Own"):
        main(["quantize", "--model", "model", "--out", "int8"])
    assert not Path("imported").exists()
    main(["quantize", "--model", "model", "--out", "int8", "--model-class", "own_model:Own"])
    for out in ("out", "out.gguf"):
        with pytest.raises(SystemExit, match=r"cannot be exported.*Own has its own logits"):
            main(["export", "--model", "int8", "--out", out, "--model-class", "own_model:Own"])
        assert not Path(out).exists()


def test_export_refuses_a_hook_and_an_edit_to_the_source(monkeypatch):
    (hooked := small_palm()).layers[1].register_forward_hook(lambda module, inputs, output: output + 1)
    with pytest.raises(ValueError, match=r"cannot be exported.*has a hook"):
        export(hooked.saved(), "out")
    monkeypatch.setattr("palm_flash.layers.block.rotate", lambda q, k, table: (q, k))
    with pytest.raises(ValueError, match=r"cannot be exported.*block.rotate was replaced"):
        export(small_palm().saved(), "out")


def test_a_subclass_that_changes_only_the_loss_is_exported():
    class Weighted(PaLM):
        def __init__(self, **options):
            super().__init__(**options)
            self.register_buffer("weights", torch.ones(256))

        def cross_entropy(self, hidden, targets):
            return 2 * super().cross_entropy(hidden, targets)

        def auxiliary_loss(self):
            return self.weights.sum()

    export((palm := randomized(Weighted(**SIZES))).saved(), "out")
    assert torch.equal(PaLM.from_pretrained("out").layers[0].proj_in.weight, palm.layers[0].proj_in.weight)


def with_peft(palm):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["proj_out"]), palm)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda palm: setattr(palm.layers[1], "proj_out", Doubling(160, 32, False)),
            "layers.1.proj_out is a .*Doubling",
        ),
        (lambda palm: setattr(palm, "norm", nn.RMSNorm(32)), "norm is a torch RMSNorm"),
        (lambda palm: nn.utils.parametrizations.weight_norm(palm.layers[0].proj_in), "is a torch ParametrizedLinear"),
        (lambda palm: palm.layers.append(ParallelBlock(palm.config)), "layers has 3 modules and not 2"),
        (with_peft, "layers.0.proj_out is a peft Linear"),
    ],
)
def test_a_layer_that_would_not_load_back_is_refused_by_name_but_a_run_keeps_its_weights(tokens, change, message):
    palm, twin = small_palm().eval(), small_palm().eval()
    for model in (palm, twin):
        change(model)
    with pytest.raises(ValueError, match=f"{message}, which would not load back"):
        palm.save_pretrained("model")
    assert not Path("model").exists()
    write_model(Path("run"), palm.saved())
    with pytest.raises(ValueError, match=f"{message}; build the model as it was"):
        PaLM.from_pretrained("run")
    twin.load("run")
    assert torch.equal(twin(tokens), palm(tokens))


def test_an_added_bias_is_saved_with_a_warning_that_only_load_will_take_it(tokens):
    palm, twin = small_palm(), small_palm()
    for model in (palm, twin):
        model.layers[0].proj_out.bias = nn.Parameter(torch.randn(32))
    with pytest.warns(UserWarning, match=r"layers.0.proj_out.bias.*load\(\)"):
        palm.save_pretrained("model")
    twin.load("model")
    assert torch.equal(twin(tokens), palm(tokens))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e8, "overflow"])
@pytest.mark.parametrize(
    "command",
    ["generate --prompt a", "eval --data text.txt", "export --out new", "export --out new.gguf", "quantize --out new"],
)
def test_no_command_takes_a_model_that_has_diverged(command, value):
    palm = small_palm(num_tokens=256)
    palm.tokenizer = ByteTokenizer()
    with torch.no_grad():
        if value == "overflow":  # every weight is finite
            for weight in palm.parameters():
                weight.copy_(weight.sign() * 9e5)
        else:
            palm.layers[1].proj_in.weight[3, 3] = value
    palm.save_pretrained("model")
    Path("text.txt").write_text("some text " * 20)
    with pytest.raises(SystemExit, match="model has diverged"):
        main([*command.split(), "--model", "model"])
    assert not list(Path().glob("new*"))


def test_export_in_python_refuses_a_model_that_has_diverged():
    palm = small_palm()
    palm.norm.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"diverged: 'norm.weight' holds nan"):
        export(palm.saved(), "out")
