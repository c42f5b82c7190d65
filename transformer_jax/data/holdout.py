"""Holding a share of a corpus out for validation.

A hash of its text decides where an example goes. So the split needs no memory, is the same on every host and in any
order of the rows, and keeps duplicates together. What is hashed is a *unit*: an example's first text, or a passage of
running text.
"""

import collections
import dataclasses
import hashlib
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator

from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.data.example import Examples
from transformer_jax.errors import InputError

HASH_BYTES = 8
COUNTED_UNITS = 50_000  # a corpus up to this size gets its share exactly, and a larger one by the odds
COUNTED_CHARACTERS = 2**24
PASSAGE_CHARACTERS = 2000  # a longer passage is divided further
PARAGRAPH_END = r"(?<=\n\n)(?![ \t]*\n)"
LINE_END = r"(?<=\n)(?![ \t]*\n)"
SENTENCE_END = r"(?<=[.!?] )|(?<=。)"
FIFTY_WORDS = re.compile(r"\S{1,200}\s*(?:\S{1,200}\s*){0,49}|\s+")


def hold_out(corpus: Corpus, share: float) -> tuple[Corpus, Corpus]:
    """The part to train on, and about `share` of the corpus to validate on. Neither is empty.

    Pairs with the same source or prompt stay together, whatever their case and spacing. Running text is divided
    between its passages.
    """
    if not 0 < share < 1:
        raise InputError(f"data.val={share}: the share to hold out must be between 0 and 1")
    cutoff = _cutoff(corpus, share)
    return _part(corpus, share, cutoff, is_held=False), _part(corpus, share, cutoff, is_held=True)


def _part(corpus: Corpus, share: float, cutoff: int, is_held: bool) -> Corpus:
    def belongs(unit: str) -> bool:
        return (_hash(unit) <= cutoff) == is_held

    def kept_examples(examples: Examples) -> Examples:
        return (example for example in examples if belongs(example.texts[0]))

    def kept_passages(examples: Examples) -> Examples:
        for example in examples:
            if kept := [unit for unit in _units(example, is_running_text=True) if belongs(unit)]:
                yield example._replace(texts=["".join(kept), *example.texts[1:]])

    keep = kept_passages if corpus.is_running_text else kept_examples
    return dataclasses.replace(
        corpus.view(keep, ("held out", cutoff, is_held, corpus.is_running_text)),
        name=f"{corpus.name} (held out)" if is_held else corpus.name,
        fingerprint_values=(corpus.fingerprint_values, share, is_held),  # as runs have stored it
    )


def _hash(text: str) -> int:
    folded = "".join(unicodedata.normalize("NFC", text).casefold().split())
    return int.from_bytes(hashlib.blake2b(folded.encode(), digest_size=HASH_BYTES).digest())


def _units(example: Example, is_running_text: bool) -> Iterator[str]:
    text = example.texts[0]
    if not is_running_text or len(example.texts) > 1:
        return iter([text])
    if "\n\n" in text.strip():
        return _passages(text, (PARAGRAPH_END, LINE_END, SENTENCE_END))
    return _passages(text, (LINE_END, SENTENCE_END))


def _passages(text: str, ends: tuple[str, ...]) -> Iterator[str]:
    """`text` divided at the first of `ends`, what is still long at the next, and in the end into runs of words."""
    if not ends:
        yield from FIFTY_WORDS.findall(text)
        return
    for passage in re.split(ends[0], text):
        if len(passage) > PASSAGE_CHARACTERS:
            yield from _passages(passage, ends[1:])
        elif passage:
            yield passage


def _cutoff(corpus: Corpus, share: float) -> int:
    """The largest hash that is held out."""
    is_running_text = corpus.is_running_text
    sizes: collections.Counter[int] = collections.Counter()  # by hash: the characters of running text, or the examples
    characters = 0
    units = (unit for example in corpus.read() for unit in _units(example, is_running_text) if unit.strip())
    for count, unit in enumerate(units, 1):
        sizes[_hash(unit)] += len(unit) if is_running_text else 1
        characters += len(unit)
        if (count > COUNTED_UNITS or characters > COUNTED_CHARACTERS) and len(sizes) > 1:
            return _cutoff_by_the_odds(sizes, share)
    if len(sizes) < 2:
        raise InputError(f"{corpus.name} has too few different examples for data.val={share} to hold any out")
    return _exact_cutoff(sizes, share)


def _cutoff_by_the_odds(hashes: Collection[int], share: float) -> int:
    """That share of all possible hashes, moved if need be so that some of `hashes` fall on each side."""
    cutoff = int(share * 256**HASH_BYTES)
    return min(max(cutoff, min(hashes)), max(hashes) - 1)


def _exact_cutoff(sizes: collections.Counter[int], share: float) -> int:
    """The hash at which the size of the held-out part comes closest to that share."""
    candidates = sorted(sizes)[:-1]  # the last would leave nothing to train on
    held_sizes = itertools.accumulate(sizes[candidate] for candidate in candidates)
    wanted = share * sizes.total()
    errors = [abs(held - wanted) for held in held_sizes]
    return candidates[errors.index(min(errors))]
