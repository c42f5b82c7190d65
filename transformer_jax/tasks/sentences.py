"""Splitting a line into sentences, and joining their translations.

The library sentencex proposes where sentences end. What would mislead it is hidden from it first (`_ends`), and each
end that it proposes is then checked against the words on either side (`_is_boundary`).
"""

import itertools
from collections.abc import Iterable, Sequence

import regex
import sentencex

SINGLE_SHARE = 0.95  # a corpus with this share of single sentences teaches a model to translate only those
LONG_SENTENCE = 200  # characters, past which a sentence is split within its quotations too
LONG_LINE = 20_000  # past this, quotation marks are not paired: sentencex reads on to the end for each unclosed one

# Abbreviations differ by language, and a model does not say which it reads. A line's commonest words do.
_COMMON_WORDS = {
    "en": "the of and to is was are that it he she you they we i with for have has not this at on",
    "de": "der die das und ist nicht ein eine den dem im am zu mit von sich auf für ich er sie wir es wurde des zum",
    "fr": "le la les de des du et est un une que qui dans pour pas il elle je nous au ce",
    "es": "el la los las de del y es un una que en por con para se su al está hay tiene muy pero",
    "it": "il lo la gli le di del della e è un una che per non con sono nel",
    "pt": "o os de do da dos e é um uma que em para com não na ao foi",
    "nl": "de het een en van is dat niet op te zijn met voor ik hij",
    "pl": "w z na się nie że jest od po jak",
}
_WORDS = {language: frozenset(words.split()) for language, words in _COMMON_WORDS.items()}
_DOTTED_ORDINALS = ("de", "pl", None)  # 19. Jahrhundert. So do many of the languages that are not told apart here
_SCRIPTS = {"ru": regex.compile(r"\p{Cyrillic}{3}"), "el": regex.compile(r"\p{Greek}{3}")}

# German abbreviations that sentencex does not know.
_BEFORE_NUMBERS = "inkl|exkl|zzgl|max|mind|geb|gest|insg|tägl|mtl|febr|ziff|gem|bspw"

# What sentencex would miss a sentence's end at, and is shown as letters instead: everyday words that it takes for
# abbreviations, as of Maine or Michigan, a number after a word, lower case after a question, and iPhone.
_MISLEADING = regex.compile(
    r"(?<![\w.])(?:me|ill|fed|miss|may|art|no|OK|mich|mag|Bart)(?= ?\.\s+\P{N})"
    rf"|(?<!\b(?i:{_BEFORE_NUMBERS})\. )(?<=(?:\p{{L}}{{5}}|\p{{Ll}}{{3}})\. )\d"
    r"|(?<=\b\p{Ll}{2}\. )\d(?=\d?\. \p{Lu})"
    r"|(?<=[?!] )\p{Ll}|(?<=\. )\p{Ll}(?=\p{Lu})"
)
# So are the marks that it would pair up although they quote nothing. Each pattern first skips the real quotations.
_INCH_MARK = regex.compile(r'(?<!\d)["“”„][^"“”„]*+["“”](*SKIP)(*FAIL)|(?<=\d)["“”]')
_APOSTROPHE = regex.compile(  # '90s and girls' look like a quotation, so one counts only if it ends in punctuation
    r"(?<!\w)['\u2018\u201a](?:[^'\u2018\u2019\u201a]|\b['\u2019]\b)*+(?<=\p{P})['\u2018\u2019](?!\w)(*SKIP)(*FAIL)"
    r"|\b['\u2018\u2019]\B|\B['\u2018\u2019\u201a]\b"
)
_EMOTICON = regex.compile(r"(?:[:;]|(?<!\S)=)['-]?(?:\(++|\)++|[][])(?=[\s.,!?]|$)")  # ends a sentence

# How a text may end where sentencex has split it. `(?r)` matches from the right.
_TITLE = regex.compile(r"(?r)\b[B-DF-HJ-NP-TV-XZ][b-df-hj-np-tv-xz]{1,3}\.\s*$")  # no vowel: Ft., Sgt., Mr.
_LABEL = regex.compile(r"(?r)\b\p{Lu}\p{Ll}{1,2}\.\s*$")  # before a number: Eq. 2
_NUMBER = regex.compile(r"(?r)(?<![\w.,:-])(\d{1,3})\.\s*$")
_AGE = regex.compile(r"(?r)\b(?:bin|bist|ist|sind|war) \d\d\.\s*$")  # an ordinal would follow an article
_TIME = regex.compile(r"(?r)\b[ap]\.m\.\s*$")
_WHOLE_WORD = regex.compile(r"(?r)\s\p{L}?\p{Ll}{3,}[.?!]\s*$")
_WITHIN_NAME = regex.compile(r"(?r)[A-Za-z0-9][.?!]$")  # no space follows, as in a URL

_BRAND = regex.compile(r"\p{Ll}\p{Lu}\p{Ll}{2}")  # iPhone, but not mAh
_MONTH = regex.compile("Januar|Jänner|Feb|März|Apr|Mai$|Ju[nl]i$|Aug|Sept|Okt|Nov|Dez")
_WORD = regex.compile(r"&\w+;(*SKIP)(*FAIL)|[\p{L}\p{N}]+")  # but not the &quot; of tokenised corpora
_LETTER = regex.compile(r"&\w+;(*SKIP)(*FAIL)|\p{L}")
_ENCLOSING_MARK = regex.compile(r"""(?!\b['\u2019]\b)["'\p{Ps}\p{Pe}\p{Pi}\p{Pf}]""")  # but no apostrophe
_CLOSING_MARKS = regex.compile(r"""[\p{Pe}\p{Pf}]*(?:["'\p{Pi}]+(?=\s|$))?\s*""")
_QUOTATION = regex.compile(r"""["'\p{Ps}\p{Pi}\p{Pf}].*["'\p{Pe}\p{Pi}\p{Pf}]\s*""")
_BRACKETED_SENTENCE = regex.compile(r"[(\[\uff08][^)\]\uff09]*\p{Sentence_Terminal}")
_LIST_NUMBER = regex.compile(r"\d{1,2}\.\s+")
_UNSPACED_END = regex.compile(r"(?r)(?:[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}]\p{P}|[。｡\uff01\uff1f])\p{P}*$")


def split_sentences(line: str) -> list[str]:
    """The line's sentences, without the spaces around them. A blank line has none."""
    language = _language(line)
    parts = _cut(line, _ends(line, language), language) if len(line) <= LONG_LINE else [line]
    sentences = []
    for part in parts:
        # sentencex keeps a quotation whole. That suits a few words, but most of a speech would be lost.
        if len(part) > LONG_SENTENCE or _QUOTATION.fullmatch(part) or _BRACKETED_SENTENCE.match(part):
            sentences += _cut(part, _ends_in_quotations(part, language), language)
        else:
            sentences.append(part)
    return [sentence.strip() for sentence in sentences if sentence.strip()]


def join_sentences(sentences: Iterable[str]) -> str:
    """The sentences with a space between them, except after the punctuation of Chinese and Japanese."""
    return "".join(text if _UNSPACED_END.match(text) else f"{text} " for text in sentences if text).rstrip(" ")


def single_sentence_share(sources: Iterable[str]) -> float:
    """The share of sources that hold one sentence. From `SINGLE_SHARE` on, a translator should get one at a time."""
    counts = [len(split_sentences(source)) for source in sources]
    return sum(count <= 1 for count in counts) / max(len(counts), 1)


def _language(line: str) -> str | None:
    """The language for which the most words of the line vote, if any do."""
    words = regex.findall(r"\p{L}+", line.lower())
    votes = {language: sum(word in common for word in words) for language, common in _WORDS.items()}
    votes |= {language: len(script.findall(line)) for language, script in _SCRIPTS.items()}
    best = max(votes, key=votes.__getitem__)
    return best if votes[best] else None


def _ends(text: str, language: str | None) -> list[int]:
    """Where sentencex ends each sentence, with the spaces that follow it."""
    text = _EMOTICON.sub(lambda found: "!".rjust(len(found[0]), "A"), text)
    for pattern in _MISLEADING, _INCH_MARK, _APOSTROPHE:
        text = pattern.sub(lambda found: "A".ljust(len(found[0]), "a"), text)
    # Its English rules know the most titles and initials, so they must agree. But they lack the Greek question mark.
    rules = {language} if language == "el" else {language or "en", "en"}
    ends = ({found["end_index"] for found in sentencex.get_sentence_boundaries(name, text)} for name in rules)
    return sorted(set.intersection(*ends))


def _ends_in_quotations(text: str, language: str | None) -> list[int]:
    """`_ends` with quotation marks and brackets ignored. The closing ones stay with their sentence."""
    bare = _ENCLOSING_MARK.sub(" ", text)
    ends = [0, *_ends(bare, language)]
    stops = (start + len(bare[start:end].rstrip()) for start, end in itertools.pairwise(ends))
    return [_CLOSING_MARKS.match(text, stop).end() for stop in stops]


def _cut(text: str, ends: Sequence[int], language: str | None) -> list[str]:
    """The text in parts that add up to it, cut at those of the `ends` that hold up."""
    places = sorted({0, *ends, len(text)})
    parts = [text[start:end] for start, end in itertools.pairwise(places)]
    cuts = [0]
    first_letter = None  # of the sentence that has begun
    for index, (before, after) in enumerate(itertools.pairwise(parts), 1):
        if _LIST_NUMBER.fullmatch(after):  # it starts the item that follows
            after = "".join(parts[index : index + 2])
        first_letter = first_letter or _LETTER.search(before)
        if first_letter and _is_boundary(first_letter[0], before, after, language):
            cuts.append(places[index])
            first_letter = None
    return [text[start:end] for start, end in itertools.pairwise([*cuts, len(text)])]


def _is_boundary(first_letter: str, before: str, after: str, language: str | None) -> bool:
    """Whether a sentence that began with `first_letter` ends with `before`, given that `after` follows."""
    if not (next_word := _WORD.search(after)) or not _LETTER.search(after):
        return False
    word = next_word[0]
    is_common = word.lower() in _WORDS.get(language or "en", ())
    if _TITLE.match(before) or (word[0].isdigit() and _LABEL.match(before)):
        return False
    if before.endswith(("」", "』")) and word.startswith(("と", "って")):  # Japanese for `," he said`
        return False
    if _WITHIN_NAME.match(before) and word.isascii():
        return word.istitle() and bool(_WHOLE_WORD.match(before))
    if first_letter.isupper() and word[0].islower():
        starts = is_common or bool(_BRAND.match(word))
        return starts and bool(_WHOLE_WORD.match(before)) and before.rstrip().endswith(".")
    if _TIME.match(before) or _may_be_ordinal(before, word, language):
        return is_common and word.istitle()
    return True


def _may_be_ordinal(before: str, next_word: str, language: str | None) -> bool:
    """Whether `before` may end in an ordinal, as in "am 3. Mai", and not in a number and a full stop."""
    if language == "en" or not (number := _NUMBER.match(before)):
        return False
    if _AGE.match(before):
        return bool(_MONTH.match(next_word))
    # A line of Danish or Turkish can pass for French or Dutch, so one digit, the commonest ordinal, stays in doubt.
    return language in _DOTTED_ORDINALS or len(number[1]) == 1
