"""`palm-flash quantize`, and the folder that it writes."""

import io
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import randomized, relative_error, small_palm

from palm_flash import PaLM, RewardModel
from palm_flash.cli import main
from palm_flash.data.tokenizer import ByteTokenizer
from palm_flash.fast import chooser
from palm_flash.runtime.quantized import Int8Linear
from palm_flash.tasks.shared.loading import load_for_text

TEXT = " ".join(f"{i} is {'odd' if i % 2 else 'even'}." for i in range(300))
TUNING = "--data pairs.jsonl --seq-len 32 --batch-size 4 --steps 2"


def run(capsys, command):
    main(command.split())
    return capsys.readouterr().out


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def palm(capsys):
    """A float model, saved in model/ and quantized in int8/, and files to use them on."""
    palm = small_palm(num_tokens=256, finetune_scopes=("used",)).eval()
    palm.default_scope, palm.tokenizer, palm.metadata = "used", ByteTokenizer(), {"chat": 2, "trained_length": 64}
    palm.save_pretrained("model")
    before = contents("model")
    result = json.loads(run(capsys, "quantize --model model --out int8"))
    assert contents("model") == before and result["int8_layers"] == 4 and result["bytes"] < result["bytes_before"] / 2
    Path("text.txt").write_text(TEXT)
    pairs = ({"prompt": f"{i} is", "chosen": " odd", "rejected": " even"} for i in range(1, 40, 2))
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    return palm


def test_the_copy_is_int8_with_lora_merged_and_takes_the_decode_kernels(palm, tokens, device):
    int8 = PaLM.from_pretrained("int8").to(device)
    assert all(type(layer) is Int8Linear for block in int8.layers for layer in (block.proj_in, block.proj_out))
    assert (int8.metadata, int8.tokenizer, int8.scope_ranks()) == (palm.metadata, palm.tokenizer, {})
    assert 0 < relative_error(int8(tokens.to(device)), palm(tokens)) < 0.02
    assert device.type == "cpu" or chooser.decoding_fallback(int8, int8.norm.weight.device) is None
    new = int8.generate(prompt=tokens[0, :8].to(device), max_new_tokens=20, temperature=0)
    assert torch.equal(int8(torch.cat((tokens[0, :8].to(device), new))[None])[0, 7:-1].argmax(dim=-1), new)


def test_it_costs_a_trained_model_under_half_a_percent_in_bits_per_byte(palm, capsys):
    quiet = "--device cpu --sample-tokens 0"
    run(capsys, f"pretrain --preset tiny --data text.txt --seq-len 32 --batch-size 8 --steps 40 {quiet} --out run")
    run(capsys, "quantize --model run --out small")
    scored = (run(capsys, f"eval --model {name} --data text.txt --device cpu") for name in ("run", "small"))
    before, after = (json.loads(line)["bpb"] for line in scored)
    assert before < 3 and after == pytest.approx(before, rel=0.005)


def test_every_command_takes_the_folder(palm, capsys, monkeypatch, tokens, device):
    monkeypatch.setattr("palm_flash.tasks.sft.SAMPLE_TOKENS", 4)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    on = f"--device {device.type}"
    assert run(capsys, f"generate --model int8 --prompt 7 --max-new-tokens 4 {on}")
    assert run(capsys, f"chat --model int8 --max-new-tokens 4 {on}")
    for command in ("sft", "dpo", "reward"):
        run(capsys, f"{command} --model int8 --lora {TUNING} --out {command} {on}")
    run(capsys, "quantize --model sft --out merged")
    assert relative_error(PaLM.from_pretrained("merged")(tokens), PaLM.from_pretrained("sft")(tokens)) < 0.02
    for command in ("ppo", "grpo"):
        flags = "--prompts pairs.jsonl --steps 1 --batch-size 8 --max-new-tokens 4 --epochs 1 --eval-samples 2"
        run(capsys, f"{command} --model merged --lora --reward reward {flags} --out {command} {on}")
    for folder in ("sft", "dpo", "ppo", "grpo"):
        assert type(PaLM.from_pretrained(folder).layers[0].proj_in) is Int8Linear
    assert len(run(capsys, f"score --model reward --data pairs.jsonl {on}").splitlines()) >= 20
    run(capsys, "export --model sft --out exported")
    assert relative_error(PaLM.from_pretrained("exported")(tokens), PaLM.from_pretrained("sft")(tokens)) < 1e-5


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"sft --model int8 {TUNING} --out new", "cannot learn; tune it with --lora"),
        (f"reward --model int8 {TUNING} --out new", "cannot learn; tune it with --lora"),
        ("pretrain --model int8 --data text.txt --steps 1 --out new", "int8 weights, which cannot learn"),
        (f"sft --model model --quantize int8 {TUNING} --out new", "add --lora"),
        ("quantize --model int8 --out new", "quantized already"),
        ("quantize --model model --out model", "not an empty folder"),
        ("quantize --model model --out int8", "not an empty folder"),
        ("quantize --model model --out text.txt", "not an empty folder"),
        ("quantize --model model --out model/model", "would hide the one in"),
        ("export --model model --out int8/model", "would hide the one in"),
        ("quantize --model model --out small.gguf", "run export and then llama-quantize"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_reason_and_changes_no_file(palm, command, message):
    before = contents(".")
    with pytest.raises(SystemExit, match=message):
        main(command.split())
    assert contents(".") == before


def test_a_save_hides_no_model(palm):
    with pytest.raises(FileExistsError, match="would hide the one in"):
        palm.save_pretrained("int8/model")


def test_a_reward_model_is_quantized_and_keeps_its_adapters(palm, capsys, tokens):
    (reward := randomized(RewardModel(palm))).save_pretrained("reward")
    run(capsys, "quantize --model reward --out small")
    assert 0 < relative_error(RewardModel.from_pretrained("small").score(tokens), reward.score(tokens)) < 0.05


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("scale", lambda t: None, "lacks a valid 'layers.1.proj_in.scale'"),
        ("scale", lambda t: t[1:], "lacks a valid"),
        ("scale", lambda t: t * torch.nan, "lacks a valid"),
        ("scale", lambda t: -t, "lacks a valid"),
        ("scale", lambda t: t.int(), "lacks a valid"),
        ("weight", lambda t: t[:, 1:], r"is \(\d+, 31\) in"),
        ("weight", lambda t: t.float(), "'layers.1.proj_in.scale' is .* and absent in the model"),
        ("weight", lambda t: t.view(torch.uint8), "as torch.uint8"),
    ],
)
def test_a_damaged_tensor_is_named_in_a_folder_without_a_checksum(palm, key, damage, message):
    header = json.loads(Path("int8/config.json").read_text())
    Path("int8/config.json").write_text(json.dumps({name: header[name] for name in header.keys() - {"sha256"}}))
    tensors = {name: tensor.clone() for name, tensor in load_file("int8/model.safetensors").items()}
    tensors[name] = damage(tensors[name := f"layers.1.proj_in.{key}"])
    save_file({name: t.contiguous() for name, t in tensors.items() if t is not None}, "int8/model.safetensors")
    for read in (PaLM.from_pretrained, small_palm(num_tokens=256).load):
        with pytest.raises(ValueError, match=message):
            read("int8")


def test_one_changed_bit_a_zeroed_tail_or_another_models_weights_are_refused(palm, capsys):
    randomized(palm).save_pretrained("other")
    run(capsys, "quantize --model other --out other-int8")
    whole, other = (Path(folder, "model.safetensors").read_bytes() for folder in ("int8", "other-int8"))
    for content in (whole[:-1] + bytes([whole[-1] ^ 1]), whole[:-500] + bytes(500), other):
        Path("int8/model.safetensors").write_bytes(content)
        with pytest.raises(SystemExit, match=r"int8/model.safetensors is damaged, or is another model's"):
            run(capsys, "generate --model int8 --max-new-tokens 1")


def test_a_config_and_weights_from_different_folders_are_refused(palm):
    floats, int8 = (Path(folder, "config.json").read_text() for folder in ("model", "int8"))
    for folder, text, message in (
        ("model", int8, "is of a quantized model"),
        ("int8", floats, "is of an unquantized model"),
        ("int8", int8.replace('"int8"', '"int3"'), "unknown quantization 'int3'"),
    ):
        Path(folder, "config.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            PaLM.from_pretrained(folder)


def test_a_dry_run_gets_the_model_without_its_weights(palm):
    for folder in ("model", "int8"):
        outline, tokenizer = load_for_text(PaLM, folder, None, torch.device("meta"))
        assert all(tensor.is_meta for tensor in outline.state_dict().values())
        assert (tokenizer, outline.metadata) == (palm.tokenizer, palm.metadata)
