"""The commands as torchrun starts them, and what follows when a process dies."""

import json
import os
import signal
from functools import partial
from unittest import mock

import pytest
import torch
from processes import CONTEXT, loopback, torchrun
from support import ROOT, needs_fsdp, relative_error

from palm_flash import PaLM
from palm_flash.cli import main
from palm_flash.distributed import shards, world
from palm_flash.fast.train import block as fused
from palm_flash.runs.folder import stored_progress
from palm_flash.tasks.pretrain import pretrain, pretraining_loop

pytestmark = pytest.mark.distributed
FLAGS = ["--preset=tiny", "--device=cpu", "--dim=32", "--depth=1", "--seq-len=16", "--batch-size=4", "--dropout=0"]
FLAGS += ["--steps=6", "--eval-every=6", "--sample-tokens=2", f"--data={ROOT}/LICENSE"]
# Rank 1 sends itself a signal, just after it has written its part of the second checkpoint.
VICTIM = """
import os, sys
from palm_flash.cli import main
from palm_flash.runs import folder as run_folder
os.environ.update(environment)
sys.stderr = open(log, "w")
write, calls = run_folder.write_tensors, []
def dying(*args):
    calls.append(write(*args))
    if os.environ["RANK"] == "1" and len(calls) == 2:
        os.kill(os.getpid(), number)
run_folder.write_tensors = dying
main(args)
"""


def weights(folder):
    return torch.nn.utils.parameters_to_vector(PaLM.from_pretrained(folder).parameters())


@needs_fsdp
def test_torchrun_gives_one_folder_and_one_result(tmp_path):
    command = [ROOT / "train.py", *FLAGS, "--parallel", "fsdp", "--context-parallel", "2"]
    summary = torchrun(2, command, tmp_path)
    assert (summary["processes"], summary["path"]["loss"]) == (2, "one sweep")
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["pretrain-1"]
    main(["pretrain", *FLAGS, "--out", str(tmp_path / "alone")])
    assert relative_error(weights(tmp_path / "runs/pretrain-1"), weights(tmp_path / "alone")) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--fp8", "--activation-checkpointing"]], ids=["default", "fp8"])
def test_torchrun_trains_the_default_recipe_with_fsdp_on_nccl(tmp_path, flags, capsys):
    if flags:
        pytest.importorskip("torchao")
    recipe = ["--steps", "60", "--dropout", "0"]
    sharded = torchrun(1, [ROOT / "train.py", *recipe, "--parallel", "fsdp", *flags], tmp_path)
    main(["pretrain", *recipe, "--out", str(tmp_path / "alone")])
    alone = json.loads(capsys.readouterr().out)
    assert sharded["test_bpb"] == pytest.approx(alone["test_bpb"], rel=0.03)
    assert sharded["path"]["loss"] == "one sweep" and sharded["path"]["blocks"] == "fused kernels"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@needs_fsdp
def test_the_rest_exit_when_a_process_is_lost_and_the_last_whole_checkpoint_resumes(tmp_path, number):
    """No torchrun watches these processes, just as none would see a death on another machine."""
    args = ["pretrain", *FLAGS, "--out", str(tmp_path / "run"), "--parallel", "fsdp", "--save-every", "2"]
    shared, processes = os.environ | loopback() | {"WORLD_SIZE": "2"}, []
    for rank in "01":
        names = {"environment": shared | {"RANK": rank}, "log": tmp_path / rank, "number": number}
        processes.append(CONTEXT.Process(target=exec, args=(VICTIM, names | {"args": [*args, "--timeout", "6"]})))
        processes[-1].start()
    processes[0].join(60)
    code = processes[0].exitcode
    for process in processes:
        process.kill()
        process.join()
    assert code == 1 and "rank 0 lost the other processes" in (tmp_path / "0").read_text()
    assert stored_progress(tmp_path / "run")["step"] == 2
    main([*args, "--resume"])
    main(["pretrain", *FLAGS, "--out", str(tmp_path / "alone")])
    assert relative_error(weights(tmp_path / "run"), weights(tmp_path / "alone")) < 1e-4


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@needs_fsdp
def test_one_rank_of_fsdp_trains_and_resumes_like_a_plain_process(config, device, optimizer):
    """On a GPU this is NCCL in bf16, with the Triton block."""
    options = {"device": device.type, "optimizer": optimizer, "dropout": 0.0, "steps": 6}
    options |= {"compile": "off", "eval_every": 6, "sample_tokens": 2}
    options |= {"dim": 128, "heads": 4, "dim_head": 32}
    options |= {"batch_size": 32, "seq_len": 64} if device.type == "cuda" else {"depth": 1}
    expected = pretrain(config("alone", **options))
    sharded = partial(config, parallel="fsdp", accumulate=2, **options)
    with mock.patch.dict(os.environ, loopback(), RANK="0", LOCAL_RANK="0", WORLD_SIZE="1"):
        try:
            pretrain(sharded(stop_after=3))
            loop = pretraining_loop(sharded(resume=True, activation_checkpointing=True))
            assert all(map(shards.is_sliced, loop.stepper.optimizer.weights.values()))
            assert ("nccl" in torch.distributed.get_backend()) == (device.type == "cuda")
            with mock.patch.object(fused, "block", wraps=fused.block) as block:
                loop.train_step(0.5)
            assert block.called == (device.type == "cuda")
            summary = loop.run()
        finally:
            world.leave()
    assert summary["test_bpb"] == pytest.approx(expected["test_bpb"], rel=2e-2 if device.type == "cuda" else 1e-5)
    assert summary["test_bpb"] < 7  # a new model takes 8 bits a byte


def test_a_run_in_a_process_group_leaves_no_cuda_graph_behind(config):
    with mock.patch.dict(os.environ, loopback(), RANK="0", LOCAL_RANK="0", WORLD_SIZE="1"):
        torch.distributed.init_process_group("gloo")
        try:
            loop = pretraining_loop(config(None, steps=1))
            loop.stepper.graphs.by_shapes[()] = "a recording"
            loop.run()
        finally:
            torch.distributed.destroy_process_group()
    assert len(loop.stepper.graphs) == 0
