"""Validation loss and BLEU, shared out over the hosts."""

import dataclasses
import itertools

import jax
import numpy as np
import sacrebleu
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax import sharding
from transformer_jax.data.corpus import Corpus
from transformer_jax.errors import memory_advice
from transformer_jax.inference.model import Model
from transformer_jax.inference.score import likelihood
from transformer_jax.storage.saved import SavedModel
from transformer_jax.training import hosts
from transformer_jax.training.job import Job


def validate(job: Job, params: PyTree, mesh: Mesh) -> dict[str, float]:
    assert job.validation
    config, (corpus, dataset) = job.config, job.validation
    config = dataclasses.replace(config, model=config.model.without_untried_kernels())
    # No more slots at once than a training microbatch has, in a number of rows that the mesh divides.
    shards = sharding.row_shards(mesh)
    fitting = job.rows // config.train.accumulate * job.dataset.packing.width // dataset.packing.width
    found = likelihood(
        {"params": params}, dataclasses.replace(dataset, model=config.model), max(1, fitting // shards) * shards, mesh
    )
    scores = {"val_loss": found.loss, "val_tokens": found.tokens}
    if config.model.kind == "decoder":
        scores["val_bits_per_byte"] = found.bits_per_byte
    if config.model.kind == "encoder-decoder" and config.train.bleu_sentences:
        with memory_advice("Validation BLEU needs the whole model on one device: train.bleu_sentences=0 skips it."):
            params = jax.tree.map(lambda x: multihost_utils.process_allgather(x, tiled=True), params)
            model = Model(SavedModel(config.model, params, dataset.tokenizer, config.decode))
            scores |= _bleu(model, corpus, config.train.bleu_sentences)
    return scores


def _bleu(model: Model, corpus: Corpus, sentences: int) -> dict[str, float]:
    """Each host translates its share, and BLEU comes from the sum of their n-gram counts."""
    own = [e.texts for e in itertools.islice(corpus.read(), jax.process_index(), sentences, jax.process_count())]
    counts = np.zeros(11, np.int32)
    if own:
        sources, references = zip(*own, strict=True)
        part = sacrebleu.BLEU(force=True).corpus_score(model.translate(sources, warn=False), [references])
        counts[:] = *part.counts, *part.totals, part.sys_len, part.ref_len, len(own)
    sums = hosts.total(counts).tolist()
    bleu = sacrebleu.BLEU.compute_bleu(sums[:4], sums[4:8], sums[8], sums[9], smooth_method="exp")
    return {"val_bleu": bleu.score, "val_sentences": sums[10]}
