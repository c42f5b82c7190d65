"""Vectors for tokens from the company that they keep in a parallel corpus.

A token is described by the common tokens that share its pairs, that precede it and that follow it. A word and its
translation are in the same pairs, so they are described alike. The counts become positive pointwise mutual information,
whose leading singular vectors are the result (Levy, Goldberg and Dagan, 2015):

    PPMI(token, context) = max(0, log(p(token, context) / (p(token) p(context))))
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

MOST_TOKENS = 16_384  # rarer ones get no vector
MOST_CONTEXTS = 1024
CONTEXT_SMOOTHING = 0.75  # an exponent on a context's count, without which the rarest would score highest
NEIGHBOUR_WEIGHT = 0.7  # of the tokens on either side, where those of the pair have 1
PAIRS_AT_ONCE = 1024
POWER_ITERATIONS = 3

Ids = Int[np.ndarray, " length"]
Matrix = Float[np.ndarray, "rows columns"]


class TokenVectors(NamedTuple):
    """Some tokens, and a vector of length 1 for each."""

    ids: Int[np.ndarray, " tokens"]
    vectors: Float[np.ndarray, "tokens width"]


def token_vectors(pairs: Sequence[tuple[Ids, Ids]], width: int) -> TokenVectors:
    """The vectors of the commonest tokens in these pairs of a source and a target."""
    counts = np.bincount(np.concatenate([text for pair in pairs for text in pair]))
    by_count = np.argsort(-counts, kind="stable")
    ids = by_count[: min(np.count_nonzero(counts), MOST_TOKENS)]
    # By rank, the contexts are the first tokens, and a slice picks them.
    rank_of = np.minimum(np.argsort(by_count), len(ids))  # all other tokens share the last rank
    ranked = [(rank_of[source], rank_of[target]) for source, target in pairs]

    shape = len(ids), min(len(ids), MOST_CONTEXTS)
    texts = [text for pair in ranked for text in pair]
    left = np.concatenate([text[:-1] for text in texts])
    right = np.concatenate([text[1:] for text in texts])
    descriptions = [
        _ppmi(_shared_pairs(ranked, shape)),
        NEIGHBOUR_WEIGHT * _ppmi(_tally(left, right, shape)),
        NEIGHBOUR_WEIGHT * _ppmi(_tally(right, left, shape)),
    ]
    return TokenVectors(ids, _unit_rows(_principal_components(np.hstack(descriptions), width)))


def _shared_pairs(pairs: Sequence[tuple[Ids, Ids]], shape: tuple[int, int]) -> Matrix:
    """In how many pairs each token meets each context."""
    tokens, contexts = shape
    counts = np.zeros(shape, np.float32)
    for start in range(0, len(pairs), PAIRS_AT_ONCE):
        holds = np.zeros((PAIRS_AT_ONCE, tokens + 1), np.float32)
        for row, (source, target) in zip(holds, pairs[start : start + PAIRS_AT_ONCE], strict=False):
            row[source] = 1
            row[target] = 1
        counts += holds[:, :tokens].T @ holds[:, :contexts]
    return counts


def _tally(tokens: Ids, contexts: Ids, shape: tuple[int, int]) -> Matrix:
    """How often each token stands at the same index as each context."""
    is_counted = (tokens < shape[0]) & (contexts < shape[1])
    counts = np.zeros(shape, np.float32)
    np.add.at(counts, (tokens[is_counted], contexts[is_counted]), 1)
    return counts


def _ppmi(counts: Matrix) -> Matrix:
    """The equation above, in rows of length 1. A count of one or two may be chance, so it weighs less."""
    of_context = counts.sum(axis=0) ** CONTEXT_SMOOTHING
    by_chance = counts.sum(axis=1, keepdims=True) * of_context / max(of_context.sum(), 1)
    ratio = np.divide(counts, by_chance, out=np.zeros_like(counts), where=counts > 0)
    return _unit_rows(np.log(np.maximum(ratio, 1)) * counts / (counts + 1))


def _principal_components(x: Matrix, count: int) -> Matrix:
    """An orthonormal basis of the leading ones, by subspace iteration. Zeros make up for too few rows."""
    x = x - x.mean(axis=0)
    basis = np.random.default_rng(0).standard_normal((len(x), count), np.float32)
    for _ in range(POWER_ITERATIONS):
        basis, _ = np.linalg.qr(x @ (x.T @ basis))
    return np.pad(basis, ((0, 0), (0, count - basis.shape[1])))


def _unit_rows(x: Matrix) -> Matrix:
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)
