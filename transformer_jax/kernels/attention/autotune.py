"""Picks the kernel for a call of attention: by timing where a tuner is in force, or else the best guess."""

import numpy as np

from transformer_jax.kernels.attention import registry
from transformer_jax.kernels.attention.call import Call, Kernel
from transformer_jax.kernels.attention.verify import SegmentIds, attention_problem
from transformer_jax.kernels.tuning import Rows, active_tuner


def choose(implementation: str, call: Call) -> Kernel:
    """The kernel to use. `implementation` is "auto" or the one that the user named."""
    tuner = active_tuner()
    if tuner and call.pattern.segments != "none":
        call = call._replace(most_segments=tuner.rows.most_segments if tuner.rows else 1)
    kernels = registry.candidates(implementation, call)
    if tuner is None or call.mask or kernels == [registry.XLA]:
        return kernels[0]
    problem = attention_problem(call, kernels, _segment_ids(call, tuner.rows), tuner.gradients)
    return {str(kernel): kernel for kernel in kernels}[tuner.choose(problem, implementation)]


def _segment_ids(call: Call, rows: Rows | None) -> SegmentIds | None:
    """From the job's own rows. A device that has a part of each row's queries is given the last, which see most."""
    if call.pattern.segments == "none":
        return None
    if rows is None:  # texts of half the width up to all of it, as in a bucket of lengths
        padded = (np.arange(call.keys) < np.linspace(call.keys, call.keys / 2, call.batch)[:, None]).astype(np.int32)
        rows = Rows(padded, padded, most_segments=1)
    kv_ids = rows.targets if call.pattern.causal else rows.sources
    q_ids = rows.targets if call.pattern.segments == "cross" else kv_ids
    return _fitted(q_ids, call.batch, call.queries), _fitted(kv_ids, call.batch, call.keys)


def _fitted(ids: np.ndarray, batch: int, length: int) -> np.ndarray:
    ids = ids[np.arange(batch) % len(ids), -length:]
    return np.pad(ids, ((0, 0), (0, length - ids.shape[1])))
