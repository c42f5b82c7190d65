"""Well-known names of columns, and what they mean."""

import enum
import re

# fmt: off
LANGUAGES = {  # each code, and the other names of its language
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
PROMPT_PARTS = (  # in the order in which they are joined
    "system", "instruction", "context", "passage", "input", "question", "query", "problem", "prompt", *USERS,
)
SYSTEM_PROMPTS = ("systemprompt", "systemmessage", "systeminstruction")
ANSWERS = ("output", "response", "answer", "completion", "continuation", "solution", *ASSISTANTS)
SOURCES = ("source", "src", "original")
TARGETS = ("target", "tgt", "trg", "translation", "reference", "summary")
DOCUMENTS = ("text", "content", "document", "body")
CONVERSATIONS = ("messages", "conversations", "conversation")
LABELS = ("label", "class", "category", "sentiment", "topic")
PAIRS_TO_CLASSIFY = (  # beside one name that is numbered, as in sentence1,sentence2
    ("premise", "hypothesis"), ("text", "text_pair"), ("text_a", "text_b"), ("question", "sentence"),
    ("question", "passage"), ("question", "answer"), ("query", "passage"), ("query", "document"),
)
METADATA = (  # about an example, and no part of it
    "id", "idx", "index", "key", "uid", "uuid", "url", "link", "path", "file", "filename", "repo", "name", "author",
    "speaker", "date", "license", "score", "rating", "label", "class", "category", "sentiment", "topic", "domain",
    "tag", "type", "split", "lang", "language", "locale",
)
FILLERS = (  # words that say nothing of a column's role, as in source_text and en-US
    "text", "sentence", "segment", "word", "phrase", "col", "column", "us", "gb", "br", "cn", "tw",
)
# fmt: on
CODE_WITH_SCRIPT = re.compile(r"([a-z]{2,3})[-_](?:latn|cyrl|arab|deva|beng|ethi|grek|hebr|thai|han[stg]|jpan)")
MAX_NAME_CHARACTERS = 100
ENDS_IN_PUNCTUATION = re.compile(r"[^\w\s)\]]\s*$")
LANGUAGE_CODE = re.compile("[a-z]{2,3}")
LANGUAGE_CODES = {name: code for code, names in LANGUAGES.items() for name in (code, *names.split())}
KNOWN_WORDS = {*LANGUAGE_CODES, *PROMPT_PARTS, *ANSWERS, *SOURCES, *TARGETS, *DOCUMENTS, *METADATA, *FILLERS}


class Side(enum.IntEnum):
    """Where a column's name puts it in a pair. Sorting by this puts a pair in order."""

    INPUT = -1  # a source or a prompt
    UNKNOWN = 0
    OUTPUT = 1  # a target or an answer


def _words(name: str) -> list[str]:
    """The words of a name, in lower case and singular: `source` and `text` for `sourceTexts`."""
    without_camel_case = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    words = re.findall(r"[^\W\d_]+", without_camel_case.casefold())
    return [word if word in KNOWN_WORDS else word.removesuffix("s") for word in words]


def is_known(name: str) -> bool:
    """Whether a cell reads like the name of a column, such as `en`, `German` or `source_text`."""
    if CODE_WITH_SCRIPT.fullmatch(name.strip().casefold()):
        return True
    if len(name) >= MAX_NAME_CHARACTERS or ENDS_IN_PUNCTUATION.search(name):
        return False
    words = _words(name)
    return 1 <= len(words) <= 3 and KNOWN_WORDS.issuperset(words)


def role(name: str) -> str:
    """The word that matters in a name: `source` for `Source text`, `id` for `question_id`. It may have none."""
    words = [word for word in _words(name) if word not in FILLERS]
    if "".join(words) in SYSTEM_PROMPTS:  # joined, since a JSON field's name has lost its capitals
        return "system"
    return words[-1] if words else ""


def language(name: str) -> str:
    """The code of the language that a column is named after, or an empty string."""
    if tag := CODE_WITH_SCRIPT.fullmatch(name.strip().casefold()):
        return LANGUAGE_CODES.get(tag[1], tag[1])
    codes = [LANGUAGE_CODES[word] for word in _words(name) if word in LANGUAGE_CODES]
    if codes and is_known(name) and role(name) not in METADATA:
        return codes[0]
    return ""


def side(name: str) -> Side:
    """The side of a pair that a column is named after."""
    word = role(name)
    if word in TARGETS + ANSWERS:
        return Side.OUTPUT
    if word in SOURCES + PROMPT_PARTS and word not in USERS:
        return Side.INPUT
    return Side.UNKNOWN


def mentions_a_side(name: str) -> bool:
    """Whether any word of a name is `source`, `target` or the like."""
    return any(word in SOURCES + TARGETS for word in _words(name))


def differ_only_in_number(first: str, second: str) -> bool:
    """Whether two columns have no names, or names such as `text1,text2`."""
    return _words(first) == _words(second)


def give_direction(first: str, second: str) -> bool:
    """Whether two names say that a pair goes from the first to the second."""
    if differ_only_in_number(first, second):
        return True
    sides = side(first), side(second)
    if sides == (Side.INPUT, Side.OUTPUT):
        return True
    if sides == (Side.UNKNOWN, Side.OUTPUT):  # `English,target` or `document,summary`
        return bool(language(first)) or _is_document(first)
    if sides == (Side.INPUT, Side.UNKNOWN):  # `source,German`
        return bool(language(second))
    # Two languages, of which one may be too rare for our list: `en,gsw`.
    are_languages = all(language(name) or LANGUAGE_CODE.fullmatch(name.strip()) for name in (first, second))
    are_same_side = sides in ((Side.INPUT, Side.INPUT), (Side.OUTPUT, Side.OUTPUT))
    return are_languages and bool(language(first) or language(second)) and not are_same_side


def _is_document(name: str) -> bool:
    return is_known(name) and role(name) in ("", *DOCUMENTS)
