import pytest
import torch
from support import randomized

from palm_flash import PaLM, RewardModel

peer = pytest.importorskip("palm_rlhf_pytorch")
SIZES = {"num_tokens": 50, "dim": 32, "depth": 2, "heads": 3, "dim_head": 8, "ff_mult": 2}
XPOS = {"rotary_xpos_scale_base": 512}


def peer_palm(**options):
    return randomized(peer.PaLM(**SIZES | options)).eval()


def save(model, edit=lambda key, tensor: tensor, prefix=""):
    torch.save({prefix + key: edit(key, tensor) for key, tensor in model.state_dict().items()}, "peer.pt")
    return "peer.pt"


def shift_gamma(by):
    return lambda key, tensor: tensor + by if key.endswith("gamma") else tensor


def assert_close(ours, theirs):
    assert ours.shape == theirs.shape and (ours - theirs).abs().max() < 1e-4 < theirs.abs().max() / 100


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({}, {}),
        ({"qk_rmsnorm": True}, {}),
        ({"heads": 1, "dim_head": 32, "ff_mult": 4, "depth": 11}, {}),
        ({"causal": False}, {"causal": False}),
        ({"rotary_xpos_scale_base": 16}, {"rotary_xpos_scale_base": 16}),
    ],
)
def test_logits_match_the_peer(tokens, options, changes):
    theirs = peer_palm(**options)
    assert_close(PaLM.from_pretrained(save(theirs), **changes)(tokens), theirs(tokens))
    ours = PaLM(**SIZES | (XPOS if options.get("causal", True) else {}) | options)
    ours.load("peer.pt")
    assert_close(ours(tokens), theirs(tokens))


@pytest.mark.parametrize(("shift", "meaning"), [(0, "'gain-1'"), (1, "'gain'")])
def test_both_meanings_of_gamma_are_recognised_and_reported(tokens, capsys, shift, meaning):
    theirs = peer_palm()
    assert_close(PaLM.from_pretrained(save(theirs, shift_gamma(shift)))(tokens), theirs(tokens))
    assert f"gamma={meaning}" in capsys.readouterr().err


def test_an_unclear_gamma_is_refused_until_it_is_given(tokens):
    theirs = peer_palm()
    theirs.load(save(theirs, shift_gamma(-0.5)))
    with pytest.raises(ValueError, match="pass gamma='gain'"):
        PaLM.from_pretrained(save(theirs, shift_gamma(1)))
    assert_close(PaLM.from_pretrained("peer.pt", gamma="gain")(tokens), theirs(tokens))
    theirs.load("peer.pt")
    ours = PaLM(**SIZES | XPOS)
    ours.load("peer.pt", gamma="gain-1")
    assert_close(ours(tokens), theirs(tokens))
    with pytest.raises(ValueError, match="gamma must be"):
        ours.load("peer.pt", gamma="old")


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
def test_lora_scopes_load_under_any_wrapper(tokens, prefix):
    theirs = peer.PaLM(**SIZES, finetune_scopes=("actor",))
    theirs.add_finetune_params("module", 3)
    with torch.no_grad():
        for weight in randomized(theirs).finetune_modules.parameters():
            weight.mul_(0.5)
    ours = PaLM.from_pretrained(save(theirs, prefix=prefix))
    assert ours.scope_ranks() == {"actor": 8, "module": 3}
    for scope in (None, "actor", "module"):
        assert_close(ours(tokens, finetune_scope=scope), theirs(tokens, finetune_scope=scope))


@pytest.mark.parametrize(("bins", "use_lora", "causal"), [(0, True, True), (5, True, False), (5, False, True)])
def test_rewards_match_the_peer(tokens, bins, use_lora, causal):
    options = {"num_binned_output": bins, "use_lora": use_lora, "lora_r": 4}
    theirs = randomized(peer.RewardModel(peer_palm(causal=causal), **options, sample_from_bins=False)).eval()
    built = RewardModel(PaLM(**SIZES | (XPOS if causal else {}), causal=causal), **options).eval()
    built.load(save(theirs, prefix="module."))
    lengths = torch.tensor([10, 25])
    for ours in (built, RewardModel.from_pretrained("peer.pt", causal=causal)):
        assert_close(ours(tokens), theirs(tokens))
        masks = {"prompt_lengths": lengths, "mask": torch.arange(40) < lengths[:, None] + 9} if causal else {}
        assert_close(ours(tokens, **masks), theirs(tokens, **masks))


@pytest.mark.parametrize("scope", ["reward", "judge", None])
def test_a_reward_model_keeps_only_the_scope_that_it_uses(tokens, scope):
    palm = peer_palm(finetune_scopes=("actor",))
    theirs = randomized(peer.RewardModel(palm, use_lora=scope is not None, reward_lora_scope=scope)).eval()
    assert_close(RewardModel.from_pretrained(save(theirs), reward_lora_scope=scope)(tokens), theirs(tokens))
    if scope != "reward":
        with pytest.raises(ValueError, match="pass reward_lora_scope"):
            RewardModel.from_pretrained("peer.pt")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({}, "rotary_xpos_scale_base=512"),
        (XPOS | {"embed_scale": 8}, "embed_scale=1.0"),
        (XPOS | {"heads": 2}, "heads=3"),
    ],
)
def test_load_names_the_argument_that_would_reproduce_the_file(options, named):
    with pytest.raises(ValueError, match=f"build the model with {named}, or"):
        PaLM(**SIZES | options).load(save(peer_palm()))


def test_a_converted_model_keeps_its_dtype_and_saves_as_ours(tokens):
    ours = PaLM.from_pretrained(save(peer_palm(qk_rmsnorm=True).bfloat16()))
    ours.save_pretrained("ours")
    assert ours(tokens).dtype == torch.bfloat16 and torch.equal(PaLM.from_pretrained("ours")(tokens), ours(tokens))


@pytest.mark.parametrize("part", ["beta", "to_logits", "inv_freq"])
def test_what_our_model_cannot_hold_is_refused(part):
    with pytest.raises(ValueError, match=f"{part}.*cannot be loaded"):
        PaLM.from_pretrained(save(peer_palm(), lambda key, tensor: tensor + 0.1 * (part in key)))


def test_any_missing_misshapen_or_extra_tensor_is_refused_in_one_line():
    state = peer.RewardModel(peer_palm(depth=1, qk_rmsnorm=True), num_binned_output=3).state_dict()
    files = [state | {"extra": torch.ones(1)}]
    for key, tensor in state.items():
        files.append({name: t for name, t in state.items() if name != key})
        files += [state | {key: other} for other in (tensor[..., :-1], tensor[:0], tensor.sum(), tensor.long())]
    for tensors in files:
        torch.save(tensors, "peer.pt")
        with pytest.raises(ValueError, match=r"\A.*\Z"):
            RewardModel.from_pretrained("peer.pt")
