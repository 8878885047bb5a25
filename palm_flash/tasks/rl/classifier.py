"""A reward from a sequence classifier of `transformers`: its one output, or the probability of one of its labels."""

import copy
import hashlib
import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from palm_flash.checkpoint.hub import locate
from palm_flash.extras import require
from palm_flash.runtime.modules import evaluating
from palm_flash.tasks.rl.samples import Samples
from palm_flash.tasks.shared.tuning import say

BATCH_SIZE = 64


class ClassifierReward:
    reads_text = is_learned = True

    def __init__(self, model: Any, tokenizer: Any = None, label: str = "") -> None:
        """Unless `label` names one, it is the one called positive, or else the last."""
        config = model.config
        self.model, self.name = model, Path(config.name_or_path).name or "classifier"
        if tokenizer is None and not config.name_or_path:
            raise ValueError("this classifier has no folder or Hub id to find its tokenizer by; pass it as a pipeline")
        self.tokenizer = copy.deepcopy(tokenizer) or _transformers().AutoTokenizer.from_pretrained(config.name_or_path)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):  # what transformers makes of missing files
            raise ValueError(f"the classifier {self.name} has no tokenizer; save one into its folder")
        self.tokenizer.truncation_side = "left"  # the prompt gives way to the response
        labels = [str(config.id2label[index]) for index in range(config.num_labels)]
        if label and label not in labels:
            raise ValueError(f"the classifier {self.name} has no label {label}; choose from {', '.join(labels)}")
        self.label = labels.index(label or next((name for name in labels if name.lower() == "positive"), labels[-1]))
        if len(labels) > 1:
            say(f"the reward {self.name} is the probability of {labels[self.label]}; append #LABEL to pick another")
        text_config = config.get_text_config()  # a model that also reads images keeps these a level down
        self.padding = getattr(text_config, "pad_token_id", None)
        positions = getattr(text_config, "max_position_embeddings", None) or -1
        # Padding on the left would shift absolute positions. A model without any may need it, as XLNet does.
        self.pads_left = positions < 0 and self.tokenizer.padding_side == "left"
        # With no limit from the tokenizer, two positions are left spare: RoBERTa starts at its third.
        limit = positions - 2 if 0 < positions < self.tokenizer.model_max_length else self.tokenizer.model_max_length
        self.limit = int(min(limit, 2**24))

    def __call__(self, samples: Samples) -> Tensor:
        config, rows, logits = self.model.config, self._encode(samples), []
        size = 1 if self.padding is None else BATCH_SIZE  # a decoder finds a row's last token by that id
        side = "left" if self.pads_left else "right"
        with evaluating(self.model), torch.no_grad():
            for start in range(0, len(rows), size):
                part = [torch.tensor(row) for row in rows[start : start + size]]
                ids = pad_sequence(part, batch_first=True, padding_value=-1, padding_side=side).to(self.model.device)
                inputs = {"input_ids": ids.where(ids >= 0, self.padding or 0), "attention_mask": (ids >= 0).long()}
                logits.append(self.model(**inputs).logits.float())
        scores = torch.cat(logits)
        if config.num_labels > 1 and config.problem_type != "regression":
            scores = scores.sigmoid() if config.problem_type == "multi_label_classification" else scores.softmax(dim=1)
        return scores[:, self.label].nan_to_num(math.inf, math.inf, math.inf)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(str(self.label).encode())
        for tensor in self.model.state_dict().values():
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _encode(self, samples: Samples) -> list[list[int]]:
        """A chat goes through the classifier's own template, if it has one."""
        tokenizer, texts = self.tokenizer, ["".join(text) for text in samples.texts]
        templated = bool(tokenizer.chat_template and samples.records and all(r.is_chat for r in samples.records))
        if templated:
            texts = tokenizer.apply_chat_template(samples.chats(), tokenize=False)
        options = {"add_special_tokens": not templated, "split_special_tokens": not templated}
        rows = tokenizer(texts, truncation=True, max_length=self.limit, **options)["input_ids"]
        whole = tokenizer(texts, verbose=False, **options)["input_ids"] if max(map(len, rows)) == self.limit else rows
        samples.cut[self.name] = self.limit, [len(row) > self.limit for row in whole]
        return [row or [tokenizer.eos_token_id or 0] for row in rows]


def is_classifier(source: str) -> bool:
    """Whether a folder or Hub id holds a model of `transformers`, and not one of ours."""
    try:
        config = locate(_without_label(source)[0]) / "config.json"
    except ValueError:  # on the Hub, with a config.json that is not ours
        return True
    return config.is_file() and b'"model_type"' in config.read_bytes()


def load_classifier(spec: str, device: torch.device) -> ClassifierReward:
    transformers, (source, label) = _transformers(), _without_label(spec)
    source = os.path.expanduser(source)  # as a Path, a Hub id would get backslashes on Windows
    kind = transformers.AutoModelForSequenceClassification
    if device.type == "meta":
        with device:
            return ClassifierReward(kind.from_config(transformers.AutoConfig.from_pretrained(source)), label=label)
    model, report = kind.from_pretrained(source, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{source} is no sequence classifier: it lacks {missing[0]}; give a trained reward model")
    return ClassifierReward(model.to(device), label=label)


def _without_label(spec: str) -> tuple[str, str]:
    """SOURCE#LABEL as its two parts."""
    return (spec, "") if Path(spec).exists() else spec.partition("#")[::2]


def _transformers() -> Any:
    return require("transformers", "A Hugging Face classifier as the reward")
