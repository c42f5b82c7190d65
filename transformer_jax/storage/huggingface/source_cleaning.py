"""The cleaning of a translator's sources, written into the tokenizer files that other libraries run."""

import base64
import functools
import itertools
import json
import sys
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from transformer_jax.tokenizers import pipelines
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.conventions import INVISIBLE, SPACES


def is_used_by(tokenizer: Tokenizer) -> bool:
    return tokenizer.conventions is not None and tokenizer.conventions.clean_sources


def add_to_pipeline(content: bytes) -> bytes:
    """The tokenizer.json in `content`, changed to clean a text before its other normalizers run."""
    spec = json.loads(content)
    normalizers = pipelines.without_cleaning(spec.get("normalizer"))
    for normalizer in normalizers:
        if normalizer.get("type") == "Precompiled":  # the only one that some classes of transformers 5 keep
            table = _with_cleaning(base64.b64decode(normalizer["precompiled_charsmap"]))
            normalizer["precompiled_charsmap"] = base64.b64encode(table).decode()
    spec["normalizer"] = {"type": "Sequence", "normalizers": [*pipelines.CLEANING, *normalizers]}
    return json.dumps(spec, ensure_ascii=False).encode()


def add_to_sentencepiece(content: bytes) -> bytes:
    """The SentencePiece model in `content`, changed to clean a text as it normalises it."""
    model = ModelProto.FromString(content)
    model.normalizer_spec.name = "user_defined"
    model.normalizer_spec.precompiled_charsmap = _with_cleaning(model.normalizer_spec.precompiled_charsmap)
    model.normalizer_spec.remove_extra_whitespaces = True
    return model.SerializeToString()


@functools.cache
def _with_cleaning(table: bytes) -> bytes:
    """SentencePiece normalises by a compiled table of replacements. This adds ours to one, which may be empty."""
    sentencepiece.set_min_log_level(2)
    rules = dict(_compositions())
    if table:
        model = ModelProto(normalizer_spec={"precompiled_charsmap": table})
        rules |= dict(sentencepiece.SentencePieceNormalizer(model_proto=model.SerializeToString()).Decompile())
    rules |= {space: " " for space in SPACES if space != " "}
    rules |= dict.fromkeys(INVISIBLE, "")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rules.tsv"
        path.write_text("".join(f"{_code_points(old)}\t{_code_points(new)}\n" for old, new in rules.items()))
        compiled = sentencepiece.SentencePieceNormalizer(rule_tsv=str(path)).serialized_model_proto()
    return ModelProto.FromString(compiled).normalizer_spec.precompiled_charsmap


def _code_points(text: str) -> str:
    return " ".join(f"{ord(character):X}" for character in text)


def _compositions() -> Iterator[tuple[str, str]]:
    """NFC as a table: each other spelling of a character, with its marks in any order and any of them composed."""
    for character in map(chr, range(sys.maxunicode + 1)):
        if unicodedata.is_normalized("NFD", character):
            continue
        composed = unicodedata.normalize("NFC", character)
        base, *marks = list(unicodedata.normalize("NFD", character))
        spellings = {character}
        for order in map("".join, itertools.permutations(marks)):
            for composed_marks in range(len(order)):
                start = unicodedata.normalize("NFC", base + order[:composed_marks])
                spellings.add(start + order[composed_marks:])
        for spelling in sorted(spellings - {composed}):
            if unicodedata.normalize("NFC", spelling) == composed:
                yield spelling, composed
