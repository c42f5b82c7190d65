"""A model's scores on a corpus."""

import dataclasses

from transformer_jax.data.corpus import Corpus
from transformer_jax.inference import translate
from transformer_jax.inference.checks import require_finite
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.inference.outputs import text_of
from transformer_jax.inference.search import Search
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
) -> Scores:
    """BLEU and chrF of the sources' translations, and the likelihood scores of the references."""
    pairs = list(corpus.read())
    sources = [pair.texts[0] for pair in pairs]
    references = [pair.texts[1] for pair in pairs]
    scorer = task.output_scorer(references, bleu_tokenizer)

    def where(index: int) -> str:
        return pairs[index].where

    scorable = task.scorable_pairs(reader, pairs)
    scores: Scores = {}
    if scorable or not pairs:  # this refuses an empty corpus, and names unknown characters
        scorable_corpus = dataclasses.replace(corpus, read=lambda: reader.whole_sources(iter(scorable)))
        scores = likelihood_scores(model, task, scorable_corpus)
    if len(scorable) < len(pairs):
        translate.warn_unknown(task, sources, reader, where)
    outputs = translate.translate(model, task, search, sources, reader, where, warn=True)
    return scorer.scores(scorer.statistics(list(map(text_of, outputs)), references)) | scores
