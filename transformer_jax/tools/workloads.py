"""The workloads that speed is measured on. NumPy only, so that any framework can take them."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class AttentionCase:
    """Self-attention over `[batch, length, heads, head_dim]`."""

    batch: int
    length: int
    heads: int
    head_dim: int
    causal: bool
    mean_segment: int | None = None  # None: one sequence per row
    window: int | None = None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.length, self.heads, self.head_dim

    def segments(self) -> np.ndarray | None:
        return segment_ids(self.batch, self.length, self.mean_segment) if self.mean_segment else None

    def scaled_down(self) -> "AttentionCase":
        """A case of the same kind that a CPU gets through in a moment."""
        shrink = max(self.length // 2048, 1)
        return dataclasses.replace(
            self,
            batch=max(self.batch // 32, 1),
            length=self.length // shrink,
            heads=max(self.heads // 4, 1),
            mean_segment=self.mean_segment and max(self.mean_segment // shrink, 1),
        )


ATTENTION = {
    "sentences": AttentionCase(256, 256, 8, 64, causal=False, mean_segment=30),
    "sentences-causal": AttentionCase(256, 256, 8, 64, causal=True, mean_segment=30),
    "documents": AttentionCase(4, 8192, 16, 128, causal=True, mean_segment=700),
    "gpt2": AttentionCase(32, 1024, 12, 64, causal=True),
    "long-causal": AttentionCase(2, 8192, 16, 128, causal=True),
    "long-full": AttentionCase(4, 4096, 16, 128, causal=False),
}


def segment_ids(batch: int, length: int, mean: int, seed: int = 0) -> np.ndarray:
    """Rows filled with log-normal segments numbered from 1. The last one is cut at the row's end."""
    rng = np.random.default_rng(seed)
    sigma = 0.55 if mean < 100 else 1.0
    sizes = rng.lognormal(np.log(mean) - sigma**2 / 2, sigma, (batch, length)).astype(int) + 1
    ends = sizes.cumsum(axis=1)
    return np.stack([np.searchsorted(row, np.arange(length), side="right") + 1 for row in ends]).astype(np.int32)


def positions(segments: np.ndarray) -> np.ndarray:
    """Each token's index within its segment."""
    index = np.arange(segments.shape[1])
    first = np.diff(segments, axis=1, prepend=-1) != 0
    return (index - np.maximum.accumulate(np.where(first, index, 0), axis=1)).astype(np.int32)


def segment_lengths(segments: np.ndarray) -> list[np.ndarray]:
    return [np.bincount(row)[1:] for row in segments]


def attention_flops(case: AttentionCase) -> float:
    """Useful forward FLOPs: visible query-key pairs only. Forward plus backward is 3.5 times this."""
    segments = case.segments()
    earlier = positions(np.ones((case.batch, case.length), int) if segments is None else segments)
    seen = np.minimum(earlier, (case.window or case.length) - 1).sum(dtype=np.int64)
    pairs = case.batch * case.length + seen * (1 if case.causal else 2)
    return 4.0 * case.heads * case.head_dim * float(pairs)
