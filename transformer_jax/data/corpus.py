"""CORPUS: the forms in which users name their text."""

import dataclasses
import functools
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from transformer_jax.data import corpus_files, demo, tfds
from transformer_jax.data.columns import ReadOptions, is_by_number, spell_columns, split_columns
from transformer_jax.data.corpus_files import PLAIN_TEXT_ADVICE, TABLE_SUFFIXES, suffix
from transformer_jax.data.example_format import DOCUMENTS_ONLY, DOCUMENTS_OR_PROMPTS, TRANSLATION_PAIRS, ExampleFormat
from transformer_jax.data.layout import guess_layout, refuse_table_as_text
from transformer_jax.data.legacy import stored_layout, stored_table
from transformer_jax.data.lines import check_encoding, read_lines
from transformer_jax.data.tables import COLUMNS_SETTING, HEADER_SETTING, DelimitedTable, Layout, Rows, Table, read_table
from transformer_jax.errors import InputError

log = logging.getLogger(__name__)

DOCUMENT_CHARACTERS = 2**21  # a longer file is read as several documents, which bounds memory
_FORMATS = {"encoder-decoder": TRANSLATION_PAIRS, "decoder": DOCUMENTS_OR_PROMPTS, "encoder": DOCUMENTS_ONLY}


class Example(NamedTuple):
    texts: Sequence[str]  # a pair, or one document
    origin: str
    line: int

    @property
    def where(self) -> str:
        return f"{self.origin}, line {self.line}"


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Examples that can be read any number of times."""

    name: str
    read: Callable[[], Iterator[Example]]
    files: Sequence[Path] = ()
    columns: str = ""  # what its first header bound: `trained_on` for the corpora that a model of it is scored on
    reading: tuple[object, ...] = ()  # all that decides the examples, apart from the files' content
    is_running_text: bool = False
    request: ReadOptions | None = None
    first_layout: Layout | None = None  # of its tables
    absolute_name: str = ""  # opens the same files from any folder

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the content and with how it is read, and not when files move."""
        digest = hashlib.sha256(repr((self.reading, "" if self.files else self.name)).casefold().encode())
        for path in self.files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def columns_in_direction_of(self, trained_on: str) -> str | None:
        """The `data.columns` that turns this table round, if a model was trained on its two columns the other way."""
        if not (self.first_layout and self.request):
            return None
        names = split_columns(dataclasses.replace(self.request, bound=self.columns).bound_names)
        model = dataclasses.replace(self.request, columns="", bound=trained_on)
        if len(names) == 2 and model.find_by_name(names) == ((1,), (0,)):
            return ",".join(reversed(names))
        return None

    def with_prefix(self, prefix: str) -> "Corpus":
        """The same pairs with `prefix` before each source."""

        def read() -> Iterator[Example]:
            return (e._replace(texts=(e.texts[0] and prefix + e.texts[0], e.texts[1])) for e in self.read())

        return dataclasses.replace(self, read=read)


def open_corpus(
    name: str,
    example_format: ExampleFormat | str,
    columns: str = "",
    header: bool | None = None,
    encoding: str = "utf-8",
    trained_on: str = "",
    legacy: bool = False,
) -> Corpus:
    """The corpus of examples in that format. A missing file or an unclear form is refused here; the log says the rest.

    `trained_on` is the `columns` of the corpus that a model learned from, and applies unless `columns` is given.
    `legacy` gives the examples and the fingerprint that a run stored in format 1 or 2 had.
    """
    if isinstance(example_format, str):
        example_format = _FORMATS[example_format]
    bound = "" if columns else trained_on
    request = ReadOptions(example_format, columns, header, check_encoding(encoding), legacy, bound)
    if (count := len(split_columns(columns))) and count not in request.counts:
        wanted = " or ".join(map(str, request.counts))
        advice = "; A+B,C joins two into one prompt" if count > 2 and 2 in request.counts else ""
        raise InputError(f"data.columns={columns} names {count} column(s), but this model takes {wanted}{advice}")
    if legacy and header is not None:
        raise InputError("data.header cannot be set on a run that began without it: choose another --workdir")
    return _open(name, request)


def open_validation(name: str, train: Corpus) -> Corpus:
    """A corpus that is read as `train` is, in the same direction, though it may have another form."""
    request = train.request
    assert request
    if not request.legacy:
        header = request.header if is_by_number(train.columns) else None  # bound names show whether there is one
        request = dataclasses.replace(request, columns="", header=header, bound=train.columns)
    return _open(name, request, train)


def _open(name: str, request: ReadOptions, train: Corpus | None = None) -> Corpus:
    """With `train`, the request is that corpus's, so settings that do not apply here are no mistake."""
    sources: list[Table | Path] = []
    if name.startswith(("tfds:", "demo:")):
        if request.encoding != "utf-8" and not train:
            raise InputError(f"{name}: data.encoding (--encoding) applies only to files")
        sources = [tfds.table(name, whole_shards=request.legacy) if name.startswith("tfds:") else demo.table(name)]
        corpus = _from_sources(name, sources, request)
        absolute_name = name
    else:
        as_text = name.startswith("text:") and not Path(name).exists()
        sides = corpus_files.find_files(name.removeprefix("text:") if as_text else name)
        if len(sides) == 2:
            corpus = _from_aligned(name, sides[0].files, sides[1].files, request, as_text, inherits=bool(train))
        else:
            sources = [_source(path, request, as_text) for path in sides[0].files]
            if not request.legacy:
                _refuse_mixed_forms(name, sources)
            corpus = _from_sources(name, sources, request)
        corpus = dataclasses.replace(corpus, files=[path for side in sides for path in side.files])
        absolute_name = "text:" * as_text + ",".join(side.absolute_name for side in sides)
    if request.header and not train and not any(isinstance(source, DelimitedTable) for source in sources):
        raise InputError(f"{name}: data.header (--header) skips a row of a CSV or TSV file, and this is neither")
    if train and train.first_layout and corpus.first_layout:
        _check_first_row(name, corpus.first_layout, train.first_layout, request)
    reading = split_columns(request.columns) if request.legacy or name.startswith("demo:") else corpus.reading
    if request.encoding != "utf-8":
        reading += (request.encoding,)
    return dataclasses.replace(corpus, reading=reading, request=request, absolute_name=absolute_name)


def _from_sources(name: str, sources: Sequence[Table | Path], request: ReadOptions) -> Corpus:
    """Tables, whose first header binds the columns of the rest, and files of running text."""
    is_demo = name.startswith("demo:")
    if is_demo and not request.example_format.takes_pairs and not request.columns:
        request = dataclasses.replace(request, columns="en")
    parts: list[tuple[str, Callable[[], Rows]]] = []
    readings = []
    first = None  # the layout that bound the columns, or else the first of all
    bound = ""
    said = set()
    for source in sources:
        if isinstance(source, Path):
            parts.append((str(source), functools.partial(_read_document, source, request.encoding)))
        elif layout := (stored_layout if request.legacy else guess_layout)(source, request):
            if first and not request.legacy:
                _check_shard(source.name, layout, first, request)
            parts.append((source.name, functools.partial(read_table, source, layout)))
            readings.append(layout.reading)
            if (description := _describe(layout, request)) not in said and not is_demo:
                log.info(f"{source.name}: {description}")
                said.add(description)
            if not bound:
                bound = request.bind(layout)
                first = layout if bound or not first else first
                request = dataclasses.replace(request, bound=bound or request.bound)
    if documents := sum(isinstance(source, Path) for source in sources):
        log.info(f"{name}: {documents:,} file(s) of running text, each read as a document.")
    read = functools.partial(_examples, parts, request.example_format.strips)
    return Corpus(
        name, read, columns=bound, reading=tuple(readings), is_running_text=bool(documents), first_layout=first
    )


def _refuse_mixed_forms(name: str, sources: Sequence[Table | Path]) -> None:
    """Refuses running text among tables, such as the README beside a dataset's shards."""
    tables = [source for source in sources if not isinstance(source, Path)]
    documents = [source for source in sources if isinstance(source, Path) and source.stat().st_size]
    if tables and documents:
        raise InputError(
            f"{name}: {tables[0].name} is a table but {documents[0]} is running text; narrow the pattern to one form. "
            f"{PLAIN_TEXT_ADVICE}"
        )


def _check_first_row(name: str, layout: Layout, first: Layout, request: ReadOptions) -> None:
    """Refuses what would be a header of unknown words, such as `Ziel,Quelle` after `Quelle,Ziel`."""
    row = layout.possible_header
    is_reordered = row != first.possible_header and sorted(row) == sorted(first.possible_header)
    if is_reordered and not any(layout.names) and request.header is None:
        raise InputError(f"{name}: {list(row)} may be the first file's header in another order; set {HEADER_SETTING}")


def _check_shard(name: str, layout: Layout, first: Layout, request: ReadOptions) -> None:
    """Refuses a shard that is not read as the first is: by the same names or, with no header, from the same places."""
    _check_first_row(name, layout, first, request)
    if any(layout.names):
        agrees = request.bind(first) in ("", request.bind(layout)) or bool(request.find(layout.names))
    else:
        agrees = layout.picked == first.picked or len(layout.names) != len(first.names)
    if not agrees:
        columns = spell_columns(first.picked, first.names) or "which have no names"
        raise InputError(
            f"{name}: the first file's columns, {columns}, are not clear here; pick them with {COLUMNS_SETTING}"
        )


def _examples(parts: Sequence[tuple[str, Callable[[], Rows]]], strips: bool) -> Iterator[Example]:
    for origin, rows in parts:
        for line, texts in rows():
            yield Example([text.strip() for text in texts] if strips else texts, origin, line)


def _source(path: Path, request: ReadOptions, as_text: bool) -> Table | Path:
    """The table in a file, or the file itself if it is running text."""
    must_be_table = 1 not in request.counts or bool(request.columns or request.header or request.bound)
    if request.legacy:
        table = stored_table(path, request.encoding)
    else:
        table = None if as_text else corpus_files.open_table(path, request.encoding, must_be_table)
    if table:
        return table
    if 1 not in request.counts:
        raise InputError(
            f"{path}: translation needs pairs: two aligned files as A,B, or a tab-separated, CSV or JSON file"
        )
    if request.columns and not request.legacy:
        raise InputError(f"{path}: running text has no columns, so {COLUMNS_SETTING} does not apply")
    if not (as_text or request.legacy):
        refuse_table_as_text(DelimitedTable(path, request.encoding, is_csv=False))
    return path


def _describe(layout: Layout, request: ReadOptions) -> str:
    """What is read of a table, what was assumed, and the settings that change it."""

    def label(column: int) -> str:
        return repr(layout.names[column][:30]) if layout.names[column] else f"column {column + 1}"

    pair_roles = request.example_format.pair_roles
    roles = pair_roles if pair_roles and len(layout.picked) == 2 else ("text",)
    uses = [f"{' + '.join(map(label, parts))} as the {role}" for parts, role in zip(layout.picked, roles, strict=True)]
    description = f"reading {' and '.join(uses)}"
    if layout.dialect and layout.dialect.delimiter in (";", "|"):
        description = f"dividing rows at {layout.dialect.delimiter!r}, {description}"
    if unused := [i for i in range(len(layout.names)) if not any(i in parts for parts in layout.picked)]:
        description += f", and leaving out {', '.join(map(label, unused[:10]))}{' ...' * (len(unused) > 10)}"
    if request.legacy:
        return f"{description}, as when this run began."
    description += "." if request.columns else "; data.columns picks others."
    if not layout.dialect or request.header is not None:
        return description
    if any(layout.names):
        return f"{description} Assuming that line {layout.first_line - 1} is a header; data.header=false reads it too."
    return (
        f"{description} Assuming no header, so examples start at line {layout.first_line}; data.header=true skips it."
    )


def _from_aligned(
    name: str, sources: list[Path], targets: list[Path], request: ReadOptions, as_text: bool, inherits: bool
) -> Corpus:
    files = sources + targets
    if 2 not in request.counts or (not (as_text or request.legacy) and any(suffix(f) in TABLE_SUFFIXES for f in files)):
        raise InputError(f"{name}: a comma joins two aligned plain-text files; for several files use a * pattern")
    extensions = [Path(side[0].name.lower().removesuffix(".gz")).suffix[1:] for side in (sources, targets)]
    names = corpus_files.side_names(sources[0], targets[0])
    if not inherits and list(split_columns(request.columns.casefold())) not in ([], ["1", "2"], extensions, names):
        raise InputError(f"data.columns={request.columns} does not apply to aligned files: name the source file first")
    bound = ",".join(names)
    if request.contradicts(bound):
        raise InputError(
            f"{name}: these go from {' to '.join(names)}, but the model is trained on "
            f"{request.bound_names}. Name the source file first, or evaluate with --columns {bound}"
        )
    for path in () if as_text or request.legacy else files:
        text = corpus_files.head(path, request.encoding)
        if corpus_files.share_with_tabs(text) == 1 and "\n" in text.strip():
            raise InputError(f"{path}: its lines have tabs, so this is a table, not one side. {PLAIN_TEXT_ADVICE}")
    assert request.example_format.pair_roles
    first, second = request.example_format.pair_roles
    advice = " For two running texts, use a * pattern." if request.example_format.takes_documents else ""
    log.info(
        f"{name}: aligned files. Line n of the first is the {first}, and line n of the second its {second}.{advice}"
    )
    parts = [
        (f"{pair[0]},{pair[1]}", functools.partial(_read_aligned, pair, request.encoding))
        for pair in zip(sources, targets, strict=True)
    ]
    return Corpus(name, functools.partial(_examples, parts, request.example_format.strips), columns=bound)


def _read_aligned(paths: Sequence[Path], encoding: str) -> Rows:
    last_filled = [0, 0]
    for number, pair in enumerate(itertools.zip_longest(*(read_lines(path, encoding) for path in paths)), 1):
        for side, line in enumerate(pair):
            if line and not line.isspace():
                last_filled[side] = number
        if number in last_filled and None not in pair:
            yield number, pair
    if last_filled[0] != last_filled[1]:
        raise InputError(
            f"{paths[0]} has {last_filled[0]:,} lines but {paths[1]} has {last_filled[1]:,}, "
            "not counting blank ones at the end: aligned files need the same number"
        )


def _read_document(path: Path, encoding: str) -> Rows:
    lines: list[str] = []
    first = size = 1
    for number, line in enumerate(read_lines(path, encoding), 1):
        if size > DOCUMENT_CHARACTERS:
            yield first, ["".join(lines)]
            lines, first, size = [], number, 0
        lines.append(line + "\n")
        size += len(line) + 1
    while lines and not lines[-1].strip():
        lines.pop()
    yield first, ["".join(lines)]
