"""What an encoder makes of a text as a whole: its embedding, and its class."""

import logging
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float

from transformer_jax.errors import InputError
from transformer_jax.inference import encoder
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


def embed(
    model: DeviceModel, config: ModelConfig, tokenizer: Tokenizer, texts: Sequence[str], where: Where
) -> Float[np.ndarray, "texts width"]:
    """One vector for each text, as the model's sentence-transformers files say."""
    settings = settings_of(tokenizer)
    prompted = (settings.prompt + text for text in texts)
    examples = [(text.lower() if settings.lower_case else text,) for text in prompted]
    limit = min(settings.max_length or config.max_length, config.max_length)

    vectors = np.empty((len(texts), len(settings.pooling), config.width), np.float32)
    for index, states in _outputs(model, "hidden", config, tokenizer, examples, limit, where):
        if states.shape[-1] != config.width:
            raise InputError(f"the module's hidden states are {states.shape[-1]} wide, but model.width={config.width}")
        vectors[index] = [POOLINGS[mode](states) for mode in settings.pooling]
    joined = vectors.reshape(len(texts), len(settings.pooling) * config.width)
    if settings.normalize:
        joined /= np.maximum(np.sqrt(np.einsum("tw,tw->t", joined, joined)), SMALLEST_NORM)[:, None]
    return np.ascontiguousarray(joined[:, : settings.dimensions])


def classify(
    model: DeviceModel, config: ModelConfig, tokenizer: Tokenizer, examples: Sequence[Example], where: Where
) -> list[dict[str, float]]:
    """The probability of each label, for each text or pair. A regression model gives its values instead."""
    labels = config.labels or ()
    logits = np.empty((len(examples), len(labels)))  # float64, in which a reranker's best scores still differ from 1
    for index, outputs in _outputs(model, "__call__", config, tokenizer, examples, config.max_length, where):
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


def _outputs(
    model: DeviceModel,
    method: str,
    config: ModelConfig,
    tokenizer: Tokenizer,
    examples: Sequence[Example],
    limit: int,
    where: Where,
) -> Iterator[tuple[int, Float[np.ndarray, "tokens features"]]]:
    """`encoder.run` on examples that are cut to `limit` tokens, with one warning for all that were."""
    has_pairs = any(len(example) == 2 for example in examples)
    second_type = tokenizer.second_text_type if has_pairs and config.token_types > 1 else 0
    cut = []
    for start in range(0, len(examples), GROUP_EXAMPLES):
        inputs = encoder_inputs(tokenizer, examples[start : start + GROUP_EXAMPLES], limit)
        cut += [start + index for index, framed in enumerate(inputs) if framed.is_cut]
        for index, output in encoder.run(model, method, inputs, config.max_length, second_type):
            yield start + index, output

    unknown.warn(tokenizer, [" ".join(example) for example in examples], where)
    if cut:
        log.warning(
            f"{len(cut):,} of {len(examples):,} texts were cut to the model's {limit:,} tokens, "
            f"the first in {where(cut[0])}"
        )
