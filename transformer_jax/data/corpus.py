"""Opening a CORPUS, in any of the forms in which users name their text. docs/data.md lists them."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence

from transformer_jax.arguments import checked_path, checked_text
from transformer_jax.data import readers
from transformer_jax.data.columns import (
    ReadOptions,
    is_by_number,
    label_of_binding,
    names_of_binding,
    split_columns,
    texts_of_binding,
)
from transformer_jax.data.conversations import as_pair
from transformer_jax.data.corpus_files import File
from transformer_jax.data.describe import log_layout
from transformer_jax.data.digests import require_unchanged
from transformer_jax.data.example import Example as Example
from transformer_jax.data.example import Examples
from transformer_jax.data.example_format import ExampleFormat
from transformer_jax.data.guess.corpus import guess_corpus_layout
from transformer_jax.data.labels import spelt_plainly
from transformer_jax.data.layout import CorpusLayout, FileLayout, Form, Json, TableLayout
from transformer_jax.data.lines import check_encoding
from transformer_jax.data.locations import DATASET_PREFIXES, Location, locate
from transformer_jax.data.shards import Shard, ShardedExamples, Transform, key_of
from transformer_jax.data.tables import LABEL_SETTING, BrokenRow, Rows, Table
from transformer_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Examples that can be read any number of times. One that is made in memory needs only `name` and `read`."""

    name: str
    read: Callable[[], Iterator[Example]]
    location: Location | None = None
    options: ReadOptions | None = None
    layout: CorpusLayout = dataclasses.field(default_factory=lambda: CorpusLayout(files=(), columns=""))
    fingerprint_values: tuple[object, ...] = ()  # all that decides the examples, apart from the files' content

    @functools.cached_property
    def shards(self) -> tuple[Shard, ...]:
        """The parts that `read` gives one after another. A corpus in memory is one shard."""
        if isinstance(self.read, ShardedExamples):
            return self.read.shards
        return (Shard.of_examples(self.name, self.read),)

    @property
    def absolute_name(self) -> str:
        """The name that opens the same files from any folder."""
        return self.location.absolute_name if self.location else self.name

    @property
    def columns(self) -> str:
        """What its first header bound. It is `trained_on` for the corpora that a model of it is scored on."""
        return self.layout.columns

    @property
    def is_running_text(self) -> bool:
        forms = {file.form for file in self.layout.files}
        if self.options and self.options.legacy:
            return Form.TEXT in forms
        return forms == {Form.TEXT}  # text among tables is an empty file, such as Spark's `_SUCCESS`

    @property
    def holds_conversations(self) -> bool:
        return any(file.table and file.table.holds_conversations for file in self.layout.files)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash that changes with the content and with how it is read, and not when files move. Runs store it."""
        file_digests = self.location.joined_digests if self.location else b""
        name = "" if file_digests else self.name
        return hashlib.sha256(repr((self.fingerprint_values, name)).casefold().encode() + file_digests).hexdigest()

    def stored_layout(self) -> Json:
        """The layout as plain JSON. Given it back as `stored`, `open_corpus` reads the same files in the same way."""
        assert self.location and self.options
        return {"decided_for": _decided_for(self.location, self.options), **self.layout.to_json()}

    def columns_in_direction_of(self, trained_on: str) -> str | None:
        """The `data.columns` that turns this table round, if a model was trained on its two columns the other way."""
        names = split_columns(names_of_binding(self.columns))
        if not (self.options and self.layout.first_table and len(names) == 2):
            return None
        picked = ReadOptions(self.options.example_format, bound=trained_on).find_by_name(names)
        return ",".join(reversed(names)) if picked == ((1,), (0,)) else None

    def with_every_row(self) -> "Corpus":
        """The corpus as it was opened, with the rows of its tables that are empty or repeat the header."""
        assert self.location and self.options
        files = tuple(
            FileLayout(file.form, file.table and dataclasses.replace(file.table, skips_stray_rows=False))
            for file in self.layout.files
        )
        layout = dataclasses.replace(self.layout, files=files)
        options = dataclasses.replace(self.options, keeps_blank_rows=True)
        read = _sharded_examples(self.location, layout, options)
        return dataclasses.replace(self, read=read, layout=layout, options=options)

    def view(self, transform: Transform, settings: object) -> "Corpus":
        """The corpus with `transform` applied to the examples of each shard.

        `settings` are plain values that name the transform and all that decides it. They enter the shards' keys and
        the fingerprint.
        """
        shards = tuple(shard.view(transform, settings) for shard in self.shards)
        fingerprint_values = (self.fingerprint_values, key_of(settings))
        return dataclasses.replace(self, read=ShardedExamples(shards), fingerprint_values=fingerprint_values)

    def with_prefix(self, prefix: str) -> "Corpus":
        """The same pairs, with `prefix` before each source that is not empty."""
        if not prefix:
            return self
        return self.view(functools.partial(_prefixed, prefix), ("prefix", prefix))


def _prefixed(prefix: str, examples: Examples) -> Examples:
    for example in examples:
        source, target = example.texts
        yield example._replace(texts=(prefix + source if source else "", target))


def open_corpus(
    name: str | os.PathLike,
    example_format: ExampleFormat,
    columns: str = "",
    header: bool | None = None,
    encoding: str = "utf-8",
    trained_on: str = "",
    legacy: bool = False,
    stored: Json | None = None,
    label: str = "",
    keeps_broken_rows: bool = False,
) -> Corpus:
    """Opens a corpus. A missing file or an unclear layout is refused here, and the log says what was assumed.

    Args:
        name: The CORPUS: a path, a pattern, two of them for aligned files, or a dataset.
        example_format: The examples that the task takes.
        columns: `data.columns`.
        header: `data.header`.
        encoding: `data.encoding`.
        trained_on: The `columns` of the corpus that a model learned from. They apply unless `columns` is given.
        legacy: Whether to give the examples and the fingerprint that a run stored in format 1 or 2 had.
        stored: An earlier `Corpus.stored_layout()`. Nothing is guessed if the text and the settings are the same.
        label: `data.label`.
        keeps_broken_rows: Whether a table's broken row gives an example with a `problem`, and no error.
    """
    name = checked_path(name, 'the corpus, such as "a.tsv" or "a.en,a.de"')
    columns = checked_text(columns, 'columns, such as "en,de"')
    label = checked_text(label, "the column of labels")
    if header not in (None, True, False):
        raise InputError(f"header must be True, False or None, not {header!r}")
    bound = label_of_binding(trained_on) if columns else trained_on
    options = ReadOptions(
        example_format, columns, header, check_encoding(encoding), legacy, bound, label, keeps_broken_rows
    )
    _check_settings(name, options)
    return _open(name, options, stored)


def open_validation(name: str, train: Corpus, stored: Json | None = None) -> Corpus:
    """Opens a corpus that is read as `train` is, in the same direction, though it may have another form."""
    options = train.options
    assert options
    if not options.legacy:
        has_names = not is_by_number(texts_of_binding(train.columns))
        header = None if has_names else options.header  # bound names show whether there is one
        options = dataclasses.replace(options, columns="", label="", header=header, bound=train.columns)
    return _open(name, options, stored, train.layout)


def _check_settings(name: str, options: ReadOptions) -> None:
    example_format = options.example_format
    count = len(split_columns(options.columns))
    if count and count not in example_format.text_counts:
        advice = "; A+B,C joins two into one prompt" if count > 2 and example_format.takes_pairs else ""
        raise InputError(
            f"data.columns={options.columns} names {count} column(s), "
            f"but this model takes {example_format.describe_text_counts()}{advice}"
        )
    if options.label and not example_format.needs_label:
        raise InputError(f"{LABEL_SETTING} is for a classifier, and this model is none")
    if options.legacy and options.header is not None:
        raise InputError("data.header cannot be set on a run that began without it: choose another --workdir")
    if options.encoding != "utf-8" and name.startswith(DATASET_PREFIXES):
        raise InputError(f"{name}: data.encoding (--encoding) applies only to files")


def _open(name: str, options: ReadOptions, stored: Json | None, train: CorpusLayout | None = None) -> Corpus:
    location = locate(name, options.legacy)
    layout = _restore_layout(location, options, stored) or guess_corpus_layout(location, options, train)
    if not location.is_demo:
        log_layout(location, layout, options)
    read = _sharded_examples(location, layout, options)
    return Corpus(name, read, location, options, layout, _fingerprint_values(location, layout, options))


def _decided_for(location: Location, options: ReadOptions) -> Json:
    """All that a layout is guessed from. The files count by their content, so they may move."""
    decided_for = {
        "text": location.name if location.dataset else hashlib.sha256(location.joined_digests).hexdigest(),
        "is_aligned": location.is_aligned,
        "as_text": location.as_text,
        "columns": options.columns,
        "header": options.header,
        "encoding": options.encoding,
        "bound": options.bound,
    }
    return decided_for | {"label": options.label} if options.label else decided_for


def _restore_layout(location: Location, options: ReadOptions, stored: Json | None) -> CorpusLayout | None:
    """The stored layout, unless it was decided for other text or settings, which it would misread."""
    if stored is None:
        return None
    try:
        if stored["decided_for"] != _decided_for(location, options):
            return None
        layout = CorpusLayout.from_json(stored)
        if not location.is_aligned and len(layout.files) != len(location.part_names):
            raise ValueError("it is for another number of files")
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"the run's stored layout of {location.name} is damaged: {error!r}") from None
    return layout


def _fingerprint_values(location: Location, layout: CorpusLayout, options: ReadOptions) -> tuple[object, ...]:
    """What a fingerprint covers besides the files' content. Stored runs hold that hash, so this must not change."""
    values: tuple[object, ...]
    if options.legacy or location.is_demo:
        values = split_columns(options.columns)
    else:
        values = tuple(file.table.fingerprint_values for file in layout.files if file.table)
    if options.encoding != "utf-8":
        values += (options.encoding,)
    return values


def _sharded_examples(location: Location, layout: CorpusLayout, options: ReadOptions) -> ShardedExamples:
    """A shard for each file, pair of aligned files, or part of a dataset."""
    shards = []

    def add(name: str, read: Callable[[], Examples], held_in: Sequence[File], reading: object) -> None:
        digests = [(file, location.digests[file]) for file in held_in]
        key = key_of([digest for _, digest in digests], reading, options.encoding, options.example_format.strips)
        shards.append(Shard(name, functools.partial(_unchanged_examples, read, digests), key))

    if location.is_aligned:
        for source, target in location.aligned_pairs:
            read = functools.partial(_aligned_examples, source, target, options)
            add(f"{source},{target}", read, [source, target], "aligned")
    elif location.dataset:
        if table_layout := layout.files[0].table:
            for table, held_in, identity in location.dataset.parts:
                read = functools.partial(_table_examples, table, table_layout, options)
                add(table.name, read, [held_in] if held_in else [], (identity, table_layout.reading))
    else:
        for path, file in zip(location.files, layout.files, strict=True):
            add(str(path), functools.partial(_file_examples, path, file, options), [path], file.reading)
    return ShardedExamples(tuple(shards))


def _unchanged_examples(read: Callable[[], Examples], digests: Sequence[tuple[File, bytes]]) -> Examples:
    """The examples of files that still have these digests. Otherwise other text would be cached under their key."""
    yield from read()
    for file, digest in digests:
        require_unchanged(file, digest)


def _aligned_examples(source: File, target: File, options: ReadOptions) -> Examples:
    return _texts(f"{source},{target}", readers.read_aligned(source, target, options.encoding), options)


def _file_examples(path: File, file: FileLayout, options: ReadOptions) -> Examples:
    table = readers.open_table(path, file.form, options.encoding, options.keeps_broken_rows)
    if table is None:
        yield from _texts(str(path), readers.read_running_text(path, options.encoding), options)
    elif file.table:
        yield from _table_examples(table, file.table, options)


def _texts(origin: str, rows: Rows, options: ReadOptions, unit: str = "line") -> Iterator[Example]:
    strips = options.example_format.strips
    for line, texts in rows:
        if isinstance(texts, BrokenRow):
            yield Example(texts, origin, line, unit=unit, problem=texts.problem)
            continue
        if strips:
            texts = [text.strip() for text in texts]
        yield Example(texts, origin, line, unit=unit)


def _table_examples(table: Table, layout: TableLayout, options: ReadOptions) -> Iterator[Example]:
    origin = table.name
    if layout.holds_conversations:
        for line, messages in readers.read_conversations(table, layout):
            yield Example(as_pair(messages), origin, line, messages=messages, unit=table.unit)
    elif layout.label is not None:
        for line, (*texts, label) in readers.read_table(table, layout):
            if not label.strip():
                raise InputError(f"{origin}, {table.unit} {line}: this row has no label")
            yield Example(texts, origin, line, label=spelt_plainly(label), unit=table.unit)
    else:
        rows = readers.read_table(table, layout, options.keeps_broken_rows, options.keeps_blank_rows)
        yield from _texts(origin, rows, options, table.unit)
