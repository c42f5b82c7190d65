"""A job's training rows, from one corpus or from a mixture, and what the log says of them."""

import dataclasses
import logging

import numpy as np
from etils import epath

from transformer_jax.config.schema import Config
from transformer_jax.data import packing
from transformer_jax.data.batches import Batches, ShuffledBatches
from transformer_jax.data.mixture import MixedBatches, Mixture
from transformer_jax.data.packed import PackedCorpus
from transformer_jax.tasks import Task
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.training.corpora import Corpora
from transformer_jax.training.parts import training_task

log = logging.getLogger(__name__)

TrainingData = PackedCorpus | Mixture


def prepare_data(
    config: Config, corpora: Corpora, tokenizer: Tokenizer, cache: epath.Path
) -> tuple[Task, TrainingData]:
    """The rows to train on, and the task that is set for them."""
    tasks = [training_task(config, tokenizer, member.corpus) for member in corpora.mixture]
    if len(tasks) == 1:
        [task] = tasks
        data = task.training_data(corpora.train, config.max_length, cache)
        _describe(task, data, config.max_length, "Data")
        return task.for_data(data), data

    prepared = _with_one_shape(
        [
            task.training_data(member.corpus, config.max_length, cache / str(index))
            for index, (task, member) in enumerate(zip(tasks, corpora.mixture, strict=True))
        ]
    )
    for task, member, data in zip(tasks, corpora.mixture, prepared, strict=True):
        _describe(task, data, config.max_length, f"Corpus {member.title}")
    mixture = Mixture(prepared, corpora.weights)
    main = int(mixture.token_shares.argmax())  # the tasks of a mixture have the same loss, and differ only in its speed
    return tasks[main].for_data(prepared[main]), mixture


def _with_one_shape(prepared: list[PackedCorpus]) -> list[PackedCorpus]:
    documents = [data for data in prepared if not data.store.summary.paired]
    row_length = max(data.row_length for data in documents or prepared)
    source_length = max(data.source_length for data in prepared)

    def repacked(data: PackedCorpus) -> PackedCorpus:
        if not data.store.summary.paired:
            return dataclasses.replace(data, packing=data.packing._replace(row_length=row_length))
        sizes = data.packing.size[data.packing.example.argsort()]
        sources = data.store.lengths[:, 0] if source_length else np.zeros_like(sizes)
        return dataclasses.replace(data, packing=packing.pack_whole(sizes, sources, row_length, source_length))

    return list(map(repacked, prepared))


def training_batches(data: TrainingData, rows: int, seed: int) -> Batches:
    return MixedBatches(data, rows, seed) if isinstance(data, Mixture) else ShuffledBatches(data, rows, seed)


def describe_shares(corpora: Corpora, data: TrainingData, rows: int) -> None:
    """Logs what each corpus of a mixture gets in a run of that many rows."""
    if not isinstance(data, Mixture):
        return
    for member, share, epochs in zip(corpora.mixture, data.token_shares, data.epochs(rows), strict=True):
        log.info(f"Corpus {member.name} gets {100 * share:.3g}% of the tokens: {epochs:,.2f} epochs.")


def _describe(task: Task, data: PackedCorpus, max_length: int, title: str) -> None:
    log.info(
        f"{title}: {task.describe(data.store)}, {task.tokenizer.vocab_size:,} pieces; "
        f"rows of {data.row_length} are {data.fill:.1%} full."
    )
    if losses := task.describe_losses(data.store.summary, max_length):
        log.warning(losses)
