"""Our cleaning of sources, as the normalisation rules of a SentencePiece model, so that any program gets it."""

import functools
import itertools
import sys
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import sentencepiece

from transformer_jax.tokenizers.conventions import INVISIBLE, SPACES
from transformer_jax.tokenizers.trained import SentencePieceTokenizer


def source_model(tokenizer: SentencePieceTokenizer) -> bytes:
    """The tokenizer's model, which also does what `clean_source` does. One that has rules of its own keeps those."""
    cleans = tokenizer.conventions and tokenizer.conventions.clean_sources
    if not cleans or tokenizer.proto.normalizer_spec.precompiled_charsmap:
        return tokenizer.model
    model = type(tokenizer.proto).FromString(tokenizer.model)
    model.normalizer_spec.name = "user_defined"
    rules = type(model).FromString(_rules_model())
    model.normalizer_spec.precompiled_charsmap = rules.normalizer_spec.precompiled_charsmap
    model.normalizer_spec.remove_extra_whitespaces = True
    return model.SerializeToString()


@functools.cache
def _rules_model() -> bytes:
    """A SentencePiece model that has only the compiled rules."""
    rules = dict.fromkeys(INVISIBLE, "") | dict.fromkeys(SPACES.replace(" ", ""), " ")
    rules = {spelling: unicodedata.normalize("NFC", spelling) for spelling in _uncomposed_spellings()} | rules
    sentencepiece.set_min_log_level(2)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rules.tsv")
        path.write_text("".join(f"{_code_points(old)}\t{_code_points(new)}\n" for old, new in rules.items()))
        return sentencepiece.SentencePieceNormalizer(rule_tsv=str(path)).serialized_model_proto()


def _uncomposed_spellings() -> Iterator[str]:
    """Each way to write one character that NFC changes: in parts, partly composed, or with its marks in any order."""
    for character in map(chr, range(sys.maxunicode + 1)):
        if unicodedata.is_normalized("NFD", character):
            continue
        base, *marks = list(unicodedata.normalize("NFD", character))
        spellings = {character}
        for order in itertools.permutations(marks):
            parts = base + "".join(order)
            if unicodedata.normalize("NFD", parts) == base + "".join(marks):
                spellings |= {unicodedata.normalize("NFC", parts[:cut]) + parts[cut:] for cut in range(len(parts))}
        yield from (spelling for spelling in sorted(spellings) if not unicodedata.is_normalized("NFC", spelling))


def _code_points(text: str) -> str:
    return " ".join(f"{ord(character):X}" for character in text)
