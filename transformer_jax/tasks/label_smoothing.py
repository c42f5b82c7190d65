"""Label smoothing (section 5.4 of the paper): the cross-entropy with a target that is less sure than the label.

    target = (1 - smoothing) * one_hot(label) + smoothing / vocab

This is the plain form, for logits that exist. `kernels.loss` gives the same numbers without ever holding them all.
"""

import jax
from jaxtyping import Array, Float, Int


def smoothed_cross_entropy(
    logits: Float[Array, "... vocab"], labels: Int[Array, "..."], smoothing: float
) -> Float[Array, "..."]:
    """Each token's loss, in nats. With no smoothing, it is minus the log-probability of the label."""
    vocab = logits.shape[-1]
    target = (1 - smoothing) * jax.nn.one_hot(labels, vocab) + smoothing / vocab
    return -(target * jax.nn.log_softmax(logits)).sum(-1, where=target > 0)  # a logit of -inf may have a target of 0
