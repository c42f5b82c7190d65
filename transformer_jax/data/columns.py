"""What a column's name says about it, what its cells hold, and how users name columns."""

import re
import unicodedata
from collections.abc import Sequence

from transformer_jax.data.tables import Picked

# fmt: off
LANGUAGES = {
    "ar": "ara arabic", "bg": "bul bulgarian", "cs": "ces czech", "da": "dan danish", "el": "ell greek",
    "de": "deu ger german deutsch", "en": "eng english englisch", "es": "spa spanish español", "et": "estonian",
    "fa": "fas persian", "fi": "finnish", "fr": "fra fre french français", "he": "heb hebrew", "hi": "hin hindi",
    "hr": "hrv croatian", "hu": "hun hungarian", "it": "ita italian", "ja": "jp jpn japanese", "ko": "kor korean",
    "lt": "lithuanian", "lv": "latvian", "nl": "nld dutch", "no": "norwegian", "pl": "pol polish",
    "pt": "por portuguese", "ro": "ron romanian", "ru": "rus russian", "sk": "slk slovak", "sl": "slv slovenian",
    "sv": "swe swedish", "th": "tha thai", "tr": "tur turkish", "uk": "ukr ukrainian", "vi": "vie vietnamese",
    "zh": "zho cmn chinese",
}
PROMPT_PARTS = ("system", "instruction", "context", "passage", "input", "question", "query", "problem", "prompt")
ANSWERS = ("output", "response", "answer", "completion")
SOURCES = ("source", "src", "original")
TARGETS = ("target", "tgt", "trg", "translation", "reference", "summary")
DOCUMENTS = ("text", "content", "document", "body")
METADATA = (
    "id", "idx", "index", "key", "uid", "uuid", "url", "link", "path", "file", "filename", "repo", "name", "author",
    "speaker", "date", "license", "score", "rating", "label", "class", "category", "sentiment", "topic", "domain",
    "tag", "type", "split", "lang", "language", "locale",
)
# fmt: on
FILLERS = ("text", "sentence", "word", "phrase", "col", "column", "us", "gb", "br", "cn")  # as in source_text and en-US
LANGUAGE_CODES = {name: code for code, names in LANGUAGES.items() for name in (code, *names.split())}
KNOWN_WORDS = {*LANGUAGE_CODES, *PROMPT_PARTS, *ANSWERS, *SOURCES, *TARGETS, *DOCUMENTS, *METADATA, *FILLERS}

IDENTIFIER = re.compile(
    r"(?=\S*(?:[\d/_@]|\w\.\w))[\w.,:/#%@?&=~+-]*[\w/%]"  # one token such as 1.23, s1, a/b, x_y or a.wav
    r"|[-(\[$€£]*\d[\d.,]* ?[)\]€%]?|\d+[-/.]\d+[-/.]\d+ \d+:[\w:.+ -]+"  # an amount; date and time
    r"|(?:https?://|www\.)\S+|CC[- ]BY\b.*",  # ManyThings gives each pair its credits
    re.ASCII,
)
PROSE_WORDS = 4
PHRASE_REPEATS = 20  # phrases that each come this often are labels, and not sources with several translations
CONSTANT_ROWS = 5  # so many examples that share a sentence are no chance


def _words(name: str) -> list[str]:
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return [word[:-1] if word not in KNOWN_WORDS and word[:-1] in KNOWN_WORDS and word[-1] == "s" else word
            for word in words]  # fmt: skip


def is_known_name(name: str) -> bool:
    """Whether a cell reads like the name of a column, such as `en`, `German` or `source_text`."""
    words = _words(name)
    return bool(words) and KNOWN_WORDS.issuperset(words) and not is_prose(name)


def role(name: str) -> str:
    """The one word that matters in a name: `source` for `Source text`, and `id` for `question_id`."""
    words = _words(name)
    if words == ["system", "prompt"]:
        return "system"
    return ([word for word in words if word not in FILLERS] or words or [""])[-1]


def language(name: str) -> str:
    """The code of the language that a column is named after, if it is."""
    codes = [LANGUAGE_CODES[word] for word in _words(name) if word in LANGUAGE_CODES]
    return codes[0] if codes and is_known_name(name) and role(name) not in METADATA else ""


def is_sentence(cell: str) -> bool:
    """Whether a cell ends in punctuation, in any script."""
    return unicodedata.category(cell.rstrip()[-1:] or " ") in ("Po", "Pi", "Pf")


def is_prose(cell: str) -> bool:
    return is_sentence(cell) or len(cell.split(maxsplit=PROSE_WORDS)) >= PROSE_WORDS


def is_identifier(cell: str) -> bool:
    return len(cell) < 2000 and bool(IDENTIFIER.fullmatch(cell.strip()))


def holds_text(name: str, cells: Sequence[object]) -> bool:
    """False for ids, numbers, URLs, language codes, labels and constants. `cells` come from distinct rows."""
    if any(isinstance(cell, list) and any(map(is_prose, re.findall("'(.*?)'", repr(cell)))) for cell in cells):
        return True  # such as a conversation: it cannot be read, and must not be passed over either
    filled = [cell.strip() for cell in cells if isinstance(cell, str) and cell.strip()]
    if 2 * sum(is_identifier(cell) or cell in LANGUAGE_CODES for cell in filled) >= len(filled):
        return False
    repeats = len(filled) / len(set(filled)) if len(filled) > 2 else 1
    if 2 * sum(map(is_prose, filled)) < len(filled):
        return role(name) not in METADATA and repeats < 2
    if role(name) in METADATA:  # `id` is also Indonesian
        return repeats < 2
    is_constant = len(set(filled)) == 1 and len(filled) >= CONSTANT_ROWS
    return not is_constant and (repeats < PHRASE_REPEATS or 2 * sum(map(is_sentence, filled)) >= len(filled))


def split_columns(columns: str) -> tuple[str, ...]:
    return tuple(column.strip() for column in columns.split(",") if column.strip())


def is_by_number(columns: str) -> bool:
    return bool(re.fullmatch(r"[\d\s,+]*", columns))


def find_columns(columns: str, names: Sequence[str], loosely: bool = False) -> Picked | None:
    """The columns that `A,B` or `A+B,C` stands for, each a name or a number from 1. None if some are not there.

    `loosely`, a language goes by any of its names, and some parts of a joined text may be missing.
    """

    def find(column: str) -> int | None:
        if column.isdecimal() and 1 <= int(column) <= len(names):
            return int(column) - 1
        found = [i for i, name in enumerate(names) if name.strip().casefold() == column.casefold()]
        if loosely and not found and language(column):
            found = [i for i, name in enumerate(names) if language(name) == language(column)]
        return found[0] if len(found) == 1 else None

    picked = []
    for text in split_columns(columns):
        parts = [find(part.strip()) for part in (text.split("+") if find(text) is None else [text])]
        present = tuple(part for part in parts if part is not None)
        if not present or (len(present) < len(parts) and not loosely):
            return None
        picked.append(present)
    return tuple(picked) if picked and not (loosely and len(set(picked)) < len(picked)) else None


def spell_columns(picked: Picked, names: Sequence[str]) -> str:
    """The `A+B,C` that finds those columns by name, or nothing if their names cannot."""
    used = [names[column].strip() for parts in picked for column in parts]
    if not all(used) or any(name.isdecimal() or "," in name or "|" in name for name in used):
        return ""
    return ",".join("+".join(names[column].strip() for column in parts) for parts in picked)
