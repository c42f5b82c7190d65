"""Several modules, run as one. The ensemble's probability of a token is the mean of its members':

p(token) = (p_1(token) + ... + p_n(token)) / n
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from transformer_jax.engine.runners import Lengths, Runner, Tokens


def mean_log_probs(logits: Sequence[Float[Array, "... _"]], vocab_sizes: Sequence[int]) -> Float[Array, "... vocab"]:
    """The logarithm of the members' mean probability, for the tokens that all have. Logits past a size are padding."""
    log_probs = [
        jax.nn.log_softmax(member[..., :size].astype(jnp.float32))
        for member, size in zip(logits, vocab_sizes, strict=True)
    ]
    shared = min(member.shape[-1] for member in log_probs)
    stacked = jnp.stack([member[..., :shared] for member in log_probs])
    return jax.nn.logsumexp(stacked, axis=0) - math.log(len(logits))


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnsembleRunner(Runner):
    """Runs each member by its own runner. The variables and the cache are tuples, with a part for each member."""

    members: tuple[Runner, ...]
    vocab_sizes: tuple[int, ...]

    @property
    def can_shrink(self) -> bool:
        return all(member.can_shrink for member in self.members)

    @property
    def keeps_all_logits(self) -> bool:
        return any(member.keeps_all_logits for member in self.members)

    def prefill(self, variables: PyTree, tokens: Tokens, lengths: Lengths, beams: int, steps: int) -> Any:
        return self._joined(
            [member.prefill(own, tokens, lengths, beams, steps) for member, own in self._with(variables)]
        )

    def encode(self, variables: PyTree, source: Tokens, segment_ids: Tokens, beams: int, steps: int) -> PyTree:
        return tuple(member.encode(own, source, segment_ids, beams, steps) for member, own in self._with(variables))

    def step(self, variables: PyTree, tokens: Array, cache: PyTree) -> Any:
        return self._joined([member.step(own, tokens, part) for member, own, part in self._with(variables, cache)])

    def follow(self, cache: PyTree, parents: Array) -> PyTree:
        return tuple(member.follow(part, parents) for member, part in self._with(cache))

    def replace_rows(self, cache: PyTree, rows: Array, new: PyTree) -> PyTree:
        return tuple(member.replace_rows(part, rows, new_part) for member, part, new_part in self._with(cache, new))

    def shrink(self, cache: PyTree, steps: int, input_length: int) -> PyTree:
        return tuple(member.shrink(part, steps, input_length) for member, part in self._with(cache))

    def _with(self, *tuples: PyTree) -> Any:
        """Each member, with its part of each tuple."""
        return zip(self.members, *tuples, strict=True)

    def _joined(self, results: Sequence[tuple[Array, PyTree]]) -> tuple[Array, PyTree]:
        logits, caches = zip(*results, strict=True)
        return mean_log_probs(logits, self.vocab_sizes), caches
