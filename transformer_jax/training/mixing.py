"""A job's training rows, from one corpus or from a mixture, and what the log says of them."""

import logging

from transformer_jax.config.schema import Config
from transformer_jax.data.batches import Batches, ShuffledBatches
from transformer_jax.data.mixture import MixedBatches, Mixture
from transformer_jax.data.prepared import PreparedCorpus
from transformer_jax.data.token_cache import TokenCache
from transformer_jax.tasks import Task
from transformer_jax.tasks.preparing import prepare_corpora
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.training.corpora import Corpora
from transformer_jax.training.parts import training_task

log = logging.getLogger(__name__)

TrainingData = PreparedCorpus | Mixture


def prepare_data(
    config: Config, corpora: Corpora, tokenizer: Tokenizer, cache: TokenCache
) -> tuple[Task, TrainingData]:
    """The rows to train on, and the task that is set for them."""
    tasks = [training_task(config, tokenizer, member.corpus) for member in corpora.mixture]
    if len(tasks) == 1:
        [task] = tasks
        data = task.training_data(corpora.train, config.max_length, cache)
        _describe(task, data, config.max_length, "Data")
        return task.for_data(data), data

    parts = [(task, member.corpus) for task, member in zip(tasks, corpora.mixture, strict=True)]
    prepared = prepare_corpora(parts, config.max_length, cache)
    for task, member, data in zip(tasks, corpora.mixture, prepared, strict=True):
        _describe(task, data, config.max_length, f"Corpus {member.title}")
    mixture = Mixture(prepared, corpora.weights)
    main = int(mixture.token_shares.argmax())  # the tasks of a mixture have the same loss, and differ only in its speed
    return tasks[main].for_data(prepared[main]), mixture


def training_batches(data: TrainingData, rows: int, seed: int) -> Batches:
    return MixedBatches(data, rows, seed) if isinstance(data, Mixture) else ShuffledBatches(data, rows, seed)


def describe_shares(corpora: Corpora, data: TrainingData, rows: int) -> None:
    """Logs what each corpus of a mixture gets in a run of that many rows."""
    if not isinstance(data, Mixture):
        return
    for member, share, epochs in zip(corpora.mixture, data.token_shares, data.epochs(rows), strict=True):
        log.info(f"Corpus {member.name} gets {100 * share:.3g}% of the tokens: {epochs:,.2f} epochs.")


def _describe(task: Task, data: PreparedCorpus, max_length: int, title: str) -> None:
    log.info(
        f"{title}: {task.describe(data.summary)}, {task.tokenizer.vocab_size:,} pieces; "
        f"rows of {data.row_length} are {data.fill:.1%} full."
    )
    if losses := task.describe_losses(data.summary, max_length):
        log.warning(losses)
