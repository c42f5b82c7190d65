"""The three models: the paper's encoder-decoder, and its two halves on their own."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from transformer_jax.errors import InputError
from transformer_jax.kernels.dropout import Seeds, dropout, fold_optional
from transformer_jax.layers.block import Block
from transformer_jax.layers.dropout import seeds_for_call
from transformer_jax.layers.kv_cache import KVCache
from transformer_jax.layers.positions import segment_positions
from transformer_jax.layers.stack import Stack
from transformer_jax.layers.sublayers import ModuleClass
from transformer_jax.models.embedding import Embedding
from transformer_jax.models.head import ClassifierHead, OutputHead
from transformer_jax.models.interface import OutputLayer
from transformer_jax.models.model_config import ModelConfig
from transformer_jax.weights.matmul import matmul

Tokens = Int[Array, "batch length"]
Hidden = Float[Array, "batch length width"]

# Each part's number is hashed into the dropout seeds. Do not renumber them: a resumed run would draw other masks.
EMBEDDING, STACK, TARGET_EMBEDDING, TARGET_STACK, CLASSIFIER = range(5)


class Transformer(nn.Module):
    """What the three models share. Each defines `hidden`, and calling the model gives the logits of that.

    Attributes:
        config: The model's shape.
        block: The class of every layer, which is built as `block(config)` and called as `block(x, inputs=...)`.
        deterministic: True turns dropout off and False on, unless the call says otherwise.
    """

    config: ModelConfig = ModelConfig()
    block: ModuleClass = Block
    deterministic: bool | None = None

    def setup(self) -> None:
        self.embedding = Embedding(self.config)
        self.head: Any = OutputHead(self.config)  # an encoder may have another

    def __call__(self, *inputs: Any, **named_inputs: Any) -> Float[Array, "batch length vocab"]:
        return self.logits(self.hidden(*inputs, **named_inputs))

    def hidden(self, *inputs: Any, **named_inputs: Any) -> Hidden:
        """The last layer's output."""
        raise NotImplementedError

    def logits(self, hidden: Float[Array, "... width"]) -> Float[Array, "... vocab"]:
        """Float32 logits for hidden states."""
        features, table, bias, soft_cap = self.output_layer(hidden)
        # A loaded model keeps the table transposed for decoding, with columns of padding after the last token's.
        transposed: Array | None = self.get_variable("decoding", "output_matrix")
        matrix = table.T if transposed is None else transposed
        logits = matmul(features, matrix, jnp.float32)
        if bias is not None:
            logits += jnp.pad(bias, (0, matrix.shape[1] - len(bias)))
        return soft_cap * jnp.tanh(logits / soft_cap) if soft_cap else logits

    def output_layer(self, hidden: Float[Array, "... width"]) -> OutputLayer:
        """The logits for hidden states, not yet multiplied out, for the fused loss."""
        table = self.embedding.tokens if self.head.unembedding is None else self.head.unembedding
        return OutputLayer(self.head(hidden), table, self.head.bias, self.config.logit_soft_cap)

    def step(
        self, tokens: Int[Array, "batch beams"], cache: KVCache
    ) -> tuple[Float[Array, "batch beams vocab"], KVCache]:
        """One decoding step of a model with a decoder: the logits after one more token in each beam."""
        position = cache.position[:, None]
        if self.config.positions == "learned":
            # Rows that have finished keep stepping beside the others, and must not run off the table.
            position = jnp.minimum(position, self.config.max_length - 1)
        x, cache = self.decoder.step(self._embed_for_decoder(tokens, position), cache)
        return self.logits(x), cache

    @nn.nowrap
    def _embed_for_decoder(self, tokens: Tokens, positions: Tokens, seeds: Seeds | None = None) -> Hidden:
        return self.embedding(tokens, positions, dropout_seeds=seeds)

    @nn.nowrap
    def _positions(self, tokens: Tokens, segment_ids: Tokens | None) -> Int[Array, "#batch length"]:
        if segment_ids is not None:
            return segment_positions(segment_ids)
        length = tokens.shape[1]
        if self.config.positions == "learned" and length > self.config.max_length:
            raise ValueError(f"{length} tokens are more than the model's {self.config.max_length} positions")
        return jnp.arange(length)[None]


class EncoderDecoder(Transformer):
    """The paper's model: `(source [batch, m], target [batch, n])` -> logits `[batch, n, vocab]`.

    `target` is the decoder's input: `config.start_token`, then the translation so far. Optional `source_segment_ids`
    and `target_segment_ids` mark padding (0) and pair the packed sentences. `dropout_seeds` or `deterministic=False`
    switches dropout on.
    """

    def setup(self) -> None:
        super().setup()
        self.encoder = Stack(self.config, self.config.encoder_layers, block=self.block)
        self.decoder = Stack(self.config, self.config.decoder_layers, causal=True, cross=True, block=self.block)
        if self.config.separate_positions:
            self.target_embedding = Embedding(self.config, has_token_table=False)

    def hidden(
        self,
        source: Tokens,
        target: Tokens,
        source_segment_ids: Tokens | None = None,
        target_segment_ids: Tokens | None = None,
        dropout_seeds: Seeds | None = None,
        *,
        deterministic: bool | None = None,
    ) -> Hidden:
        """The decoder's output, `[batch, n, width]`."""
        seeds = seeds_for_call(self, len(source), dropout_seeds, deterministic)
        memory = self.encode(source, source_segment_ids, seeds)
        x = self._embed_for_decoder(
            target, self._positions(target, target_segment_ids), fold_optional(seeds, TARGET_EMBEDDING)
        )
        return self.decoder(x, target_segment_ids, memory, source_segment_ids, fold_optional(seeds, TARGET_STACK))

    def encode(self, source: Tokens, segment_ids: Tokens | None = None, dropout_seeds: Seeds | None = None) -> Hidden:
        """The encoder's output, `[batch, m, width]`."""
        x = self.embedding(source, self._positions(source, segment_ids), None, fold_optional(dropout_seeds, EMBEDDING))
        return self.encoder(x, segment_ids, dropout_seeds=fold_optional(dropout_seeds, STACK))

    def start(self, source: Tokens, segment_ids: Tokens, beams: int, steps: int) -> KVCache:
        """Encodes one sentence per row, and returns a KV cache with room for `steps` calls of `step`."""
        return self.decoder.start(self.encode(source, segment_ids), segment_ids != 0, beams, steps)

    @nn.nowrap
    def _embed_for_decoder(self, tokens: Tokens, positions: Tokens, seeds: Seeds | None = None) -> Hidden:
        if not self.config.separate_positions:
            return super()._embed_for_decoder(tokens, positions, seeds)
        return self.target_embedding(tokens, positions, dropout_seeds=seeds, table=self.embedding.tokens)


class DecoderOnly(Transformer):
    """A GPT-style language model: `tokens [batch, length]` -> next-token logits `[batch, length, vocab]`.

    Optional `segment_ids` mark padding (0) and packed documents. `dropout_seeds` or `deterministic=False` switches
    dropout on.
    """

    def setup(self) -> None:
        super().setup()
        self.decoder = Stack(self.config, self.config.decoder_layers, causal=True, block=self.block)

    def hidden(
        self,
        tokens: Tokens,
        segment_ids: Tokens | None = None,
        dropout_seeds: Seeds | None = None,
        *,
        deterministic: bool | None = None,
    ) -> Hidden:
        """The decoder's output, `[batch, length, width]`."""
        seeds = seeds_for_call(self, len(tokens), dropout_seeds, deterministic)
        x = self._embed_for_decoder(tokens, self._positions(tokens, segment_ids), fold_optional(seeds, EMBEDDING))
        return self.decoder(x, segment_ids, dropout_seeds=fold_optional(seeds, STACK))

    def prefill(
        self, tokens: Tokens, lengths: Int[Array, " batch"], steps: int
    ) -> tuple[Float[Array, "batch vocab"], KVCache]:
        """Reads prompts padded at the end. Returns the next logits, and a KV cache with room for `steps` more."""
        segment_ids = (jnp.arange(tokens.shape[1]) < lengths[:, None]).astype(jnp.int32)
        x, cache = self.decoder.prefill(self._embed_for_decoder(tokens, segment_positions(segment_ids)), lengths, steps)
        return self.logits(_last_of_each_row(x, lengths)), cache

    def extend(
        self, tokens: Tokens, lengths: Int[Array, " batch"], cache: KVCache, slots: int
    ) -> tuple[Float[Array, "batch vocab"], KVCache]:
        """`prefill` for tokens that follow those in `cache`. The new cache has room for `slots` tokens in all."""
        index = jnp.arange(tokens.shape[1])
        positions = jnp.where(index < lengths[:, None], cache.position[:, None] + index, 0)
        x, cache = self.decoder.extend(self._embed_for_decoder(tokens, positions), lengths, cache, slots)
        return self.logits(_last_of_each_row(x, lengths)), cache


class EncoderOnly(Transformer):
    """A BERT-style model: `tokens [batch, length]` -> logits for each position's own token, `[batch, length, vocab]`.

    `hidden` gives the states `[batch, length, width]` instead. Optional `segment_ids` mark padding (0) and packed
    texts, and `token_types` index `config.token_types`. `dropout_seeds` or `deterministic=False` switches dropout on.

    With `head="classifier"` the logits are `[batch, length, labels]`, and a text's are those at its first token.
    With `head="none"` calling the model gives the hidden states.
    """

    def setup(self) -> None:
        self.embedding = Embedding(self.config)
        self.encoder = Stack(self.config, self.config.encoder_layers, block=self.block)
        if self.config.head == "classifier":
            self.head = ClassifierHead(self.config)
        elif self.config.head != "none":
            self.head = OutputHead(self.config)

    def logits(self, hidden: Float[Array, "... width"]) -> Float[Array, "... vocab"]:
        return hidden if self.config.head == "none" else super().logits(hidden)

    def output_layer(self, hidden: Float[Array, "... width"]) -> OutputLayer:
        if self.config.head == "none":
            raise InputError("this encoder has no head, so it gives hidden states and embeddings but no logits")
        if self.config.head == "classifier":
            return OutputLayer(self.head(hidden), self.head.classes, self.head.bias, self.config.logit_soft_cap)
        return super().output_layer(hidden)

    def hidden(
        self,
        tokens: Tokens,
        segment_ids: Tokens | None = None,
        token_types: Tokens | None = None,
        dropout_seeds: Seeds | None = None,
        *,
        deterministic: bool | None = None,
    ) -> Hidden:
        """The encoder's output, `[batch, length, width]`."""
        seeds = seeds_for_call(self, len(tokens), dropout_seeds, deterministic)
        x = self.embedding(tokens, self._positions(tokens, segment_ids), token_types, fold_optional(seeds, EMBEDDING))
        x = self.encoder(x, segment_ids, dropout_seeds=fold_optional(seeds, STACK))
        if self.config.head == "classifier":
            x = dropout(x, fold_optional(seeds, CLASSIFIER), self.config.dropout)
        return x


def _last_of_each_row(x: Hidden, lengths: Int[Array, " batch"]) -> Float[Array, "batch width"]:
    return jax.vmap(lambda row, length: row[length - 1])(x, lengths)
