"""Pretraining on several processes against one: DDP, FSDP2, rings, and checkpoints that move between them."""

import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from processes import run_ranks
from support import TOLERANCE, needs_fsdp, relative_error, small_palm
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from palm_flash import PaLM
from palm_flash.distributed import shards, world
from palm_flash.distributed.context_parallel import ContextParallel
from palm_flash.fast import chooser, edits
from palm_flash.runs import folder as run_folder
from palm_flash.runs.monitor import Monitor
from palm_flash.tasks.pretrain import pretrain, pretraining_loop
from palm_flash.training import muon

pytestmark = pytest.mark.distributed
# Nothing divides: 7 rows, 15 tokens, 3 blocks, and on three processes no matrix's rows.
ODD = {"batch_size": 7, "seq_len": 15, "depth": 3, "qk_rmsnorm": True, "dropout": 0.0, "steps": 3, "log_every": 1}
ODD |= {"z_loss": 1e-3, "eval_every": 3, "sample_tokens": 2}
AFTER_TRAINING = 2e-4  # both optimizers magnify the rounding of a small gradient


def changed(config, **train):
    return replace(config, train=replace(config.train, **train))


def weights(config):
    return PaLM.from_pretrained(config.train.out).state_dict()


def logged(config):
    lines = map(json.loads, Path(config.train.out, "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines for name in ("step", "loss", "grad_norm", "valid_bpb") if name in line]


def assert_same_run(config, reference, tolerance=AFTER_TRAINING):
    assert logged(config) == pytest.approx(logged(reference), rel=tolerance), config.train.out
    ours, theirs = weights(config), weights(reference)
    assert max(relative_error(ours[name], theirs[name]) for name in theirs) < tolerance, config.train.out


def train_all(configs):
    """For each run, its test figure, the matrices that this rank orthogonalised, and the weights that it holds."""
    results = []
    for config in configs:
        counted = mock.patch.object(muon, "orthogonalize_maps", wraps=muon.orthogonalize_maps)
        with counted as calls, mock.patch.object(Monitor, "draw_curves"):
            loop = pretraining_loop(config)
            figure = loop.run().get("test_bpb")
        held = sum(shards.local(weight).numel() for weight in loop.stepper.optimizer.weights.values())
        results.append((figure, sum(len(call.args[0]) for call in calls.call_args_list), held))
    return results


@pytest.mark.parametrize("ranks", [3, 4])
@needs_fsdp
def test_several_processes_train_as_one_does(config, ranks):
    """Two processes, and FSDP2 without a ring, are in the test of checkpoints below."""
    cases = {
        3: [("ddp", "muon", 1, 2), ("fsdp", "adamw", 3, 1)],
        4: [("ddp", "adamw", 2, 1), ("fsdp", "muon", 2, 2)],
    }[ranks]
    alone = {optimizer: config(optimizer, optimizer=optimizer, **ODD) for optimizer in ("muon", "adamw")}
    expected = dict(zip(alone, train_all(alone.values())))
    names = "parallel", "optimizer", "context_parallel", "accumulate"
    configs = [config(str(c), **dict(zip(names, c)), activation_checkpointing=c[3] == 2, **ODD) for c in cases]
    for run, results in zip(configs, zip(*run_ranks(train_all, ranks, configs))):
        assert_same_run(run, alone[run.train.optimizer])
        (figures, matrices, held), (figure, all_matrices, all_held) = zip(*results), expected[run.train.optimizer]
        assert figures == pytest.approx([figure] * ranks, rel=1e-5)
        assert sum(matrices) == all_matrices and max(matrices) <= all_matrices * 2 / 3
        assert sum(held) == all_held * (ranks if run.train.parallel == "ddp" else 1)


def loss_and_gradient(length, ring):
    torch.manual_seed(0)
    palm = small_palm(z_loss=1e-2, rotary_xpos_scale_base=32, cross_entropy_ignore_index=3)
    tokens = torch.randint(10, (2, length + 1))
    total, count = ContextParallel(world.size(), 60).summed_loss(palm, tokens) if ring else palm.summed_loss(tokens)
    total.backward()
    return [world.total(t) for t in (total.detach(), count, *(weight.grad for weight in palm.parameters()))]


def ring_gradients(lengths):
    return [loss_and_gradient(length, ring=True) for length in lengths]


def test_a_ring_gives_the_loss_and_gradients_of_one_process_at_any_length():
    lengths = 1, 13, 24
    for length, found in zip(lengths, run_ranks(ring_gradients, 3, lengths)[0]):
        assert max(map(relative_error, found, loss_and_gradient(length, ring=False))) < TOLERANCE[torch.float32]


@needs_fsdp
def test_a_checkpoint_resumes_on_any_number_of_processes(config, tmp_path):
    options = ODD | {"steps": 5, "eval_every": 5, "depth": 1, "sample_tokens": 0}
    whole, run = config("whole", **options), config(resume=True, parallel="fsdp", **options)
    pretrain(whole)
    pretrain(changed(run, resume=False, stop_after=1))
    run_ranks(train_all, 3, [changed(run, stop_after=2)])
    assert len(list((tmp_path / "run/state").glob("state-*-of-00003.safetensors"))) == 3
    shutil.copytree(tmp_path / "run", tmp_path / "plain")
    run_ranks(train_all, 2, [changed(run, stop_after=3), changed(run, parallel="ddp", stop_after=4), run])
    assert_same_run(run, whole)
    pretrain(plain := changed(run, out=str(tmp_path / "plain")))
    assert_same_run(plain, whole)

    (tmp_path / "run/state/state-00001-of-00002.safetensors").unlink()
    with pytest.raises(ValueError, match="lacks a file"):
        pretrain(run)


def outcome(work):
    try:
        return work()
    except (ValueError, OSError, SystemExit) as error:
        return repr(error)


def troubles(config):
    """What this rank sees when the last one alone gets a signal, has a fast clock, or has a full disk."""
    last, seen = world.rank() == 1, {}
    Monitor.draw_curves = lambda self: None
    loop = pretraining_loop(config)
    updates = loop.task.updates

    def signalled(step, progress):
        if last and step == 2:
            signal.raise_signal(signal.SIGTERM)
        return updates(step, progress)

    loop.task.updates = signalled
    seen["signal"] = outcome(loop.run)
    write = mock.Mock(side_effect=OSError("No space left")) if last else run_folder.write_tensors
    with mock.patch.object(run_folder, "write_tensors", write):
        seen["disk"] = outcome(lambda: pretrain(changed(config, resume=True)))
    seen["saved"] = pretraining_loop(changed(config, resume=True)).step
    seen["taken"] = outcome(lambda: pretrain(config))
    seen["rows"] = outcome(lambda: pretrain(changed(config, out=None, batch_size=1)))

    loop = pretraining_loop(changed(config, out=None, steps=None, seconds=4))
    clock = mock.Mock(perf_counter=lambda: loop.step * (3.0 if last else 1.0))
    with mock.patch("palm_flash.training.clock.time", clock):
        seen["timed"] = loop.run()["steps"]
    return seen


@needs_fsdp
def test_what_befalls_one_process_is_acted_on_by_all(config):
    first, second = run_ranks(troubles, 2, config(parallel="fsdp", depth=1, optimizer="adamw", eval_every=10))
    assert first == second
    assert (first["signal"], first["saved"], first["timed"]) == ("SystemExit(143)", 3, 4)
    assert "No space" in first["disk"] and "--resume" in first["taken"] and "--batch-size" in first["rows"]


def test_a_ring_that_cannot_be_formed_is_refused(config):
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 2"):
        pretrain(config(context_parallel=2))
    with pytest.raises(ValueError, match="attn_dropout=0"):
        config(context_parallel=2, attn_dropout=0.1)


def blocks_seen(configs):
    seen = []

    def note(block, x, rotary, attention, adapter):
        seen.append((edits.weights_edit(block, block.config) is None, block.proj_in.weight.dtype, rotary.dtype))

    with mock.patch.multiple(chooser, _fits=note, blocks_fallback=lambda *_: None):
        train_all(configs)
    return set(seen)


@needs_fsdp
def test_sharded_blocks_train_in_16_bits_with_weights_that_the_kernels_take(config):
    options = ODD | {"optimizer": "adamw", "steps": 2, "depth": 1}
    pretrain(alone := config("alone", **options))
    runs = [config(name, parallel="fsdp", precision=name, **options) for name in ("bf16", "fp16")]
    expected = {(True, dtype, torch.float32) for dtype in (torch.bfloat16, torch.float16)}
    assert run_ranks(blocks_seen, 2, runs) == [expected] * 2
    for run in runs:
        assert logged(run) == pytest.approx(logged(alone), rel=TOLERANCE[torch.float16])


def exchanges(config):
    """The gradient elements that DDP sends in one update, and the exchanges of Muon on slices."""
    loop, sent = pretraining_loop(config), []
    loop.stepper.parallel.root.register_comm_hook(None, lambda _, bucket: counted(sent, bucket))
    loop.train_step(0.0)
    with mock.patch("torch.distributed.all_to_all_single", wraps=torch.distributed.all_to_all_single) as swap:
        pretraining_loop(changed(config, parallel="fsdp")).train_step(0.0)
    return sum(sent) / sum(weight.numel() for weight in loop.task.model.parameters()), swap.call_count


def counted(sent, bucket):
    sent.append(bucket.buffer().numel())
    return allreduce_hook(None, bucket)


@needs_fsdp
def test_ddp_sends_each_gradient_once_and_muon_exchanges_twice_for_each_shape(config):
    assert run_ranks(exchanges, 2, config(None, accumulate=2, depth=4)) == [(1, 4)] * 2


def test_fsdp_on_a_cpu_with_too_old_a_pytorch_is_refused(config, monkeypatch):
    monkeypatch.setattr("palm_flash.training.parallel.FSDP_ON_CPU", False)
    monkeypatch.setattr("palm_flash.training.parallel.is_sharded", lambda config: True)
    with pytest.raises(ValueError, match="cannot run fsdp on a CPU"):
        pretraining_loop(config())
