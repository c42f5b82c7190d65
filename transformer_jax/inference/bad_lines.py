"""Lines that stop a command, unless `skip_bad_lines` has them passed over and counted."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from transformer_jax.data.example import Example
from transformer_jax.errors import InputError
from transformer_jax.inference.checks import checked_text
from transformer_jax.tasks import Translation
from transformer_jax.tasks.sources import SourceReader

log = logging.getLogger(__name__)


class Screened(NamedTuple):
    """The pairs of a corpus that is evaluated in spite of its bad lines."""

    pairs: list[Example]  # all of them. A bad line has a blank source, and so gets a blank translation
    scorable: list[Example]  # those that have a likelihood
    skipped: int


def line_problem(task: Translation, reader: SourceReader, line: str, where: str) -> str:
    """The message with which translating the line would stop, or an empty one."""
    try:
        reader.check(checked_text(line, where), where)
        task.prompts(reader.read(line), lambda _: where)
    except InputError as error:
        return str(error)
    return ""


def pair_problem(task: Translation, reader: SourceReader, pair: Example) -> str:
    """The message with which scoring the pair would stop, or an empty one."""
    if pair.problem:
        return pair.problem
    try:
        encoded = task.encode(reader.sentence_pairs(pair))
    except InputError as error:
        return str(error)
    return task.too_long(pair) if any(part.is_too_long for part in encoded) else ""


def screen(task: Translation, reader: SourceReader, pairs: Sequence[Example]) -> Screened:
    """Finds the broken rows and the sources that cannot be translated, and warns of them."""
    problems = [pair.problem or line_problem(task, reader, pair.texts[0], pair.where) for pair in pairs]
    warn_of_skipped(problems)
    good = [pair for pair, problem in zip(pairs, problems, strict=True) if not problem]
    encoded = task.encode(list(reader.whole_sources(iter(good)))) if good else []
    scorable = [pair for pair, tokens in zip(good, encoded, strict=True) if not tokens.is_too_long]
    if len(scorable) < len(good):
        log.warning(
            f"Perplexity leaves out {len(good) - len(scorable):,} more pair(s) that are too long for the model."
        )
    blanked = [
        pair._replace(texts=("", *pair.texts[1:])) if problem else pair
        for pair, problem in zip(pairs, problems, strict=True)
    ]
    return Screened(blanked, scorable, skipped=len(pairs) - len(good))


def warn_of_skipped(problems: Sequence[str]) -> None:
    """Logs how many of the lines had a problem, if any had."""
    if found := list(filter(None, problems)):
        log.warning(f"Skipped {len(found):,} line(s). The first is {found[0]}")
