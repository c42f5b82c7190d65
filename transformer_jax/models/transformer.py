"""The three models, over one stack of layers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from transformer_jax.kernels.dropout import Seeds, fold, fold_optional
from transformer_jax.kernels.loss import Losses, cross_entropy
from transformer_jax.layers.dense import product
from transformer_jax.layers.kv_cache import KVCache
from transformer_jax.layers.positions import segment_positions
from transformer_jax.layers.stack import Stack
from transformer_jax.models.embedding import Embedding, Head
from transformer_jax.models.interface import OutputLayer
from transformer_jax.models.model_config import ModelConfig

Tokens = Int[Array, "batch length"]
Hidden = Float[Array, "batch length width"]


class Transformer(nn.Module):
    """What the three share. Each defines `hidden`, and calling the model gives the logits of that."""

    config: ModelConfig = ModelConfig()

    def setup(self) -> None:
        self.embedding = Embedding(self.config)
        self.head = Head(self.config)

    def hidden(self, *inputs: Any, **named_inputs: Any) -> Hidden:
        raise NotImplementedError

    def __call__(self, *inputs: Any, **named_inputs: Any) -> Float[Array, "batch length vocab"]:
        return self.logits(self.hidden(*inputs, **named_inputs))

    def logits(self, hidden: Float[Array, "... width"]) -> Float[Array, "... vocab"]:
        """Float32 logits for hidden states."""
        x = self.head(hidden)
        prepared: Array | None = self.get_variable("decoding", "output_matrix")
        matrix = self._table().T if prepared is None else prepared  # which may have more columns than there are tokens
        logits = product(x, matrix.astype(x.dtype), jnp.float32)
        bias = self.head.bias
        return logits if bias is None else logits + jnp.pad(bias, (0, matrix.shape[1] - len(bias)))

    def output_layer(self, hidden: Hidden) -> OutputLayer:
        """The logits for hidden states, left as a product for the fused loss."""
        return OutputLayer(self.head(hidden), self._table(), self.head.bias)

    def loss(
        self,
        inputs: dict[str, Array],
        labels: Tokens,
        weights: Float[Array, "batch length"],
        smoothing: float = 0.0,
        rdrop: float = 0.0,
        dropout_seeds: Seeds | None = None,
    ) -> Losses:
        """The summed loss of `hidden(**inputs)`. With `rdrop`, every row runs twice under different dropout."""
        if rdrop:
            inputs = {name: jnp.repeat(x, 2, axis=0) for name, x in inputs.items()}
            if dropout_seeds is not None:
                dropout_seeds = jnp.ravel(fold(dropout_seeds[:, None], jnp.arange(2)))
        x = self.head(self.hidden(**inputs, dropout_seeds=dropout_seeds))
        x = x.reshape(len(labels), -1, *x.shape[1:])
        return cross_entropy(
            x, self._table(), self.head.bias, labels, weights, smoothing, rdrop, self.config.row_kernels
        )

    def _table(self) -> Array:
        return self.embedding.tokens if self.head.unembedding is None else self.head.unembedding

    def _embed(
        self, tokens: Tokens, segment_ids: Tokens | None, seeds: Seeds | None, types: Tokens | None = None
    ) -> Hidden:
        if segment_ids is not None:
            return self.embedding(tokens, segment_positions(segment_ids), types, seeds)
        if self.config.positions == "learned" and tokens.shape[1] > self.config.max_length:
            raise ValueError(f"{tokens.shape[1]} tokens are more than the model's {self.config.max_length} positions")
        return self.embedding(tokens, jnp.arange(tokens.shape[1])[None], types, seeds)

    def step(
        self, tokens: Int[Array, "batch beams"], cache: KVCache
    ) -> tuple[Float[Array, "batch beams vocab"], KVCache]:
        """For the models with a decoder: the logits after one more token in each beam."""
        # Rows that have finished keep stepping beside the others, and must not run off the position table.
        position = cache.position[:, None]
        position = jnp.minimum(position, self.config.max_length - 1) if self.config.positions == "learned" else position
        x, cache = self.decoder.step(self.embedding(tokens, position), cache)
        return self.logits(x), cache


class EncoderDecoder(Transformer):
    """The paper's model: `(source [batch, m], target [batch, n])` -> logits `[batch, n, vocab]`.

    `target` is the decoder's input: `config.start_token`, then the translation so far. Optional `source_segment_ids`
    and `target_segment_ids` mark padding (0) and pair the packed sentences; `dropout_seeds` switches dropout on.
    """

    def setup(self) -> None:
        super().setup()
        self.encoder = Stack(self.config, self.config.encoder_layers)
        self.decoder = Stack(self.config, self.config.decoder_layers, causal=True, cross=True)

    def encode(self, source: Tokens, segment_ids: Tokens | None = None, dropout_seeds: Seeds | None = None) -> Hidden:
        x = self._embed(source, segment_ids, fold_optional(dropout_seeds, 0))
        return self.encoder(x, segment_ids, dropout_seeds=fold_optional(dropout_seeds, 1))[0]

    def hidden(
        self,
        source: Tokens,
        target: Tokens,
        source_segment_ids: Tokens | None = None,
        target_segment_ids: Tokens | None = None,
        dropout_seeds: Seeds | None = None,
    ) -> Hidden:
        memory = self.encode(source, source_segment_ids, dropout_seeds)
        x = self._embed(target, target_segment_ids, fold_optional(dropout_seeds, 2))
        return self.decoder(x, target_segment_ids, memory, source_segment_ids, fold_optional(dropout_seeds, 3))[0]

    def start(self, source: Tokens, segment_ids: Tokens, beams: int, steps: int) -> KVCache:
        """Encodes one sentence per row, and returns a cache with room for `steps` calls of `step`."""
        return self.decoder.start(len(source), beams, steps, self.encode(source, segment_ids), segment_ids != 0)


class DecoderOnly(Transformer):
    """A GPT-style language model: `tokens [batch, length]` -> next-token logits `[batch, length, vocab]`.

    Optional `segment_ids` mark padding (0) and packed documents; `dropout_seeds` switches dropout on.
    """

    def setup(self) -> None:
        super().setup()
        self.decoder = Stack(self.config, self.config.decoder_layers, causal=True)

    def hidden(self, tokens: Tokens, segment_ids: Tokens | None = None, dropout_seeds: Seeds | None = None) -> Hidden:
        x = self._embed(tokens, segment_ids, fold_optional(dropout_seeds, 0))
        return self.decoder(x, segment_ids, dropout_seeds=fold_optional(dropout_seeds, 1))[0]

    def prefill(
        self, tokens: Tokens, lengths: Int[Array, " batch"], steps: int
    ) -> tuple[Float[Array, "batch vocab"], KVCache]:
        """Reads prompts padded at the end. Returns the next logits, and a cache with room for `steps` more tokens."""
        batch, width = tokens.shape
        cache = self.decoder.start(batch, 1, width + steps)
        slots = jnp.broadcast_to(jnp.arange(width + steps), cache.slot_positions.shape)
        visible = slots < lengths[:, None]
        segment_ids = visible[:, :width].astype(jnp.int32)
        x, seen = self.decoder(self._embed(tokens, segment_ids, None), segment_ids)
        return self.logits(x[jnp.arange(batch), lengths - 1]), cache._replace(
            layers=tuple(empty.write(new, 0) for empty, new in zip(cache.layers, seen, strict=True)),
            visible=visible[:, None],
            slot_positions=slots,
            position=lengths,
            next_slot=cache.next_slot + width,
        )


class EncoderOnly(Transformer):
    """A BERT-style model: `tokens [batch, length]` -> logits for each position's own token, `[batch, length, vocab]`.

    `hidden` gives the states `[batch, length, width]` instead. Optional `segment_ids` mark padding (0) and packed
    texts, `token_types` index `config.token_types`, and `dropout_seeds` switches dropout on.
    """

    def setup(self) -> None:
        super().setup()
        self.encoder = Stack(self.config, self.config.encoder_layers)

    def hidden(
        self,
        tokens: Tokens,
        segment_ids: Tokens | None = None,
        token_types: Tokens | None = None,
        dropout_seeds: Seeds | None = None,
    ) -> Hidden:
        x = self._embed(tokens, segment_ids, fold_optional(dropout_seeds, 0), token_types)
        return self.encoder(x, segment_ids, dropout_seeds=fold_optional(dropout_seeds, 1))[0]


def build(config: ModelConfig) -> Transformer:
    return {"encoder-decoder": EncoderDecoder, "decoder": DecoderOnly, "encoder": EncoderOnly}[config.kind](config)


def is_builtin(module: nn.Module) -> bool:
    """Whether a module is one of our three models, with no part replaced."""
    return type(module) in (EncoderDecoder, DecoderOnly, EncoderOnly)


def initial_params(config: ModelConfig, key: PRNGKeyArray) -> PyTree:
    tokens = [jnp.zeros((1, 1), jnp.int32)] * (2 if config.kind == "encoder-decoder" else 1)
    return build(dataclasses.replace(config, attention="xla")).init(key, *tokens)["params"]


def param_shapes(config: ModelConfig) -> PyTree:
    return jax.eval_shape(lambda: initial_params(config, jax.random.key(0)))
