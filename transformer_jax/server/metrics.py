"""What Prometheus reads at /metrics."""

from typing import Any

import jax
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"  # also when the program is in the cache on disk
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)


class Metrics:
    """One server's metrics. It counts compilations from when it is made."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "transformer_jax", "registry": self.registry}
        self.requests = Counter("requests", "Requests that have ended.", ["route", "status"], **ours)
        self.seconds = Histogram("request_seconds", "From a request to its end.", ["route"], buckets=SECONDS, **ours)
        self.first_output_seconds = Histogram(
            "first_output_seconds", "From queueing a request to its first token or result.", buckets=SECONDS, **ours
        )
        self.input_tokens = Counter("input_tokens", "Tokens of the texts that were given a row.", **ours)
        self.output_tokens = Counter("output_tokens", "Tokens that were generated.", **ours)
        self.running = Gauge("running_texts", "Texts that have a row.", **ours)
        self.waiting = Gauge("waiting_texts", "Texts in the queue.", **ours)
        self._compilations = Counter("compilations", "Programs compiled since the server became ready.", **ours)
        jax.monitoring.register_event_duration_secs_listener(self._count_compilation)

    def _count_compilation(self, event: str, duration_secs: float, **_: Any) -> None:
        if event == COMPILATION_EVENT:
            self._compilations.inc()
