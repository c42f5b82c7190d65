"""The engine for requests that are not known ahead, as a server's are. It has a few shapes, all compiled at the start.

shapes.py     those shapes
reading.py    a request's prompt or source, read into a row of its own
batch.py      a batch that rows enter and leave whole
scheduler.py  `FixedEngine`: which shape is in use, and which request is in which row
"""

from transformer_jax.engine.fixed.reading import MOST_TOP_TOKENS
from transformer_jax.engine.fixed.scheduler import FixedEngine

__all__ = ["MOST_TOP_TOKENS", "FixedEngine"]
