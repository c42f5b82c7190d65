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
from transformer_jax.tokenizers.conventions import INVISIBLE, SPACES


def in_pipeline(content: bytes) -> bytes:
    """That tokenizer.json, cleaning first."""
    spec = json.loads(content)
    own = pipelines.without_cleaning(spec.get("normalizer"))
    for stage in own:
        if stage.get("type") == "Precompiled":  # the only normaliser that T5's class in transformers 5 keeps
            table = _with_cleaning(base64.b64decode(stage["precompiled_charsmap"]))
            stage["precompiled_charsmap"] = base64.b64encode(table).decode()
    spec["normalizer"] = {"type": "Sequence", "normalizers": [*pipelines.CLEANING, *own]}
    return json.dumps(spec, ensure_ascii=False).encode()


def in_sentencepiece(content: bytes) -> bytes:
    """That SentencePiece model, cleaning first."""
    model = ModelProto.FromString(content)
    model.normalizer_spec.name = "user_defined"
    model.normalizer_spec.precompiled_charsmap = _with_cleaning(model.normalizer_spec.precompiled_charsmap)
    model.normalizer_spec.remove_extra_whitespaces = True
    return model.SerializeToString()


@functools.cache
def _with_cleaning(table: bytes) -> bytes:
    """SentencePiece normalises by a compiled table of replacements. This adds ours to one, which may be empty."""
    sentencepiece.set_min_log_level(2)
    rules = {}
    if table:
        model = ModelProto(normalizer_spec={"precompiled_charsmap": table})
        rules = dict(sentencepiece.SentencePieceNormalizer(model_proto=model.SerializeToString()).Decompile())
    rules = dict(_compositions()) | rules | dict.fromkeys(SPACES.replace(" ", ""), " ") | dict.fromkeys(INVISIBLE, "")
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
            spellings |= {unicodedata.normalize("NFC", base + order[:n]) + order[n:] for n in range(len(order))}
        for spelling in sorted(spellings - {composed}):
            if unicodedata.normalize("NFC", spelling) == composed:
                yield spelling, composed
