"""Running an encoder on many texts: they are packed into rows of one or two shapes, so that little is padding."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen as nn
from jaxtyping import Float, Int, PyTree

from transformer_jax.data.packing import pack_whole
from transformer_jax.engine.planning import bucket
from transformer_jax.errors import InputError
from transformer_jax.inference.capacity import Capacity
from transformer_jax.inference.checks import require_finite
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.tasks import Task
from transformer_jax.tasks.encoder_inputs import EncoderInput
from transformer_jax.tasks.texts import Where
from transformer_jax.weights.padding import unpadded

BATCH_TOKENS = 4096
CPU_BATCH_TOKENS = 1024  # enough for fast matmuls, and a larger batch only pays for more memory traffic
SHORTEST_ROW = 64  # shorter rows would end in more padding, and longer ones spend more on attention
SHORT_TEXT = 128  # texts of up to this many tokens get shorter rows than the others,
MANY_TOKENS = 2**15  # if they have enough tokens in all to pay for a second compilation
FIXED_LENGTHS = (32, 64, 128, 512, 2048)  # of a warmed-up model's rows, as far as they are shorter than its context


class Span(NamedTuple):
    """Where a text lies in a batch."""

    text: int  # its index among all the texts
    row: int
    columns: slice


def hidden_states(
    model: DeviceModel, task: Task, texts: Sequence[str], where: Where
) -> list[Float[np.ndarray, "tokens width"]]:
    """The last layer's output for each text, with its start and end tokens."""
    inputs = whole_inputs(task, texts, where)
    states = {index: np.array(output) for index, output in run(model, "hidden", inputs, task.max_length)}
    return [states[index] for index in range(len(texts))]


def whole_inputs(task: Task, texts: Sequence[str], where: Where) -> list[EncoderInput]:
    """Each text as the task frames it."""
    prompts = task.prompts(texts, where)
    task.warn_unknown(texts, where)
    return [EncoderInput(prompt.tokens, []) for prompt in prompts]


def run(
    model: DeviceModel,
    method: str,
    inputs: Sequence[EncoderInput],
    max_length: int,
    second_type: int = 0,
    capacity: Capacity | None = None,
) -> Iterator[tuple[int, Float[np.ndarray, "tokens features"]]]:
    """Yields each input's index with what a method of the module gives for its tokens, in float32 and in any order.

    `second_type` is the token type of a pair's second text. `capacity` is that of a model that has been warmed up.
    """
    if not hasattr(model.module, method):
        raise InputError(
            f"{type(model.module).__name__} gives no hidden states: it needs a method {method}(tokens, segment_ids)"
        )
    if capacity and capacity.holds(max((len(framed.tokens) for framed in inputs), default=0)):
        batches = _fixed_batches(inputs, capacity, second_type)
    else:
        batches = _batches(inputs, tokens_per_batch(), max_length, second_type)
    # Each batch is started before the last one's output is read, so that the device never waits for the host.
    running = None
    for arrays, spans in batches:
        started = _apply(model.module, method, model.variables, arrays), spans
        if running:
            yield from _by_text(*running)
        running = started
    if running:
        yield from _by_text(*running)


def warm_up(model: DeviceModel, method: str, capacity: Capacity, second_type: int = 0) -> None:
    """Compiles each shape that `run` takes under this capacity."""
    for length in _fixed_lengths(capacity):
        for rows in _fixed_row_counts(length, capacity):
            arrays, _ = _lay_out([], [], (rows, length), second_type)
            _apply(model.module, method, model.variables, arrays).block_until_ready()


def tokens_per_batch() -> int:
    return CPU_BATCH_TOKENS if jax.default_backend() == "cpu" else BATCH_TOKENS


def _by_text(batch_output: jax.Array, spans: list[Span]) -> Iterator[tuple[int, np.ndarray]]:
    outputs = np.asarray(batch_output, np.float32)
    for span in spans:
        output = outputs[span.row, span.columns]
        require_finite(output)
        yield span.text, output


def _batches(
    inputs: Sequence[EncoderInput], batch_tokens: int, max_length: int, second_type: int
) -> Iterator[tuple[dict[str, np.ndarray], list[Span]]]:
    """The module's arguments for each batch, and where its texts lie."""
    sizes = np.array([len(framed.first) + len(framed.second) for framed in inputs], np.int64)
    for group in _length_groups(sizes):
        of_group = sizes[group]
        length = bucket(max(int(of_group.max()), min(int(of_group.sum()), SHORTEST_ROW)), max_length)
        rows = _packed_rows(group, of_group, length)
        enough_rows = 1 << (len(rows) - 1).bit_length()  # a power of two, so that small calls share their shapes
        batch_rows = min(max(1, batch_tokens // length), enough_rows)
        for first in range(0, len(rows), batch_rows):
            yield _lay_out(inputs, rows[first : first + batch_rows], (batch_rows, length), second_type)


def _fixed_batches(
    inputs: Sequence[EncoderInput], capacity: Capacity, second_type: int
) -> Iterator[tuple[dict[str, np.ndarray], list[Span]]]:
    """`_batches` in a few shapes: each of the `_fixed_lengths`, with each of its `_fixed_row_counts`."""
    sizes = np.array([len(framed.tokens) for framed in inputs], np.int64)
    lengths = _fixed_lengths(capacity)
    packed_lengths = np.take(lengths, np.searchsorted(lengths, np.maximum(sizes, _packing_length(capacity))))
    rows_by_length = collections.defaultdict(list)
    for length in np.unique(packed_lengths).tolist():
        group = np.flatnonzero(packed_lengths == length)
        for row in _packed_rows(group, sizes[group], length):  # the last may fit a shorter length
            rows_by_length[lengths[np.searchsorted(lengths, sizes[row].sum())]].append(row)

    for length, rows in rows_by_length.items():
        while rows:
            batch_rows = max(count for count in _fixed_row_counts(length, capacity) if count <= len(rows))
            yield _lay_out(inputs, rows[:batch_rows], (batch_rows, length), second_type)
            del rows[:batch_rows]


def _fixed_lengths(capacity: Capacity) -> list[int]:
    return [*(length for length in FIXED_LENGTHS if length < capacity.context), capacity.context]


def _packing_length(capacity: Capacity) -> int:
    """Short texts are packed in rows of this length. A shorter row is only for the few that are left over."""
    return min(SHORT_TEXT, capacity.context)


def _fixed_row_counts(length: int, capacity: Capacity) -> list[int]:
    """Powers of two up to a full batch. Any number of rows is a sum of few of them, so no row is only padding."""
    most = 1 if length < _packing_length(capacity) else max(1, tokens_per_batch() // length)
    return [1 << power for power in range(most.bit_length())]


def _packed_rows(texts: Int[np.ndarray, " texts"], sizes: Int[np.ndarray, " texts"], length: int) -> list[np.ndarray]:
    """The indices of the texts in each row."""
    packing = pack_whole(sizes, np.zeros_like(sizes), length, 0)
    return np.split(texts[packing.example], packing.row_starts[1:-1])


def _length_groups(sizes: Int[np.ndarray, " texts"]) -> list[Int[np.ndarray, " group"]]:
    """The indices of the texts that share a shape: all, unless a long text would lengthen the rows of many others."""
    is_apart = sizes <= SHORT_TEXT
    if sizes[is_apart].sum() < MANY_TOKENS:
        is_apart[:] = False
    return [np.flatnonzero(in_group) for in_group in (is_apart, ~is_apart) if in_group.any()]


def _lay_out(
    inputs: Sequence[EncoderInput], rows: Sequence[np.ndarray], shape: tuple[int, int], second_type: int
) -> tuple[dict[str, np.ndarray], list[Span]]:
    """One batch, from the indices of the texts in each of its rows."""
    tokens, segment_ids, token_types = np.zeros((3, *shape), np.int32)
    spans = []
    for row, texts in enumerate(rows):
        start = 0
        for segment, text in enumerate(texts.tolist(), start=1):
            framed = inputs[text]
            end = start + len(framed.tokens)
            tokens[row, start:end] = framed.tokens
            segment_ids[row, start:end] = segment
            token_types[row, start + len(framed.first) : end] = second_type
            spans.append(Span(text, row, slice(start, end)))
            start = end
    arrays = {"tokens": tokens, "segment_ids": segment_ids}
    if second_type:
        arrays["token_types"] = token_types
    return arrays, spans


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(module: nn.Module, method: str, variables: PyTree, inputs: dict[str, Any]) -> Any:
    return module.apply(unpadded(variables), **inputs, method=method)
