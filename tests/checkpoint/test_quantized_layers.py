"""Our int8, torchao and bitsandbytes, each against the float model that it stands for."""

import copy
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from processes import loopback
from support import TOLERANCE, relative_error, small_palm

from palm_flash import PaLM, RewardModel
from palm_flash.cli import main
from palm_flash.data.tokenizer import ByteTokenizer
from palm_flash.fast import edits
from palm_flash.runtime.quantized import Int8Linear
from palm_flash.tasks.shared.quantization import dequantize, quantize

# Each method, and the largest relative error that its rounding may leave in a matrix.
METHODS = {
    "int8": 0.01, "torchao-int8": 0.01, "torchao-int4": 0.11, "torchao-fp8": 0.04, "bnb-int8": 0.01, "bnb-nf4": 0.11
}  # fmt: skip
DYNAMIC = ("Int8DynamicActivationInt8WeightConfig", "Float8DynamicActivationFloat8WeightConfig")


def need(method):
    if method != "int8":
        return pytest.importorskip("bitsandbytes" if method.startswith("bnb") else "torchao.quantization")


def base(device="cpu", dtype=torch.float32):
    palm = small_palm(num_tokens=256, dim=128, heads=4, dim_head=32, ff_mult=1, finetune_scopes=("default",))
    palm.default_scope, palm.tokenizer = "default", ByteTokenizer()
    return palm.to(device, dtype).eval()


def by_torchao(palm, config, **options):
    ao = need("torchao")
    ao.quantize_(palm, getattr(ao, config)(set_inductor_config=False, **options))
    return palm


@pytest.fixture
def replays(monkeypatch):
    """Every CUDA graph that is replayed, as often as it is."""
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(id(graph)) or replay(graph))
    return replayed


def with_attention_dtypes(palm, tokens):
    sdpa = torch.nn.functional.scaled_dot_product_attention
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=sdpa) as spy:
        return palm(tokens), {tensor.dtype for call in spy.call_args_list for tensor in call.args[:3]}


def adapter_gradient(palm, tokens):
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(palm(tokens, return_loss=True), palm.finetune_parameters())]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("method", METHODS)
def test_forward_generation_and_lora_match_the_floats_of_the_weights(device, replays, method, dtype):
    need(method)
    original = base(device, dtype)
    palm = quantize(copy.deepcopy(original), method)
    floats = dequantize(copy.deepcopy(palm)).float()
    assert 0 < relative_error(floats.layers[1].proj_out.weight, original.layers[1].proj_out.weight) < METHODS[method]
    # bnb-int8 also rounds the activations, and torchao's packed int4 multiplies in bf16.
    rounded = method == "bnb-int8" or (method == "torchao-int4" and device.type == "cuda")
    tolerance, tokens = 0.04 if rounded else TOLERANCE[dtype], torch.randint(256, (2, 48), device=device)

    logits, seen = with_attention_dtypes(palm, tokens)
    assert seen == {dtype} and logits.dtype == dtype
    assert relative_error(logits, floats(tokens)) < tolerance

    new = palm.generate(prompt=tokens[:, :8], max_new_tokens=20, temperature=0)
    assert device.type == "cpu" or replays, "the decode step ran in no CUDA graph"
    scores = floats(torch.cat((tokens[:, :8], new), dim=1))[:, 7:-1]
    assert (scores.amax(dim=-1) - scores.gather(-1, new[..., None])[..., 0]).max() < 4 * tolerance * scores.std()

    assert relative_error(adapter_gradient(palm.train(), tokens), adapter_gradient(floats, tokens)) < 2 * tolerance


@pytest.mark.parametrize(("before", "after"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)])
@pytest.mark.parametrize("method", METHODS)
def test_attention_follows_a_cast_that_comes_after_quantizing(method, before, after):
    need(method)
    palm, tokens = quantize(base(dtype=before), method), torch.randint(256, (1, 8))
    expected = palm(tokens)
    logits, seen = with_attention_dtypes(palm.to(after), tokens)
    assert seen == {after} and relative_error(logits, expected) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("config", DYNAMIC)
def test_lora_gets_its_gradient_through_rounded_activations(device, config):
    if config.startswith("Float8") and (device.type != "cuda" or torch.cuda.get_device_capability() < (8, 9)):
        pytest.skip("needs fp8 tensor cores")
    palm, tokens = by_torchao(base(device, torch.bfloat16), config), torch.randint(256, (2, 49), device=device)
    floats = dequantize(copy.deepcopy(palm)).float()
    assert relative_error(palm(tokens), floats(tokens)) < 0.1
    assert relative_error(adapter_gradient(palm, tokens), adapter_gradient(floats, tokens)) < 0.2


@pytest.mark.parametrize("method", ["int8", "torchao-int8"])
def test_no_float_copy_of_a_weight_waits_for_the_backward_pass(method):
    need(method)
    palm, sizes = quantize(base().requires_grad_(False), method), []
    palm.finetune_modules.requires_grad_(True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        palm(torch.randint(256, (1, 4)), return_only_embedding=True)
    assert 0 < max(sizes) < palm.layers[0].proj_out.weight.numel()


@pytest.fixture
def original(monkeypatch):
    """A float model, saved in base/, and data.jsonl to tune it on."""
    monkeypatch.setattr("palm_flash.tasks.sft.SAMPLE_TOKENS", 4)
    (palm := base()).save_pretrained("base")
    rows = (json.dumps({"prompt": f"Say {i}:", "response": " yes"}) for i in range(20))
    Path("data.jsonl").write_text("\n".join(rows))
    return palm


def sft(method, flags):
    common = "--model base --data data.jsonl --seq-len 32 --batch-size 4 --lora --lr 0.02 --eval-every 100"
    main(f"sft {common} --quantize {method} {flags}".split())


def adapters(folder):
    return torch.cat([weight.flatten() for weight in PaLM.from_pretrained(folder).finetune_parameters("tuned")])


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_sft_on_a_quantized_base_learns_the_same_in_cuda_graphs_as_without(original, capsys, replays, method):
    need(method)
    sft(method, "--steps 8 --device cuda --out graphed")
    graphed, count = json.loads(capsys.readouterr().out.splitlines()[-1]), len(replays)
    sft(method, "--steps 8 --device cuda --out eager --no-cuda-graphs")
    eager = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (graphed["path"]["step"], eager["path"]["step"]) == ("CUDA graph", "eager")
    assert count - (len(replays) - count) >= 4  # both runs replay the graphs of their samples
    assert graphed["valid_loss"] == pytest.approx(eager["valid_loss"], abs=0.05)
    assert relative_error(adapters("graphed"), adapters("eager")) < 0.1


@pytest.mark.parametrize("method", METHODS)
def test_sft_tunes_adapters_on_a_quantized_base_and_saves_the_model_that_it_tuned(original, device, capsys, method):
    need(method)
    sft(method, f"--out run --steps 12 --device {device.type} --stop-after 6")
    sft(method, f"--out run --steps 12 --device {device.type} --resume")
    summary = json.loads(capsys.readouterr().out.splitlines()[-1])

    tuned, tokens = PaLM.from_pretrained("run"), torch.tensor([[*b"Say 7: yes", 255]])
    assert (type(tuned.layers[0].proj_in) is Int8Linear) == (method in ("int8", "torchao-int8"))
    original.merge_finetune_params("default")
    error = relative_error(dequantize(tuned).layers[0].proj_in.weight, original.layers[0].proj_in.weight)
    assert 0 < error < METHODS[method]
    before, after = (torch.nn.functional.cross_entropy(p(tokens)[0, 5:-1], tokens[0, 6:]) for p in (original, tuned))
    assert after < before - 1 and summary["valid_loss"] == pytest.approx(after.item(), abs=0.3)


@pytest.fixture
def process_group(monkeypatch):
    """One rank, which is enough for DDP to check and broadcast the weights."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback()["GLOO_SOCKET_IFNAME"])
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("method", ["int8", "torchao-int8", "bnb-nf4"])
def test_ddp_tunes_on_a_quantized_base_as_a_plain_process_does_and_fsdp_refuses(original, request, method):
    need(method)
    sft(method, "--out plain --steps 2 --device cpu")
    request.getfixturevalue("process_group")
    sft(method, "--out ddp --steps 2 --device cpu")
    assert relative_error(adapters("ddp"), adapters("plain")) < 2e-5
    with pytest.raises(SystemExit, match=r"layers.0.proj_in is a \w+ (Int8\w+|LinearNF4), .*--parallel ddp"):
        sft(method, "--out fsdp --steps 2 --device cpu --parallel fsdp")


def test_fp8_training_refuses_a_quantized_base(original):
    with pytest.raises(SystemExit, match=r"layers.0.proj_in is a palm_flash Int8Linear.*leave out --fp8"):
        sft("int8", "--out run --steps 2 --fp8")
    assert not Path("run").exists()


@pytest.mark.parametrize("per_tensor", [False, True])
def test_a_torchao_int8_model_saves_as_plain_tensors_and_loads_with_or_without_torchao(device, per_tensor):
    options = {"granularity": need("torchao").PerTensor()} if per_tensor else {}
    palm, other = (by_torchao(base(device), "Int8WeightOnlyConfig", **options) for _ in range(2))
    palm.save_pretrained("model")
    assert sorted(path.name for path in Path("model").iterdir()) == ["config.json", "model.safetensors"]
    floats, tokens = base(device), torch.randint(256, (2, 9), device=device)
    floats.load("model")
    other.load("model")
    loaded = PaLM.from_pretrained("model").to(device)
    assert torch.equal(loaded.layers[0].proj_in.weight, palm.layers[0].proj_in.weight.qdata)
    assert all(relative_error(model(tokens), palm(tokens)) < 2e-5 for model in (loaded, floats, other))


def test_a_reward_model_whose_head_torchao_quantized_too_comes_back(tokens):
    reward = by_torchao(RewardModel(base(), num_binned_output=3), "Int8WeightOnlyConfig")
    reward.save_pretrained("model")
    assert relative_error(RewardModel.from_pretrained("model").score(tokens), reward.score(tokens)) < 2e-5


@pytest.mark.parametrize(
    ("method", "name"),
    [("torchao-int4", "Int"), ("torchao-fp8", "Float8Tensor"), ("bnb-int8", "Linear8bitLt"), ("bnb-nf4", "LinearNF4")],
)
def test_what_cannot_be_saved_or_loaded_into_is_refused_by_name(tokens, method, name):
    need(method)
    base().save_pretrained("floats")
    palm = quantize(base(), method)
    before = palm(tokens)
    with pytest.raises(ValueError, match=f"layers.0.proj_in is a (torchao|bitsandbytes) {name}.*cannot be saved"):
        palm.save_pretrained("model")
    with pytest.raises(ValueError, match=f"{name}.*cannot take floats"):
        palm.load("floats")
    assert not Path("model").exists() and torch.equal(palm(tokens), before)


def test_int8_with_rounded_activations_is_not_saved_as_if_it_had_none():
    with pytest.raises(ValueError, match="Int8Tensor, which cannot be saved: only weight-only int8"):
        by_torchao(base(), DYNAMIC[0]).save_pretrained("model")


def test_torchaos_int8_counts_as_stock_for_the_decode_kernels():
    need("torchao-int8")
    palm = quantize(base(dtype=torch.bfloat16), "torchao-int8")
    assert edits.model_edit(palm, int8=True) is None and "Int8Tensor" in edits.model_edit(palm)
