"""The two example architectures train, tune, resume and generate, and can run in CUDA graphs."""

import ast
import copy
import json
from pathlib import Path

import pytest
import torch
from support import ROOT, randomized, relative_error
from torch._subclasses import FakeTensorMode

import palm_flash
from examples.mixture_of_experts import MixturePaLM
from examples.sliding_window import SlidingPaLM
from palm_flash import PaLM
from palm_flash.cli import main
from palm_flash.fast import graphs
from palm_flash.fast.decode import serve
from palm_flash.training.config import TrainConfig
from palm_flash.training.step import Stepper
from palm_flash.training.task import Loss, Task

SIZES = {"num_tokens": 50, "dim": 32, "depth": 2, "heads": 2, "dim_head": 16}
OPTIONS = {SlidingPaLM: {"window": 5}, MixturePaLM: {"experts": 4}}
each = pytest.mark.parametrize("kind", OPTIONS)


def built(kind, **options):
    return randomized(kind(**SIZES | OPTIONS[kind] | options))


@each
def test_it_is_short_and_imports_only_public_names(kind):
    text = (ROOT / f"{kind.__module__.replace('.', '/')}.py").read_text()
    (ours,) = [node for node in ast.parse(text).body if "palm_flash" in getattr(node, "module", "")]
    assert ours.module == "palm_flash" and {name.name for name in ours.names} <= set(palm_flash.__all__)
    assert len(text.splitlines()) < 60


@each
def test_it_trains_resumes_tunes_and_generates(kind, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("palm_flash.runs.monitor.Monitor.draw_curves", lambda self: None)
    monkeypatch.setattr("palm_flash.tasks.sft.SAMPLE_TOKENS", 2)
    ((option, value),), own = OPTIONS[kind].items(), f"--model-class {kind.__module__}:{kind.__name__} --device cpu"
    pretrain = f"pretrain {own} --preset tiny --dim 32 --data {ROOT / 'LICENSE'} --{option} {value} --seq-len 32"
    pretrain += " --batch-size 4 --steps 4 --sample-tokens 0"
    for rest in ("--out whole", "--out cut --stop-after 2", "--out cut --resume"):
        main(f"{pretrain} {rest}".split())
    whole, cut = (kind.from_pretrained(run) for run in ("whole", "cut"))
    assert getattr(whole.config, option) == value
    assert all(map(torch.equal, whole.parameters(), cut.parameters()))
    assert ("auxiliary_loss" in Path("whole/metrics.jsonl").read_text()) == (kind is MixturePaLM)

    Path("answers.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{n}:", "response": " ok"}) + "\n" for n in range(30))
    )
    tokens = torch.tensor([list(b"7: ok")])
    for way in ("lora", "no-lora"):
        main(f"sft {own} --model whole --data answers.jsonl --steps 3 --warmup-steps 0 --{way} --out {way}".split())
        assert kind.from_pretrained(way).summed_loss(tokens)[0] < whole.summed_loss(tokens)[0]
    capsys.readouterr()
    main(f"generate {own} --model lora --prompt 7: --temperature 0 --max-new-tokens 8".split())
    assert (
        capsys.readouterr().out
        == "7:" + kind.from_pretrained("lora").generate("7:", max_new_tokens=8, temperature=0) + "\n"
    )


@pytest.mark.filterwarnings("error:this model carries")
@each
def test_cached_decoding_equals_the_full_pass(kind, device):
    palm, prompt = built(kind).to(device), torch.randint(50, (2, 9), device=device)
    mask = torch.arange(9, device=device) < torch.tensor([[9], [4]], device=device)
    new, logprobs = palm.generate(prompt=prompt, mask=mask, max_new_tokens=12, return_logprobs=True)
    for row in range(2):
        text = torch.cat((prompt[row][mask[row]], new[row]))
        full = palm(text[None])[0, -13:-1].log_softmax(dim=-1).gather(1, new[row, :, None])[:, 0]
        assert relative_error(logprobs[row], full) < 1e-4
    assert serve._idle[palm].own_steps == (12 if device.type == "cuda" else 0)  # the steps were a CUDA graph's


def test_a_token_reaches_only_as_far_as_the_windows_do():
    palm, tokens = built(SlidingPaLM), torch.randint(1, 50, (1, 16))
    moved = (palm(tokens) - palm(tokens * (torch.arange(16) > 0))).abs().amax(dim=2)[0] > 0
    assert moved.tolist() == [True] * 9 + [False] * 7  # two blocks, each of which reads 4 tokens back
    wide, plain = built(SlidingPaLM, window=16), PaLM(**SIZES)
    plain.load_state_dict(wide.state_dict())
    assert relative_error(wide(tokens), plain(tokens)) < 1e-5


def test_the_balancing_loss_evens_out_a_lopsided_router():
    palm, tokens = built(MixturePaLM, depth=1, balance_weight=1.0), torch.randint(50, (4, 32))
    palm.token_emb.weight.data[:, 0] += 1  # a direction that all tokens share, and that two experts like
    palm.layers[0].router.weight.data[:2, 0] += 1
    optimizer, losses = torch.optim.Adam(palm.layers[0].router.parameters(), 0.03), []
    for _ in range(40):
        optimizer.zero_grad()
        palm(tokens)
        losses.append(palm.auxiliary_loss())
        losses[-1].backward()
        optimizer.step()
    assert losses[0] > 1.9 and losses[-1] < 1.2
    assert torch.equal(copy.deepcopy(palm)(tokens), palm(tokens))  # as tuning copies it, for a reference


@each
def test_a_pass_reads_no_value_and_changes_no_attribute_so_that_it_can_be_a_graph(kind):
    palm, tokens = built(kind), torch.zeros(2, 9, dtype=torch.int64)
    before = graphs.fingerprint(palm)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:  # where reading a value raises
        palm.summed_loss(mode.from_tensor(tokens))
        palm.auxiliary_loss()
    assert graphs.fingerprint(palm) == before


@each
def test_the_compiler_takes_its_blocks_whole(kind):
    torch.compiler.reset()
    palm, tokens = built(kind), torch.randint(50, (2, 9))
    expected = palm(tokens, return_loss=True)
    palm(tokens.flip(1) // 2)
    for block in palm.layers:
        block.compile(fullgraph=True, backend="eager")
    assert torch.equal(palm(tokens, return_loss=True), expected)


@pytest.mark.gpu
@each
def test_its_training_step_is_a_cuda_graph(kind):
    class NextToken(Task):
        updates = evaluate = saved = None
        fixed_shapes, model = True, built(kind, dim=128, dim_head=32).cuda()

        def loss(self, batch):
            return Loss(*self.model.summed_loss(batch["tokens"]))

    stepper = Stepper(NextToken(), TrainConfig(steps=1, lr=0.0))
    for _ in range(3):
        stepper([{"tokens": (tokens := torch.randint(50, (16, 129), device="cuda"))}])
        loss = stepper.take_means()["loss"]
    assert stepper.describe() == "CUDA graph" and len(stepper.graphs) == 1
    assert loss == pytest.approx(NextToken.model(tokens, return_loss=True).item(), rel=0.02)
