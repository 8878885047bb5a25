import pytest
import torch
from support import relative_error, small_palm

TOKENS = torch.arange(12).view(2, 6)


def test_a_new_scope_changes_nothing_and_only_its_own_weights_are_listed():
    palm = small_palm().bfloat16()
    before = palm(TOKENS)
    palm.add_finetune_params("new", lora_r=3)
    assert torch.equal(palm(TOKENS, finetune_scope="new"), before)
    tuned, base = set(palm.finetune_parameters("new")), set(palm.palm_parameters())
    assert not tuned & base and tuned | base == set(palm.parameters())


def test_a_merged_scope_gives_the_factored_logits():
    palm = small_palm(finetune_scopes=("a", "b"), qk_rmsnorm=True)
    base, factored = palm(TOKENS), palm(TOKENS, finetune_scope="a")
    assert relative_error(base, factored) > 0.05
    assert torch.equal(palm(TOKENS, finetune_scope="a", disable_lora=True), base)
    palm.merge_finetune_params("a")
    assert relative_error(palm(TOKENS), factored) < 1e-5
    assert list(palm.finetune_modules) == ["b"]


def test_the_default_scope_serves_calls_that_name_none_until_it_is_removed():
    palm = small_palm(finetune_scopes=("a",))
    base, palm.default_scope = palm(TOKENS), "a"
    assert torch.equal(palm(TOKENS), palm(TOKENS, finetune_scope="a"))
    palm.remove_finetune_params("a")
    assert torch.equal(palm(TOKENS), base)


def test_unknown_and_taken_scopes_are_named():
    palm = small_palm(finetune_scopes=("a",))
    with pytest.raises(ValueError, match="no LoRA scope 'b'"):
        palm(TOKENS, finetune_scope="b")
    with pytest.raises(ValueError, match="'a' cannot name a new"):
        palm.add_finetune_params("a")
