"""From lines of text to their translations."""

import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from transformer_jax.engine import Update
from transformer_jax.inference import bad_lines
from transformer_jax.inference.checks import checked_texts
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.inference.outputs import SKIPPED, Output, worst_reason
from transformer_jax.inference.search import Search
from transformer_jax.tasks import Prompt, Task, Translation
from transformer_jax.tasks.sentences import join_sentences
from transformer_jax.tasks.sources import SourceReader
from transformer_jax.tasks.texts import Where

log = logging.getLogger(__name__)

# What finds each source's output, as `Search.run` does. It is also told which sources are not the first of their line.
Decoder = Callable[[Sequence[Prompt], Sequence[bool]], list[Update]]


class Sentence(NamedTuple):
    """A source, which is a line or one of its sentences, and what the search found for it."""

    prompt: Prompt
    found: Update


def translate(
    model: DeviceModel,
    task: Translation,
    search: Search,
    lines: Sequence[str],
    reader: SourceReader,
    where: Where,
    warn: bool,
) -> list[Output]:
    """One line out for each line in. A blank one stays blank."""
    decoder = functools.partial(search.run, model, task)
    return outputs_of(task, search_lines(decoder, task, lines, reader, where, warn, search.skip_bad_lines))


def outputs_of(task: Task, searched: Sequence[Sequence[Sentence] | None]) -> list[Output]:
    """The best translation of each line, from what `search_lines` found."""
    sentences = [sentence for line in searched for sentence in line or ()]
    texts = iter(one_line_texts(task, [prompt for prompt, _ in sentences], [found.tokens for _, found in sentences]))

    def joined(line: Sequence[Sentence]) -> Output:
        text = join_sentences(itertools.islice(texts, len(line)))
        return Output(text, worst_reason(found.finish_reason for _, found in line))

    return [SKIPPED if line is None else joined(line) for line in searched]


def search_lines(
    decoder: Decoder,
    task: Translation,
    lines: Sequence[str],
    reader: SourceReader,
    where: Where,
    warn: bool,
    skips: bool = False,
) -> list[list[Sentence] | None]:
    """The sentences of each line, or None for a bad line that it `skips`."""
    problems = [""] * len(lines)
    if skips:
        problems = [bad_lines.line_problem(task, reader, line, where(index)) for index, line in enumerate(lines)]
    lines = checked_texts(["" if problem else line for line, problem in zip(lines, problems, strict=True)], where)
    for index, line in enumerate(lines):
        reader.check(line, where(index))
    sources_by_line = [reader.read(line) for line in lines]
    places = [(line, number) for line, sources in enumerate(sources_by_line) for number in range(len(sources))]

    def where_source(index: int) -> str:
        line, number = places[index]
        return f"{where(line)}, sentence {number + 1}" if len(sources_by_line[line]) > 1 else where(line)

    prompts = task.prompts(list(itertools.chain.from_iterable(sources_by_line)), where_source)
    updates = decoder(prompts, [number > 0 for _, number in places])
    if warn:
        bad_lines.warn_of_skipped(problems)
        _warn_of_length_limits(updates, where_source)
    sentences = map(Sentence, prompts, updates)
    return [
        None if problem else list(itertools.islice(sentences, len(sources)))
        for sources, problem in zip(sources_by_line, problems, strict=True)
    ]


def one_line_texts(task: Task, prompts: Sequence[Prompt], outputs: Sequence[Sequence[int]]) -> list[str]:
    """The text of each output, without any line break that the model wrote."""
    return [" ".join(text.splitlines()).strip() for text in task.output_texts(prompts, outputs)]


def warn_unknown(task: Task, lines: Sequence[str], reader: SourceReader, where: Where) -> None:
    """Logs one warning if the tokenizer lacks some characters of the lines, or of the prefix that they get."""
    task.warn_unknown(list(map(reader.prefixes.before, lines)), where)


def _warn_of_length_limits(updates: Sequence[Update], where: Where) -> None:
    cut = [index for index, update in enumerate(updates) if update.finish_reason == "length_limit"]
    if cut:
        more = f" (and {len(cut) - 1} more)" if len(cut) > 1 else ""
        log.warning(f"{where(cut[0])}{more}: the translation had not ended at its length limit, and stops there")
