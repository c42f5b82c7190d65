"""Dividing a corpus into groups, each small enough to be packed and shuffled in memory.

A corpus is often sorted by source, so a group is an even sample of all of it. The examples are cut into stripes, each
stripe has one run of consecutive examples for each group, and the groups take turns in a new order in every stripe:

    stripe    |    0    |    1    |    2    | ...
    group     | A  B  C | C  A  B | B  C  A | ...

Only the examples' numbers count, so it makes no difference where one shard ends and the next begins.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from transformer_jax.data.store import Summary

GROUP_TOKENS = 2**26
GROUP_EXAMPLES = 2**21
STRIPES = 1024  # the places in the corpus from which a group is read

Spans = Int[np.ndarray, "spans 2"]  # the start and stop of ranges of examples


class Groups(NamedTuple):
    """A division of so many examples into `size` groups."""

    examples: int
    size: int

    @classmethod
    def of(cls, summary: Summary, most_tokens: int | None = None) -> "Groups":
        """The fewest groups that stay within the limits on average."""
        needed = max(-(-summary.tokens // (most_tokens or GROUP_TOKENS)), -(-summary.examples // GROUP_EXAMPLES))
        return cls(summary.examples, min(needed, summary.examples))

    def spans(self, group: int) -> Spans:
        """The examples of a group, in the corpus's order."""
        if self.size == 1:
            return np.array([[0, self.examples]])
        stripes = min(STRIPES, self.examples // self.size)
        rotations = np.random.default_rng(0).integers(self.size, size=stripes)
        runs = np.arange(stripes) * self.size + (group + rotations) % self.size
        return np.stack([runs, runs + 1], axis=1) * self.examples // (stripes * self.size)
