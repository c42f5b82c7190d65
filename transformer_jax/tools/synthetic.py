"""Random text and weights in the shape of real ones, for the product's own code to work on."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from transformer_jax.config.schema import Config
from transformer_jax.data.dataset import Batch
from transformer_jax.data.stream import batch_rows
from transformer_jax.models import ModelConfig, param_shapes
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tools import workloads

SENTENCE_TOKENS = 30  # WMT's mean


class NumberTokenizer(Tokenizer):
    """A text is its token ids, written out."""

    start_id, end_id, mask_id, special_ids, prompts_need_start = 0, 0, 1, frozenset({0, 1}), False

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [list(map(int, text.split())) for text in texts]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return [" ".join(self.pieces(ids)) for ids in sequences]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return list(map(str, ids))

    def files(self) -> dict[str, bytes]:
        return {}


def params(config: ModelConfig) -> PyTree:
    """Made on the host, so that a model needs to fit only the whole mesh."""
    rng = np.random.default_rng(0)

    def draw(path: tuple, x: jax.ShapeDtypeStruct) -> np.ndarray:
        values = (rng.random(x.shape, np.float32) - 0.5) * 0.1 + (path[-1].key == "scale")
        if path[-1].key in ("tokens", "unembedding"):
            values[NumberTokenizer.end_id] = 0  # a middling logit, so that no text ends early
        return values

    return jax.tree.map_with_path(draw, param_shapes(config))


def training_batch(config: Config, sentence_tokens: int = SENTENCE_TOKENS) -> Batch:
    """Full rows of the longest width that the config allows: packed sentence pairs, or one document each."""
    model, width = config.model, config.max_length
    shape = batch_rows(config.train.batch_tokens, width), width
    source, target, labels = np.random.default_rng(0).integers(2, model.vocab_size, (3, *shape), np.int32)
    if model.kind == "encoder-decoder":
        ids = workloads.segment_ids(*shape, sentence_tokens)
        inputs = {"source": source, "target": target, "source_segment_ids": ids, "target_segment_ids": ids}
    else:
        inputs = {"tokens": target, "segment_ids": np.ones(shape, np.int32)}
    return Batch(inputs, labels, np.ones(shape, np.float32))
