"""Records that share a row never see each other, and give the update that padded rows give."""

import copy

import pytest
import torch
from support import TOLERANCE, relative_error, small_palm

from palm_flash import RewardModel
from palm_flash.fast import chooser, graphs
from palm_flash.layers.sequences import Packing
from palm_flash.tasks.shared import batches
from palm_flash.tasks.shared.policy import actions, packed_size, response_logprobs
from palm_flash.training.config import TrainConfig
from palm_flash.training.step import Stepper
from palm_flash.training.task import Loss, Task

SHAPE = {"dim": 128, "heads": 4, "dim_head": 32, "ff_mult": 2}
LLAMA = {"dim": 192, "kv_heads": 2, "parallel_block": False, "norm": "rms"}


def random_rows(count, longest):
    lengths = torch.randint(1, longest, (count, 2)).tolist()
    return [tuple(torch.randint(50, (length,)).tolist() for length in pair) for pair in lengths] + [([], [])]


@pytest.mark.parametrize("options", [{}, {"qk_rmsnorm": True, "rotary_xpos_scale_base": 64}])
@pytest.mark.parametrize("spare", [0, 7, 300])
def test_packed_rows_give_the_states_and_gradients_of_padded_ones(device, options, spare):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    palm, batch = small_palm(**SHAPE | options).to(device), batches.pad(random_rows(5, 40), device)
    tokens, mask = batch["tokens"], batch["mask"]
    upstream, results = torch.randn(int(mask.sum()), 128, device=device), []
    for packed in (int(mask.sum()) + spare, None):
        with torch.autocast(device.type, torch.bfloat16, enabled=bool(packed) and dtype == torch.bfloat16):
            hidden = palm.hidden_states(tokens, mask, packed=packed)[mask].float()
        results.append((hidden, *torch.autograd.grad(hidden, list(palm.parameters()), upstream)))
    assert max(map(relative_error, *results)) < TOLERANCE[dtype]


@pytest.mark.parametrize(("pieces", "options"), [(1, {}), (2, {}), (1, LLAMA)])
def test_a_shared_prompt_is_run_once_and_gives_the_same(device, pieces, options):
    dtype, palm = torch.bfloat16 if device.type == "cuda" else torch.float32, small_palm(**SHAPE | options).to(device)
    rows = [(p, r) for p, _ in random_rows(3, 200)[:3] for _, r in random_rows(3, 40)]  # with an empty response each
    whole = batches.pad(rows, device, pieces=pieces)
    marks = (whole[name].cpu().numpy() for name in ("mask", "prompt_mask"))
    whole |= {name: torch.tensor(a, device=device) for name, a in batches._packing(rows, *marks, pieces).items()}
    assert whole["shared"].sum() == sum(len(prompt) for prompt, _ in rows) * (4 - pieces) // 4
    for batch in batches.split_rows(whole, pieces):
        tokens, mask, results = batch["tokens"], batch["mask"], []
        upstream = torch.randn(int(mask.sum()), palm.config.dim, device=device)
        for packed in (Packing(len(batch["packed"]), batch["shared"]), None):
            with torch.autocast(device.type, torch.bfloat16, enabled=bool(packed) and dtype == torch.bfloat16):
                hidden = palm.hidden_states(tokens, mask, packed=packed)[mask].float()
            results.append((hidden, *torch.autograd.grad(hidden, list(palm.parameters()), upstream)))
        assert max(map(relative_error, *results)) < TOLERANCE[dtype]


def test_a_reward_is_the_same_packed():
    model, batch = RewardModel(small_palm()).eval(), batches.pad(random_rows(4, 9), torch.device("cpu"))
    inputs = batch["tokens"], batch["mask"], batch["prompt_mask"]
    assert relative_error(model.predict(*inputs, packed=int(batch["mask"].sum()) + 3), model.predict(*inputs)) < 1e-5


def test_log_probabilities_are_taken_at_learned_tokens_alone(device):
    palm, rows = small_palm().to(device), [([1, 2], [3, 4, 5]), ([6], [7])]
    batch = batches.pad(rows, device, learned=[[True, False, True], [True]], pieces=1)
    full = palm(batch["tokens"]).log_softmax(dim=-1).gather(2, batch["tokens"].roll(-1, 1)[..., None])[..., 0]
    assert actions(batch).nonzero().tolist() == [[0, 1], [0, 3], [1, 0]]
    assert relative_error(response_logprobs(palm, batch)[0], full * actions(batch)) < 1e-5


def test_micro_batches_that_are_given_the_same_sizes_keep_their_losses(device, monkeypatch):
    monkeypatch.setattr(chooser, "packing_fallback", lambda *_: None)
    palm = small_palm(**SHAPE).to(device)
    groups = random_rows(3, 9), random_rows(3, 300), [([1] * 40, [2, 3])] * 4, [([], [])] * 4
    own = [batches.pad(rows, device, pieces=1) for rows in groups]
    for rows, batch in zip(groups, own):  # as on a GPU
        mask, learned = batch["mask"].cpu().numpy(), (batch["mask"] & ~batch["prompt_mask"]).cpu().numpy()
        batch |= {name: torch.tensor(a, device=device) for name, a in batches._packing(rows, mask, learned, 1).items()}
    alike = batches.same_sizes(own)
    assert len({graphs._shapes([batch]) for batch in alike}) == 1 and alike[2]["shared"].any()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        before, after = (torch.stack([response_logprobs(palm, b)[0].sum(dim=1) for b in each]) for each in (own, alike))
    assert relative_error(after, before) < TOLERANCE[dtype]


def test_rounded_sizes_are_few_and_waste_little():
    sizes = {size: batches._rounded(size, 8) for size in range(512, 2**15)}
    assert len(set(sizes.values())) == 49 and all(size <= rounded < 1.125 * size for size, rounded in sizes.items())


class Responses(Task):
    updates = evaluate = saved = None
    rounded_shapes = True

    def __init__(self, model):
        self.model = model

    def loss(self, batch):
        return Loss(-response_logprobs(self.model, batch)[0].sum(), actions(batch).sum())


@pytest.mark.gpu
@pytest.mark.parametrize(("lora", "options"), [(False, {}), (True, {}), (False, LLAMA)])
def test_packed_and_graphed_tuning_follows_the_plain_path_with_bounded_graphs(lora, options, monkeypatch):
    monkeypatch.setattr("palm_flash.training.step.MAX_GRAPHS", 3)
    monkeypatch.setattr("palm_flash.training.optimizer.LARGE", 10_000)
    palm = small_palm(**SHAPE | options, finetune_scopes=("a",) * lora).cuda()
    if lora:
        palm.default_scope = "a"
        palm.requires_grad_(False).finetune_modules.requires_grad_()
    plain = copy.deepcopy(palm)
    plain.use_fast_paths = False
    tuned = Stepper(Responses(palm), TrainConfig(steps=1, lr=2e-3))
    exact = Stepper(Responses(plain), TrainConfig(steps=1, lr=2e-3, precision="fp32", cuda_graphs=False))
    data, curves = [batches.pad(random_rows(8, 20 + 25 * i), tuned.device, pieces=1) for i in range(6)], []
    for stepper in (tuned, exact):
        stepper.optimizer.set_rates(0, 1.0)
        curves.append(torch.tensor([stepper([batch]) or stepper.take_means()["loss"] for batch in data * 5]))
    assert relative_error(*curves) < 0.003 and curves[0][-6] < curves[0][0] - 0.1
    with tuned.autocast():
        assert len(tuned.graphs) == 3 and packed_size(palm, data[0])
