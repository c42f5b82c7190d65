"""A corpus with no line left out, so that a result for each example lines up with its files, joined end to end."""

import dataclasses
import functools

from transformer_jax.data.corpus import Corpus
from transformer_jax.data.corpus_files import File
from transformer_jax.data.example import Example, Examples
from transformer_jax.data.layout import Form
from transformer_jax.data.lines import count_lines, read_lines
from transformer_jax.data.shards import Shard


def line_by_line(corpus: Corpus) -> Corpus:
    """The corpus with an example for each row of a table and each line of other files."""
    return dataclasses.replace(corpus, read=functools.partial(_examples, corpus.with_every_row()))


def _examples(corpus: Corpus) -> Examples:
    assert corpus.location and corpus.options
    encoding = corpus.options.encoding
    if corpus.location.is_aligned:
        for shard, (source, _) in zip(corpus.shards, corpus.location.aligned_pairs, strict=True):
            yield from _with_blank_pairs(shard, count_lines(source, encoding))
    elif corpus.location.dataset:
        yield from corpus.read()
    else:
        for shard, path, file in zip(corpus.shards, corpus.location.files, corpus.layout.files, strict=True):
            yield from _lines(path, encoding) if file.form == Form.TEXT else shard.read()


def _with_blank_pairs(shard: Shard, line_count: int) -> Examples:
    """The pairs of two aligned files, with those that their reader passes over."""

    def blank_pairs(start: int, stop: int) -> Examples:
        return (Example(["", ""], shard.name, line) for line in range(start, stop))

    next_line = 1
    for pair in shard.read():
        yield from blank_pairs(next_line, pair.line)
        yield pair
        next_line = pair.line + 1
    yield from blank_pairs(next_line, line_count + 1)


def _lines(path: File, encoding: str) -> Examples:
    return (Example([text], str(path), line) for line, text in enumerate(read_lines(path, encoding), 1))
