"""The content of a `tokenizer.json`: what it adds to a text, how transformers amends it, and compiling it."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from transformer_jax.tokenizers.conventions import INVISIBLE, SPACES
from transformer_jax.tokenizers.pretrained import Template

Spec = dict[str, Any]  # the content of a tokenizer.json, or one stage of it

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
    """The steps of a normaliser, less the cleaning that an export of ours put in front."""
    steps = list(stages(normalizer))
    return steps[len(CLEANING) :] if steps[: len(CLEANING)] == CLEANING else steps


def template(spec: Spec) -> Template | None:
    """The special tokens that the post-processor puts around a text, or None if it has no template."""
    for stage in stages(spec.get("post_processor")):
        if "cls" in stage:  # BERT's or RoBERTa's, which give each token as [name, id]
            return Template(before=[stage["cls"][1]], after=[stage["sep"][1]])
        if "single" in stage:
            return _read_template(stage)
    return None


def _read_template(stage: Spec) -> Template:
    before: list[int] = []
    after: list[int] = []
    current = before
    for part in stage["single"]:
        if "Sequence" in part:  # the text itself
            current = after
        else:
            current.extend(stage["special_tokens"][part["SpecialToken"]["id"]]["ids"])
    return Template(before, after)


def template_processor(start: tuple[str, int], end: tuple[str, int], marks_start: bool, marks_end: bool) -> Spec:
    """The post-processor that puts these tokens, each a name and an id, around a text, and `end` within a pair."""
    start_mark, end_mark = ({"SpecialToken": {"id": name, "type_id": 0}} for name, _ in (start, end))
    before = [start_mark] if marks_start else []
    after = [end_mark] if marks_end else []
    first_text = {"Sequence": {"id": "A", "type_id": 0}}
    second_text = {"Sequence": {"id": "B", "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [*before, first_text, *after],
        "pair": [*before, first_text, end_mark, second_text, *after],
        "special_tokens": {name: {"id": name, "ids": [token], "tokens": [name]} for name, token in (start, end)},
    }


def pair_template(spec: Spec) -> tuple[tuple[int, ...] | None, int]:
    """The tokens that the post-processor puts between the texts of a pair, and the second text's token type."""
    for stage in stages(spec.get("post_processor")):
        if stage.get("type") == "BertProcessing":
            return (stage["sep"][1],), 1
        if stage.get("type") == "RobertaProcessing":
            return (stage["sep"][1],) * 2, 0
        if parts := stage.get("pair"):
            first, second = (index for index, part in enumerate(parts) if "Sequence" in part)
            names = [part["SpecialToken"]["id"] for part in parts[first + 1 : second]]
            separator = tuple(token for name in names for token in stage["special_tokens"][name]["ids"])
            return separator, parts[second]["Sequence"]["type_id"]
    return None, 0


def truncation_side(spec: Spec, settings: dict[str, Any]) -> str:
    """The side on which a text is cut, "left" or "right". tokenizer_config.json overrules the pipeline."""
    of_pipeline = (spec.get("truncation") or {}).get("direction", "Right")
    return settings.get("truncation_side", of_pipeline.lower())


def apply_settings(spec: Spec, settings: dict[str, Any]) -> None:
    """Lets tokenizer_config.json overrule the parts of `spec` that it does in a family's class in transformers."""
    class_name = (settings.get("tokenizer_class") or "").removesuffix("Fast")
    if class_name in _PLAIN_CLASSES:
        return
    for stage in stages(spec.get("normalizer")):
        if stage.get("type") == "BertNormalizer":
            for key, (field, default) in _BERT_OPTIONS.items():
                if key in settings or class_name in ("BertTokenizer", "DistilBertTokenizer"):
                    stage[field] = settings.get(key, default)
    if (prefix_space := settings.get("add_prefix_space")) is not None:
        _set_prefix_space(spec, prefix_space, class_name)


def _set_prefix_space(spec: Spec, prefix_space: bool, class_name: str) -> None:
    """Sets whether a text's first word counts as following a space."""
    byte_level = [stage for stage in stages(spec.get("pre_tokenizer")) if stage.get("type") == "ByteLevel"]
    for stage in byte_level:
        stage["add_prefix_space"] = prefix_space
    if class_name == "LlamaTokenizer" and not byte_level:
        scheme = "first" if prefix_space else "never"
        spec["normalizer"] = None
        spec["pre_tokenizer"] = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": False}
        if not prefix_space:
            kept = [stage for stage in stages(spec.get("decoder")) if stage.get("type") != "Strip"]
            spec["decoder"] = {"type": "Sequence", "decoders": kept}


def hide_special_pieces(spec: Spec, special: dict[str, int]) -> dict[str, str]:
    """Renames the special pieces of a unigram model, and returns the original of each new name.

    Such a model would find `</s>` in a text, but it never finds a piece that has a space.
    """
    vocabulary = spec["model"]["vocab"]
    if not isinstance(vocabulary, list):
        return {}
    hidden = {name: f"special {name}" for name in special}
    for piece in vocabulary:
        piece[0] = hidden.get(piece[0], piece[0])
    for token in spec["added_tokens"]:
        token["content"] = hidden.get(token["content"], token["content"])
    return {new: old for old, new in hidden.items()}


def drop_special_merges(spec: Spec, special: Collection[str]) -> None:
    """Keeps byte-pair encoding from putting a special token together from its characters."""
    model = spec["model"]
    if "merges" not in model:
        return
    halves = ((name[:cut], name[cut:]) for name in special for cut in range(1, len(name)))
    if any(left in model["vocab"] and right in model["vocab"] for left, right in halves):  # else no merge can
        model["merges"] = merges_without(model, special)


def merges_without(model: Spec, pieces: Collection[str]) -> list[list[str]]:
    """The merges of a byte-pair model that neither make nor use any of those pieces."""
    unwanted = set(pieces)
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    return [pair for pair in pairs if unwanted.isdisjoint([*pair, "".join(pair)])]


def compiled(spec: Spec) -> tuple[Any, dict[str, bool]]:
    """A pipeline that runs, and the options of `encode_batch` that make it read special tokens as plain text."""
    import tokenizers

    bare = spec | {"padding": None, "truncation": None, "post_processor": None}
    pipeline: Any = tokenizers.Tokenizer.from_str(json.dumps(bare))
    if hasattr(pipeline, "compile"):  # tokenizers 1.0 and later
        return pipeline.compile(), {"encode_special_tokens": True}
    pipeline.encode_special_tokens = True
    return pipeline, {}
