"""Guessing the layout of a whole corpus: the form of each file, and the columns that the first header binds."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from transformer_jax.data import legacy
from transformer_jax.data.column_names import Side, language, side
from transformer_jax.data.columns import ANY_CONVERSATION, ANY_PROMPT, ReadOptions, spell_columns, split_columns
from transformer_jax.data.corpus_files import File, in_parallel, size_of, without_compression
from transformer_jax.data.guess import forms
from transformer_jax.data.guess.forms import PLAIN_TEXT_ADVICE
from transformer_jax.data.guess.table import guess_table_layout
from transformer_jax.data.layout import CorpusLayout, FileLayout, Form, TableLayout
from transformer_jax.data.locations import Location
from transformer_jax.data.readers import open_table
from transformer_jax.data.tables import COLUMNS_SETTING, HEADER_SETTING, Table
from transformer_jax.errors import InputError

SAMPLED_FILES = 16
NEEDS_LABELS = "a classifier needs a table of texts and their labels: a tab-separated, CSV, JSON or Parquet file"


def guess_corpus_layout(location: Location, options: ReadOptions, train: CorpusLayout | None = None) -> CorpusLayout:
    """The layout of a corpus. An unclear one is refused.

    A validation corpus is given the layout of the training corpus as `train`. Its options are that corpus's too, so
    settings that do not apply to it are no mistake.
    """
    if location.is_aligned:
        layout = _aligned_layout(location, options, is_validation=train is not None)
    elif location.dataset:
        if location.is_demo and not options.columns and not options.example_format.takes_pairs:
            options = dataclasses.replace(options, columns="en")
        layout = _layout_of_tables([Form.DATASET], [location.dataset.table], options)
    else:
        layout = _layout_of_alike_shards(location, options) or _layout_of_files(location, options)

    if train is None:
        if options.header and not any(file.form in (Form.CSV, Form.TSV) for file in layout.files):
            raise InputError(
                f"{location.name}: data.header (--header) skips a row of a CSV or TSV file, and this is neither"
            )
    elif train.first_table and layout.first_table:
        _refuse_reordered_first_row(location.name, layout.first_table, train.first_table, options)
    return layout


# Tables and running text.


def _layout_of_alike_shards(location: Location, options: ReadOptions) -> CorpusLayout | None:
    """One layout for many files of records, if a sample of them agrees on it.

    Records name their fields, so a file outside the sample that differs is refused when it is read, and never misread.
    That does not hold for the rows of a CSV file, or where each file may have other parts of a prompt.
    """
    files = location.files
    if len(files) <= SAMPLED_FILES or options.legacy or location.as_text:
        return None
    extensions = set(map(forms.suffix, files))
    if len(extensions) > 1 or not extensions <= set(forms.RECORD_SUFFIXES):
        return None
    sampled = tuple(files[step * (len(files) - 1) // (SAMPLED_FILES - 1)] for step in range(SAMPLED_FILES))
    layout = _layout_of_files(dataclasses.replace(location, files=sampled), options)
    alike = layout.files[0]
    if not alike.table or len(set(layout.files)) > 1 or layout.columns in (ANY_PROMPT, ANY_CONVERSATION):
        return None
    return dataclasses.replace(layout, files=(alike,) * len(files))


def _layout_of_files(location: Location, options: ReadOptions) -> CorpusLayout:
    file_forms = in_parallel(lambda path: _form(path, options, location.as_text), location.files)
    if not options.legacy:
        _refuse_mixed_forms(location, file_forms)
    tables = [
        open_table(path, form, options.encoding, options.keeps_broken_rows)
        for path, form in zip(location.files, file_forms, strict=True)
    ]
    return _layout_of_tables(file_forms, tables, options)


def _form(path: File, options: ReadOptions, as_text: bool) -> Form:
    """The form of a file, if it can give the examples that are asked for."""
    if options.legacy:
        form = legacy.form_of(path)
    elif as_text:
        form = Form.TEXT
    else:
        form = forms.guess_form(path, options)
    if form != Form.TEXT:
        return form

    if options.example_format.needs_label:
        raise InputError(f"{path}: {NEEDS_LABELS}")
    if not options.example_format.takes_documents:
        raise InputError(
            f"{path}: translation needs pairs: two aligned files as A,B, or a tab-separated, CSV, JSON or Parquet file"
        )
    if not options.legacy:
        if options.columns:
            raise InputError(f"{path}: running text has no columns, so {COLUMNS_SETTING} does not apply")
        if not as_text:
            forms.refuse_table_as_running_text(path, options.encoding)
    return form


def _refuse_mixed_forms(location: Location, file_forms: Sequence[Form]) -> None:
    """Refuses running text among tables, such as the README beside a dataset's shards."""
    files = list(zip(location.files, file_forms, strict=True))
    tables = [path for path, form in files if form != Form.TEXT]
    documents = [path for path, form in files if form == Form.TEXT and size_of(path)]
    if tables and documents:
        raise InputError(
            f"{location.name}: {tables[0]} is a table but {documents[0]} is running text; narrow the pattern to one "
            f"form. {PLAIN_TEXT_ADVICE}"
        )


def _layout_of_tables(file_forms: Sequence[Form], tables: Sequence[Table | None], options: ReadOptions) -> CorpusLayout:
    """Guesses each table; running text has None for one. The first header binds the columns of the rest."""
    layout_of = legacy.table_layout if options.legacy else guess_table_layout
    files: list[FileLayout] = []
    bound = ""
    first_table = None

    def guess(index: int) -> FileLayout:
        table = tables[index]
        layout = layout_of(table, options) if table else None
        if table and layout and first_table and not options.legacy:
            _refuse_reordered_first_row(table.name, layout, first_table, options)
            _refuse_other_columns(table.name, layout, first_table, options)
            if not layout.dialect and layout.reading == first_table.reading:
                layout = first_table  # so that fields which are not read do not lengthen the stored layout and the log
        return FileLayout(file_forms[index], layout)

    while len(files) < len(tables) and not bound:
        files.append(guess(len(files)))
        if (layout := files[-1].table) and (bound := options.bind(layout)):
            options = dataclasses.replace(options, bound=bound)
            first_table = layout
        first_table = first_table or layout
    files += in_parallel(guess, range(len(files), len(tables)))
    return CorpusLayout(tuple(files), bound, first_table)


def _refuse_reordered_first_row(name: str, layout: TableLayout, first: TableLayout, options: ReadOptions) -> None:
    """Refuses what would be a header of unknown words, such as `Ziel,Quelle` after `Quelle,Ziel`."""
    row = layout.possible_header
    is_reordered = row != first.possible_header and sorted(row) == sorted(first.possible_header)
    if is_reordered and not layout.has_names and options.header is None:
        raise InputError(f"{name}: {list(row)} may be the first file's header in another order; set {HEADER_SETTING}")


def _refuse_other_columns(name: str, layout: TableLayout, first: TableLayout, options: ReadOptions) -> None:
    """Refuses a shard that is not read as the first is: by the same names or, with no header, from the same places."""
    if layout.holds_conversations != first.holds_conversations:
        raise InputError(f"{name}: a corpus cannot mix conversations with other examples")
    if layout.has_names:
        agrees = options.bind(first) in ("", options.bind(layout)) or bool(options.find(layout.names))
    else:
        agrees = layout.picked_and_label == first.picked_and_label or len(layout.names) != len(first.names)
    if not agrees:
        columns = spell_columns(first.picked, first.names) or "which have no names"
        raise InputError(
            f"{name}: the first file's columns, {columns}, are not clear here; pick them with {COLUMNS_SETTING}"
        )


# Aligned files.


def _aligned_layout(location: Location, options: ReadOptions, is_validation: bool) -> CorpusLayout:
    """Aligned files have no layout but their direction, which their names bind as a header would."""
    if options.example_format.needs_label:
        raise InputError(f"{location.name}: {NEEDS_LABELS}. For several files use a * pattern")
    may_be_tables = not (location.as_text or options.legacy)
    has_tables = may_be_tables and any(forms.suffix(path) in forms.TABLE_SUFFIXES for path in location.files)
    if has_tables or not options.example_format.takes_pairs:
        raise InputError(
            f"{location.name}: a comma joins two aligned plain-text files; for several files use a * pattern"
        )

    source, target = location.aligned_pairs[0]
    names = _side_names(source, target)
    extensions = [Path(without_compression(path.name)).suffix[1:] for path in (source, target)]
    asked_for = list(split_columns(options.columns.casefold()))
    if not is_validation and asked_for not in ([], ["1", "2"], extensions, names):
        raise InputError(f"data.columns={options.columns} does not apply to aligned files: name the source file first")
    bound = ",".join(names)
    if options.contradicts(bound):
        raise InputError(
            f"{location.name}: these go from {' to '.join(names)}, but the model is trained on "
            f"{options.bound_names}. Name the source file first, or evaluate with --columns {bound}"
        )

    if may_be_tables:
        in_parallel(lambda path: forms.refuse_table_as_aligned_file(path, options.encoding), location.files)
    return CorpusLayout(files=(), columns=bound)


def _side_names(source: File, target: File) -> list[str]:
    """The word that tells each of two aligned files from the other, or an empty list if one has no such word."""
    source_words = _words_from_the_end(source)
    target_words = _words_from_the_end(target)
    names = []
    for words in source_words - target_words, target_words - source_words:
        if not words:
            return []
        telling = [word for word in words if language(word) or side(word) != Side.UNKNOWN]
        names.append(telling[0] if telling else next(iter(words)))
    return names


def _words_from_the_end(path: File) -> collections.Counter[str]:
    words = re.findall(r"[^\W\d_]+", without_compression(str(path.absolute()).casefold()))
    return collections.Counter(reversed(words))
