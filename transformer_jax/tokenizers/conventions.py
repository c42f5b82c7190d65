"""How a model's text is handled beyond its vocabulary, and the settings that a pretrained model brought along."""

import dataclasses
import json
import unicodedata
from typing import Any

FILE = "conventions.json"
SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))  # all that `str.split` splits at
INVISIBLE = (  # but not the zero-width joiner and non-joiner, which are part of a word's spelling
    "\u00ad\u200b\u2060\ufeff"  # soft hyphen, zero-width space, word joiner, stray byte order mark
    "\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"  # marks of writing direction
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conventions:
    """A model's rules for text. They travel with the tokenizer's files, so that every run and export has them."""

    clean_sources: bool = False  # whether a translator's sources go through `clean`
    # Each window of a long document opens with the start token, if texts get one, and not with the token before it.
    start_every_window: bool = False
    source_language: str = ""  # this and the next: those that a multilingual translator was fine-tuned on
    target_language: str = ""
    keeps_placeholders: bool = False  # whether a translator has learned to copy the slots of placeholders.py
    lexicon: dict[str, Any] = dataclasses.field(default_factory=dict)  # the words with which training teaches that
    generation: dict[str, Any] = dataclasses.field(default_factory=dict)  # as in generation_config.json
    config: dict[str, Any] = dataclasses.field(default_factory=dict)  # the keys of config.json that export gives back
    chat_templates: dict[str, str] = dataclasses.field(default_factory=dict)  # all but the default one, by file name
    sentence_files: dict[str, Any] = dataclasses.field(default_factory=dict)  # sentence-transformers' JSON, by path

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            expected = field.type if field.type in (bool, str) else dict
            if not isinstance(value, expected):
                raise ValueError(f"{field.name} cannot be {value!r}")

    def files(self) -> dict[str, bytes]:
        return {FILE: json.dumps(dataclasses.asdict(self), indent=2).encode() + b"\n"}


IMPORTED = Conventions(start_every_window=True)  # those of a Hugging Face model, before its files add to them


def clean(text: str) -> str:
    """The one spelling of texts that look alike: composed accents, single plain spaces, no invisible characters.

    NFKC would go too far: it turns 10² into 102.
    """
    if not text.isascii():
        for character in INVISIBLE:
            text = text.replace(character, "")
        text = unicodedata.normalize("NFC", text)
    return " ".join(text.split())
