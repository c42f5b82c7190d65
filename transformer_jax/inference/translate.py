"""From lines of text to their translations."""

import itertools
import logging
from collections.abc import Sequence
from typing import NamedTuple

from transformer_jax.engine import Update
from transformer_jax.errors import InputError
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.inference.outputs import SKIPPED, Output, worst_reason
from transformer_jax.inference.search import Search
from transformer_jax.tasks import Prompt, Task, Translation
from transformer_jax.tasks.sentences import join_sentences
from transformer_jax.tasks.sources import SourceReader
from transformer_jax.tasks.texts import Where

log = logging.getLogger(__name__)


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
    searched = search_lines(model, task, search, lines, reader, where, warn)
    sentences = [sentence for line in searched for sentence in line or ()]
    texts = iter(one_line_texts(task, [prompt for prompt, _ in sentences], [found.tokens for _, found in sentences]))

    def joined(line: Sequence[Sentence]) -> Output:
        text = join_sentences(itertools.islice(texts, len(line)))
        return Output(text, worst_reason(found.finish_reason for _, found in line))

    return [SKIPPED if line is None else joined(line) for line in searched]


def search_lines(
    model: DeviceModel,
    task: Translation,
    search: Search,
    lines: Sequence[str],
    reader: SourceReader,
    where: Where,
    warn: bool,
) -> list[list[Sentence] | None]:
    """The sentences of each line, or None for a line that is skipped."""
    prompts_by_line, errors = _read(task, reader, lines, where, search.skip_bad_lines)
    places = [(line, number) for line, prompts in enumerate(prompts_by_line) for number in range(len(prompts))]
    prompts = list(itertools.chain.from_iterable(prompts_by_line))
    updates = search.run(model, task, prompts, continues_line=[number > 0 for _, number in places])
    if warn:
        warn_of_skipped(list(errors.values()))
        cut = [place for place, update in zip(places, updates, strict=True) if update.finish_reason == "length_limit"]
        if cut:
            line, number = cut[0]
            first = _name_sentence(where(line), number, len(prompts_by_line[line]))
            log.warning(f"{first}{_and_more(cut)}: the translation had not ended at its length limit, and stops there")
    sentences = map(Sentence, prompts, updates)
    return [
        None if line in errors else list(itertools.islice(sentences, len(prompts)))
        for line, prompts in enumerate(prompts_by_line)
    ]


def one_line_texts(task: Task, prompts: Sequence[Prompt], outputs: Sequence[Sequence[int]]) -> list[str]:
    """The text of each output, without any line break that the model wrote."""
    return [" ".join(text.splitlines()).strip() for text in task.output_texts(prompts, outputs)]


def warn_unknown(task: Task, lines: Sequence[str], reader: SourceReader, where: Where) -> None:
    """Logs one warning if the tokenizer lacks some characters of the lines, or of the prefix that they get."""
    task.warn_unknown(list(map(reader.prefixes.before, lines)), where)


def warn_of_skipped(errors: Sequence[InputError]) -> None:
    if errors:
        log.warning(f"Skipped {len(errors):,} line(s). The first is {errors[0]}")


def _read(
    task: Translation, reader: SourceReader, lines: Sequence[str], where: Where, skips: bool
) -> tuple[list[list[Prompt]], dict[int, InputError]]:
    """The prompts of each line, and by index the errors of the lines that it `skips`, which have none."""
    errors = {}

    def read(indices: range) -> list[list[Prompt]]:
        try:
            return _prompts(task, reader, lines, where, indices)
        except InputError as error:
            if not skips:
                raise
            if len(indices) == 1:
                errors[indices[0]] = error
                return [[]]
        # Lines are tokenised fastest together, so the bad ones are found by halving.
        half = len(indices) // 2
        return read(indices[:half]) + read(indices[half:])

    return read(range(len(lines))), errors


def _prompts(
    task: Translation, reader: SourceReader, lines: Sequence[str], where: Where, indices: range
) -> list[list[Prompt]]:
    for index in indices:
        reader.check(lines[index], where(index))
    sources = {index: reader.read(lines[index]) for index in indices}
    places = [(index, number) for index in indices for number in range(len(sources[index]))]

    def where_source(place: int) -> str:
        index, number = places[place]
        return _name_sentence(where(index), number, len(sources[index]))

    prompts = iter(task.prompts([sources[index][number] for index, number in places], where_source))
    return [list(itertools.islice(prompts, len(sources[index]))) for index in indices]


def _name_sentence(line: str, number: int, sentences: int) -> str:
    return f"{line}, sentence {number + 1}" if sentences > 1 else line


def _and_more(found: Sequence[object]) -> str:
    return f" (and {len(found) - 1} more)" if len(found) > 1 else ""
