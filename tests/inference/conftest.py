import collections
import dataclasses

import pytest

from transformer_jax.engine.batch import DeviceBatch


@dataclasses.dataclass
class Work:
    """What one batch was given to do."""

    requests: int = 0
    shapes: set = dataclasses.field(default_factory=set)


@pytest.fixture
def device_work(monkeypatch):
    """The `Work` of each batch that any engine opens, in order."""
    work = collections.defaultdict(Work)
    start = DeviceBatch.start

    def recording_start(batch, rows, requests, *arguments, **options):
        work[batch].requests += len(requests)
        work[batch].shapes.add(batch.shape)
        start(batch, rows, requests, *arguments, **options)

    monkeypatch.setattr(DeviceBatch, "start", recording_start)
    return work
