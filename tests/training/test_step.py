import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import relative_error, small_palm
from torch.nn.utils import parameters_to_vector
from torch.profiler import ProfilerActivity, profile

from palm_flash.tasks.pretrain import pretraining_loop
from palm_flash.training import muon, optimizer, report
from palm_flash.training.config import TrainConfig
from palm_flash.training.step import Stepper
from palm_flash.training.task import Loss, Task


class Masked(Task):
    updates = evaluate = saved = None

    def __init__(self, model):
        self.model = model

    def loss(self, batch):
        return Loss(*self.model.summed_loss(batch["tokens"], batch["mask"]))


def stepper(palm, **options):
    made = Stepper(Masked(palm), TrainConfig(**{"steps": 1, "precision": "fp32", "compile": "off"} | options))
    made.optimizer.set_rates(0, 1.0)
    return made


def ragged_batch(device):
    return {
        "tokens": torch.randint(50, (2, 31)).to(device),
        "mask": (torch.arange(31) < torch.tensor([[3], [31]])).to(device),
    }


def test_micro_batches_of_2_and_30_tokens_update_as_pytorch_does_on_their_mean(device):
    ours = small_palm().to(device)
    theirs, start = copy.deepcopy(ours), parameters_to_vector(ours.parameters())
    step = stepper(ours, lr=0.01, weight_decay=0.5, clip=0.5)
    groups = [{"params": [w], "weight_decay": 0.5 * ("proj" in name)} for name, w in theirs.named_parameters()]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))
    for _ in range(3):
        batch = ragged_batch(device)
        step([{name: tensor[i : i + 1] for name, tensor in batch.items()} for i in range(2)])
        optimizer.zero_grad()
        (loss := theirs(**batch, return_loss=True)).backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        optimizer.step()
        assert step.take_means() == pytest.approx({"loss": loss.item(), "grad_norm": norm.item()}, rel=1e-4)
    assert relative_error(*(parameters_to_vector(palm.parameters()) - start for palm in (ours, theirs))) < 1e-3


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_an_fp16_overflow_skips_the_update_and_halves_the_scale(device, optimizer):
    step = stepper(small_palm().to(device), precision="fp16", optimizer=optimizer, weight_decay=0.1)
    step([ragged_batch(device)])
    step.optimizer.loss_scale.fill_(2.0**30)
    before = copy.deepcopy(step.optimizer.state())
    step([ragged_batch(device)])
    before["loss_scale"] /= 2
    assert all(torch.equal(tensor, before[name]) for name, tensor in step.optimizer.state().items())
    assert step.take_means()["skipped_updates"] == 1


def test_our_adamw_is_pytorchs_and_skips_an_overflow(device, monkeypatch):
    monkeypatch.setattr(optimizer, "LARGE", 1000)
    palm = small_palm().to(device)
    steps = [stepper(model, lr=0.01, weight_decay=0.5) for model in (copy.deepcopy(palm), palm)]
    steps[0].optimizer.adamw_update = optimizer.adamw_update
    for scale in (1.0, torch.inf, 1.0):
        batch = ragged_batch(device)
        for step in steps:
            step.optimizer.loss_scale.fill_(scale)
            step([batch])
    ours, theirs = (step.optimizer.state() for step in steps)
    assert all(relative_error(ours[name], theirs[name]) < 1e-4 for name in ours)


def test_muon_orthogonalises_each_map_of_a_fused_matrix_by_itself():
    config = small_palm(dim=64, heads=1).config
    gradients = torch.randn(2, sum(config.parts), 64) * torch.logspace(0, 1, sum(config.parts))[:, None]
    gradients[:, :16] *= 1e-4
    updates = gradients.clone()
    muon.orthogonalize_maps(updates, config)
    for gradient, update in zip(*(t[1].split((16, 32, 256, 256)) for t in (gradients, updates))):
        u, _, vt = torch.linalg.svd(gradient, full_matrices=False)
        in_its_basis = u.T @ update @ vt.T / max(len(update) / 64, 1) ** 0.5
        assert relative_error(in_its_basis, in_its_basis.diag().diag()) < 1e-3
        assert in_its_basis.diag().min() > 0.6 and in_its_basis.diag().max() < 1.25


@pytest.mark.parametrize("shape", [(2, 96, 16), (2, 16, 96)])
def test_equalizing_gives_every_neuron_the_same_step_and_leaves_a_zero_one_alone(device, shape):
    updates, along = torch.randn(shape, device=device), 2 if shape[1] > shape[2] else 1
    updates *= torch.logspace(-3, 0, 96, device=device).unsqueeze(along - 1)
    updates[1] = 0
    before = updates.clone()
    muon.equalize(updates)
    assert torch.cosine_similarity(updates[0], before[0], dim=along - 1).min() > 0.9999 and not updates[1].any()
    steps = updates[0].square().mean(dim=along - 1)
    assert torch.allclose(steps, torch.full_like(steps, 1 / shape[2]))  # as in an orthogonal update


def test_each_decay_shrinks_its_own_weights_alone(device):
    palm, batch = small_palm().to(device), ragged_batch(device)

    def after(**options):
        step = stepper(copy.deepcopy(palm), optimizer="muon", lr=0.1, muon_lr=0.2, **options)
        step.optimizer.set_rates(0, 0.5)
        step([batch])
        return step.optimizer.weights

    plain, decayed = after(), after(weight_decay=0.8, embedding_decay=0.6)
    for name, weight in palm.named_parameters():
        share = 0.08 if "proj" in name else 0.03 if "token_emb" in name else 0
        assert torch.allclose(plain[name] - decayed[name], share * weight, atol=1e-4), name


def test_fp8_without_such_a_gpu_is_a_clear_error():
    with pytest.raises(ValueError, match=r"fp8 needs a GPU of compute capability 8\.9"):
        stepper(small_palm(), fp8=True)


GPU = {"device": "cuda", "dim": 128, "heads": 3, "ff_mult": 2, "seq_len": 128, "batch_size": 8, "steps": 12}


def losses(loop):
    means = []
    for step in range(loop.config.steps):
        loop.train_step(step / loop.config.steps)
        means.append(loop.stepper.take_means()["loss"])
    return torch.tensor(means)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "fp16"},
        {"activation_checkpointing": True},
        {"short_share": 0.5, "short_len": 32},
        {"muon_equalize": True, "weight_decay": 2.0, "embedding_decay": 2.0},
    ],
)
def test_the_tuned_path_follows_the_plain_one(config, options):
    options = GPU | {"dropout": 0.0} | options
    tuned = pretraining_loop(config(None, **options))
    plain = options | {"flash_attn": False, "cuda_graphs": False, "compile": "off", "precision": "fp32"}
    assert relative_error(losses(tuned), losses(pretraining_loop(config(None, **plain)))) < 0.01
    assert len(tuned.stepper.graphs) == 1 + ("short_len" in options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "path",
    [{}, {"precision": "fp16"}, {"flash_attn": False, "compile": "off"}, {"dim": 80, "heads": 2}],
    ids=["fused", "fp16", "plain", "compiled"],
)
def test_fp8_trains_at_an_odd_size_with_checkpointing_and_saves_plain_keys(config, path):
    pytest.importorskip("torchao")
    options = GPU | {"dropout": 0.0, "seq_len": 347, "batch_size": 3, "optimizer": "adamw"} | path
    fp8, bf16 = (pretraining_loop(config(None, fp8=on, activation_checkpointing=on, **options)) for on in (True, False))
    assert 0 < relative_error(losses(fp8), losses(bf16)) < 0.02
    assert fp8.task.saved().tensors.keys() == bf16.task.saved().tensors.keys()


@pytest.mark.gpu
def test_compiling_muons_kernels_in_a_thread_changes_no_step(config):
    early, late = (pretraining_loop(config(None, **GPU | {"dim_head": 64, "dropout": 0.0})) for _ in range(2))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(early.stepper.optimizer.muon.compile_kernels).result()
    assert relative_error(losses(early), losses(late)) < 2e-3


@pytest.mark.gpu
def test_a_graph_draws_the_dropout_that_eager_steps_draw(config):
    graphed, eager = (
        losses(pretraining_loop(config(None, **GPU, dropout=0.5, cuda_graphs=on))) for on in (True, False)
    )
    assert relative_error(graphed, eager) < 2e-3


@pytest.mark.gpu
def test_steps_run_fused_kernels_and_never_wait_for_the_gpu(config):
    loop = pretraining_loop(config(None, **GPU))
    loop.train_step(0)
    with profile(activities=[ProfilerActivity.CUDA]) as run:
        torch.cuda.set_sync_debug_mode("error")
        try:
            loop.train_step(0.1)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    names = " ".join(event.name for event in run.events())
    assert "cudaGraphLaunch" in names and "_softmax" in names
    backend = report.opening(loop.task, loop.config, loop.stepper, loop.settings)["attention_backend"]
    assert {"cudnn": "cudnn", "flash": "flash_fwd"}[backend] in names
