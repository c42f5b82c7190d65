"""What an encoder makes of a text as a whole: its embedding, and its class."""

import logging
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float

from transformer_jax.errors import InputError
from transformer_jax.inference import encoder
from transformer_jax.inference.capacity import Capacity
from transformer_jax.inference.checks import checked_text
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.sentence_files import settings_of
from transformer_jax.tasks.encoder_inputs import encoder_inputs
from transformer_jax.tasks.texts import Where
from transformer_jax.tokenizers import unknown
from transformer_jax.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

Example = tuple[str, ...]  # one text or two

GROUP_EXAMPLES = 2**14  # are tokenised and packed at a time, which bounds memory
SMALLEST_NORM = 1e-12  # so that a vector of zeros stays one

# From the states `[tokens, width]` of a text to one vector, by sentence-transformers' names.
POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, axis=0, weights=np.arange(1, len(states) + 1)),
    "lasttoken": lambda states: states[-1],
}


class Embedding:
    """How an encoder's texts become vectors: what goes before the model, and what comes after it.

    Attributes:
        max_length: The most tokens in a text.
        dimensions: The numbers in a vector.
    """

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        self._settings = settings = settings_of(tokenizer)
        self._width = config.width
        self.max_length = min(settings.max_length or config.max_length, config.max_length)
        pooled_width = len(settings.pooling) * config.width
        self.dimensions = min(settings.dimensions or pooled_width, pooled_width)

    def examples(self, texts: Sequence[str]) -> list[Example]:
        prompted = (self._settings.prompt + text for text in texts)
        return [(text.lower() if self._settings.lower_case else text,) for text in prompted]

    def vectors(self, outputs: Iterable[tuple[int, np.ndarray]], count: int) -> Float[np.ndarray, "texts dimensions"]:
        """The vectors of `count` texts, from each one's index and hidden states."""
        pooling = self._settings.pooling
        width = self._width
        vectors = np.empty((count, len(pooling), width), np.float32)
        for index, states in outputs:
            if states.shape[-1] != width:
                raise InputError(f"the module's hidden states are {states.shape[-1]} wide, but model.width={width}")
            vectors[index] = [POOLINGS[mode](states) for mode in pooling]
        joined = vectors.reshape(count, len(pooling) * width)
        if self._settings.normalize:
            joined /= np.maximum(np.sqrt(np.einsum("tw,tw->t", joined, joined)), SMALLEST_NORM)[:, None]
        return np.ascontiguousarray(joined[:, : self.dimensions])


def embed(
    model: DeviceModel,
    config: ModelConfig,
    tokenizer: Tokenizer,
    texts: Sequence[str],
    where: Where,
    capacity: Capacity | None = None,
) -> Float[np.ndarray, "texts width"]:
    """One vector for each text, as the model's sentence-transformers files say."""
    embedding = Embedding(config, tokenizer)
    examples = embedding.examples(texts)
    states = _outputs(model, "hidden", config, tokenizer, examples, embedding.max_length, where, capacity)
    return embedding.vectors(states, len(texts))


def classify(
    model: DeviceModel,
    config: ModelConfig,
    tokenizer: Tokenizer,
    examples: Sequence[Example],
    where: Where,
    capacity: Capacity | None = None,
) -> list[dict[str, float]]:
    """The probability of each label, for each text or pair. A regression model gives its values instead."""
    labels = config.labels or ()
    logits = np.empty((len(examples), len(labels)))  # float64, in which a reranker's best scores still differ from 1
    for index, outputs in _outputs(model, "__call__", config, tokenizer, examples, config.max_length, where, capacity):
        logits[index] = outputs[0]

    if config.problem_type == "regression":
        scores = logits
    elif config.problem_type == "multi_label" or len(labels) == 1:
        scores = np.exp(-np.logaddexp(0, -logits))  # the sigmoid
    else:
        scores = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))  # the softmax
    return [dict(zip(labels, row, strict=True)) for row in scores.tolist()]


def checked_examples(texts: Iterable[str | Sequence[str]], where: Where) -> list[Example]:
    """A list from any iterable of strings and of pairs of strings."""
    if isinstance(texts, str):
        raise TypeError("give a list of strings or of pairs, not one string")
    if (hasattr(texts, "keys") and getattr(texts, "ndim", None) != 1) or not isinstance(texts, Iterable):
        # A dict or a whole table would give the names of its columns.
        raise InputError(f"give a list of strings or of pairs, not a {type(texts).__name__}")
    if isinstance(texts, tuple) and len(texts) == 2 and all(isinstance(text, str) for text in texts):
        raise InputError("a tuple of two strings may be one pair or two texts: write [(a, b)] or [a, b]")
    examples = []
    for index, item in enumerate(texts):
        is_pair = isinstance(item, tuple | list) or (isinstance(item, np.ndarray) and item.ndim > 0)
        if is_pair and len(item) != 2:
            raise InputError(f"{where(index)}: {reprlib.repr(item)} is neither a string nor a pair of strings")
        parts = item if is_pair else [item]
        examples.append(tuple(checked_text(part, where(index)) for part in parts))  # type: ignore[arg-type]
    return examples


def require_classifier(config: ModelConfig) -> None:
    if config.head != "classifier":
        raise InputError(
            f"classifying needs model.head=classifier, and this model's is {config.head}. To get a "
            "classifier, fine-tune an encoder on labelled texts with --config.data.label=COLUMN"
        )


def second_text_type(config: ModelConfig, tokenizer: Tokenizer) -> int:
    """The token type of a pair's second text."""
    return tokenizer.second_text_type if config.token_types > 1 else 0


def _outputs(
    model: DeviceModel,
    method: str,
    config: ModelConfig,
    tokenizer: Tokenizer,
    examples: Sequence[Example],
    limit: int,
    where: Where,
    capacity: Capacity | None,
) -> Iterator[tuple[int, Float[np.ndarray, "tokens features"]]]:
    """`encoder.run` on examples that are cut to `limit` tokens, with one warning for all that were."""
    has_pairs = any(len(example) == 2 for example in examples)
    second_type = second_text_type(config, tokenizer) if has_pairs else 0
    cut = []
    for start in range(0, len(examples), GROUP_EXAMPLES):
        inputs = encoder_inputs(tokenizer, examples[start : start + GROUP_EXAMPLES], limit)
        cut += [start + index for index, framed in enumerate(inputs) if framed.is_cut]
        for index, output in encoder.run(model, method, inputs, config.max_length, second_type, capacity):
            yield start + index, output

    unknown.warn(tokenizer, [" ".join(example) for example in examples], where)
    if cut:
        log.warning(
            f"{len(cut):,} of {len(examples):,} texts were cut to the model's {limit:,} tokens, "
            f"the first in {where(cut[0])}"
        )
