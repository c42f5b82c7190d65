"""Holding a share of a corpus out for validation.

A hash of its text decides where an example goes. So the split needs no memory, is the same on every host and in any
order of the rows, and keeps duplicates together.
"""

import collections
import dataclasses
import hashlib
import itertools
import re
import unicodedata
from collections.abc import Iterator

from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.errors import InputError

HASH_BYTES = 8
COUNTED_UNITS = 50_000  # a corpus up to this size gets its share exactly, and a larger one by the odds
COUNTED_CHARACTERS = 2**24
PASSAGE_CHARACTERS = 2000
PASSAGE_ENDS = (r"(?<=\n\n)(?![ \t]*\n)", r"(?<=\n)(?![ \t]*\n)", r"(?<=[.!?] )|(?<=。)")  # paragraph, line, sentence
WORDS = re.compile(r"\S{1,200}\s*(?:\S{1,200}\s*){0,49}|\s+")


def hold_out(corpus: Corpus, share: float) -> tuple[Corpus, Corpus]:
    """The part to train on, and about `share` of the corpus to validate on. Neither is empty.

    Pairs with the same source or prompt stay together, whatever their case and spacing. Running text is divided
    between its passages.
    """
    if not 0 < share < 1:
        raise InputError(f"data.val={share}: the share to hold out must be between 0 and 1")
    cutoff = _cutoff(corpus, share)

    def part(is_held: bool) -> Corpus:
        def read() -> Iterator[Example]:
            for example in corpus.read():
                if not corpus.is_running_text:
                    if (_hash(example.texts[0]) <= cutoff) == is_held:
                        yield example
                elif kept := [unit for unit in _units(corpus, example) if (_hash(unit) <= cutoff) == is_held]:
                    yield example._replace(texts=["".join(kept), *example.texts[1:]])

        name = f"{corpus.name} (held out)" if is_held else corpus.name
        values = (corpus.fingerprint_values, share, is_held)
        return dataclasses.replace(corpus, name=name, read=read, fingerprint_values=values)

    return part(is_held=False), part(is_held=True)


def _hash(text: str) -> int:
    folded = "".join(unicodedata.normalize("NFC", text).casefold().split())
    return int.from_bytes(hashlib.blake2b(folded.encode(), digest_size=HASH_BYTES).digest())


def _units(corpus: Corpus, example: Example) -> Iterator[str]:
    """The texts whose hashes decide."""
    text = example.texts[0]
    if not corpus.is_running_text or len(example.texts) > 1:
        return iter([text])
    has_paragraphs = "\n\n" in text.strip()
    return _passages(text, PASSAGE_ENDS if has_paragraphs else PASSAGE_ENDS[1:])


def _passages(text: str, ends: tuple[str, ...]) -> Iterator[str]:
    """`text` divided at the first kind of end, and what is still long at the next."""
    for passage in re.split(ends[0], text) if ends else WORDS.findall(text):
        if len(passage) > PASSAGE_CHARACTERS and ends:
            yield from _passages(passage, ends[1:])
        elif passage:
            yield passage


def _cutoff(corpus: Corpus, share: float) -> int:
    """The largest hash that is held out."""
    sizes: collections.Counter[int] = collections.Counter()
    characters = 0
    units = (unit for example in corpus.read() for unit in _units(corpus, example) if unit.strip())
    for count, unit in enumerate(units, 1):
        sizes[_hash(unit)] += len(unit) if corpus.is_running_text else 1
        characters += len(unit)
        if (count > COUNTED_UNITS or characters > COUNTED_CHARACTERS) and len(sizes) > 1:
            return min(max(int(share * 256**HASH_BYTES), min(sizes)), max(sizes) - 1)
    if len(sizes) < 2:
        raise InputError(f"{corpus.name} has too few different examples for data.val={share} to hold any out")
    hashes = sorted(sizes)[:-1]
    totals = itertools.accumulate(sizes[value] for value in hashes)
    wanted = share * sizes.total()
    return min(zip(hashes, totals, strict=True), key=lambda pair: abs(pair[1] - wanted))[0]
