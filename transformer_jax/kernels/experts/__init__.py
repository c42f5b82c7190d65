"""The experts of a mixture: each token goes through the feed-forward networks that were chosen for it, and no others.

    y[t] = sum over j of gates[t, j] * FFN[choices[t, j]](x[t])

The pairs of a token and an expert are sorted by expert, so that each expert's tokens lie together. None is dropped,
however many choose the same expert.
"""

from transformer_jax.kernels.experts.api import mix_experts
from transformer_jax.kernels.experts.network import ExpertWeights, Projection

__all__ = ["ExpertWeights", "Projection", "mix_experts"]
