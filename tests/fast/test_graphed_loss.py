"""`graphed_loss` gives the loss and gradients of a plain call. On a CPU a stand-in plays the part of the graph."""

import copy
import gc
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from support import relative_error, small_palm

from palm_flash import ParallelBlock
from palm_flash.fast import graphed_loss, graphs
from palm_flash.fast.train import block

pytestmark = pytest.mark.filterwarnings("error:graphed_loss")


def pretend_capture(work, pool=None):
    """As with a real graph, each replay overwrites the same tensors."""
    loss, gradients = result = work()

    def replay():
        new_loss, new_gradients = work()
        for old, new in zip((loss, *gradients), (new_loss, *new_gradients)):
            old is None or old.copy_(new)

    return SimpleNamespace(replay=replay, pool=lambda: None), result


@pytest.fixture
def palm(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(graphed_loss, "_has_graphs", lambda tokens: True)
        monkeypatch.setattr(graphs, "capture", pretend_capture)
        monkeypatch.setattr(graphs, "recording_stream", nullcontext)
        monkeypatch.setattr(graphs, "watched", lambda work, models: None)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.random, "fork_rng", lambda *_, **__: nullcontext())
    return small_palm(dim=128, heads=4, dim_head=32, ff_mult=2, finetune_scopes=("a",)).to(device)


def autocast(device):
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def assert_as_plain(palm, device, lengths=(17, 17, 17), masked=False, **options):
    """All the losses come before one backward pass, each with its own weight, on top of earlier gradients."""
    plain, batches = copy.deepcopy(palm), [torch.randint(50, (4, length), device=device) for length in lengths]
    plain.use_fast_paths = False
    batches[-1][0, -3:] = -100
    masks = [tokens % 5 > 0 if masked else None for tokens in batches]
    with autocast(device):
        losses = torch.stack([palm.graphed_loss(*batch, **options) for batch in zip(batches, masks)])
    expected = torch.stack([plain(*batch, return_loss=True, **options) for batch in zip(batches, masks)])
    for model, each in ((palm, losses), (plain, expected)):
        model.zero_grad()
        model.norm.weight.grad = torch.full_like(model.norm.weight, 0.01)
        (each * torch.arange(1, len(each) + 1, device=device)).sum().backward()
    limit = 0.05 if device.type == "cuda" else 1e-4
    assert relative_error(losses, expected) < limit / 5
    for ours, theirs in zip(palm.parameters(), plain.parameters()):
        assert ours.grad is theirs.grad is None or relative_error(ours.grad, theirs.grad) < limit


def test_losses_and_gradients_follow_shapes_masks_updates_and_scopes(palm, device):
    held = palm(torch.randint(50, (2, 9), device=device), return_loss=True)  # it ties the weights to this stream
    assert_as_plain(palm, device, (17, 9, 17, 9, 17))
    recorded = dict(graphed_loss._recorded[palm].by_shapes)
    with torch.no_grad():
        for weight in palm.parameters():
            weight.add_(torch.randn_like(weight) * 0.03)
    palm.eval().generate(4)
    assert_as_plain(palm.train(), device, (17, 9))
    assert graphed_loss._recorded[palm].by_shapes.keys() == recorded.keys() and len(recorded) == 2
    assert all(graphed_loss._recorded[palm].by_shapes[shape] is graph for shape, graph in recorded.items())
    assert_as_plain(palm, device, masked=True)
    palm.layers.requires_grad_(False)
    assert_as_plain(palm, device, finetune_scope="a")
    assert held.requires_grad and not palm.fixed_shapes


def test_the_recorded_work_runs_on_the_fused_blocks(device, kernel_dtype, monkeypatch):
    palm, tokens = (
        small_palm(dim=128, heads=4, dim_head=32, ff_mult=2).to(device),
        torch.randint(50, (2, 9), device=device),
    )
    expected = torch.autograd.grad(palm(tokens, return_loss=True), list(palm.parameters()))
    fused, run = [], block.block
    monkeypatch.setattr(block, "block", lambda layer, *rest, step: fused.append(layer) or run(layer, *rest, step=step))
    with torch.autocast(device.type, kernel_dtype):
        weights, batches = dict(palm.named_parameters()), [{"tokens": tokens}]
        gradients = graphed_loss._loss_and_gradients(palm, weights, {"return_loss": True}, batches)[1]
    assert fused[-2:] == list(palm.layers) and max(map(relative_error, gradients, expected)) < 0.05


def test_an_edit_after_the_recording_takes_effect(palm, device):
    class Doubled(ParallelBlock):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    assert_as_plain(palm, device)
    palm.layers[0].__class__, palm.activation_checkpointing = Doubled, True
    assert_as_plain(palm, device)
    palm.layers[1].register_forward_hook(lambda module, inputs, out: -out)
    with pytest.warns(UserWarning, match="layers.1 has a hook"):
        assert_as_plain(palm, device)


def test_each_replay_has_its_own_dropout_and_eval_mode_has_none(palm, device):
    palm, tokens = palm.set_dropout(0.25), torch.randint(50, (4, 17), device=device)
    with autocast(device):
        assert len({palm.graphed_loss(tokens).item() for _ in range(4)}) == 4
        losses = [palm.eval().graphed_loss(tokens).item() for _ in range(3)]
        assert losses[1] == losses[2] == pytest.approx(palm(tokens, return_loss=True).item(), rel=0.01)
        with torch.no_grad():
            assert not palm.graphed_loss(tokens).requires_grad


def test_what_no_graph_can_serve_is_named(palm, device, monkeypatch):
    monkeypatch.setattr(graphed_loss, "MAX_SHAPES", 1)
    with pytest.warns(UserWarning, match="more than 1 shapes"):
        assert_as_plain(palm, device, (17, 9, 17))
    with autocast(device), pytest.raises(ValueError, match="token id 50"):
        palm.graphed_loss(torch.full((4, 17), 50, device=device))
    with torch.autocast(device.type, torch.float16), pytest.warns(UserWarning, match="fp16"):
        palm.graphed_loss(torch.randint(50, (4, 17), device=device))


@pytest.mark.gpu
def test_the_graphs_are_freed_with_the_model():
    palm = small_palm().cuda()
    assert_as_plain(palm, torch.device("cuda"))
    gc.collect()
    count = len(graphed_loss._recorded)
    del palm
    gc.collect()
    assert len(graphed_loss._recorded) == count - 1
