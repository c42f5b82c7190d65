"""The block sizes that the kernels can be built with."""

from typing import NamedTuple


class Variant(NamedTuple):
    """How a program streams the columns that its rows see.

    Wider blocks spend less on each block's fixed costs, and a deeper ring hides more of the memory's latency. Both
    take shared memory, so that fewer programs fit on a multiprocessor.
    """

    columns: int = 64  # of a block
    slots: int = 2  # blocks that are in shared memory, or on their way there, at one time

    def __str__(self) -> str:
        return f"{self.slots} blocks of {self.columns}"
