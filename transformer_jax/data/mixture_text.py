"""The text of a mixture: a corpus in the other direction, several corpora as one, and a sample of them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from transformer_jax.data.columns import split_columns
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.example import Example, Examples
from transformer_jax.data.layout import CorpusLayout
from transformer_jax.data.shards import ShardedExamples, key_of
from transformer_jax.errors import InputError

SAMPLED_CHARACTERS = 2**30  # at most this much of a mixture is read for its sample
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
    limit = SAMPLED_CHARACTERS // len(corpora)

    @functools.cache
    def rates() -> list[float]:
        """How often each corpus's passages are taken."""
        sizes, whole_sizes = zip(*(_measure(corpus, limit) for corpus in corpora), strict=True)
        wanted = weights or whole_sizes
        return [weight / sum(wanted) * sum(sizes) / size for weight, size in zip(wanted, sizes, strict=True)]

    def read() -> Examples:
        for corpus, rate in zip(corpora, rates(), strict=True):
            owed = 0.5
            for _, passage in _passages(corpus, limit):
                copies, owed = divmod(owed + rate, 1)
                yield from itertools.repeat(passage, int(copies))

    return dataclasses.replace(joined, read=read)


def _passages(corpus: Corpus, limit: int) -> Iterator[tuple[int, Example]]:
    """The pairs, or stretches of the documents, in the first `limit` characters. Each has the index of its shard."""
    characters = 0
    for index, shard in enumerate(corpus.shards):
        for example in shard.read():
            for passage in _cut(example):
                yield index, passage
                characters += _size(passage)
                if characters >= limit:
                    return


def _cut(example: Example) -> Examples:
    if len(example.texts) > 1:
        yield example
        return
    [text] = example.texts
    for start in range(0, len(text), PASSAGE_CHARACTERS):
        yield example._replace(texts=[text[start : start + PASSAGE_CHARACTERS]])


def _size(example: Example) -> int:
    return sum(map(len, example.texts))


def _measure(corpus: Corpus, limit: int) -> tuple[int, float]:
    """The characters of `_passages`, and those of the whole corpus if its other shards are like the first."""
    size = 1  # so that an empty corpus, which is refused later, divides nothing by 0
    shards_read = 1
    for index, passage in _passages(corpus, limit):
        size += _size(passage)
        shards_read = index + 1
    return size, size * len(corpus.shards) / shards_read
