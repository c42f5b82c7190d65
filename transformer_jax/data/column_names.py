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
USERS = ("user", "human")  # a prompt only beside one of ASSISTANTS: elsewhere, who wrote the row
ASSISTANTS = ("assistant", "bot")
PROMPT_PARTS = (
    "system", "instruction", "context", "passage", "input", "question", "query", "problem", "prompt", *USERS,
)
ANSWERS = ("output", "response", "answer", "completion", "solution", *ASSISTANTS)
SOURCES = ("source", "src", "original")
TARGETS = ("target", "tgt", "trg", "translation", "reference", "summary")
DOCUMENTS = ("text", "content", "document", "body")
METADATA = (
    "id", "idx", "index", "key", "uid", "uuid", "url", "link", "path", "file", "filename", "repo", "name", "author",
    "speaker", "date", "license", "score", "rating", "label", "class", "category", "sentiment", "topic", "domain",
    "tag", "type", "split", "lang", "language", "locale",
)
FILLERS = (  # as in source_text and en-US
    "text", "sentence", "segment", "word", "phrase", "col", "column", "us", "gb", "br", "cn", "tw",
)
# fmt: on
CODE_WITH_SCRIPT = re.compile(r"([a-z]{2,3})[-_](?:latn|cyrl|arab|deva|beng|ethi|grek|hebr|thai|han[stg]|jpan)")
LANGUAGE_CODES = {name: code for code, names in LANGUAGES.items() for name in (code, *names.split())}
KNOWN_WORDS = {*LANGUAGE_CODES, *PROMPT_PARTS, *ANSWERS, *SOURCES, *TARGETS, *DOCUMENTS, *METADATA, *FILLERS}


def _words(name: str) -> list[str]:
    """Lower case and singular: `source` and `text` for `sourceTexts`."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return [word if word in KNOWN_WORDS else word.removesuffix("s") for word in words]


def is_known(name: str) -> bool:
    """Whether a cell reads like the name of a column, such as `en`, `German` or `source_text`."""
    if CODE_WITH_SCRIPT.fullmatch(name.strip().casefold()):
        return True
    words = _words(name) if len(name) < 100 else []
    return 0 < len(words) <= 3 and KNOWN_WORDS.issuperset(words) and not re.search(r"[^\w\s)\]]\s*$", name)


def role(name: str) -> str:
    """The word that matters in a name: `source` for `Source text`, `id` for `question_id`."""
    words = [word for word in _words(name) if word not in FILLERS]
    return "system" if words == ["system", "prompt"] else "".join(words[-1:])


def language(name: str) -> str:
    """The code of the language that a column is named after, if it is."""
    if tag := CODE_WITH_SCRIPT.fullmatch(name.strip().casefold()):
        return LANGUAGE_CODES.get(tag[1], tag[1])
    codes = [LANGUAGE_CODES[word] for word in _words(name) if word in LANGUAGE_CODES]
    return codes[0] if codes and is_known(name) and role(name) not in METADATA else ""


def side(name: str) -> int:
    """-1 for the name of a source or a prompt, 1 for that of a target or an answer, and else 0."""
    found = role(name)
    return (found in TARGETS + ANSWERS) - (found in SOURCES + PROMPT_PARTS and found not in USERS)


def mentions_a_side(name: str) -> bool:
    """Whether any of its words is `source`, `target` or the like."""
    return any(word in SOURCES + TARGETS for word in _words(name))


def give_direction(first: str, second: str) -> bool:
    """Whether two names say that a pair goes from the first to the second."""
    if _words(first) == _words(second):  # no names, or `text1,text2`
        return True
    if side(second) == 1:
        return side(first) == -1 or (side(first) == 0 and bool(language(first) or _is_document(first)))
    if side(first) == -1:
        return side(second) == 0 and bool(language(second))
    are_codes = all(language(name) or re.fullmatch("[a-z]{2,3}", name.strip()) for name in (first, second))
    return are_codes and bool(language(first) or language(second))


def _is_document(name: str) -> bool:
    return is_known(name) and role(name) in ("", *DOCUMENTS)
