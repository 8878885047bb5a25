"""The paper's ablations compute what `transformers` does with them, and the same on every path."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from processes import run_ranks
from support import GROUPED, ROOT, SERIAL, TOLERANCE, needs_fsdp, relative_error, small_palm

from palm_flash import PaLM, PaLMConfig, ParallelBlock, RewardModel, fast
from palm_flash.checkpoint.swapped import quantized_layers
from palm_flash.cli.flags import parse
from palm_flash.layers.config import ABLATIONS
from palm_flash.layers.serial_block import SerialBlock
from palm_flash.tasks.pretrain import pretraining_loop
from palm_flash.tasks.pretrain.recipes import recipe
from palm_flash.tasks.shared.quantization import dequantize, quantize
from palm_flash.training import muon

each_variant = pytest.mark.parametrize("options", [SERIAL, GROUPED], ids=["serial", "parallel"])


@pytest.mark.parametrize(
    ("family", "scaling", "rope"),
    [
        ("Llama", (4,), {"rope_type": "linear", "factor": 4.0}),
        ("Llama", (8, 1, 4, 64), {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}),
        ("Qwen3", None, {"rope_type": "default"}),
    ],
)
def test_a_serial_model_is_the_one_in_transformers(family, scaling, rope):
    transformers = pytest.importorskip("transformers")
    palm = small_palm(**SERIAL | {"dim": 48, "qk_rmsnorm": family == "Qwen3", "rotary_scaling": scaling})
    rope = {"rope_theta": 500.0, **rope, **({"original_max_position_embeddings": 64} if len(rope) > 2 else {})}
    sizes = {"vocab_size": 50, "hidden_size": 48, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "rms_norm_eps": 0.01, "tie_word_embeddings": False}
    config = getattr(transformers, f"{family}Config")(**sizes, rope_parameters=rope)
    theirs = getattr(transformers, f"{family}ForCausalLM")(config)
    weights = {"model.embed_tokens": palm.token_emb.weight, "model.norm": palm.norm.weight}
    for i, block in enumerate(palm.layers):
        parts = dict(zip(("q_proj", "k_proj", "v_proj"), block.proj_in.weight.split((96, 32, 32))))
        parts |= dict(zip(("q_norm", "k_norm"), () if block.qk_gain is None else block.qk_gain))
        parts = {f"self_attn.{name}": part for name, part in (parts | {"o_proj": block.proj_out.weight}).items()}
        parts |= dict(zip(("mlp.up_proj", "mlp.gate_proj"), block.ff_in.weight.chunk(2)))
        parts |= {"mlp.down_proj": block.ff_out.weight, "input_layernorm": block.norm.weight}
        parts |= {"post_attention_layernorm": block.ff_norm.weight}
        weights |= {f"model.layers.{i}.{name}": part for name, part in parts.items()}
    weights["lm_head"] = palm.output_emb.weight
    theirs.load_state_dict({f"{name}.weight": weight for name, weight in weights.items()})
    tokens = torch.randint(50, (2, 90))
    assert relative_error(palm(tokens), theirs(tokens).logits) < TOLERANCE[torch.float32]


@each_variant
def test_a_cache_and_padding_give_what_each_row_gives_alone(options):
    palm, tokens, mask = small_palm(**options), torch.randint(50, (3, 12)), torch.rand(3, 12) > 0.3
    cache = palm.new_cache(3, 12)
    pieces = [palm(tokens[:, a:b], mask[:, a:b], cache=cache) for a, b in ((0, 6), (6, 11), (11, 12))]
    alone = torch.cat([palm(row[None, real])[0] for row, real in zip(tokens, mask)])
    for logits in (torch.cat(pieces, dim=1), palm(tokens, mask)):
        assert relative_error(logits[mask], alone) < TOLERANCE[torch.float32]


@each_variant
@pytest.mark.parametrize("rows", [1, 3])
def test_generation_with_lora_equals_a_full_pass_of_the_merged_model(device, options, rows):
    palm = small_palm(**options, finetune_scopes=("a",)).to(device)
    prompt = torch.randint(50, (rows, 7), device=device)
    assert "own code" not in fast.describe(palm, prompt.device, torch.float32, decoding=True)["decoding"]
    new, logprobs = palm.generate(prompt=prompt, max_new_tokens=20, finetune_scope="a", return_logprobs=True)
    palm.merge_finetune_params("a")
    full = palm(torch.cat((prompt, new), dim=1))[:, 6:-1].log_softmax(dim=-1)
    assert relative_error(logprobs, full.gather(2, new[..., None])[..., 0]) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("method", ["int8", "torchao-int8", "torchao-int4", "bnb-nf4"])
def test_a_serial_model_is_quantized_whole_and_passes_gradients_to_its_adapters(method):
    if library := {"torchao": "torchao", "bnb": "bitsandbytes"}.get(method.partition("-")[0]):
        pytest.importorskip(library)
    palm, tokens = quantize(small_palm(**SERIAL, finetune_scopes=("a",)), method), torch.randint(50, (2, 8))
    floats, results = dequantize(copy.deepcopy(palm)), []
    assert [len(list(quantized_layers(model))) for model in (palm, floats)] == [8, 0]
    for model in (palm, floats):
        loss = model(tokens, return_loss=True, finetune_scope="a")
        results.append((loss, *torch.autograd.grad(loss, model.finetune_parameters("a"))))
    assert max(map(relative_error, *results)) < 1e-4


@each_variant
def test_a_model_and_its_reward_model_are_saved_and_loaded(options, tmp_path):
    tokens = torch.randint(50, (2, 8))
    for model in (small_palm(**options), quantize(small_palm(**options)), RewardModel(small_palm(**options))):
        model.eval().save_pretrained(tmp_path / model.kind)
        assert torch.equal(type(model).from_pretrained(tmp_path / model.kind)(tokens), model(tokens))


def test_only_the_options_in_use_are_saved():
    assert not small_palm(rotary_base=10_000.0).settings().keys() & set(ABLATIONS)
    palm = small_palm(**SERIAL)
    assert PaLM.from_settings(json.loads(json.dumps(palm.settings()))).config == palm.config
    assert hash(palm.config) == hash(PaLMConfig(**palm.config.arguments() | {"rotary_scaling": [8, 1, 4, 64]}))


def test_the_options_are_flags():
    flags = "--num-tokens 9 --dim 8 --depth 1 --no-parallel-block --norm rms --ff-dim 24 --rotary-scaling 32 1 4 8192"
    expected = PaLMConfig(9, 8, 1, parallel_block=False, norm="rms", ff_dim=24, rotary_scaling=(32, 1, 4, 8192))
    assert parse(PaLMConfig, flags.split(), "pretrain") == expected


@pytest.mark.parametrize(
    "wrong",
    [
        *({"kv_heads": value} for value in (0, 3, 4)),
        *({"rotary_scaling": value} for value in ((), (0,), (8, 1), (8, 4, 1, 64), "8", {"factor": 8}, (torch.nan,))),
        *({"norm": "batch"}, {"norm_eps": 0}, {"ff_dim": 1.5}, {"rotary_base": 0}, {"tie_embeddings": "no"}),
    ],
    ids=str,
)
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        small_palm(**wrong)


def test_a_parallel_block_of_the_users_is_not_swapped_for_a_serial_one():
    mine = type("Mine", (PaLM,), {"block_class": type("MyBlock", (ParallelBlock,), {})})
    with pytest.raises(ValueError, match="does not suit MyBlock"):
        mine(num_tokens=9, dim=8, depth=1, parallel_block=False)


@each_variant
def test_weights_and_flops_are_counted(options):
    palm = small_palm(**options)
    matrices = sum(weight.numel() for name, weight in palm.named_parameters() if "norm" not in name) - 2 * 2 * 16
    assert palm.config.matrix_weights == matrices
    assert palm.config.flops_per_token(0) == 6 * (matrices - 50 * 32)  # a look-up multiplies nothing


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda palm, _: palm.layers[1].ff_out.register_forward_hook(lambda m, x, out: -out), "has a hook"),
        (lambda palm, _: setattr(palm.layers[0].ff_norm, "eps", 0.9), "its own eps"),
        (lambda palm, _: setattr(palm.layers[0], "feed_forward", torch.tanh), "its own feed_forward"),
        (lambda palm, _: setattr(palm.output_emb, "max_norm", 1.0), "has options"),
        (lambda _, patch: patch.setattr(SerialBlock, "feed_forward", lambda self, x: x), "feed_forward was replaced"),
    ],
)
def test_an_edit_to_a_serial_model_is_found_and_generated_from(change, cause, monkeypatch):
    palm, prompt = small_palm(**SERIAL), torch.randint(50, (2, 5))
    assert palm.edit() is None
    change(palm, monkeypatch)
    assert cause in palm.edit()
    new, logprobs = palm.generate(prompt=prompt, max_new_tokens=3, return_logprobs=True)
    full = palm(torch.cat((prompt, new), dim=1))[:, 4:-1].log_softmax(dim=-1)
    assert relative_error(logprobs, full.gather(2, new[..., None])[..., 0]) < TOLERANCE[torch.float32]


def test_muon_orthogonalises_each_map_of_a_serial_block_by_itself():
    config = small_palm(**SERIAL).config
    for rows in (96, 64), (128, 128), (32,):  # queries, and keys with values; SwiGLU's halves; an output matrix
        updates = torch.randn(2, sum(rows), 32 if len(rows) == 2 else 128)
        expected = [part.clone() for part in updates.split(rows, dim=1)]
        muon.orthogonalize(expected)
        muon.orthogonalize_maps(updates, config)
        assert relative_error(updates, torch.cat(expected, dim=1)) < 1e-5


def losses(model, runs):
    """For each of `runs`, which are training options, the losses of a few steps of pretraining."""
    base, curves = recipe("tiny"), []
    base = replace(base, model=replace(base.model, **SERIAL | model), data=str(ROOT / "LICENSE"), seq_len=64)
    for options in map(dict, runs):
        ring = options.pop("context_parallel", 1)
        train = replace(base.train, out=None, steps=6, warmup_steps=1, batch_size=4, compile="off", **options)
        loop = pretraining_loop(replace(base, train=train, dropout=0.0, context_parallel=ring))
        curves.append([])
        for _ in range(train.steps):
            loop.train_step(0.5)
            curves[-1].append(loop.stepper.take_means()["loss"])
    return torch.tensor(curves)


@pytest.mark.distributed
@needs_fsdp
def test_ddp_and_fsdp_on_a_ring_train_as_one_process_does():
    runs = [{"device": "cpu", "parallel": "ddp"}, {"device": "cpu", "parallel": "fsdp", "context_parallel": 2}]
    alone = losses({}, [{"device": "cpu"}])[0]
    assert alone[-1] < alone[0] - 0.1
    assert all(relative_error(curve, alone) < 1e-4 for curve in run_ranks(losses, 2, {}, runs)[0])


@pytest.mark.gpu
def test_graphed_pretraining_in_bf16_and_fp8_follows_fp32():
    pytest.importorskip("torchao")
    runs = [{"precision": "fp32", "cuda_graphs": False}, {}, {"fp8": True}]
    exact, bf16, fp8 = losses({"dim": 192, "dim_head": 64}, runs)
    assert 0 < relative_error(bf16, exact) < 0.02 and 0 < relative_error(fp8, exact) < 0.03
