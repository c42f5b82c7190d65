"""The block sizes that the kernels can be built with."""

from typing import NamedTuple


class Variant(NamedTuple):
    """The size of the pipeline that streams blocks into shared memory.

    Larger blocks spend less on each block's fixed costs, and more stages hide more of the memory's latency. Both
    take shared memory, so that fewer programs fit on a multiprocessor.
    """

    block: int = 64  # columns in a block
    stages: int = 2  # blocks that are in shared memory, or on their way there, at one time

    def __str__(self) -> str:
        return f"{self.stages} blocks of {self.block}"
