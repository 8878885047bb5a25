"""A caller's cache, and so a chat, on the graphed decoders. On a CPU their steps run in Triton's interpreter."""

import copy
from contextlib import nullcontext

import pytest
import torch
from support import relative_error, small_palm

from palm_flash import ParallelBlock
from palm_flash.data.tokenizer import ByteTokenizer
from palm_flash.fast import chooser, compiled, graphs
from palm_flash.fast.decode import decoder, serve
from palm_flash.generation import conversation
from palm_flash.generation.sampling import Sampling


class Edited(ParallelBlock):
    def forward(self, *inputs):
        return 1.5 * super().forward(*inputs)


@pytest.fixture(params=["our step", "own step"])
def models(request, device, kernel_dtype, monkeypatch):
    """A model, its copy for the plain loop, and the requests that a graphed decoder has served."""
    served, chunks = [], serve._chunks
    monkeypatch.setattr(serve, "_chunks", lambda *inputs: served.append(inputs[2]) or chunks(*inputs))
    if device.type == "cpu":
        monkeypatch.setattr("palm_flash.fast.decode.kernels.gemv.tile", lambda K, size, kind: (256, 256, 1))
        monkeypatch.setattr(chooser, "decoding_fallback", lambda *_: "the CPU's own step is not wanted")
        monkeypatch.setattr(graphs, "recording_stream", nullcontext)
        monkeypatch.setattr(graphs, "watched", lambda work, models: work() or "there is no GPU")
    if device.type == "cpu" and request.param == "our step":
        monkeypatch.setattr(decoder, "GRAPHED_PROMPT_VALUES", 0)
        monkeypatch.setattr(decoder.Decoder, "advance", decoder.Decoder.step)
        monkeypatch.setattr(serve.Decoders, "keep", lambda self, *entry: self.by_shape.update([entry]))
        ours = lambda p, *rest: serve.graph_decode(p, p.config, p.decode_weights(), p.adapters(), *rest[:2])  # noqa: E731
        monkeypatch.setattr(serve, "_own_decode", ours)

    def build(**options):
        palm = small_palm(num_tokens=256, depth=1, embed_scale=2.0, **options).to(device)
        palm.tokenizer = ByteTokenizer()
        with torch.no_grad():  # so that the greedy text is varied, and ASCII
            palm.token_emb.weight.mul_(0.01)[97:123].mul_(100)
            palm.layers[0].proj_out.weight.mul_(16)
        if request.param == "own step":
            palm.layers[0].__class__ = Edited
        plain = copy.deepcopy(palm)
        plain.use_fast_paths = False
        return palm, plain, served

    return build


@pytest.mark.parametrize(("rows", "options"), [(1, {}), (3, {"rotary_xpos_scale_base": 16})])
def test_a_cache_ends_up_as_the_plain_loop_leaves_it(models, device, rows, options):
    palm, plain, served = models(**options)
    caches = [model.new_cache(rows, 24) for model in (palm, plain)]
    for length, count, chunk in ((5, 4, 2), (1, 1, None), (3, 3, None)):
        call = {"prompt": torch.randint(97, 123, (rows, length)), "max_new_tokens": count, "temperature": 0}
        ours, theirs = (m.generate(**call, cache=cache, chunk=chunk) for m, cache in zip((palm, plain), caches))
        assert torch.equal(ours, theirs) and caches[0].used == caches[1].used
        assert torch.equal(caches[0].lengths, caches[1].lengths)
        assert relative_error(caches[0].store, caches[1].store) < 1e-4
    assert len(served) == 3
    with pytest.raises(ValueError, match="room for 10 more"):
        palm.generate(prompt=torch.ones(rows, 11).long(), max_new_tokens=2, cache=caches[0])


def test_a_chat_gives_the_plain_loops_replies_and_reads_its_history_once(models, monkeypatch):
    monkeypatch.setattr(conversation, "GPU_CHUNK", 4)
    palm, plain, served = models()
    options = {"max_new_tokens": 6, "sampling": Sampling(0)}
    stop = "".join(conversation.Conversation(plain, **options).reply("One"))[1:3]  # it ends inside a chunk
    talks = [conversation.Conversation(model, stop=stop, **options) for model in (palm, plain)]
    for turn in ("One", "Two", "Six"):
        assert "".join(talks[0].reply(turn)) == "".join(talks[1].reply(turn))
    assert len(served) == 3 and served[2].prompt.shape[1] < len(" 123456|\n\nHuman: Six|\n\nAssistant:")


@pytest.mark.gpu
def test_an_edited_block_compiled_for_one_row_decodes_the_logits_of_a_full_pass(monkeypatch):
    monkeypatch.setattr(serve, "COMPILE_AFTER", 1)
    palm, prompt = small_palm(dim=128, heads=4, dim_head=32).cuda(), torch.randint(50, (1, 9), device="cuda")
    for block in palm.layers:
        block.__class__ = Edited
    with torch.autocast("cuda", torch.bfloat16):
        new, logprobs = palm.generate(prompt=prompt, max_new_tokens=20, return_logprobs=True)
    full = palm(torch.cat((prompt, new), dim=1))[:, 8:-1].log_softmax(dim=-1).gather(2, new[..., None])[..., 0]
    assert relative_error(logprobs, full) < 0.015 and compiled.can_compile(palm.layers[0])
    assert serve._idle[palm].own_steps == 20 and not serve._idle[palm].failure


def test_a_decoder_grows_with_the_text_in_a_large_cache(models, device, monkeypatch):
    palm, plain, _ = models()
    shapes, shape = [], serve._shape
    monkeypatch.setattr(serve, "_shape", lambda *inputs: shapes.append(shape(*inputs)) or shapes[-1])
    caches = [model.new_cache(1, 5000) for model in (palm, plain)]
    for length in (250, 9):
        call = {"prompt": torch.randint(97, 123, (1, length)), "max_new_tokens": 3, "temperature": 0}
        assert torch.equal(*(model.generate(**call, cache=cache) for model, cache in zip((palm, plain), caches)))
    assert shapes == [(1, 256), (1, 512)]
