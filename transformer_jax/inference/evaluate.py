"""A model's scores on a corpus."""

import contextlib
import dataclasses
from collections.abc import Sequence

from transformer_jax.data.corpus import Corpus
from transformer_jax.evaluation.references import References, Text, file_name
from transformer_jax.inference import bad_lines, translate
from transformer_jax.inference.checks import require_finite
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.inference.outputs import text_of
from transformer_jax.inference.search import Search
from transformer_jax.output import WriteLines, open_lines, refuse_input_file
from transformer_jax.parallel import sharding
from transformer_jax.tasks import Task, Translation
from transformer_jax.tasks.sources import SourceReader

SCORING_TOKENS = 2048  # in a device's part of a batch

Scores = dict[str, float | str]


def likelihood_scores(model: DeviceModel, task: Task, corpus: Corpus) -> Scores:
    """The task's scores that need no decoding, such as perplexity or a classifier's accuracy."""
    data = task.evaluation_data(corpus)
    rows = max(1, min(len(data), SCORING_TOKENS // data.row_length)) * sharding.row_shards(model.mesh)
    scores = task.scores(model.module, model.variables["params"], data, rows, model.mesh)
    require_finite(sum(scores.values()))
    return dict(scores)


def translation_scores(
    model: DeviceModel,
    task: Translation,
    corpus: Corpus,
    reader: SourceReader,
    search: Search,
    bleu_tokenizer: str,
    more_references: Sequence[Text],
    write: WriteLines,
) -> Scores:
    """BLEU and chrF of the sources' translations, and the likelihood scores of the corpus's own references.

    `write` gets the translations, each on the line of its source.
    """
    assert corpus.options
    pairs = list(corpus.read())
    scores: Scores = {}
    if search.skip_bad_lines:
        pairs, scorable, scores["skipped"] = bad_lines.screen(task, reader, pairs)
    else:
        scorable = task.scorable_pairs(reader, pairs)
    sources = [pair.texts[0] for pair in pairs]
    references = References.of_corpus(corpus, pairs).with_more(more_references, corpus.options.encoding)
    scorer = task.output_scorer(references.all_texts, bleu_tokenizer)

    def where(index: int) -> str:
        return pairs[index].where

    if scorable or not pairs:  # this refuses an empty corpus, and names unknown characters
        scorable_corpus = dataclasses.replace(corpus, read=lambda: reader.whole_sources(iter(scorable)))
        scores |= likelihood_scores(model, task, scorable_corpus)
    if len(scorable) < len(pairs):
        translate.warn_unknown(task, sources, reader, where)
    outputs = translate.translate(model, task, search, sources, reader, where, warn=True)
    translations = list(map(text_of, outputs))
    write(references.as_lines(translations))
    return scorer.scores(scorer.statistics(translations, *references.sets)) | scores


def open_hypotheses(
    path: str | None, corpus: Corpus, more_references: Sequence[Text]
) -> contextlib.AbstractContextManager[WriteLines]:
    """Opens the file that keeps the translations, if one is asked for. It may be none of the inputs."""
    if path is None:
        return contextlib.nullcontext(lambda lines: None)
    assert corpus.location
    refuse_input_file(path, [*map(str, corpus.location.files), *filter(None, map(file_name, more_references))])
    return open_lines(path)
