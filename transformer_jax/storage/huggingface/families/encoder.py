"""What the families of encoder-only models share, and the two heads that each may have in place of its own.

A family's first class has the masked-language head. `WithClassifier` and `WithoutHead` go before it as base classes.
"""

from collections.abc import Mapping
from typing import ClassVar

from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.families.family import Family, Json

_OF_OTHER_KINDS = ("start_token", "decoder_layers")
_OF_A_CLASSIFIER = ("labels", "problem_type", "classifier_activation")
_OF_TOKEN_LOGITS = ("tie_embeddings", "output_bias")

_PROBLEM_TYPES = {  # theirs: ours
    "single_label_classification": "single_label",
    "multi_label_classification": "multi_label",
    "regression": "regression",
}


class EncoderFamily(Family):
    kind = "encoder"
    unused_fields: ClassVar[tuple[str, ...]] = (*_OF_OTHER_KINDS, *_OF_A_CLASSIFIER)
    is_causal = False
    generates = False
    marks_text_start = True
    marks_text_end = True

    head_names: ClassVar[Mapping[str, str]]  # the entries of `tensor_names` for the head


class WithClassifier(EncoderFamily):
    """transformers' `...ForSequenceClassification`."""

    unused_fields = (*_OF_OTHER_KINDS, *_OF_TOKEN_LOGITS)
    duplicate_tensors: ClassVar[Mapping[str, str]] = {}

    def derived_fields(self, config_json: Json, fields: Json) -> Json:
        problem_type = config_json.get("problem_type", "single_label_classification")
        if problem_type not in _PROBLEM_TYPES:
            raise ValueError(f"problem_type={problem_type!r} is not supported, only {', '.join(_PROBLEM_TYPES)}")
        return super().derived_fields(config_json, fields) | {
            "head": "classifier",
            "output_bias": False,
            "labels": _labels(config_json),
            "problem_type": _PROBLEM_TYPES[problem_type],
        }

    def derived_keys(self, config: ModelConfig, config_json: Json) -> Json:
        keys = super().derived_keys(config, config_json)
        if config.labels:
            keys["id2label"] = {str(index): label for index, label in enumerate(config.labels)}
            keys["label2id"] = {label: index for index, label in enumerate(config.labels)}
        if config.problem_type != "single_label":  # which transformers assumes, and refuses to be told of one logit
            keys["problem_type"] = next(key for key, ours in _PROBLEM_TYPES.items() if ours == config.problem_type)
        return keys

    def kept_config(self, config_json: Json) -> Json:
        """sentence-transformers keeps in these two keys whether a reranker's logit goes through a sigmoid."""
        keys = config_json.keys() & {"sbert_ce_default_activation_function", "sentence_transformers"}
        return super().kept_config(config_json) | {key: config_json[key] for key in sorted(keys)}


class WithoutHead(EncoderFamily):
    """transformers' bare `...Model`. Its tensors have no prefix, but it also reads those of a model with a head."""

    unused_fields = (*_OF_OTHER_KINDS, *_OF_A_CLASSIFIER, *_OF_TOKEN_LOGITS)
    prefix = ""
    head_names: ClassVar[Mapping[str, str]] = {}
    duplicate_tensors: ClassVar[Mapping[str, str]] = {}
    ignored_tensors: ClassVar[tuple[str, ...]] = (r"^(?!(embeddings|encoder|transformer)\.)", r"\.position_ids$")

    def derived_fields(self, config_json: Json, fields: Json) -> Json:
        return super().derived_fields(config_json, fields) | {"head": "none", "output_bias": False}

    def current_tensor_name(self, name: str) -> str:
        first, _, rest = name.partition(".")
        return super().current_tensor_name(rest if first in ("bert", "roberta", "distilbert") else name)


def _labels(config_json: Json) -> list[str]:
    """The names of the classes. Those that config.json does not name are LABEL_0, LABEL_1 and so on."""
    if "id2label" not in config_json:
        return [f"LABEL_{index}" for index in range(config_json.get("num_labels", 2))]
    names = config_json["id2label"]
    numbers = [str(index) for index in range(len(names))]
    if names.keys() != set(numbers):
        raise ValueError(f"id2label must number its labels from 0 to {len(names) - 1}")
    return [str(names[number]) for number in numbers]
