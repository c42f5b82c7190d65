"""`train.embedding_init=corpus`: a new translator's embeddings start near those of like words and their translations.

A short run sees a rare word too seldom to find that place for it.
"""

import dataclasses
import io
import logging
import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Array, PRNGKeyArray, PyTree

from transformer_jax.data.cooccurrence import Ids, TokenVectors, token_vectors
from transformer_jax.errors import InputError
from transformer_jax.parallel import hosts
from transformer_jax.training.job import Job
from transformer_jax.training.start_row import EMBEDDING
from transformer_jax.training.step import Trainer

log = logging.getLogger(__name__)

MOST_PAIRS = 30_000  # at the start of the first epoch
MOST_TOKENS_READ = 4_000_000  # ends the reading sooner where pairs are long, as each token takes memory
# Of an embedding's variance. The rest stays random, and tells apart words that keep the same company.
CORPUS_SHARE = 0.8


def starting_from_corpus(trainer: Trainer, job: Job) -> Trainer:
    """The trainer whose new parameters have those embeddings, if the job asks for them."""
    if job.config.train.embedding_init == "random" or job.config.train.init_from or not job.task.translates:
        return trainer
    table = traverse_util.flatten_dict(trainer.state_shapes.params, sep="/").get(EMBEDDING)
    if table is None:
        if job.chosen.get("train.embedding_init") == "corpus":
            raise InputError(f"train.embedding_init=corpus needs a module whose token table is at {EMBEDDING}")
        return trainer
    log.info("Working out the first embeddings from the corpus.")
    _, width = table.shape
    found = _from_leader(hosts.on_leader(lambda: token_vectors(_first_pairs(job), width)))

    def initialise(key: PRNGKeyArray) -> PyTree:
        params = traverse_util.flatten_dict(trainer.initialise(key), sep="/")
        params[EMBEDDING] = _blended(params[EMBEDDING], found)
        return traverse_util.unflatten_dict(params, sep="/")

    return dataclasses.replace(trainer, initialise=initialise)


def _blended(table: Array, found: TokenVectors) -> Array:
    """A random table with the vectors mixed in. Its rows stay as long as they were."""
    random_rows = table[found.ids]
    corpus_rows = found.vectors * jnp.linalg.norm(random_rows, axis=1, keepdims=True)
    return table.at[found.ids].set(CORPUS_SHARE**0.5 * corpus_rows + (1 - CORPUS_SHARE) ** 0.5 * random_rows)


def _first_pairs(job: Job) -> list[tuple[Ids, Ids]]:
    pairs = []
    tokens = 0
    for source, target in _first_epoch(job):
        pairs.append((source, target))
        tokens += len(source) + len(target)
        if len(pairs) == MOST_PAIRS or tokens >= MOST_TOKENS_READ:
            break
    return pairs


def _first_epoch(job: Job) -> Iterator[tuple[Ids, Ids]]:
    """Its pairs in the order of training, to the end of its last batch."""
    for step in range(1, math.ceil(len(job.data) / job.rows) + 1):
        batch = job.batches.batch(step)
        rows = zip(batch.inputs["source"], batch.labels, *job.task.segment_ids(batch), strict=True)
        for source, target, source_segments, target_segments in rows:
            for segment in range(1, target_segments.max() + 1):
                yield source[source_segments == segment], target[target_segments == segment]


def _from_leader(found: TokenVectors | None) -> TokenVectors:
    """The first host's vectors. Another CPU would round them otherwise, and its replica would differ."""
    packed = io.BytesIO()
    if found:
        np.savez(packed, **found._asdict())
    return TokenVectors(**np.load(io.BytesIO(hosts.from_leader(packed.getvalue()))))
