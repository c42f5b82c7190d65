"""The workloads that speed is measured on. NumPy only, so that any framework can take them."""

import dataclasses

import numpy as np

# The backward pass has five matmuls of the forward pass's size, which itself has two.
FORWARD_AND_BACKWARD = 3.5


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
        """Returns a case with the same mask that a CPU gets through in a moment."""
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
    """Returns rows of segments of log-normal length, numbered from 1. The last one is cut at the row's end."""
    rng = np.random.default_rng(seed)
    sigma = 0.55 if mean < 100 else 1.0  # sentences vary less than documents
    sizes = rng.lognormal(np.log(mean) - sigma**2 / 2, sigma, (batch, length)).astype(int) + 1
    ends = sizes.cumsum(axis=1)
    return np.stack([np.searchsorted(row, np.arange(length), side="right") + 1 for row in ends]).astype(np.int32)


def positions(segments: np.ndarray) -> np.ndarray:
    """Returns each token's index within its segment."""
    index = np.arange(segments.shape[1])
    starts_a_segment = np.diff(segments, axis=1, prepend=-1) != 0
    segment_start = np.maximum.accumulate(np.where(starts_a_segment, index, 0), axis=1)
    return (index - segment_start).astype(np.int32)


def segment_lengths(segments: np.ndarray) -> list[np.ndarray]:
    return [np.bincount(row)[1:] for row in segments]


def attention_flops(case: AttentionCase) -> float:
    """Returns the FLOPs of the forward pass, counting only the query-key pairs that the mask leaves visible."""
    segments = case.segments()
    if segments is None:
        segments = np.ones((case.batch, case.length), int)
    reach = (case.window or case.length) - 1
    earlier_keys = np.minimum(positions(segments), reach).sum(dtype=np.int64)
    later_keys = 0 if case.causal else earlier_keys
    pairs = earlier_keys + segments.size + later_keys  # each query also sees itself
    return 4.0 * case.heads * case.head_dim * float(pairs)  # two matmuls, each a multiply and an add


def teraflops(case: AttentionCase, ms: float) -> float:
    """Returns the useful TFLOP/s of a forward and backward pass that took `ms` milliseconds."""
    return FORWARD_AND_BACKWARD * attention_flops(case) / ms / 1e9
