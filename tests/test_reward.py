import pytest
import torch
from support import TOLERANCE, randomized, relative_error, small_palm

from palm_flash import RewardModel


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("bins", [0, 5])
def test_a_text_scores_the_same_alone_and_padded_on_either_side(causal, bins):
    model = randomized(RewardModel(small_palm(causal=causal), num_binned_output=bins))
    text, junk = torch.randint(50, (1, 9)), torch.randint(50, (1, 4))
    real, prompt, no = (
        torch.ones(1, 9, dtype=torch.bool),
        torch.arange(9)[None] < 3,
        torch.zeros(1, 4, dtype=torch.bool),
    )
    both = [
        torch.cat((torch.cat((a, b), 1), torch.cat((b, a), 1))) for a, b in ((text, junk), (real, no), (prompt, no))
    ]
    assert relative_error(model.score(*both), model.score(text, None, prompt).expand(2)) < TOLERANCE[torch.float32]
    assert torch.equal(model.eval()(*both), model(*both[:2], prompt_lengths=torch.tensor([3, 3])))


def test_a_score_is_the_expected_rating_and_never_varies():
    model = RewardModel(small_palm(ff_dropout=0.5), dropout=0.5, num_binned_output=3, bin_values=[1, 2, 10]).train()
    tokens = torch.randint(50, (4, 8))
    scores = model.score(tokens)
    assert model.training and torch.equal(scores, model.score(tokens))
    torch.testing.assert_close(scores, model.eval()(tokens).softmax(dim=1) @ torch.tensor([1.0, 2, 10]))


@pytest.mark.parametrize("use_lora", [True, False])
@pytest.mark.parametrize("prompt_lengths", [None, torch.tensor([2, 3])])
def test_exactly_the_finetune_parameters_get_a_gradient(use_lora, prompt_lengths):
    palm = small_palm(finetune_scopes=("other",))
    model = RewardModel(palm, use_lora=use_lora)
    model(torch.randint(50, (2, 8)), prompt_lengths=prompt_lengths, labels=torch.tensor([1.0, 2])).backward()
    learning = set(model.finetune_parameters())
    assert learning == {weight for weight in model.parameters() if weight.grad is not None}
    assert {model.prompt_embed, model.response_embed, model.head.weight} <= learning
    assert (model.palm.token_emb.weight in learning) != use_lora
    assert all(weight.requires_grad and weight.grad is None for weight in palm.parameters())


def test_it_starts_from_the_model_as_its_default_scope_makes_it_behave():
    palm, tokens = small_palm(finetune_scopes=("sft",)), torch.randint(50, (2, 8))
    palm.default_scope = "sft"
    assert relative_error(RewardModel(palm).palm(tokens), palm(tokens)) < TOLERANCE[torch.float32]


def test_a_saved_model_keeps_its_scale(tmp_path):
    model, tokens = randomized(RewardModel(small_palm())), torch.randint(50, (2, 8))
    model.offset, model.scale = 300.0, 20.0
    model.save_pretrained(tmp_path / "reward")
    assert torch.equal(RewardModel.from_pretrained(tmp_path / "reward").score(tokens), model.score(tokens))


@pytest.mark.parametrize("label", [-1, 5, 2.5])
def test_a_label_that_is_no_bin_is_refused(label):
    with pytest.raises(ValueError, match="labels run from 0 to 4"):
        RewardModel(small_palm(), num_binned_output=5)(torch.randint(50, (1, 8)), labels=torch.tensor([label]))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 10**400, 1e39])
def test_a_bin_value_that_is_not_finite_is_refused(value):
    with pytest.raises(ValueError, match="bin_values must be numbers"):
        RewardModel(small_palm(), num_binned_output=2, bin_values=[1, value])
