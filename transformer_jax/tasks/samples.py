"""Even samples of a corpus that may be far larger than memory.

A sample takes one pass over the whole corpus. Its start alone would not do, as corpora are often sorted by source. Nor
would the start of each shard, as the same rows must give the same sample in one file or in many.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from transformer_jax.data.corpus import Corpus
from transformer_jax.errors import InputError
from transformer_jax.progress import progress_bar

Item = TypeVar("Item")

TOKENIZER_CHARACTERS = 2**26  # at most this much of a corpus trains its tokenizer
LINE_CHARACTERS = 2000  # the longest line that the tokenizer's trainer is given


def even_sample(items: Iterable[Item], limit: int, size_of: Callable[[Item], int] = lambda _: 1) -> list[Item]:
    """Every n-th item, in one pass. n starts at 1, and doubles whenever the sample's size passes `limit`."""
    sample: list[Item] = []
    size = 0
    stride = 1
    for index, item in enumerate(items):
        if index % stride:
            continue
        sample.append(item)
        size += size_of(item)
        if size > limit:
            sample = sample[::2]
            size = sum(map(size_of, sample))
            stride *= 2
    return sample


def tokenizer_sample(groups: Iterable[list[str]]) -> list[list[str]]:
    """The groups of lines that a tokenizer is trained on."""

    def counted() -> Iterator[list[str]]:
        with progress_bar("Reading", None) as update:
            for index, group in enumerate(groups):
                if index % 10_000 == 0:
                    update(index, "")
                yield group

    return even_sample(counted(), TOKENIZER_CHARACTERS, lambda group: sum(map(len, group)))


def text_lines(groups: Iterable[list[str]], corpus_name: str) -> list[str]:
    """The lines that are not blank. A corpus without any is refused."""
    lines = [line for group in groups for line in group if line.strip()]
    if not lines:
        raise InputError(f"{corpus_name} holds no text")
    return lines


def document_sample(corpus: Corpus) -> list[str]:
    """The lines that a tokenizer of documents is trained on."""
    documents = (text for example in corpus.read() for text in example.texts)
    return text_lines(tokenizer_sample(_document_lines(documents)), corpus.name)


def _document_lines(documents: Iterable[str]) -> Iterator[list[str]]:
    """Each line as a group of its own, and a long line as several."""
    for document in documents:
        for line in document.split("\n"):
            for start in range(0, len(line), LINE_CHARACTERS):
                yield [line[start : start + LINE_CHARACTERS]]
