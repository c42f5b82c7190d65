"""Teaching a translator to copy placeholders, from a corpus that may have none.

Some pairs get made-up ones on both sides. A placeholder takes the place of a word and of its translation, or follows
them, or stands at an end of the text:

    A dog runs on the beach.    Ein Hund rennt am Strand.
    A {a} runs on the beach.    Ein {a} rennt am Strand.

Which words translate each other is learned with the tokenizer, from how often they meet in a pair.
"""

import collections
import itertools
import random
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import regex

from transformer_jax.tokenizers.placeholders import UNSPACED, before_final_marks, protect

TAUGHT_SHARE = 0.1  # of the training pairs get placeholders
COUNTS = (1, 1, 1, 2, 2, 2, 3, 3, 4, 5)  # how many one of those gets, each as likely
AT_AN_END = 0.2  # the share of them that stands at the start or the end, as a URL or an emoji often does
AFTER_A_WORD = 0.25  # the share of the others that follows its word, and does not replace it
REPEATED = 0.1  # the share that is the same as the one before

FEWEST_SPANS = 20  # so many show whether a corpus's targets keep them
LEAST_KEPT = 0.25  # translations keep far more of them, even noisy ones, and summaries far fewer

LEXICON_PAIRS = 8000  # at most this many are counted
LONGEST_TEXT = 300  # characters. In a longer one, too many words meet by chance
LEAST_COUNT = 4  # a rarer word says too little
MOST_SHARE = 0.15  # a word that is in more of the texts is an article or the like, which no placeholder stands for
LEAST_DICE = 0.45  # 2 x the pairs with both words / (those with the one + those with the other)

Lexicon = Mapping[str, Sequence[str]]  # a source word's translations, all in lower case

# Without spaces, two Han characters or a run of katakana are the likeliest noun.
_WORD = regex.compile(
    rf"\p{{Han}}{{1,2}}|[\p{{Katakana}}ー]{{2,}}|[\w--[{UNSPACED}]]+(?:['\u2019-][\w--[{UNSPACED}]]+)*", regex.VERSION1
)
_UNSPACED = regex.compile(f"[{UNSPACED}]")


class Edit(NamedTuple):
    """A stretch of a text, which may be empty, and how a placeholder is written in its place."""

    start: int
    end: int
    template: str  # such as " {}"


def drops_spans(pairs: Sequence[Sequence[str]]) -> bool:
    """Whether the targets clearly leave out the placeholders and addresses of their sources, as summaries do.

    Equal spans count once, or a tag that looks like one would decide.
    """
    is_kept = {span.text: span.text in target for source, target in pairs for span in protect(source).spans}
    return len(is_kept) >= FEWEST_SPANS and sum(is_kept.values()) < LEAST_KEPT * len(is_kept)


def learn_lexicon(pairs: Sequence[Sequence[str]]) -> dict[str, list[str]]:
    """The words that translate each other, by Dice's coefficient of the pairs that hold them."""
    short = (pair for pair in pairs if max(map(len, pair)) <= LONGEST_TEXT)
    words = [[set(_WORD.findall(text.lower())) for text in pair] for pair in short]
    source_counts = _usable_counts([source for source, _ in words])
    target_counts = _usable_counts([target for _, target in words])
    together: collections.Counter[tuple[str, str]] = collections.Counter()
    for source, target in words:
        together.update(itertools.product(source & source_counts.keys(), target & target_counts.keys()))

    lexicon = collections.defaultdict(list)
    for (word, translation), count in together.items():
        if 2 * count >= LEAST_DICE * (source_counts[word] + target_counts[translation]):
            lexicon[word].append(translation)
    return {word: sorted(lexicon[word]) for word in sorted(lexicon)}


def _usable_counts(texts: Sequence[set[str]]) -> dict[str, int]:
    counts = collections.Counter(itertools.chain.from_iterable(texts))
    return {word: count for word, count in counts.items() if LEAST_COUNT <= count <= MOST_SHARE * len(texts)}


def with_placeholders(source: str, target: str, lexicon: Lexicon) -> tuple[str, str]:
    """The pair as training sees it: most as they are. Its own text decides, so any order of the corpus agrees."""
    seed = zlib.crc32(f"{source}\t{target}".encode())
    if seed >= TAUGHT_SHARE * 2**32 or not (source.strip() and target.strip()):
        return source, target
    rng = random.Random(seed)
    at_words = _at_words(source, target, lexicon, rng)
    at_ends = list(zip(_at_ends(source), _at_ends(target), strict=True))

    chosen = []
    for _ in range(COUNTS[_below(len(COUNTS), rng)]):
        places = at_ends if rng.random() < AT_AN_END or not at_words else at_words
        if places:
            chosen.append(places.pop(_below(len(places), rng)))
    names = list(itertools.accumulate(rng.random() >= REPEATED for _ in chosen))
    source_edits, target_edits = zip(*chosen, strict=True)
    return _edited(source, source_edits, names), _edited(target, target_edits, names)


def _below(count: int, rng: random.Random) -> int:
    """A random index. Only `random()` is promised to give the same numbers in every version of Python."""
    return int(rng.random() * count)


def _at_words(source: str, target: str, lexicon: Lexicon, rng: random.Random) -> list[tuple[Edit, Edit]]:
    """An edit of both texts for each word that has one clear translation, or that both spell alike."""
    target_words = _single_words(target)
    edits = []
    for word, found in _single_words(source).items():
        is_shared = len(word) > 3 or word.isdecimal()  # such as a name. Short words look alike by chance
        translations = target_words.keys() & lexicon.get(word, [word] if is_shared else [])
        if len(translations) == 1:
            both = found, target_words.pop(translations.pop())
            follows = rng.random() < AFTER_A_WORD
            source_edit, target_edit = (
                _after(match) if follows else Edit(match.start(), match.end(), "{}") for match in both
            )
            edits.append((source_edit, target_edit))
    return edits


def _single_words(text: str) -> dict[str, regex.Match]:
    """The words that the text has once."""
    found: dict[str, regex.Match | None] = {}
    for match in _WORD.finditer(text):
        word = match[0].lower()
        found[word] = None if word in found else match
    return {word: match for word, match in found.items() if match}


def _after(word: regex.Match) -> Edit:
    return Edit(word.end(), word.end(), "{}" if _UNSPACED.match(word[0]) else " {}")


def _at_ends(text: str) -> list[Edit]:
    """The edits at the start, before the final punctuation, and after it."""
    last_word_end = before_final_marks(text)
    return [Edit(0, 0, "{} "), Edit(last_word_end, last_word_end, " {}"), Edit(len(text), len(text), " {}")]


def _edited(text: str, edits: Sequence[Edit], names: Sequence[int]) -> str:
    for edit, name in sorted(zip(edits, names, strict=True), reverse=True):
        text = text[: edit.start] + edit.template.format(f"{{made_up_{name}}}") + text[edit.end :]
    return text
