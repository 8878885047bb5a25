"""The usual changes need no fork: options, an auxiliary loss, an optimizer and a schedule of the user's own."""

import copy
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from processes import run_ranks
from safetensors.torch import load_file, save_file
from support import ROOT, randomized, relative_error
from torch import nn
from torch.nn.utils import parameters_to_vector

from palm_flash.cli import main
from palm_flash.runs.folder import read_metrics
from palm_flash.training.config import TrainConfig
from palm_flash.training.optimizer import sort_weights
from palm_flash.training.parallel import FSDP_ON_CPU
from palm_flash.training.step import Stepper
from palm_flash.training.task import Loss, Task
from palm_flash.training.user_code import palm_class

RL = "--model base --prompts pairs.jsonl --reward token_sum:reward --max-new-tokens 4 --minibatches 1 --eval-samples 4"
COMMANDS = {
    "pretrain": "--preset tiny --data LICENSE --dim 16 --dim-head 8 --seq-len 16 --dropout 0 --sample-tokens 0",
    "sft": "--model base --data pairs.jsonl",
    "reward": "--model base --data pairs.jsonl",
    "dpo": "--model base --data pairs.jsonl --lora",
    "ppo": RL,
    "grpo": f"{RL} --group-size 4",
}
OWN = "--optimizer own_training:nadam --lr-schedule own_training:halving --lr 0.01"


def run(name, flags):
    shared = "--model-class own_training:Mixture --device cpu --batch-size 4 --steps 4 --eval-every 4"
    with mock.patch("palm_flash.runs.monitor.Monitor.draw_curves"):
        main(f"{name} {COMMANDS[name]} {shared} {flags}".split())


def weights(folder):
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(f"{folder}/model/model.safetensors").items())])


def mixture(**options):
    shape = {"num_tokens": 50, "dim": 32, "depth": 2, "heads": 2, "dim_head": 16}
    return randomized(palm_class("own_training:Mixture")(**shape | options))


@pytest.fixture(autouse=True, scope="module")
def files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("own"))
        patch.setattr(sys, "path", list(sys.path))
        for source in ("tests/fixtures/own_training.py", "LICENSE"):
            shutil.copy(ROOT / source, ".")
        rows = ({"prompt": f"{n}:", "chosen": " good", "rejected": " bad"} for n in range(10, 30))
        Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        Path("token_sum.py").write_text("def reward(tokens, *, mask, prompt_mask):\n    return tokens.sum(1)\n")
        run("pretrain", "--experts 2 --gains 0.5 2 --out base")
        yield
    for module in ("own_training", "token_sum"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_resumes_them_exactly_and_notes_an_edit(name, capsys):
    run(name, f"{OWN} --out {name}-whole")
    run(name, f"{OWN} --out {name}-parts --stop-after 2")
    lines = read_metrics(Path(f"{name}-whole"))
    assert lines[-1]["lr"] == pytest.approx(0.01 * 0.5**0.75) and lines[0]["auxiliary_loss"] > 0
    source = Path("own_training.py").read_text()
    try:
        for edit, stop in ("# a comment", 3), ("UNUSED = 1", 4):
            Path("own_training.py").write_text(f"{source}{edit}\n")
            main([name, "--out", f"{name}-parts", "--resume", "--stop-after", str(stop)])
            assert ("the code in own_training has changed" in capsys.readouterr().err) == (stop == 4)
    finally:
        Path("own_training.py").write_text(source)
    whole, parts = (load_file(f"{name}-{kind}/state/state.safetensors") for kind in ("whole", "parts"))
    assert any("exp_avg" in key for key in whole)
    assert all(torch.equal(whole[key], parts[key]) for key in whole.keys() - {"optimizer/"})  # that one is a pickle


@pytest.mark.parametrize("name", ["dpo", "ppo", "grpo"])
def test_the_auxiliary_loss_is_of_the_pass_that_learns(name, monkeypatch):
    kind, seen = palm_class("own_training:Mixture"), []
    own = kind.auxiliary_loss
    monkeypatch.setattr(kind, "auxiliary_loss", lambda self: seen.append(own(self)) or seen[-1])
    run(name, "--lora --steps 1 --out None")
    assert seen and all(loss.requires_grad for loss in seen)


class NextToken(Task):
    updates = evaluate = saved = None

    def __init__(self, model):
        self.model = model

    def loss(self, batch):
        return Loss(*self.model.summed_loss(batch["tokens"]))


def test_micro_batches_update_as_the_plain_loop_does_with_the_auxiliary_loss_once(device):
    ours = mixture(penalty=3.0).to(device)
    theirs, start = copy.deepcopy(ours), parameters_to_vector(ours.parameters())
    config = TrainConfig(steps=1, precision="fp32", compile="off", optimizer="own_training:nadam", lr=0.02, clip=0.5)
    stepper, optimizer = Stepper(NextToken(ours), config), torch.optim.NAdam(theirs.parameters(), 0.01)
    stepper.optimizer.set_rates(0, 0.5)
    for tokens in torch.randint(50, (3, 4, 9), device=device):
        stepper([{"tokens": part} for part in tokens.split((1, 3))])
        total, count = theirs.summed_loss(tokens)
        (loss := total / count + theirs.auxiliary_loss()).backward()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        expected = {"loss": loss.item(), "auxiliary_loss": theirs.auxiliary_loss().item(), "grad_norm": norm.item()}
        assert stepper.take_means() == pytest.approx(expected, rel=1e-3)
    assert relative_error(*(parameters_to_vector(palm.parameters()) - start for palm in (ours, theirs))) < 1e-2


def test_the_users_optimizer_never_sees_an_overflow():
    stepper = Stepper(NextToken(mixture()), TrainConfig(steps=1, device="cpu", optimizer="own_training:nadam"))
    before = copy.deepcopy(stepper.optimizer.weights)
    stepper.optimizer.loss_scale.fill_(torch.inf)
    stepper([{"tokens": torch.randint(50, (2, 9))}])
    assert all(torch.equal(weight, before[name]) for name, weight in stepper.optimizer.weights.items())


def on_each_rank(folder, lines):
    os.chdir(folder)
    for flags in lines:
        run("pretrain", flags)


@pytest.mark.distributed
def test_two_processes_stop_and_resume_to_the_weights_of_one():
    cases = {"own": OWN, "muon": "--optimizer muon --lr-schedule cosine"}
    ways = [(name, parallel) for name in cases for parallel in ("ddp", "fsdp")[: 1 + FSDP_ON_CPU]]
    lines = [f"{cases[name]} --parallel {parallel} --out {name}-{parallel}" for name, parallel in ways]
    run_ranks(on_each_rank, 2, os.getcwd(), [f"{x} {end}" for x in lines for end in ("--stop-after 2", "--resume")])
    for name, flags in cases.items():
        run("pretrain", f"{flags} --out {name}-alone")
    assert max(relative_error(weights(f"{name}-{way}"), weights(f"{name}-alone")) for name, way in ways) < 2e-4


def test_a_config_class_gives_flags_that_are_saved_and_compared(capsys):
    main(["pretrain", "--config", "base/config.toml", "--out", "again"])
    assert torch.equal(weights("again"), weights("base"))
    run("pretrain", "--model base --penalty 0.25 --out more")
    config = palm_class("own_training:Mixture").from_pretrained("more").config
    assert (config.experts, config.gains, config.penalty, config.qk_rmsnorm) == (2, (0.5, 2.0), 0.25, True)
    run("pretrain", "--model-class None --out stock")
    capsys.readouterr()
    main(["compare", "base", "stock"])
    assert [json.loads(line)["settings"]["experts"] for line in capsys.readouterr().out.splitlines()] == [2, None]
    with pytest.raises(SystemExit):
        run("pretrain", "--help")
    assert "--experts N Experts in each block. (default: 3)" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model-class own_training:Clashing", "seed of ClashingConfig would hide the flag --seed"),
        ("--out base --resume --experts 5", "trained with experts=2, not 5"),
        ("--out base --resume --lr-schedule cosine", "trained with lr_schedule=linear"),
        ("--model base --experts 5", "experts. is .2, 16, 16. in base"),
        ("--optimizer own_training:missing", "has no function missing"),
        ("--optimizer builtins:slice", "must return a torch.optim.Optimizer, not slice"),
        ("--lr-schedule builtins:str", "must give a number"),
        ("--lr-schedule step", "linear, cosine or MODULE:FUNCTION"),
    ],
)
def test_a_mistake_is_named(flags, cause):
    with pytest.raises(SystemExit, match=cause):
        run("pretrain", f"--out None {flags}")


def test_cosine_changes_only_the_shape_of_the_fall():
    config = TrainConfig(steps=100, warmup_steps=10, decay_share=0.4, lr_schedule="cosine")
    shares = [config.schedule(step, step / 100) for step in (4, 30, 60, 70, 80, 100)]
    assert shares == pytest.approx([0.5, 1, 1, (1 + 0.5**0.5) / 2, 0.5, 0])


def test_only_real_matrices_go_to_muon_and_each_expert_is_orthogonalised_alone(device):
    palm = mixture(depth=1)
    block = palm.layers[0]
    block.router, block.table, block.conv = nn.Linear(32, 64), nn.Embedding(64, 32), nn.Conv1d(32, 32, 3)
    block.expert_bias = nn.Parameter(torch.zeros(64, 32))
    palm.to(device)
    matrices, embeddings = sort_weights(palm)
    names = {weight: name.removeprefix("layers.0.") for name, weight in palm.named_parameters()}
    assert {names[weight] for weight in matrices} == {"proj_in.weight", "proj_out.weight", "experts"}
    assert {names[weight] for weight in embeddings} == {"token_emb.weight", "table.weight"}

    before = block.experts.detach().clone()
    stepper = Stepper(
        NextToken(palm), TrainConfig(steps=1, precision="fp32", compile="off", optimizer="muon", muon_lr=1.0)
    )
    stepper.optimizer.set_rates(0, 1.0)
    stepper([{"tokens": torch.randint(50, (8, 33), device=device)}])
    largest = torch.linalg.svdvals(block.experts.detach() - before)[:, :16]
    assert largest.min() > 0.6 and largest.max() < 1.25


def test_a_run_whose_experts_had_adamw_goes_on_and_says_so(capsys):
    run("pretrain", "--out sorted --stop-after 2")
    state = {key: tensor.clone() for key, tensor in load_file("sorted/state/state.safetensors").items()}
    old = state.pop("momentum/layers.0.experts")
    save_file(state | {"mean/layers.0.experts": old}, "sorted/state/state.safetensors")
    run("pretrain", "--out sorted --resume")
    assert "fits layers.0.experts, so theirs starts from zero" in capsys.readouterr().err
