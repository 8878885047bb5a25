"""Each kind of edit takes effect alike in `forward`, in training and in `generate`, also after graphs were recorded."""

import copy
import inspect
import textwrap

import pytest
import torch
import torch.nn.functional as F
from support import relative_error, small_palm
from torch import nn

from palm_flash import PaLM, ParallelBlock, fast
from palm_flash.fast import compiled, trials
from palm_flash.fast.decode import serve
from palm_flash.fast.train.update import updating
from palm_flash.layers.lora import LoRA
from palm_flash.layers.norm import LayerNorm
from palm_flash.runtime.memory import CHUNK_LOGITS
from palm_flash.tasks.shared.policy import response_loss
from palm_flash.training.config import TrainConfig
from palm_flash.training.step import Stepper
from palm_flash.training.task import Loss, Task

SHAPE = {"dim": 128, "heads": 4, "dim_head": 32, "ff_mult": 2}


class Halved(ParallelBlock):
    share = 0.5

    def forward(self, x, rotary, attention, adapter=None):
        return x + self.share * (super().forward(x, rotary, attention, adapter) - x)


class Gained(ParallelBlock):
    def forward(self, x, rotary, attention, adapter=None):
        return super().forward(x, rotary, attention, adapter) * self.gain.to(x.dtype)


class Waiting(ParallelBlock):
    def forward(self, x, rotary, attention, adapter=None):
        return super().forward(x, rotary, attention, adapter) * (-1 if x.isfinite().all().item() else 1)


class Shifted(ParallelBlock):
    """Each token also reads the one before it, which no cache holds."""

    def forward(self, x, rotary, attention, adapter=None):
        return super().forward(x + F.pad(x, (0, 0, 1, -1)), rotary, attention, adapter)


class Capped(PaLM):
    def logits(self, hidden):
        return torch.tanh(super().logits(hidden))


class Negated(PaLM):
    def forward(self, tokens, mask=None, *, return_loss=False, **options):
        if return_loss:
            return F.cross_entropy(self(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())
        return -super().forward(tokens, mask, **options)


class Tripled(nn.Module):
    def forward(self, weight):
        return 3 * weight


def rewrite(monkeypatch, function, old, new):
    """What editing the source does: the same function in the same module, with other text."""
    owner, name = function.__qualname__.rpartition(".")[::2]
    source, made = textwrap.dedent(inspect.getsource(function)), {}
    assert old in source
    exec(source.replace(old, new), function.__globals__, made)
    monkeypatch.setattr(function.__globals__[owner], name, made[name])


def like(palm, *shape):
    return torch.randn(shape).to(palm.token_emb.weight)


def gained(palm, _):
    palm.layers[1].__class__, palm.layers[1].gain = Gained, nn.Parameter(like(palm, 128))


def steered(palm, _):
    vector = like(palm, 128)
    palm.layers[0].register_forward_hook(lambda module, inputs, out: out + vector.to(out))


def peft_lora(palm, _):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, lora_alpha=32, target_modules=["proj_out"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, palm).requires_grad_()


EDITS = {
    "subclass": lambda palm, _: [setattr(block, "__class__", Halved) for block in palm.layers],
    "added parameter": gained,
    "code that waits": lambda palm, _: setattr(palm.layers[1], "__class__", Waiting),
    "state outside the cache": lambda palm, _: setattr(palm.layers[0], "__class__", Shifted),
    "forward hook": steered,
    "pre-hook": lambda palm, _: palm.layers[1].proj_out.register_forward_pre_hook(lambda m, inputs: -inputs[0]),
    "hook on the norm": lambda palm, _: palm.norm.register_forward_hook(lambda m, inputs, out: out.flip(-1)),
    "bias": lambda palm, _: setattr(palm.layers[0].proj_out, "bias", nn.Parameter(like(palm, 128))),
    "parametrization": lambda palm, _: nn.utils.parametrize.register_parametrization(
        palm.layers[0].proj_out, "weight", Tripled()
    ),
    "wrapped linear": lambda palm, _: setattr(
        palm.layers[0], "proj_in", nn.Sequential(palm.layers[0].proj_in, nn.Tanh())
    ),
    "peft": peft_lora,
    "own logits": lambda palm, _: setattr(palm, "__class__", Capped),
    "own forward": lambda palm, _: setattr(palm, "__class__", Negated),
    "block source": lambda _, patch: rewrite(patch, ParallelBlock.forward, "F.silu(gate)", "torch.tanh(gate)"),
    "forward source": lambda _, patch: rewrite(
        patch, PaLM.forward, "else self.logits(hidden)", "else -self.logits(hidden)"
    ),
    "model source": lambda _, patch: rewrite(patch, PaLM.logits, "return F.linear", "return -F.linear"),
}


class NextToken(Task):
    updates = evaluate = saved = None
    fixed_shapes = True

    def __init__(self, model):
        self.model = model

    def loss(self, batch):
        count = torch.ones((), device=batch["tokens"].device)
        return Loss(self.model(batch["tokens"], return_loss=True), count)


def written(palm):
    """The model as it is written, in fp32 and with no fast path."""
    plain = copy.deepcopy(palm)
    plain.use_fast_paths = False
    return plain


def observed(palm, stepper, tokens):
    """Logits, a training step's loss and gradient norm, and sampled tokens with their log-probabilities."""
    for _ in range(2):  # the second is a replay, where there is a graph
        stepper([{"tokens": tokens}])
        means = stepper.take_means()
    with torch.no_grad(), stepper.autocast():
        return palm(tokens), means, palm.generate(prompt=tokens[:2, :40], max_new_tokens=20, return_logprobs=True)


def assert_as_written(palm, stepper, tokens, limit):
    logits, means, (new, logprobs) = observed(palm, stepper, tokens)
    plain = written(palm)
    assert relative_error(logits, plain(tokens)) < limit
    loss = plain(tokens, return_loss=True)
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(plain.parameters())))
    assert means == pytest.approx({"loss": loss.item(), "grad_norm": norm.item()}, rel=limit)
    full = plain(torch.cat((tokens[:2, :40], new), dim=1))[:, 39:-1].log_softmax(dim=-1)
    assert relative_error(logprobs, full.gather(2, new[..., None])[..., 0]) < limit / 2
    return logits


def started(device, size, **options):
    palm, tokens = small_palm(**SHAPE).to(device), torch.randint(50, (size // 64, 64), device=device)
    config = TrainConfig(**{"steps": 1, "lr": 0.0, "compile": "off"} | options)
    return palm, Stepper(NextToken(palm), config), tokens


@pytest.mark.filterwarnings("ignore:this model carries")
@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize(
    ("device", "size"), [("cpu", 128), *(pytest.param("cuda", size, marks=pytest.mark.gpu) for size in (512, 2048))]
)
def test_an_edit_takes_effect_everywhere(name, device, size, monkeypatch):
    palm, stepper, tokens = started(device, size)
    limit = 0.03 if device == "cuda" else 1e-4
    before = assert_as_written(palm, stepper, tokens, limit)
    assert len(stepper.graphs) == len(serve._idle[palm].by_shape) == (device == "cuda")
    count = len(list(palm.parameters()))
    EDITS[name](palm, monkeypatch)
    if len(list(palm.parameters())) != count:  # as in PyTorch, a new parameter needs a new optimizer
        stepper = Stepper(NextToken(palm), stepper.optimizer.config)
    assert relative_error(assert_as_written(palm, stepper, tokens, limit), before) > 0.1
    if device == "cuda":
        assert (stepper.describe() == "CUDA graph") == ("hook" not in name and name != "code that waits")


class Unadapted(ParallelBlock):
    def forward(self, x, rotary, attention, adapter=None):
        return super().forward(x, rotary, attention)


def test_lora_on_a_block_that_leaves_out_its_adapter_is_refused():
    palm = small_palm(finetune_scopes=("a",)).requires_grad_(False)
    palm.finetune_modules.requires_grad_()
    palm.default_scope = "a"
    for block in palm.layers:
        block.__class__ = Unadapted
    with pytest.raises(ValueError, match="do not use their adapter"):
        Stepper(NextToken(palm), TrainConfig(steps=1))([{"tokens": torch.randint(50, (2, 8))}])


@pytest.mark.gpu
def test_a_step_is_graphed_while_the_caller_holds_a_loss():
    palm, stepper, tokens = started("cuda", 512)
    held = palm(tokens, return_loss=True)
    assert observed(palm, stepper, tokens)[1]["loss"] == pytest.approx(held.item(), rel=0.01)
    assert len(stepper.graphs) == 1


@pytest.mark.parametrize("scopes", [(), ("a",)])
def test_the_compiler_takes_a_block_whole(device, scopes):
    torch.compiler.reset()
    palm, tokens = small_palm(**SHAPE, finetune_scopes=scopes).to(device), torch.randint(50, (2, 8), device=device)
    palm.default_scope = next(iter(scopes), None)
    with torch.autocast(device.type, torch.bfloat16):
        expected = palm(tokens)
        for block in palm.layers:
            block.compile(fullgraph=True, backend="eager")
        assert torch.equal(palm(tokens), expected)


@pytest.mark.gpu
def test_a_compiled_block_with_wide_concatenations_gives_the_plain_gradients():
    torch.compiler.reset()
    palm, tokens = small_palm(**SHAPE | {"ff_mult": 8}).cuda(), torch.randint(50, (4, 65), device="cuda")
    gradients = []
    for compiles in ("all", "none"):
        with updating([palm], compiles, {}), torch.autocast("cuda", torch.bfloat16):
            gradients.append(torch.autograd.grad(palm(tokens, return_loss=True), list(palm.parameters())))
    assert 0 < max(map(relative_error, *gradients)) < 0.03 and compiled.can_compile(palm.layers[0])


def test_a_backward_hook_changes_the_gradient(device):
    palm, stepper, tokens = started(device, 2048 if device.type == "cuda" else 128)
    before = observed(palm, stepper, tokens)[1]["grad_norm"]
    palm.layers[1].register_full_backward_hook(lambda module, d_inputs, d_out: (10 * d_inputs[0], None, None, None))
    assert observed(palm, stepper, tokens)[1]["grad_norm"] > 3 * before


def test_a_hook_runs_for_every_step_and_every_token(device):
    palm, stepper, tokens = started(device, 128)
    observed(palm, stepper, tokens)
    calls = []
    palm.layers[0].register_forward_hook(lambda *_: calls.append(1))
    observed(palm, stepper, tokens)
    assert len(calls) == 2 + 1 + 20


@pytest.mark.gpu
def test_a_compiled_subclass_follows_a_changed_attribute_and_a_late_hook(monkeypatch):
    monkeypatch.setattr(serve, "COMPILE_AFTER", 1)
    palm, stepper, tokens = started("cuda", 2048, compile="auto")
    for change in (EDITS["subclass"], lambda palm, _: setattr(palm.layers[0], "share", -1.0), EDITS["pre-hook"]):
        change(palm, None)
        assert_as_written(palm, stepper, tokens, 0.03)


@pytest.mark.parametrize(
    ("function", "old", "new"),
    [
        (ParallelBlock.forward, "F.silu(gate)", "F.gelu(gate)"),
        (ParallelBlock.forward, "F.silu(gate)", "F.silu(gate.clamp(max=7))"),
        (ParallelBlock.forward, "F.dropout(out, config.residual_dropout", "F.dropout(out, 2 * config.residual_dropout"),
        (LoRA.forward, "return (", "return 2 * ("),
        (LayerNorm.forward, "eps=self.eps", "eps=1e-6"),
    ],
    ids=["gelu", "clamp", "dropout", "lora scale", "epsilon"],
)
def test_a_slight_edit_takes_the_blocks_off_the_kernels(device, kernel_dtype, function, old, new, monkeypatch):
    palm, tokens = small_palm(**SHAPE).to(device, kernel_dtype), torch.randint(50, (2, 8), device=device)
    rewrite(monkeypatch, function, old, new)
    with torch.no_grad():
        assert f"{function.__qualname__} was replaced" in fast.describe(palm, device, kernel_dtype)["blocks"]
        assert torch.equal(palm(tokens), written(palm)(tokens))


@pytest.mark.parametrize(
    ("name", "broken", "cause"),
    [
        ("kernels.swiglu._launch", lambda *_: 1 / 0, "ZeroDivisionError"),
        ("products._add_lora", lambda out, *_: out.mul_(2).shape[:0], "off by"),
    ],
)
def test_a_kernel_that_fails_means_the_plain_path_and_one_warning(
    device, kernel_dtype, name, broken, cause, monkeypatch
):
    monkeypatch.setattr(trials, "_results", {})
    monkeypatch.setattr(f"palm_flash.fast.train.{name}", broken)
    palm, tokens = small_palm(**SHAPE).to(device, kernel_dtype), torch.randint(50, (2, 8), device=device)
    with pytest.warns(UserWarning, match=cause) as caught:
        palm(tokens).sum().backward()
        assert torch.equal(palm(tokens), written(palm)(tokens))
    assert len(caught) == 1


@pytest.mark.gpu
def test_a_decode_kernel_that_fails_at_the_real_shape_means_the_plain_loop(monkeypatch):
    palm, prompt = small_palm(**SHAPE).cuda(), torch.tensor([[1, 2, 3]])
    expected = palm.generate(12, prompt, temperature=0)
    serve.release(palm)
    monkeypatch.setattr("palm_flash.fast.decode.kernels.gemv._launch", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="a kernel failed"):
        assert torch.equal(palm.generate(12, prompt, temperature=0), expected)


def test_trials_leave_the_random_state_and_the_weights_and_pass_in_any_mode(device, kernel_dtype, monkeypatch):
    monkeypatch.setattr(trials, "_results", {})
    palm = small_palm(**SHAPE).to(device)
    weights, state, device = copy.deepcopy(palm.state_dict()), torch.get_rng_state(), palm.norm.weight.device
    gpu_state = torch.cuda.get_rng_state() if device.type == "cuda" else None
    with torch.inference_mode():
        paths = fast.describe(palm, device, kernel_dtype, decoding=True)
    assert len(trials._results) == 2 and not any("own code" in path for path in paths.values())
    assert torch.equal(torch.get_rng_state(), state) and (
        gpu_state is None or gpu_state.equal(torch.cuda.get_rng_state())
    )
    assert all(torch.equal(weights[name], weight) for name, weight in palm.state_dict().items())


@pytest.mark.parametrize(("parallel", "multiple"), [(True, 128), (False, 64)])
def test_a_width_that_the_kernels_lack_is_named(device, kernel_dtype, parallel, multiple):
    palm = small_palm(**SHAPE | {"dim": 96}, parallel_block=parallel).to(device)
    assert f"a dim that {multiple} divides" in fast.describe(palm, device, kernel_dtype)["blocks"]


def test_without_flash_attn_no_fast_path_runs(device, monkeypatch):
    for name in (
        "train.block.block",
        "train.loss._sweep",
        "decode.decoder.Buffers.draw",
        "decode.cpu.CpuStep.__call__",
    ):
        monkeypatch.setattr(f"palm_flash.fast.{name}", lambda *_: pytest.fail("a fast path ran"))
    palm, tokens = (
        small_palm(**SHAPE, flash_attn=False).to(device).bfloat16(),
        torch.randint(50, (16, 65), device=device),
    )
    palm(tokens, return_loss=True).backward()
    assert palm.generate(prompt=tokens[:1], max_new_tokens=20).shape == (1, 20)


def test_the_plain_loss_in_chunks_equals_the_sweep(device, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, device.type, 1600)
    palm, tokens = small_palm(z_loss=0.1).to(device), torch.randint(50, (3, 9), device=device)
    results = []
    for model in (palm, written(palm)):
        logprobs, entropy = model.logprobs(model.hidden_states(tokens), tokens - 5, 0.7)
        total = model(tokens, return_loss=True) + (logprobs * tokens).mean()
        results.append((total, entropy, *torch.autograd.grad(total, list(model.parameters()))))
    assert max(map(relative_error, *results)) < 1e-4


@pytest.mark.parametrize("stage", ["pretraining", "sft"])
def test_a_subclasses_cross_entropy_gets_the_whole_batch_once(stage, monkeypatch):
    class ByPosition(PaLM):
        def cross_entropy(self, hidden, targets):
            seen.append(targets)
            return super().cross_entropy(hidden, targets.where(torch.arange(targets.shape[1]) % 2 == 0, -1)) + 100

    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 400)
    palm, tokens, seen = small_palm(), torch.randint(50, (3, 10)), []
    logprobs = palm(tokens).log_softmax(dim=-1)[:, :-1].gather(2, tokens[:, 1:, None])[..., 0]
    palm.__class__, prompt = ByPosition, (torch.arange(10) < 3).expand(3, 10)
    if stage == "sft":
        loss = response_loss(palm, {"tokens": tokens, "mask": torch.ones_like(prompt), "prompt_mask": prompt})
    else:
        loss = palm.summed_loss(tokens)[0]
    assert [len(targets) for targets in seen] == [3]
    assert loss.item() == pytest.approx(100 - logprobs[:, 2 * (stage == "sft") :: 2].sum().item())


@pytest.mark.parametrize(
    "kind", [PaLM, type("Doubled", (PaLM,), {"cross_entropy": lambda *a: 2 * PaLM.cross_entropy(*a)})]
)
def test_the_compiler_takes_a_loss_whole(kind):
    torch.compiler.reset()
    palm, tokens = kind(num_tokens=50, dim=32, depth=1), torch.randint(50, (2, 8))
    compiled = torch.compile(palm, fullgraph=True, backend="eager")
    assert compiled(tokens, return_loss=True).item() == pytest.approx(palm(tokens, return_loss=True).item())


def test_a_steps_options_reach_its_own_models_and_only_while_it_runs():
    palm, other, tokens = small_palm(), small_palm(), torch.randint(50, (2, 8))
    with updating(
        [nn.ModuleList([palm])], "none", {model.head_weight(): torch.zeros(50, 32) for model in (palm, other)}
    ):
        inside = [model(tokens, return_loss=True).item() for model in (palm, other)]
    uniform = pytest.approx(torch.tensor(50.0).log().item())  # the loss read the cast of zeros
    assert inside[0] == uniform and inside[1] != uniform and palm(tokens, return_loss=True).item() != uniform
