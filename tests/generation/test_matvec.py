"""The two ways to multiply a matrix by one vector on a CPU, and the timing that picks one."""

import pytest
import torch
import torch.nn.functional as F
from support import small_palm

from palm_flash.fast.decode import cpu as matvec


@pytest.mark.parametrize("threads", [1, 2, 6])
@pytest.mark.parametrize("rows", [64, 50, 7])
def test_the_batched_product_equals_the_plain_one(monkeypatch, threads, rows):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, weight = torch.randn(1, 24), torch.randn(rows, 24)
    torch.testing.assert_close(matvec.product(x, weight), F.linear(x, weight))


@pytest.mark.parametrize(("seconds", "is_used"), [(0.5, True), (0.95, False), (1.2, False)])
def test_decoding_takes_the_batched_product_only_where_it_times_clearly_faster(monkeypatch, seconds, is_used):
    palm, prompt, calls, product = small_palm(), torch.tensor([[1, 2]]), [], matvec.product
    expected = palm.generate(8, prompt, temperature=0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(matvec, "_seconds", lambda way, matrices: 1.0 if way is F.linear else seconds)
    monkeypatch.setattr(matvec, "_batch_is_faster", {})
    monkeypatch.setattr(matvec, "product", lambda *inputs: calls.append(1) or product(*inputs))
    assert torch.equal(palm.generate(8, prompt, temperature=0), expected) and bool(calls) == is_used
