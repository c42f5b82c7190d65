"""Well-known names of columns, and what they mean."""

import re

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


def _words(name: str) -> list[str]:
    """Lower case and singular: `source` and `text` for `sourceTexts`."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return [word if word in KNOWN_WORDS else word.removesuffix("s") for word in words]


def is_known(name: str) -> bool:
    """Whether a cell reads like the name of a column, such as `en`, `German` or `source_text`."""
    words = _words(name) if len(name) < 100 else []
    return 0 < len(words) <= 3 and KNOWN_WORDS.issuperset(words) and not re.search(r"[^\w\s)\]]\s*$", name)


def role(name: str) -> str:
    """The word that matters in a name: `source` for `Source text`, `id` for `question_id`."""
    words = [word for word in _words(name) if word not in FILLERS]
    return "system" if words == ["system", "prompt"] else "".join(words[-1:])


def language(name: str) -> str:
    """The code of the language that a column is named after, if it is."""
    codes = [LANGUAGE_CODES[word] for word in _words(name) if word in LANGUAGE_CODES]
    return codes[0] if codes and is_known(name) and role(name) not in METADATA else ""
