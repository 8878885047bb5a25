import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from processes import run_ranks
from support import TOLERANCE, needs_fsdp, relative_error, small_palm

from palm_flash.data.chat import Message
from palm_flash.data.examples import demonstrations, encode
from palm_flash.data.records import Record
from palm_flash.data.tokenizer import ByteTokenizer
from palm_flash.distributed import world
from palm_flash.tasks.dpo import DPO, DPOConfig
from palm_flash.tasks.reward import RewardConfig, RewardTraining
from palm_flash.tasks.rl.scoring import Scorer
from palm_flash.tasks.sft import SFT, SFTConfig
from palm_flash.tasks.shared.batches import pad
from palm_flash.tasks.shared.dataset import Dataset
from palm_flash.tasks.shared.policy import make_tunable
from palm_flash.training.config import TrainConfig
from palm_flash.training.loop import Loop

BYTES = ByteTokenizer()
RECORDS = {
    "sft": lambda n: Record("", f"{n}:", "x" * (n % 7)),
    "dpo": lambda n: Record("", f"{n}:", f" {n % 10}good", f" {n % 7}grim"),
    "pairs": lambda n: Record("", f"{n}:", f" {n % 10}good", f" {n % 7}grim"),
    "bins": lambda n: Record("", "", f"{n} " + "abcde"[n % 5] * 6, rating=n % 5 + 1.0),
    "regression": lambda n: Record("", "", f"{n} " + "ab"[n % 2] * 6, rating=5000.0 + 1000 * (n % 2) + n),
}


def build(kind, lora=False, palm=None, **train):
    torch.manual_seed(0)
    palm = palm or small_palm(num_tokens=256)
    palm.tokenizer = BYTES
    examples = [encode(RECORDS[kind](n), BYTES, 32, predicted=kind in ("sft", "dpo")) for n in range(61)]
    data = Dataset(kind, examples[:40], examples[40:], {})
    options = {"lora": lora, "train": TrainConfig(**{"steps": 40, "lr": 0.01, "warmup_steps": 2} | train)}
    if kind == "sft":
        return SFT(make_tunable(palm, SFTConfig(**options)), data, SFTConfig(**options))
    if kind == "dpo":
        return DPO(palm, data, DPOConfig(**options))
    return RewardTraining(palm, data, RewardConfig(dropout=0.0, **options))


def gradient(task):
    """Of the first update, with its count, over all processes."""
    (batches,) = task.updates(0, 0.0)
    losses = [task.loss(batch) for batch in batches]
    sum(loss.total for loss in losses).backward()
    flat = torch.cat([weight.grad.flatten() for weight in task.model.parameters() if weight.requires_grad])
    return world.total(flat), world.total(sum(loss.terms for loss in losses)).item()


def test_sft_learns_the_response_and_its_end_token_and_not_the_prompt():
    task = build("sft")
    example = task.data.train[12]
    loss = task.loss(task.batch([example]))
    tokens = torch.tensor([*b"12:xxxxx", 255])
    expected = F.cross_entropy(task.model(tokens[None])[0, 2:-1], tokens[3:], reduction="sum")
    assert loss.terms == 6 and relative_error(loss.total, expected) < TOLERANCE[torch.float32]


def test_sft_takes_a_loss_on_each_assistant_turn_and_on_nothing_between(device):
    task = build("sft", palm=small_palm(num_tokens=256).to(device))
    context = Message("user", "a"), Message("assistant", "b", True), Message("user", "c")
    record = Record("", "", "", context=context, replies=((Message("assistant", "d", True),),))
    loss = task.loss(task.batch(demonstrations(record, BYTES, 64, layout=2)))
    text = b"\n\nHuman: a\xff\n\nAssistant: b\xff\n\nHuman: c\xff\n\nAssistant: d\xff"
    tokens = torch.tensor(list(text), device=device)
    learned = torch.tensor([text.index(reply) + i for reply in (b" b", b" d") for i in range(3)], device=device)
    expected = F.cross_entropy(task.model(tokens[None])[0, learned - 1], tokens[learned], reduction="sum")
    assert loss.terms == 6 and relative_error(loss.total, expected) < TOLERANCE[torch.float32]


@pytest.mark.parametrize(
    ("metadata", "rows"), [({}, [255]), ({"end_token_trained": False}, [255]), ({"end_token_trained": True}, [])]
)
def test_adapters_train_the_end_tokens_row_alone_and_only_while_it_is_untrained(metadata, rows, device):
    palm = small_palm(num_tokens=256).to(device)
    palm.metadata, before = metadata, palm.token_emb.weight.detach().clone()
    task = build("sft", lora=True, palm=palm, steps=4)
    Loop(task, task.train).run()
    assert (palm.token_emb.weight != before).any(dim=1).nonzero().flatten().tolist() == rows
    assert task.saved().metadata["end_token_trained"]


@pytest.mark.parametrize("kind", [SFTConfig, RewardConfig, DPOConfig])
def test_lora_has_ten_times_the_default_rate_and_a_given_rate_stays(kind):
    tuned = kind(lora=True)
    assert tuned.train.lr == replace(tuned, lora_r=4).train.lr == 10 * kind().train.lr
    assert kind(lora=True, train=TrainConfig(steps=1, lr=3e-4)).train.lr == 3e-4


@pytest.mark.parametrize("lora", [False, True])
def test_the_first_dpo_loss_is_ln_2_despite_dropout_and_an_earlier_scope(lora):
    palm = small_palm(num_tokens=256, ff_dropout=0.1, attn_dropout=0.1, finetune_scopes=("sft",))
    palm.default_scope = "sft"
    task = build("dpo", lora, palm.train())
    ((batch,),) = task.updates(0, 0.0)
    loss = task.loss(batch)
    assert (loss.total / loss.terms).item() == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_raises_held_out_preference_accuracy_above_half(lora):
    task = build("dpo", lora, steps=15)
    assert task.evaluate()["valid_accuracy"] == 0.5
    assert Loop(task, task.train).run()["valid_interval"][0] > 0.5


@pytest.mark.parametrize("kind", ["pairs", "bins", "regression"])
def test_a_reward_model_beats_the_baseline_and_scores_on_the_scale_of_the_ratings(kind, device):
    task = build(kind, palm=small_palm(num_tokens=256).to(device))
    summary = Loop(task, task.train).run()
    assert summary["valid_interval"][0] > summary["baseline_accuracy"] and summary["last_accuracy"] > 0.9
    if kind != "pairs":
        scores = task.model.score(**pad([example.rows[0] for example in task.data.valid], device)).cpu()
        ratings = torch.tensor([example.record.rating for example in task.data.valid])
        assert (scores - ratings).abs().mean() < 0.3 * ratings.std()


@pytest.mark.parametrize("kind", ["bins", "regression"])
def test_on_ratings_the_closest_scores_are_kept_and_not_an_early_lucky_accuracy(kind):
    task = build(kind, steps=3, eval_every=1)
    loop, evaluate = Loop(task, task.train), task.evaluate
    figures = {1: (0.456, 0.748), 2: (0.439, 0.774), 3: (0.448, 0.771)}
    task.evaluate = lambda: evaluate() | dict(zip(("valid_accuracy", "valid_r2"), figures[loop.step]))
    assert loop.run()["best_step"] == 2


@pytest.mark.parametrize("kind", ["pairs", "bins"])
@pytest.mark.parametrize("ended", [True, False])
def test_a_rollout_scores_as_the_same_text_did_in_training(kind, ended):
    task = build(kind, steps=5)
    Loop(task, task.train).run()
    example, model = task.data.valid[0], task.model.eval()
    ids = example.prompt + example.responses[0][: None if ended else -1]
    reward = Scorer(model, model.palm)([(ids[:3], ids[3:])])  # for bins, a prompt where training had none
    assert relative_error(reward, model.expected(task.predict(task.batch([example])))[:1]) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("kind", RECORDS)
def test_micro_batches_give_the_same_gradient(kind):
    (whole, terms), (split, split_terms) = (gradient(build(kind, accumulate=parts)) for parts in (1, 5))
    assert terms == split_terms and relative_error(split, whole) < TOLERANCE[torch.float32]


def rows_moved_under_fsdp():
    task = build("sft", lora=True, steps=2, parallel="fsdp")
    before = task.model.token_emb.weight.detach().clone()
    Loop(task, task.train).run()
    return (task.model.token_emb.weight.full_tensor() != before).any(dim=1).nonzero().flatten().tolist()


@needs_fsdp
@pytest.mark.distributed
def test_a_sharded_embedding_learns_the_end_tokens_row_alone():
    assert list(run_ranks(rows_moved_under_fsdp, 2)) == [[255], [255]]


def gradients_and_figures():
    tasks = [build(kind, batch_size=size) for kind in RECORDS for size in (1, 5)]  # 1 leaves a process with nothing
    results = [gradient(task) for task in tasks]
    with torch.no_grad():
        return [(*result, task.evaluate()) for result, task in zip(results, tasks)]


@pytest.mark.distributed
def test_two_processes_give_the_gradient_and_figures_of_one():
    for results in run_ranks(gradients_and_figures, 2):
        for (flat, terms, figures), (expected, count, alone) in zip(results, gradients_and_figures()):
            assert terms == count and relative_error(flat, expected) < TOLERANCE[torch.float32]
            assert all(figures[name] == pytest.approx(alone[name], rel=1e-4) for name in alone.keys() - {"baseline"})


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["sft", "dpo", "bins"])
def test_accumulated_updates_replay_graphs_and_follow_whole_batches(kind):
    def losses(accumulate):
        torch.manual_seed(0)
        palm = small_palm(num_tokens=256, dim=128, heads=4, dim_head=32, ff_mult=2).cuda()
        task = build(kind, palm=palm, accumulate=accumulate, batch_size=8, lr=1e-3)
        loop, curve = Loop(task, task.train), []
        for _ in range(15):
            loop.train_step(0.5)
            curve.append(loop.stepper.take_means()["loss"])
        assert 1 <= len(loop.stepper.graphs) <= 3
        return torch.tensor(curve)

    assert relative_error(losses(4), losses(1)) < 0.02
