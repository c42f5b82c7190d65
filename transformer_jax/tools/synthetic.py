"""Random text and weights in the shape of real ones, for the product's own code to work on."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from transformer_jax.config.schema import Config
from transformer_jax.data.batches import Batch, batch_rows
from transformer_jax.models import ModelConfig, param_shapes
from transformer_jax.tasks import task_class
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tools import workloads
from transformer_jax.weights.roles import Role, roles

SENTENCE_TOKENS = 30  # WMT's mean


class NumberTokenizer(Tokenizer):
    """A tokenizer whose texts are token ids, written out, such as "17 4 9"."""

    start_id = 0
    end_id = 0
    mask_id = 1
    special_ids = frozenset({0, 1})
    prompts_need_start = False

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
    """Returns small random weights. They are made on the host, so that a model needs to fit only the whole mesh."""
    rng = np.random.default_rng(0)

    def draw(path: tuple, shape: jax.ShapeDtypeStruct, role: Role) -> np.ndarray:
        values = (rng.random(shape.shape, np.float32) - 0.5) * 0.1
        if path[-1].key == "scale":
            values += 1
        if role.axes[:1] == ("vocab",):
            values[NumberTokenizer.end_id] = 0  # a middling logit, so that no text ends early
        return values

    shapes = param_shapes(config)
    return jax.tree.map_with_path(draw, shapes, roles(shapes))


def training_batch(config: Config, sentence_tokens: int = SENTENCE_TOKENS) -> Batch:
    """Returns full rows of the greatest length that the config allows: packed sentence pairs, or a document each."""
    rows = batch_rows(config.train.batch_tokens, config.max_length)
    sentence_ids = workloads.segment_ids(rows, config.max_length, sentence_tokens)
    return task_class(config.model).synthetic_batch(config.model.vocab_size, sentence_ids)
