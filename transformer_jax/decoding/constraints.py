"""Logits processors: what a user or a model's settings change in the choice of each token, as in transformers."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

NO_TOKEN = -1


def right_aligned(tokens: Int[Array, "batch length"], lengths: Int[Array, " batch"]) -> Int[Array, "batch length"]:
    """Each row's first `lengths` tokens, after as many `NO_TOKEN` as fill it."""
    return _before(tokens, lengths, tokens.shape[1])


def forced_token(forced: Int[Array, "batch steps"], lengths: Int[Array, " batch"]) -> Int[Array, " batch"]:
    """The token that each row must take after `lengths` others, or `NO_TOKEN` where it may choose."""
    return jnp.where(jnp.arange(forced.shape[1]) == lengths[:, None], forced, NO_TOKEN).max(1)


@dataclasses.dataclass(frozen=True)
class Constraints:
    """The settings are static, so one that is at its default adds nothing to the program."""

    repetition_penalty: float = 1.0  # divides a positive logit and multiplies a negative one (Keskar et al., 2019)
    no_repeat_ngram_size: int = 0
    min_length: int = 0  # with the prompt
    min_new_tokens: int | None = None  # overrules `min_length`
    forced_bos_token_id: int | None = None  # follows a prompt of one token
    begin_suppress_tokens: tuple[int, ...] = ()  # never the first new token
    bad_words: tuple[tuple[int, ...], ...] = ()  # of several tokens each

    def apply(
        self,
        logits: Float[Array, "batch vocab"],
        prompt: Int[Array, "batch length"],
        tokens: Int[Array, "batch steps"],
        lengths: Int[Array, " batch"],
        end_ids: Sequence[int],
    ) -> Float[Array, "batch vocab"]:
        """The logits for what follows a right-aligned `prompt` and the first `lengths` of the new `tokens`."""
        vocab = logits.shape[1]
        ids = np.arange(vocab)
        is_end = np.isin(ids, end_ids)
        end = prompt.shape[1] + lengths
        text = jnp.concatenate([prompt, tokens], axis=1)
        text = jnp.where(jnp.arange(text.shape[1]) < end[:, None], text, NO_TOKEN)
        text_length = (text != NO_TOKEN).sum(1, keepdims=True)
        prompt_length = text_length - lengths[:, None]

        if self.repetition_penalty != 1:
            penalised = jnp.where(logits < 0, logits * self.repetition_penalty, logits / self.repetition_penalty)
            logits = jnp.where(_occurs(text, vocab), penalised, logits)
        if 0 < self.no_repeat_ngram_size <= text.shape[1]:
            starts = np.arange(text.shape[1] - self.no_repeat_ngram_size + 1)
            ngrams = text[:, starts[:, None] + np.arange(self.no_repeat_ngram_size)]
            logits = jnp.where(_completes(ngrams, text, end, vocab), -jnp.inf, logits)
        for size in sorted({len(word) for word in self.bad_words}):
            words = np.array([[word for word in self.bad_words if len(word) == size]])
            logits = jnp.where(_completes(words, text, end, vocab), -jnp.inf, logits)
        if self.min_length or self.min_new_tokens:
            shortest = self.min_length if self.min_new_tokens is None else prompt_length + self.min_new_tokens
            logits = jnp.where((text_length < shortest) & is_end, -jnp.inf, logits)
        if self.forced_bos_token_id is not None:
            logits = jnp.where(text_length == 1, np.where(ids == self.forced_bos_token_id, 0, -np.inf), logits)
            prompt_length = jnp.maximum(prompt_length, 2)  # the forced token counts as part of it
        if self.begin_suppress_tokens:
            begins = text_length == prompt_length
            logits = jnp.where(begins & np.isin(ids, self.begin_suppress_tokens), -jnp.inf, logits)
        nothing_left = (logits == -jnp.inf).all(1, keepdims=True)
        return jnp.where(nothing_left & is_end, 0, logits)


def _before(tokens: Int[Array, "batch length"], end: Int[Array, " batch"], n: int) -> Int[Array, "batch n"]:
    """The n tokens before each row's `end`."""
    places = end[:, None] + jnp.arange(-n, 0)
    return jnp.where(places >= 0, jnp.take_along_axis(tokens, jnp.maximum(places, 0), axis=1), NO_TOKEN)


def _occurs(tokens: Int[Array, "batch n"], vocab: int) -> Bool[Array, "batch vocab"]:
    rows = jnp.arange(len(tokens))[:, None]
    places = jnp.where(tokens == NO_TOKEN, vocab, tokens)
    return jnp.zeros((len(tokens), vocab), bool).at[rows, places].set(True, mode="drop")


def _completes(
    ngrams: Int[Array | np.ndarray, "#batch ngrams n"],
    text: Int[Array, "batch length"],
    end: Int[Array, " batch"],
    vocab: int,
) -> Bool[Array, "batch vocab"]:
    """The tokens that would make the text end in one of the n-grams."""
    is_begun = (_before(text, end, ngrams.shape[2] - 1)[:, None] == ngrams[..., :-1]).all(2)
    return _occurs(jnp.where(is_begun, ngrams[..., -1], NO_TOKEN), vocab)
