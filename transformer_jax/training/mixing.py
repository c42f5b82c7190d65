"""A job's training rows, from one corpus or from a mixture, and what the log says of them."""

import logging
import math
from collections.abc import Sequence

from transformer_jax.config.schema import Config
from transformer_jax.data.batches import Batches, ShuffledBatches
from transformer_jax.data.mixture import MixedBatches, Mixture
from transformer_jax.data.prepared import PreparedCorpus
from transformer_jax.data.token_cache import TokenCache
from transformer_jax.data.turns import BatchesByTurns, Turns
from transformer_jax.tasks import Task
from transformer_jax.tasks.preparing import prepare_corpora
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.training.corpora import Corpora
from transformer_jax.training.parts import training_task

log = logging.getLogger(__name__)

TrainingData = PreparedCorpus | Mixture | Turns


def prepare_data(
    config: Config, corpora: Corpora, tokenizer: Tokenizer, cache: TokenCache
) -> tuple[Task, TrainingData]:
    """The rows to train on, and the task that is set for them."""
    tasks = [training_task(config, tokenizer, member.corpus) for member in corpora.mixture]
    count = config.data.segmentations
    segmented = tasks if count == 1 else [task.with_segmentation(n + 1) for n in range(count) for task in tasks]
    texts = [corpora.train] if len(tasks) == 1 else [member.corpus for member in corpora.mixture]
    prepared = prepare_corpora(list(zip(segmented, texts * count, strict=True)), config.max_length, cache)
    for task, member, data in zip(tasks, corpora.mixture, prepared, strict=False):
        _describe(task, data, config.max_length, "Data" if len(tasks) == 1 else f"Corpus {member.title}")

    versions: Sequence[PreparedCorpus | Mixture] = prepared  # one for each segmentation
    main = 0
    if len(tasks) > 1:
        starts = range(0, len(prepared), len(tasks))
        mixtures = [Mixture(prepared[start : start + len(tasks)], corpora.weights) for start in starts]
        main = int(mixtures[0].token_shares.argmax())  # the tasks have the same loss, and differ only in its speed
        versions = mixtures
    return tasks[main].for_data(prepared[main]), versions[0] if count == 1 else Turns(versions)


def training_batches(data: TrainingData, rows: int, seed: int) -> Batches:
    if isinstance(data, Turns):
        sources = [training_batches(version, rows, seed + number) for number, version in enumerate(data.versions)]
        return BatchesByTurns(sources, turn_steps=math.ceil(len(data) / rows))
    return MixedBatches(data, rows, seed) if isinstance(data, Mixture) else ShuffledBatches(data, rows, seed)


def describe_shares(corpora: Corpora, data: TrainingData, rows: int) -> None:
    """Logs what each corpus of a mixture gets in a run of that many rows."""
    if isinstance(data, Turns):
        data = data.versions[0]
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
