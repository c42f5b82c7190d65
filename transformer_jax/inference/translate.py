"""From lines of text to their translations."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from transformer_jax.engine import Update
from transformer_jax.errors import InputError
from transformer_jax.inference import bad_lines
from transformer_jax.inference.checks import checked_text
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


class Sources:
    """The sources in some lines, checked and framed. A bad line is refused, unless it `skips` those.

    Once there are more than `most` sources, all are refused, and no further line is read.

    Attributes:
        prompts: All the sources, in order.
        continues_line: For each, whether it is not the first of its line.
        problems: For each line, why it was skipped, if it was.
    """

    def __init__(
        self,
        task: Translation,
        lines: Sequence[str],
        reader: SourceReader,
        where: Where,
        skips: bool = False,
        most: float = math.inf,
    ) -> None:
        self.problems: list[str] = []
        texts_by_line = []
        count = 0
        for index, line in enumerate(lines):
            name = where(index)
            problem = bad_lines.line_problem(task, reader, line, name) if skips else ""
            kept = checked_text("" if problem else line, name)
            reader.check(kept, name)
            self.problems.append(problem)
            texts_by_line.append(reader.read(kept))
            count += len(texts_by_line[-1])
            if count > most:
                raise InputError(f"{name}: that makes more than the {most:,} sentences that are taken at once")

        self._where_line = where
        self._counts = list(map(len, texts_by_line))
        self._places = [(line, number) for line, count in enumerate(self._counts) for number in range(count)]
        self.continues_line = [number > 0 for _, number in self._places]
        self.prompts = task.prompts(list(itertools.chain.from_iterable(texts_by_line)), self.where)

    def where(self, index: int) -> str:
        """What messages call a source."""
        line, number = self._places[index]
        return f"{self._where_line(line)}, sentence {number + 1}" if self._counts[line] > 1 else self._where_line(line)

    def by_line(self, updates: Sequence[Update]) -> list[list[Sentence] | None]:
        """The sentences of each line, from the output for each source. A skipped line has None."""
        sentences = map(Sentence, self.prompts, updates)
        return [
            None if problem else list(itertools.islice(sentences, count))
            for count, problem in zip(self._counts, self.problems, strict=True)
        ]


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
    sources = Sources(task, lines, reader, where, skips)
    updates = decoder(sources.prompts, sources.continues_line)
    if warn:
        bad_lines.warn_of_skipped(sources.problems)
        _warn_of_length_limits(updates, sources.where)
    return sources.by_line(updates)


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
