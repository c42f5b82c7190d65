"""The text of a mixture: a corpus in the other direction, several corpora as one, and a sample of them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

from transformer_jax.data.columns import split_columns
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.example import Example, Examples
from transformer_jax.data.layout import CorpusLayout
from transformer_jax.data.shards import ShardedExamples, key_of
from transformer_jax.errors import InputError

SAMPLED_CHARACTERS = 2**28  # the most that the sample of a weighted mixture has
PASSAGE_CHARACTERS = 2000  # of a document, are sampled together


def first_that_opens(attempts: Sequence[Callable[[], Corpus]]) -> Corpus:
    """The corpus that the first sound attempt gives. If all are refused, the error is that of the first."""
    errors = []
    for attempt in attempts:
        try:
            return attempt()
        except InputError as error:
            errors.append(error)
    raise errors[0]


def reverse(corpus: Corpus) -> Corpus:
    """The same pairs, with the targets as sources."""
    binding = "|".join(",".join(reversed(split_columns(columns))) for columns in corpus.columns.split("|"))
    layout = dataclasses.replace(corpus.layout, columns=binding)
    return dataclasses.replace(corpus.view(_reversed, ("reverse",)), layout=layout)


def _reversed(examples: Examples) -> Examples:
    for example in examples:
        yield example._replace(texts=example.texts[::-1])


def join(name: str, corpora: Sequence[Corpus], weights: Sequence[float] | None) -> Corpus:
    """Every example of each corpus in turn. The weights only enter the fingerprint, and there only their ratios."""
    shares = [f"{weight / math.fsum(weights):.9e}" for weight in weights] if weights else None
    layout = CorpusLayout(
        files=tuple(file for corpus in corpora for file in corpus.layout.files),
        columns=next((corpus.columns for corpus in corpora if corpus.columns), ""),
    )
    shards = tuple(shard for corpus in corpora for shard in corpus.shards)
    key = key_of([corpus.fingerprint for corpus in corpora], shares)
    return Corpus(name, ShardedExamples(shards), layout=layout, fingerprint_values=(key,))


def sample(joined: Corpus, corpora: Sequence[Corpus], weights: Sequence[float] | None) -> Corpus:
    """The text of a mixture in the proportions of training, with characters standing in for tokens.

    Each corpus is thinned evenly or repeated. Nothing is read until the sample is, and nothing is held in memory.
    """
    if weights is None:  # the shares follow the sizes
        return joined

    @functools.cache
    def rates() -> list[float]:
        """How often each corpus's passages are taken."""
        sizes = [max(1, sum(map(_size, corpus.read()))) for corpus in corpora]  # an empty one is refused later
        total = min(sum(sizes), SAMPLED_CHARACTERS)
        return [weight / sum(weights) * total / size for weight, size in zip(weights, sizes, strict=True)]

    def read() -> Examples:
        for corpus, rate in zip(corpora, rates(), strict=True):
            owed = 0.5
            for example in corpus.read():
                for passage in _passages(example):
                    copies, owed = divmod(owed + rate, 1)
                    yield from itertools.repeat(passage, int(copies))

    return dataclasses.replace(joined, read=read)


def _passages(example: Example) -> Examples:
    """A pair as it is, or a document in stretches."""
    if len(example.texts) > 1:
        yield example
        return
    [text] = example.texts
    for start in range(0, len(text), PASSAGE_CHARACTERS):
        yield example._replace(texts=[text[start : start + PASSAGE_CHARACTERS]])


def _size(example: Example) -> int:
    return sum(map(len, example.texts))
