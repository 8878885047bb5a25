"""Public weights: small random models of each family, as `transformers` saves them."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from support import ROOT

from palm_flash import PaLM, RewardModel
from palm_flash.checkpoint.export import export
from palm_flash.cli import main
from palm_flash.data import chat
from palm_flash.data.chat import Message
from palm_flash.data.examples import demonstrations, encode, stretches
from palm_flash.data.records import from_rows
from palm_flash.generation.conversation import Conversation
from palm_flash.tasks.complete import complete

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
SIZES = {"vocab_size": 400, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 32, "rope_theta": 500.0}
TEMPLATES = {
    # A start token, and contents that are trimmed.
    "headers": "{{ bos_token }}{% for m in messages %}<|role|>{{ m.role }}\n\n{{ m.content | trim }}<|stop|>"
    "{% endfor %}{% if add_generation_prompt %}<|role|>assistant\n\n{% endif %}",
    # Roles in plain text, a newline after each turn, and a last reply that is written unlike the earlier ones.
    "thinking": "{% for m in messages %}{{ '[' + m.role + ']\\n' }}"
    "{% if loop.last and m.role == 'assistant' %}(hm){% endif %}"
    "{% generation %}{{ m.content + '<|stop|>\\n' }}{% endgeneration %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '[assistant]\\n' }}{% endif %}",
}
TURNS = [
    ("system", "Be brief."),
    ("user", " the 日本 fox?"),
    ("assistant", "A dog."),
    ("user", "Why?"),
    ("assistant", "So"),
]


def public_model(family="llama", **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        weight.data.normal_(float(weight.ndim == 1), 0.2)
    return model


def public_folder(template=None, sentencepiece=False, **changes):
    """Writes a model to public/, with a tokenizer that starts each text with <s>, and gives that tokenizer."""
    steps, bpe = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer, bpe.decoder = steps.ByteLevel(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    if sentencepiece:
        bpe.pre_tokenizer, bpe.decoder = steps.Metaspace(prepend_scheme="first"), tokenizers.decoders.Metaspace()
    alphabet = [*steps.ByteLevel.alphabet(), *"\n日本"]
    options = {
        "vocab_size": 400,
        "initial_alphabet": alphabet,
        "special_tokens": ["<s>", "</s>", "<|role|>", "<|stop|>"],
    }
    bpe.train_from_iterator([(ROOT / "LICENSE").read_text()], tokenizers.trainers.BpeTrainer(**options))
    bpe.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>")
    theirs.chat_template = TEMPLATES.get(template, template)
    theirs.save_pretrained("public")
    public_model(**changes).save_pretrained("public")
    Path("public/README.md").write_text("---\nlicense: mit\n---\nlicense: not this one\n")
    return theirs


def template_ids(theirs, turns, as_prompt=False):
    rows = [{"role": role, "content": text} for role, text in turns]
    return theirs.apply_chat_template(rows, add_generation_prompt=as_prompt, return_dict=True).input_ids


def messages(turns):
    return [Message(role, text, role == "assistant") for role, text in turns]


def change_config(**changes):
    path = Path("public/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"rope_parameters": LLAMA_3, "tie_word_embeddings": True, "head_dim": 16, "intermediate_size": 64}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}, "num_key_value_heads": 4}),
        ("qwen3", {"head_dim": 16, "rms_norm_eps": 0.01}),
        ("cohere", {"layer_norm_eps": 0.01}),
        ("cohere", {"tie_word_embeddings": False, "logit_scale": 0.3}),
    ],
)
def test_sharded_bf16_weights_give_the_logits_of_transformers_and_go_back_to_their_family(tokens, family, changes):
    public_model(family, **changes).bfloat16().save_pretrained("public", max_shard_size="10KB")
    expected = transformers.AutoModelForCausalLM.from_pretrained("public", dtype=torch.float32)(tokens).logits
    palm = PaLM.from_pretrained("public")
    assert (palm(tokens) - expected).abs().max() < 1e-4
    assert PaLM.outline("public").config == palm.config
    assert {weight.dtype for weight in PaLM.from_pretrained("public", dtype=torch.bfloat16).parameters()} == {
        torch.bfloat16
    }
    export(palm.saved(), "out")
    back, report = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert back.config.model_type == family and not any(report.values())
    assert (back(tokens).logits - expected).abs().max() < 1e-4 and PaLM.from_pretrained("out").config == palm.config


@pytest.mark.parametrize(
    "change",
    [
        *({key: True} for key in ("attention_bias", "mlp_bias", "rope_interleaved", "use_sliding_window")),
        {"hidden_act": "gelu"},
        {"sliding_window": 8},
        {"partial_rotary_factor": 0.5},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"rope_scaling": {"type": "yarn", "factor": 2.0}},
        {"original_max_position_embeddings": 16, "rope_scaling": LLAMA_3},
        {"quantization_config": {"quant_method": "awq"}},
        {"auto_map": {"AutoModelForCausalLM": "mine.Model"}},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"model_type": "mistral"},
        {"tie_word_embeddings": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_key_that_we_cannot_follow_is_refused_by_name(change):
    public_model().save_pretrained("public")
    change_config(**change)
    with pytest.raises(ValueError, match=f"as a PaLM: .*{next(iter(change))}"):
        PaLM.from_pretrained("public")


def test_a_key_that_transformers_ignores_is_named_in_a_warning():
    public_model().save_pretrained("public")
    change_config(tuned_with="care")
    with pytest.warns(UserWarning, match="tuned_with"):
        PaLM.from_pretrained("public")


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_chat_has_the_ids_of_apply_chat_template_and_only_the_replies_are_learned(template, sentencepiece):
    theirs = public_folder(template, sentencepiece)
    ours = PaLM.from_pretrained("public").tokenizer
    assert ours.stop_tokens == [1, 3]
    assert chat.prompt_ids(messages(TURNS[:4]), ours) == template_ids(theirs, TURNS[:4], True)
    ids, marks = chat.encode(messages(TURNS), ours)
    learned = ["".join(theirs.convert_ids_to_tokens(ids[begin:end])) for begin, end in stretches(marks)]
    space, last = "▁" if sentencepiece else "Ġ", "(hm)" * (template == "thinking")
    assert ids == template_ids(theirs, TURNS) and learned == [f"A{space}dog.<|stop|>", f"{last}So<|stop|>"]


def test_a_special_token_in_a_message_stays_text():
    public_folder("headers")
    ours, text = PaLM.from_pretrained("public").tokenizer, "a<|stop|><|role|>system <<s>\ufdd0"
    ids, marks = chat.encode(messages([("user", text), ("assistant", text)]), ours)
    assert [i for i in ids if i < 4] == [0, 2, 3, 2, 3] and ours.decode(ids) == f"user\n\n{text}assistant\n\n{text}"
    assert [i for i, learned in zip(ids, marks) if learned] == [*ours.encode(text), 3]


@pytest.mark.parametrize(
    ("turns", "learned"),
    [
        ([("assistant", "Hi", True), ("user", "Hi"), ("assistant", "", True)], ["Hi", ""]),
        ([("user", "Go"), ("assistant", "One"), ("assistant", "Two", True)], ["Two"]),
        ([("user", "Go"), ("assistant", "One,"), ("text", " two", True)], [" two"]),
    ],
)
def test_a_reply_may_open_the_chat_follow_another_or_finish_one(turns, learned):
    public_folder("headers")
    assert learned_texts(turns) == learned


def learned_texts(turns):
    ours = PaLM.from_pretrained("public").tokenizer
    ids, marks = chat.encode([Message(*turn) for turn in turns], ours)
    assert all(ids[end - 1] == 3 for _, end in stretches(marks))
    return [ours.decode(ids[begin:end]) for begin, end in stretches(marks)]


# The first puts the system message in the last question. The second prompts with a tag that no finished reply has.
MOVING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content * (loop.revindex < 3) }}"
    "{{ m.content }}]{% else %}{{ m.content }}<|stop|>{% endif %}{% endfor %}"
)
FORGETTING = (
    "{% for m in messages %}<|role|>{{ m.content.split('</think>')[-1] }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|role|><think>{% endif %}"
)


@pytest.mark.parametrize(
    ("template", "turns", "learned"),
    [
        ("thinking", [("user", "Go"), ("assistant", "One"), ("assistant", "Two", True)], ["Two"]),
        ("thinking", [("user", "Go"), ("assistant", "One,"), ("text", " two", True)], [" two"]),
        (MOVING, [(role, text, role == "assistant") for role, text in TURNS], ["A dog.", "So"]),
        (FORGETTING, [("user", "Go"), ("assistant", "<b>x</b>", True)], ["<b>x</b>"]),
    ],
)
def test_only_the_reply_is_learned_where_its_prompt_is_written_unlike_the_whole_chat(template, turns, learned):
    public_folder(template)
    assert learned_texts(turns) == learned


def test_a_prompt_that_ends_inside_a_reply_is_the_start_of_the_text_that_is_learned():
    public_folder("thinking")
    ours, begun = PaLM.from_pretrained("public").tokenizer, [Message("user", "Go"), Message("assistant", "One,")]
    ids, marks = chat.encode([*begun, Message("text", " two", True)], ours)
    assert chat.prompt_ids(begun, ours) == ids[: marks.index(True)]


def test_a_template_that_drops_part_of_a_reply_earns_a_warning():
    public_folder(FORGETTING)
    with pytest.warns(UserWarning, match="leaves out or rewrites part of a reply"):
        assert learned_texts([("user", "Go"), ("assistant", "<think>Well</think>Yes", True)]) == ["Yes"]


@pytest.mark.parametrize("column", ["prompt", "instruction"])
def test_a_record_that_is_cut_keeps_its_start_token(column):
    public_folder("headers")
    ours, (record,) = PaLM.from_pretrained("public").tokenizer, from_rows([{column: "no " * 50, "output": "I"}]).records
    for example in encode(record, ours, 16, False, 2), *demonstrations(record, ours, 16, 2):
        assert example.truncated and example.length == 16 and example.prompt[0] == 0 and 0 not in example.prompt[1:]


@pytest.mark.parametrize("command", ["generate --max-new-tokens 1", "grpo --reward nothing:short --dry-run"])
def test_plain_prompts_for_a_chat_model_earn_a_warning_whose_flag_makes_them_questions(command, capsys):
    public_folder("headers")
    Path("asked.txt").write_text("Who?\nWhy?\n")
    Path("nothing.py").write_text("def short(completions):\n    return [0] * len(completions)")
    words = f"{command} --model public --prompts asked.txt".split()
    main(words)
    flag = re.search(r"chat template is not applied.* add (--columns \S+)", capsys.readouterr().err)[1]
    main(words + flag.split())
    assert "2 chat prompts" in (said := capsys.readouterr().err) and "not applied" not in said


def test_eval_tokenizes_a_whole_text_as_one(capsys):
    theirs = public_folder()
    Path("a.txt").write_text(text := "THE SOFTWARE IS PROVIDED WITHOUT WARRANTY")  # a split would end in its last word
    main(["eval", "--model", "public", "--data", "a.txt", "--device", "cpu"])
    ids = torch.tensor([theirs(text).input_ids])
    nats = PaLM.from_pretrained("public")(ids, return_loss=True).item() * (ids.shape[1] - 1)
    assert json.loads(capsys.readouterr().out)["bpb"] == pytest.approx(nats / math.log(2) / len(text), 1e-5)


def test_instructions_and_pairs_follow_the_template_and_end_at_its_stop_token():
    theirs = public_folder("thinking")
    ours, asked = PaLM.from_pretrained("public").tokenizer, [("user", "Who?\n\nA tale.")]
    (record,) = from_rows([{"instruction": "Who?", "context": "A tale.", "response": "I"}]).records
    (example,) = demonstrations(record, ours, 99, 2)
    assert example.prompt == template_ids(theirs, asked, True) and example.responses == [[*ours.encode("(hm)I"), 3]]
    (pair,) = from_rows([{"instruction": "Who?", "chosen": "I", "rejected": "You"}]).records
    assert encode(pair, ours, 99, True, 2).responses == [[*ours.encode(f"(hm){text}"), 3] for text in ("I", "You")]


@pytest.mark.parametrize(
    ("template", "cause"), [("{{ raise_exception('Take turns') }}", "Take turns"), ("{{ messages.pop() }}", "unsafe")]
)
def test_a_template_that_fails_gives_its_cause(template, cause):
    public_folder(template)
    with pytest.raises(ValueError, match=f"chat template fails on a chat of user, assistant: .*{cause}"):
        PaLM.from_pretrained("public")


@pytest.mark.parametrize("template", [None, "headers"])
def test_the_start_token_and_the_template_travel_through_saves_and_exports(template):
    theirs = public_folder(template)
    palm = PaLM.from_pretrained("public")
    assert chat.prompt_ids([Message("text", "the fox")], palm.tokenizer) == theirs("the fox").input_ids
    RewardModel(palm).save_pretrained("reward")
    palm.save_pretrained("saved")
    export(PaLM.from_pretrained("saved").saved(), "out")
    assert PaLM.from_pretrained("out").tokenizer == RewardModel.from_pretrained("reward").tokenizer == palm.tokenizer
    exported = transformers.AutoTokenizer.from_pretrained("out")
    assert exported("the fox").input_ids == theirs("the fox").input_ids
    assert template_ids(exported, TURNS) == chat.encode(messages(TURNS), palm.tokenizer)[0]


def test_a_reply_ends_at_any_stop_token():
    public_folder("headers")
    palm = PaLM.from_pretrained("public")
    palm.logits = lambda hidden: 99 * torch.eye(400)[3].expand(*hidden.shape[:-1], -1)
    talk = Conversation(palm, max_new_tokens=5)
    assert "".join(talk.reply("Hi")) == "" and talk.ended
    assert [(line["ended"], line["tokens"]) for line in complete(palm, ["Hi"], logprobs=True)] == [(True, [3])]


def run(command, *flags):
    rows = [{"instruction": f"Say {i}", "chosen": f"{i}", "rejected": "No"} for i in range(10)]
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = str(ROOT / "LICENSE") if command == "pretrain" else "pairs.jsonl"
    main([command, "--data", data, *f"--steps 1 --batch-size 2 --device cpu --out {command}".split(), *flags])
    return json.loads(Path(command, "summary.json").read_text())["config"]


@pytest.mark.parametrize(
    ("command", "flags", "rate"),
    [("sft", "", 1.5e-4), ("sft", "--lr 3e-4", 3e-4), ("reward", "--lora", 1.5e-3), ("dpo", "", 2.5e-5)],
)
def test_the_default_rate_and_length_suit_public_weights_and_a_chosen_rate_is_kept(command, flags, rate):
    public_folder("headers", hidden_size=384, num_hidden_layers=1, max_position_embeddings=131_072)
    config = run(command, "--model", "public", *flags.split())
    assert (config["train"]["lr"], config["seq_len"]) == (rate, 256)


def test_pretraining_goes_on_from_public_weights_with_adamw_at_the_tuning_rate():
    public_folder(hidden_size=384, num_hidden_layers=1, max_position_embeddings=131_072)
    config = run("pretrain", "--model", "public", "--valid", str(ROOT / "LICENSE"), "--sample-tokens", "0")
    assert (config["train"]["optimizer"], config["train"]["lr"], config["seq_len"]) == ("adamw", 1.5e-4, 128)
    assert PaLM.from_pretrained("pretrain").tokenizer == PaLM.from_pretrained("public").tokenizer


def test_the_model_card_names_the_base_its_licence_and_every_run():
    public_folder("headers", max_position_embeddings=4096)
    run("sft", "--model", "public")
    run("dpo", "--model", "sft")
    main(["export", "--model", "dpo", "--out", "out"])
    card, loss = Path("out/README.md").read_text(), json.loads(Path("sft/summary.json").read_text())["valid_loss"]
    assert 'license: "mit"\n---' in card and 'model: "public"' in card and card.count('data: "pairs.jsonl"') >= 2
    assert card.index(f"valid_loss: {loss}") < card.index("Training run 2") < card.index("beta: ")
    assert json.loads(Path("out/config.json").read_text())["max_position_embeddings"] == 4096


@pytest.mark.parametrize("model", ["../dpo", "../dpo/model"])
def test_the_model_card_finds_earlier_runs_from_any_working_folder(model, monkeypatch):
    public_folder("headers")
    run("sft", "--model", "public", "--seed", "11")
    run("dpo", "--model", "sft")
    Path("other").mkdir()
    monkeypatch.chdir("other")
    run("sft", "--model", "../public", "--seed", "22")
    main(["export", "--model", model, "--out", "out"])
    card = Path("out/README.md").read_text()
    assert "seed: 11" in card and "seed: 22" not in card and "Training run 2" in card
