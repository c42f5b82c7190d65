"""Picks the kernel for a call of attention: the fastest if a tuner is in force, or else the best guess."""

import numpy as np

from transformer_jax.kernels.attention import registry
from transformer_jax.kernels.attention.call import Call, Kernel
from transformer_jax.kernels.attention.verify import SegmentIds, attention_problem
from transformer_jax.kernels.tuning import Rows, active_tuner


def choose_kernel(implementation: str, call: Call) -> Kernel:
    """The kernel to use. `implementation` is "auto" or the one that the user named."""
    tuner = active_tuner()
    if tuner and call.pattern.segments != "none":
        call = call._replace(most_segments=tuner.rows.most_segments if tuner.rows else 1)
    kernels = registry.candidates(implementation, call)
    if tuner is None or call.mask or kernels == [registry.XLA]:
        return kernels[0]
    problem = attention_problem(call, kernels, _segment_ids(call, tuner.rows), tuner.gradients)
    by_name = {str(kernel): kernel for kernel in kernels}
    return by_name[tuner.choose(problem, implementation)]


def _segment_ids(call: Call, rows: Rows | None) -> SegmentIds | None:
    """The segment ids to time the kernels on, taken from the job's rows if there are any."""
    if call.pattern.segments == "none":
        return None
    if rows is None:  # one text a row, which fills between half of it and all of it, as in a bucket of lengths
        lengths = np.linspace(call.keys, call.keys / 2, call.batch)
        padded = (np.arange(call.keys) < lengths[:, None]).astype(np.int32)
        rows = Rows(padded, padded, most_segments=1)
    kv_ids = rows.targets if call.pattern.causal else rows.sources
    q_ids = rows.targets if call.pattern.segments == "cross" else kv_ids
    return _resized(q_ids, call.batch, call.queries), _resized(kv_ids, call.batch, call.keys)


def _resized(ids: np.ndarray, batch: int, length: int) -> np.ndarray:
    """The ids as `[batch, length]`. A device with a part of each row gets its last queries, which see most keys."""
    ids = ids[np.arange(batch) % len(ids), -length:]
    return np.pad(ids, ((0, 0), (0, length - ids.shape[1])))
