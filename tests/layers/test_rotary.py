import pytest
import torch
from support import TOLERANCE, relative_error, small_palm

from palm_flash import PaLMConfig
from palm_flash.layers.rotary import rotary_table, rotate, xpos_limit


@pytest.mark.parametrize("base", [None, 32])
def test_scores_depend_on_distance_alone(base):
    config = PaLMConfig(2, 8, 1, dim_head=8, rotary_xpos_scale_base=base)
    q, k = torch.randn(2, 1, 1, 1, 8, dtype=torch.float64).expand(-1, -1, -1, 40, -1)
    q, k = rotate(q, k, rotary_table(config, torch.arange(40), 40, torch.float64))
    scores = (q @ k.mT)[0, 0]
    assert relative_error(scores[7:, 7:].tril(), scores[:-7, :-7].tril()) < 1e-12
    assert not torch.isclose(scores[9, 0], scores[9, 1])


def test_a_bf16_model_keeps_late_positions_apart():
    palm, tokens = small_palm(depth=1).bfloat16(), torch.randint(50, (1, 2048))
    assert len(rotary_table(palm.config, torch.arange(2048), 2048, torch.bfloat16).unique(dim=0)) == 2048
    assert relative_error(palm(tokens)[:, -64:], palm.double()(tokens)[:, -64:]) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("flash_attn", [True, False])
def test_xpos_is_right_up_to_its_limit_and_refuses_more(device, dtype, flash_attn):
    palm, limit = small_palm(rotary_xpos_scale_base=8, flash_attn=flash_attn).to(device, dtype), xpos_limit(8, dtype)
    tokens = torch.randint(50, (1, limit + 1), device=device)
    with pytest.raises(ValueError, match=f"past {limit} tokens"):
        palm(tokens)
    assert relative_error(palm(tokens[:, 1:]), palm.double()(tokens[:, 1:])) < TOLERANCE[dtype]
