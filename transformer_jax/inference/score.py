"""The log-probability of each continuation or translation. Examples are packed into rows of one shape."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Int, PyTree

from transformer_jax.data.batches import Batch, OrderedBatches, device_batches
from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.data.packed import PackedCorpus
from transformer_jax.data.packing import Packing, pack_whole, pack_windows
from transformer_jax.data.store import TokenStore
from transformer_jax.engine.planning import bucket
from transformer_jax.errors import InputError
from transformer_jax.inference import bad_lines
from transformer_jax.inference.checks import checked_text, checked_texts, require_finite, required
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.inference.evaluate import SCORING_TOKENS
from transformer_jax.kernels.label_scores import LabelScores, label_scores, plain_label_scores
from transformer_jax.models.interface import OutputLayer, forward
from transformer_jax.parallel import sharding
from transformer_jax.progress import progress_bar
from transformer_jax.tasks import LanguageModel, Task, Translation
from transformer_jax.tasks.sources import SourceReader
from transformer_jax.tasks.texts import line_number
from transformer_jax.tasks.tokenizing import Encoded, as_arrays
from transformer_jax.weights.padding import unpadded

SHORTEST_ROW = 128  # shorter rows would end in more padding, and longer ones spend more on attention
PAIRS_NAME = "the pairs"  # what messages call the texts that a caller gives


class Score(NamedTuple):
    """How likely a model finds a continuation or a translation."""

    log_prob: float  # the natural logarithm of its probability: the sum over its tokens
    tokens: int  # how many were scored
    is_greedy: bool  # whether each of them was the likeliest


NOT_SCORED = Score(math.nan, 0, False)  # of a bad line that was skipped


def checked_task(task: Task, prefix: str, split: bool | None, skips: bool) -> Task:
    """The task, if it can score, and with these options."""
    if not isinstance(task, LanguageModel | Translation):
        raise InputError("scoring needs a model with a decoder: an encoder gives a text no probability")
    if checked_text(prefix, "the prefix"):
        required(task, Translation, "a prefix")
    if split is not None or skips:
        required(task, Translation, "splitting sentences or skipping bad lines")
    return task


def corpus_of_pairs(task: Task, contexts: Iterable[str], continuations: Iterable[str]) -> Corpus:
    """A caller's texts, read as the task reads a file's."""
    contexts = checked_texts(contexts, lambda index: f"the contexts, {line_number(index)}")
    continuations = checked_texts(continuations, lambda index: f"the continuations, {line_number(index)}")
    if len(contexts) != len(continuations):
        raise InputError(
            f"each context needs one continuation, but there are {len(contexts):,} and {len(continuations):,}"
        )

    def read() -> Iterator[Example]:
        for line, texts in enumerate(zip(contexts, continuations, strict=True), 1):
            yield Example([text.strip() for text in texts] if task.example_format.strips else texts, PAIRS_NAME, line)

    return Corpus(PAIRS_NAME, read)


def score(model: DeviceModel, task: Task, encoded: Sequence[Encoded]) -> list[Score]:
    """The score of each example's target. An empty one has probability 1."""
    scores = [Score(0.0, 0, True)] * len(encoded)
    indices = [index for index, example in enumerate(encoded) if example.target]
    if not indices:
        return scores
    store = _token_store([encoded[index] for index in indices])
    data = PackedCorpus(store, _pack(task, store.lengths), task.batch)
    for index, found in zip(indices, _score_packed(model, data), strict=True):
        scores[index] = found
    return scores


def score_translations(
    model: DeviceModel,
    task: Translation,
    reader: SourceReader,
    pairs: Sequence[Example],
    skips: bool,
    warn: bool = True,
    name: str = PAIRS_NAME,
) -> list[Score]:
    """The score of each pair, which is the sum over its `sentence_pairs`. A bad one that it `skips` is `NOT_SCORED`."""
    problems = [bad_lines.pair_problem(task, reader, pair) if skips else "" for pair in pairs]
    if warn:
        bad_lines.warn_of_skipped(problems)
    parts = [[] if problem else reader.sentence_pairs(pair) for pair, problem in zip(pairs, problems, strict=True)]
    examples = list(itertools.chain.from_iterable(parts))
    if not examples:
        return [NOT_SCORED] * len(pairs)
    scores = iter(score(model, task, task.scorable(examples, name) if warn else task.encode(examples)))
    return [_total(list(itertools.islice(scores, len(own)))) if own else NOT_SCORED for own in parts]


def _total(parts: Sequence[Score]) -> Score:
    log_probs, tokens, are_greedy = zip(*parts, strict=True)
    return Score(sum(log_probs), sum(tokens), all(are_greedy))


def _token_store(encoded: Sequence[Encoded]) -> TokenStore:
    tokens, index = as_arrays(encoded, np.dtype(np.int32))
    return index.store(tokens, index.summary(paired=True))


def _pack(task: Task, lengths: Int[np.ndarray, "examples 2"]) -> Packing:
    """Rows are a power of two long, so that calls with other texts find their shape compiled."""

    def row_length(sizes: np.ndarray) -> int:
        return bucket(max(int(sizes.max()), min(int(sizes.sum()), SHORTEST_ROW)), task.max_length)

    contexts, targets = lengths.T
    if task.translates:
        return pack_whole(targets, contexts, row_length(targets), row_length(contexts))
    sizes = contexts + targets - 1  # the last token is only a label
    length = row_length(sizes)
    # Only a document can be longer than a row. It is scored in windows, as `evaluate` does.
    return pack_windows(sizes, length, overhead=0, row_length=length)


def _score_packed(model: DeviceModel, data: PackedCorpus) -> Iterator[Score]:
    """The score of each example of the store, in its order."""
    shards = sharding.row_shards(model.mesh)
    rows_needed = -(-len(data) // shards)
    shard_rows = min(1 << (rows_needed - 1).bit_length(), max(1, SCORING_TOKENS // data.row_length))
    batches = OrderedBatches(data, shard_rows * shards)

    count = len(data.store.lengths)
    log_probs = np.zeros(count)
    tokens = np.zeros(count, np.int64)
    not_greedy = np.zeros(count, np.int64)
    with progress_bar("Scoring", len(batches.steps)) as update:
        for step, batch in zip(batches.steps, device_batches(batches, batches.steps, model.mesh), strict=True):
            found, is_scored = jax.device_get(_batch_scores(model.module, model.variables, batch))
            examples = _example_at(data.packing, batches.first_row(step), batches.rows)[is_scored]
            require_finite(found.log_probs[is_scored])
            np.add.at(log_probs, examples, found.log_probs[is_scored])
            np.add.at(tokens, examples, 1)
            np.add.at(not_greedy, examples, ~found.is_greedy[is_scored])
            update(step, "batches")
    return map(Score, log_probs.tolist(), tokens.tolist(), (not_greedy == 0).tolist())


def _example_at(packing: Packing, first_row: int, rows: int) -> Int[np.ndarray, "rows length"]:
    """Which example each position of these rows belongs to. Padding has -1."""
    examples = np.full((rows, packing.row_length), -1)
    for row, (start, stop) in enumerate(itertools.pairwise(packing.row_starts[first_row : first_row + rows + 1])):
        filled = np.repeat(packing.example[start:stop], packing.size[start:stop])
        examples[row, : len(filled)] = filled
    return examples


@functools.partial(jax.jit, static_argnums=0)
def _batch_scores(module: nn.Module, variables: PyTree, batch: Batch) -> tuple[LabelScores, jax.Array]:
    """Each label's scores, and whether it counts."""
    is_scored = jnp.asarray(batch.weights) > 0
    logits = forward(module, unpadded(variables), batch.inputs).logits
    if isinstance(logits, OutputLayer):
        scores = label_scores(logits.features, logits.table, logits.bias, logits.soft_cap, batch.labels, is_scored)
    else:
        scores = plain_label_scores(logits, batch.labels)
    return sharding.replicate((scores, is_scored))
