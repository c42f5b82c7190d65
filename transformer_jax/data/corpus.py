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
from transformer_jax.data.columns import is_by_number, spell_columns, split_columns
from transformer_jax.data.corpus_files import PLAIN_TEXT_ADVICE, TABLE_SUFFIXES, suffix
from transformer_jax.data.layout import Request, disagrees, guess_layout
from transformer_jax.data.legacy import stored_layout, stored_table
from transformer_jax.data.lines import check_encoding, read_lines
from transformer_jax.data.tables import COLUMNS_SETTING, DelimitedTable, Layout, Rows, Table, read_table
from transformer_jax.errors import InputError

log = logging.getLogger(__name__)

DOCUMENT_CHARACTERS = 2**21  # a longer file is read as several documents, which bounds memory
PAIR_ROLES = {"encoder-decoder": ("source", "target"), "decoder": ("prompt", "answer")}


class Example(NamedTuple):
    texts: Sequence[str]  # a pair, or one document
    origin: str
    line: int

    @property
    def where(self) -> str:
        return f"{self.origin}, line {self.line}"


@dataclasses.dataclass(frozen=True)
class Options:
    """How a corpus was opened."""

    request: Request
    encoding: str = "utf-8"
    legacy: bool = False


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Examples that can be read any number of times."""

    name: str
    read: Callable[[], Iterator[Example]]
    files: Sequence[Path] = ()
    columns: str = ""  # what its first header bound: `trained_on` for the corpora that a model of it is scored on
    reading: tuple[object, ...] = ()  # all that decides the examples, apart from the files' content
    is_running_text: bool = False
    options: Options | None = None
    absolute_name: str = ""  # opens the same files from any folder

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the content and with how it is read, and not when files move."""
        digest = hashlib.sha256(repr((self.reading, "" if self.files else self.name)).casefold().encode())
        for path in self.files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def with_prefix(self, prefix: str) -> "Corpus":
        """The same pairs with `prefix` before each source."""

        def read() -> Iterator[Example]:
            return (e._replace(texts=(e.texts[0] and prefix + e.texts[0], e.texts[1])) for e in self.read())

        return dataclasses.replace(self, read=read)


def open_corpus(
    name: str,
    kind: str,
    columns: str = "",
    header: bool | None = None,
    encoding: str = "utf-8",
    trained_on: str = "",
    legacy: bool = False,
) -> Corpus:
    """The corpus for a model of that kind. A missing file or an unclear form is refused here; the log says the rest.

    `trained_on` is the `columns` of the corpus that a model learned from, and applies unless `columns` is given.
    `legacy` gives the examples and the fingerprint that a run stored in format 1 or 2 had.
    """
    request = Request(kind, columns, header, bound="" if columns else trained_on)
    if (count := len(split_columns(columns))) and count not in request.counts:
        wanted = " or ".join(map(str, request.counts))
        advice = "; A+B,C joins two into one prompt" if count > 2 and 2 in request.counts else ""
        raise InputError(f"data.columns={columns} names {count} column(s), but this model takes {wanted}{advice}")
    if legacy and header is not None:
        raise InputError("data.header cannot be set on a run that began without it: choose another --workdir")
    return _open(name, Options(request, check_encoding(encoding), legacy))


def open_validation(name: str, train: Corpus) -> Corpus:
    """A corpus that is read as `train` is, in the same direction, though it may have another form."""
    assert train.options
    request = train.options.request
    if not train.options.legacy:
        header = request.header if is_by_number(train.columns) else None  # bound names show whether there is one
        request = dataclasses.replace(request, columns="", header=header, bound=train.columns)
    return _open(name, dataclasses.replace(train.options, request=request), inherits=True)


def _open(name: str, options: Options, inherits: bool = False) -> Corpus:
    """`inherits` says that the options are another corpus's, so those that do not apply here are no mistake."""
    sources: list[Table | Path] = []
    if name.startswith(("tfds:", "demo:")):
        if options.encoding != "utf-8" and not inherits:
            raise InputError(f"{name}: data.encoding (--encoding) applies only to files")
        sources = [tfds.table(name, whole_shards=options.legacy) if name.startswith("tfds:") else demo.table(name)]
        corpus = _from_sources(name, sources, options)
        absolute_name = name
    else:
        as_text = name.startswith("text:") and not Path(name).exists()
        sides = corpus_files.find_files(name.removeprefix("text:") if as_text else name)
        if len(sides) == 2:
            corpus = _from_aligned(name, sides[0].files, sides[1].files, options, as_text, inherits)
        else:
            sources = [_source(path, options, as_text) for path in sides[0].files]
            corpus = _from_sources(name, sources, options)
        corpus = dataclasses.replace(corpus, files=[path for side in sides for path in side.files])
        absolute_name = "text:" * as_text + ",".join(side.absolute_name for side in sides)
    if options.request.header and not inherits and not any(isinstance(source, DelimitedTable) for source in sources):
        raise InputError(f"{name}: data.header (--header) skips a row of a CSV or TSV file, and this is neither")
    reading = split_columns(options.request.columns) if options.legacy or name.startswith("demo:") else corpus.reading
    if options.encoding != "utf-8":
        reading += (options.encoding,)
    return dataclasses.replace(corpus, reading=reading, absolute_name=absolute_name)


def _from_sources(name: str, sources: Sequence[Table | Path], options: Options) -> Corpus:
    """Tables, whose first header binds the columns of the rest, and files of running text."""
    request = options.request
    is_demo = name.startswith("demo:")
    if is_demo and request.kind == "encoder" and not request.columns:
        request = dataclasses.replace(request, columns="en")
    parts: list[tuple[str, Callable[[], Rows]]] = []
    readings = []
    bound = ""
    said = set()
    for source in sources:
        if isinstance(source, Path):
            parts.append((str(source), functools.partial(_read_document, source, options.encoding)))
        elif layout := (stored_layout if options.legacy else guess_layout)(source, request):
            parts.append((source.name, functools.partial(read_table, source, layout)))
            readings.append(layout.reading)
            if (description := _describe(layout, request, options.legacy)) not in said and not is_demo:
                log.info(f"{source.name}: {description}")
                said.add(description)
            if not bound:
                bound = _binding(layout, request)
                request = dataclasses.replace(request, bound=bound or request.bound, first_shard=layout)
                request = dataclasses.replace(request, first_row=request.first_row or layout.first_row)
    if documents := sum(isinstance(source, Path) for source in sources):
        log.info(f"{name}: {documents:,} file(s) of running text, each read as a document.")
    read = functools.partial(_examples, parts, request.kind)
    options = dataclasses.replace(options, request=dataclasses.replace(options.request, first_row=request.first_row))
    return Corpus(name, read, columns=bound, reading=tuple(readings), is_running_text=bool(documents), options=options)


def _examples(parts: Sequence[tuple[str, Callable[[], Rows]]], kind: str) -> Iterator[Example]:
    strips = kind == "encoder-decoder"
    for origin, rows in parts:
        for line, texts in rows():
            yield Example([texts[0].strip(), texts[1].strip()] if strips else texts, origin, line)


def _source(path: Path, options: Options, as_text: bool) -> Table | Path:
    """The table in a file, or the file itself if it is running text."""
    request = options.request
    must_be_table = 1 not in request.counts or bool(request.columns or request.header or request.bound)
    if options.legacy:
        table = stored_table(path, options.encoding)
    else:
        table = None if as_text else corpus_files.open_table(path, options.encoding, must_be_table)
    if table:
        return table
    if 1 not in request.counts:
        raise InputError(
            f"{path}: translation needs pairs: two aligned files as A,B, or a tab-separated, CSV or JSON file"
        )
    if request.columns and not options.legacy:
        raise InputError(f"{path}: running text has no columns, so {COLUMNS_SETTING} does not apply")
    return path


def _binding(layout: Layout, request: Request) -> str:
    """The names in use, and after them the user's numbers, which serve for files that lack those names."""
    numbers = request.columns if is_by_number(request.columns) else ""
    names = "" if layout.names[0] == "#1" else spell_columns(layout.picked, layout.names)
    return "|".join(filter(None, (names, numbers)))


def _describe(layout: Layout, request: Request, legacy: bool) -> str:
    """What is read of a table, what was assumed, and the settings that change it."""

    def label(column: int) -> str:
        return repr(layout.names[column][:30]) if layout.names[column] else f"column {column + 1}"

    roles = PAIR_ROLES[request.kind] if len(layout.picked) == 2 else ("text",)
    uses = [f"{' + '.join(map(label, parts))} as the {role}" for parts, role in zip(layout.picked, roles, strict=True)]
    description = f"reading {' and '.join(uses)}"
    if layout.dialect and layout.dialect.delimiter in (";", "|"):
        description = f"dividing rows at {layout.dialect.delimiter!r}, {description}"
    if unused := [i for i in range(len(layout.names)) if not any(i in parts for parts in layout.picked)]:
        description += f", and leaving out {', '.join(map(label, unused[:10]))}{' ...' * (len(unused) > 10)}"
    if legacy:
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
    name: str, sources: list[Path], targets: list[Path], options: Options, as_text: bool, inherits: bool
) -> Corpus:
    request = options.request
    files = sources + targets
    if 2 not in request.counts or (not (as_text or options.legacy) and any(suffix(f) in TABLE_SUFFIXES for f in files)):
        raise InputError(f"{name}: a comma joins two aligned plain-text files; for several files use a * pattern")
    extensions = [Path(side[0].name.lower().removesuffix(".gz")).suffix[1:] for side in (sources, targets)]
    if not inherits and list(split_columns(request.columns.casefold())) not in ([], ["1", "2"], extensions):
        raise InputError(f"data.columns={request.columns} does not apply to aligned files: name the source file first")
    bound = ",".join(extensions) if all(map(str.isalpha, extensions)) and extensions[0] != extensions[1] else ""
    if disagrees(bound, request.bound):
        raise InputError(
            f"{name}: these go from {' to '.join(extensions)}, but the model is trained on "
            f"{request.bound.partition('|')[0]}. Name the source file first, or evaluate with --columns {bound}"
        )
    for path in () if as_text or options.legacy else files:
        text = corpus_files.head(path, options.encoding)
        if corpus_files.share_with_tabs(text) == 1 and "\n" in text.strip():
            raise InputError(f"{path}: its lines have tabs, so this is a table, not one side. {PLAIN_TEXT_ADVICE}")
    first, second = PAIR_ROLES[request.kind]
    advice = " For two running texts, use a * pattern." if request.kind == "decoder" else ""
    log.info(
        f"{name}: aligned files. Line n of the first is the {first}, and line n of the second its {second}.{advice}"
    )
    parts = [
        (f"{pair[0]},{pair[1]}", functools.partial(_read_aligned, pair, options.encoding))
        for pair in zip(sources, targets, strict=True)
    ]
    return Corpus(name, functools.partial(_examples, parts, request.kind), columns=bound, options=options)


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
