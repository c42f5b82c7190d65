"""The one way that the tuner and the benchmarks take a time."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

MOST_CALLS_PER_SAMPLE = 100


def median_ms(
    call: Callable[[], Any],
    *,
    wait: Callable[[Any], Any] = jax.block_until_ready,
    repeats: int = 5,
    sample_seconds: float = 0.05,
) -> float:
    """Returns the milliseconds per `call()`: the median of `repeats` samples, after a first call that may compile.

    A sample queues calls for about `sample_seconds` and then waits for the last result, so that the host's delay in
    starting and in noticing the end does not count against a short kernel.
    """

    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    sample(1)
    seconds_per_call = sample(1)
    calls = min(max(round(sample_seconds / seconds_per_call), 1), MOST_CALLS_PER_SAMPLE)
    return 1e3 * statistics.median(sample(calls) for _ in range(repeats))
