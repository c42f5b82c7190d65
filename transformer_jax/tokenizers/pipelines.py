"""The content of a `tokenizer.json`: what it adds to a text, how transformers amends it, and compiling it."""

import json
from collections.abc import Iterator
from typing import Any

from transformer_jax.tokenizers.conventions import INVISIBLE, SPACES
from transformer_jax.tokenizers.pretrained import Template

Spec = dict[str, Any]

CLEANING: list[Spec] = [  # `conventions.clean` as normalisers
    {"type": "Replace", "pattern": {"Regex": f"[{INVISIBLE}]"}, "content": ""},
    {"type": "NFC"},
    {"type": "Replace", "pattern": {"Regex": f"[{SPACES}]+"}, "content": " "},
    {"type": "Strip", "strip_left": True, "strip_right": True},
]

_PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # these take the file as it is
_BERT_OPTIONS = {  # in tokenizer_config.json: (in the normaliser, default)
    "do_lower_case": ("lowercase", True),
    "strip_accents": ("strip_accents", None),
    "tokenize_chinese_chars": ("handle_chinese_chars", True),
}


def stages(stage: Spec | None) -> Iterator[Spec]:
    """The steps of a normaliser, pre-tokeniser, post-processor or decoder, which may be a sequence of them."""
    if stage and stage.get("type") == "Sequence":
        for part in next(value for value in stage.values() if isinstance(value, list)):
            yield from stages(part)
    elif stage:
        yield stage


def without_cleaning(normalizer: Spec | None) -> list[Spec]:
    """Its steps, less those that an export of ours put in front."""
    steps = list(stages(normalizer))
    return steps[len(CLEANING) :] if steps[: len(CLEANING)] == CLEANING else steps


def template(spec: Spec) -> Template | None:
    for stage in stages(spec.get("post_processor")):
        if "cls" in stage:  # BERT's or RoBERTa's
            return Template([stage["cls"][1]], [stage["sep"][1]])
        if "single" in stage:
            found = Template([], [])
            side = found.before
            for part in stage["single"]:
                if "Sequence" in part:
                    side = found.after
                else:
                    side += stage["special_tokens"][part["SpecialToken"]["id"]]["ids"]
            return found
    return None


def apply_settings(spec: Spec, settings: dict[str, Any]) -> None:
    """A family's class in transformers lets tokenizer_config.json overrule these parts of tokenizer.json."""
    name = (settings.get("tokenizer_class") or "").removesuffix("Fast")
    if name in _PLAIN_CLASSES:
        return
    for stage in stages(spec.get("normalizer")):
        if stage.get("type") == "BertNormalizer":
            for key, (field, default) in _BERT_OPTIONS.items():
                if key in settings or name == "BertTokenizer":
                    stage[field] = settings.get(key, default)
    if (prefix_space := settings.get("add_prefix_space")) is None:
        return
    byte_level = [stage for stage in stages(spec.get("pre_tokenizer")) if stage.get("type") == "ByteLevel"]
    for stage in byte_level:
        stage["add_prefix_space"] = prefix_space
    if name == "LlamaTokenizer" and not byte_level:
        scheme = "first" if prefix_space else "never"
        spec["normalizer"] = None
        spec["pre_tokenizer"] = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": False}
        if not prefix_space:
            kept = [stage for stage in stages(spec.get("decoder")) if stage.get("type") != "Strip"]
            spec["decoder"] = {"type": "Sequence", "decoders": kept}


def hide_special_pieces(spec: Spec, special: dict[str, int]) -> dict[str, str]:
    """A unigram model would find its own `</s>` in the text, but never a name with a space. Returns the old names."""
    vocabulary = spec["model"]["vocab"]
    if not isinstance(vocabulary, list):
        return {}
    hidden = {name: f"special {name}" for name in special}
    for piece in vocabulary:
        piece[0] = hidden.get(piece[0], piece[0])
    for token in spec["added_tokens"]:
        token["content"] = hidden.get(token["content"], token["content"])
    return {new: old for old, new in hidden.items()}


def compiled(spec: Spec) -> tuple[Any, dict[str, bool]]:
    """A pipeline, and the options that make it read special tokens as plain text. Version 1 changed both."""
    import tokenizers

    bare = spec | {"padding": None, "truncation": None, "post_processor": None}
    pipeline: Any = tokenizers.Tokenizer.from_str(json.dumps(bare))
    if hasattr(pipeline, "compile"):
        return pipeline.compile(), {"encode_special_tokens": True}
    pipeline.encode_special_tokens = True
    return pipeline, {}
