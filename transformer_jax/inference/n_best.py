"""Several translations of each line, with the scores that `score` gives them.

The search's own scores would not do. They are those of tokens, which need not be the usual ones for their text, and
they know nothing of forced tokens and mended placeholders. So each text is scored anew, as any other would be.
"""

import heapq
import itertools
from collections.abc import Iterable, Sequence

from transformer_jax.data.example import Example
from transformer_jax.engine.requests import Hypothesis
from transformer_jax.errors import InputError
from transformer_jax.inference import score
from transformer_jax.inference.checks import OVERFLOW
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.inference.outputs import NBest
from transformer_jax.inference.translate import Sentence, one_line_texts
from transformer_jax.tasks import Translation
from transformer_jax.tasks.sentences import join_sentences
from transformer_jax.tasks.sources import SourceReader

Ranked = dict[str, float]  # texts with the search's scores, best first


def n_best_lists(
    model: DeviceModel,
    task: Translation,
    reader: SourceReader,
    lines: Sequence[str],
    searched: Sequence[Sequence[Sentence] | None],
    n: int,
) -> list[NBest]:
    """Up to n translations of each line, from what `search_lines` found. A line that it skipped has none."""
    texts = [[] if sentences is None else _best_texts(task, sentences, n) for sentences in searched]
    pairs = [
        Example((line.strip(), text), score.PAIRS_NAME, number)
        for number, (line, translations) in enumerate(zip(lines, texts, strict=True), 1)
        for text in translations
    ]
    scores = iter(score.score_translations(model, task, reader, pairs, skips=True, warn=False))
    return [NBest(own, [found.log_prob for found in itertools.islice(scores, len(own))]) for own in texts]


def _best_texts(task: Translation, sentences: Sequence[Sentence], n: int) -> list[str]:
    """The n best ways to join one translation of each sentence, by the sum of their scores."""
    best: Ranked = {"": 0.0}
    for sentence in sentences:
        combinations = itertools.product(best.items(), _alternatives(task, sentence, n).items())
        best = _distinct(
            ((join_sentences([start, text]), total + own) for (start, total), (text, own) in combinations), n
        )
    return list(best)


def _alternatives(task: Translation, sentence: Sentence, n: int) -> Ranked:
    prompt, found = sentence
    if found.finish_reason == "numerical_failure":
        raise InputError(OVERFLOW)
    hypotheses = found.finished or [Hypothesis(found.tokens, found.score or 0.0)]
    texts = one_line_texts(task, [prompt] * len(hypotheses), [hypothesis.tokens for hypothesis in hypotheses])
    return _distinct(zip(texts, (hypothesis.score for hypothesis in hypotheses), strict=True), n)


def _distinct(scored: Iterable[tuple[str, float]], n: int) -> Ranked:
    """The n best texts, each with its best score."""
    best: Ranked = {}
    for text, value in scored:
        best[text] = max(value, best.get(text, value))
    return dict(heapq.nlargest(n, best.items(), key=lambda item: item[1]))
