"""Scoring translations that exist already, and telling whether one system's are better than another's."""

import logging
import os
from collections.abc import Iterable
from typing import Any

from transformer_jax.data.corpus import Corpus, open_corpus
from transformer_jax.data.example_format import TRANSLATION_PAIRS
from transformer_jax.data.lines import check_encoding
from transformer_jax.errors import InputError
from transformer_jax.evaluation.bleu import Scorer
from transformer_jax.evaluation.references import References, Text, listed

log = logging.getLogger(__name__)


def compare(
    systems: Iterable[Text],
    references: Iterable[Text] = (),
    *,
    corpus: str | os.PathLike | None = None,
    columns: str = "",
    header: bool | None = None,
    encoding: str = "utf-8",
    bleu_tokenizer: str = "auto",
    skip_bad_lines: bool = False,
) -> list[dict[str, Any]]:
    """BLEU and chrF of each system's translations, and for several a paired bootstrap test against the first.

    Args:
        systems: Each system's translations, as a UTF-8 file or a list of lines.
        references: Each set of references, as a file or a list of lines.
        corpus: A CORPUS whose targets are the first references.
        columns: Its `data.columns`.
        header: Its `data.header`.
        encoding: That of the references and the corpus.
        bleu_tokenizer: One of sacreBLEU's. "auto" follows the references' script.
        skip_bad_lines: Whether a broken row of the corpus gives an empty reference, as in `evaluate`, and no error.

    Returns:
        For each system, `bleu`, `chrf` and their signatures. With several systems, also `bleu_mean` and `bleu_ci`,
        which is half of the 95% confidence interval around that mean, `bleu_p_value` for all but the first, and the
        same for `chrf`.
    """
    systems = listed(systems, "systems")
    references = listed(references, "references")
    encoding = check_encoding(encoding)
    if not systems:
        raise InputError("there is nothing to score: give at least one system's translations")
    if corpus is not None:
        first = _of_corpus(
            open_corpus(corpus, TRANSLATION_PAIRS, columns, header, encoding, keeps_broken_rows=skip_bad_lines)
        )
    elif columns or header is not None or skip_bad_lines:
        raise InputError("--columns, --header and --skip-bad-lines are for a --corpus, and there is none")
    elif references:
        first = References.of_text(references.pop(0), encoding)
    else:
        raise InputError("there is nothing to score against: give --reference FILE or --corpus CORPUS")
    test_set = first.with_more(references, encoding)

    scorer = Scorer(test_set.all_texts, bleu_tokenizer)
    outputs = [test_set.read_aligned(text, f"system {number}", "utf-8") for number, text in enumerate(systems, 1)]
    if len(outputs) == 1:
        return [scorer.scores(scorer.statistics(outputs[0], *test_set.sets))]
    return scorer.paired_bootstrap(outputs, *test_set.sets)


def _of_corpus(corpus: Corpus) -> References:
    pairs = list(corpus.read())
    if not pairs:
        raise InputError(f"{corpus.name} has no text to score against")
    if problems := [pair.problem for pair in pairs if pair.problem]:
        log.warning(f"{len(problems):,} broken row(s) have an empty reference. The first is {problems[0]}")
    return References.of_corpus(corpus, pairs)
