"""The tokens that name a language to a multilingual translator, and where each family puts them.

family                     source                decoder's input
M2M-100, NLLB, mBART-50    en A dog . END        START de Ein Hund .
mBART                      A dog . END en        de Ein Hund .
Marian                     >>de<< A dog . END    START Ein Hund .
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Literal

TAG = re.compile(r">>(.*?)<<")  # starts one of Marian's sources

_MBART_CODE = re.compile(r"([a-z]{2}_[A-Z]{2})")
_CODES = {  # by the tokenizer's class in transformers
    "MBartTokenizer": _MBART_CODE,
    "MBart50Tokenizer": _MBART_CODE,
    "NllbTokenizer": re.compile(r"([a-z]{3}_[A-Z][a-z]{3})"),
    "M2M100Tokenizer": re.compile(r"__([a-z]{2,3})__"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Languages:
    """The languages that a tokenizer has a token for."""

    ids: Mapping[str, int]  # by the name that a user gives, such as "deu_Latn", or "de" for >>de<<
    source_place: Literal["before", "after"] | None  # of the source language's token; None: it has none
    target_place: Literal["first_output", "decoder_start", "tag"]
    default_source: str = ""  # the one that the model's files name, if any
    default_target: str = ""
    needs_target: bool = True  # whether a source is refused if nothing names its target language


def language_codes(
    class_name: str, vocabulary: Mapping[str, int], settings: Mapping[str, Any], generation: Mapping[str, Any]
) -> Languages | None:
    """The languages of a tokenizer of that class, with the `settings` of its tokenizer_config.json, if it has any."""
    ids = _matching(_CODES[class_name], vocabulary) if class_name in _CODES else {}
    if not ids:
        return None
    names = {token: name for name, token in ids.items()}
    forced = names.get(generation.get("forced_bos_token_id", -1))
    start = names.get(generation.get("decoder_start_token_id", -1))

    is_mbart = class_name == "MBartTokenizer"
    is_early_nllb = class_name == "NllbTokenizer" and settings.get("legacy_behaviour")
    starts_from_language = is_mbart and not forced
    own_target = start if starts_from_language else forced
    return Languages(
        ids=ids,
        source_place="after" if is_mbart or is_early_nllb else "before",
        target_place="decoder_start" if starts_from_language else "first_output",
        default_source=str(settings.get("src_lang", "")),
        default_target=own_target or str(settings.get("tgt_lang", "")),
    )


def language_tags(vocabulary: Mapping[str, int], are_optional: bool) -> Languages | None:
    """The target languages of a vocabulary with tags such as >>de<<, if it has any. One alone leaves no choice."""
    ids = _matching(TAG, vocabulary)
    if not ids:
        return None
    return Languages(ids=ids, source_place=None, target_place="tag", needs_target=len(ids) > 1 and not are_optional)


def _matching(pattern: re.Pattern[str], vocabulary: Mapping[str, int]) -> dict[str, int]:
    return {match[1]: token for piece, token in vocabulary.items() if (match := pattern.fullmatch(piece))}
