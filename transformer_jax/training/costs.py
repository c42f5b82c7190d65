"""What a step costs in memory and arithmetic."""

import sys
from collections.abc import Sequence

import jax
import numpy as np

from transformer_jax.config.schema import Config
from transformer_jax.data.dataset import Batch
from transformer_jax.layers.positions import segment_positions
from transformer_jax.models import ModelConfig, param_shapes
from transformer_jax.training.chips import find_chip


def utilisation(flops_per_second: float) -> float | None:
    """The share of all devices' peak, for chips in the table."""
    chip = find_chip(jax.devices()[0].device_kind)
    return chip and flops_per_second / (chip.teraflops * 1e12 * jax.device_count())


def peak_memory() -> int:
    """In bytes: of the first device, or on a CPU of this process."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def parameter_count(model: ModelConfig) -> int:
    return sum(x.size for x in jax.tree.leaves(param_shapes(model)))


def step_flops(config: Config, batch: Batch) -> float:
    """Model FLOPs, forward and backward: real tokens and visible attention pairs only, and nothing recomputed."""
    ids = [np.asarray(x) for name, x in sorted(batch.inputs.items()) if name.endswith("segment_ids")]
    return 3 * _forward_flops(config.model, ids[0], ids[-1]) * (2 if config.train.rdrop else 1)


def decoding_flops(c: ModelConfig, given: int, made: Sequence[int], beams: int) -> float:
    """Model FLOPs for rows of `given` tokens, each of which gets its number in `made` of new ones in every beam."""
    prompt = given - 1 if c.kind == "decoder" else 0  # the last token of a prompt gives the first new one
    source = np.ones((len(made), given), np.int32)
    target = (np.arange(prompt + max(made) + 1) < prompt + np.array(made)[:, None]).astype(np.int32)
    if c.kind == "decoder":
        return _forward_flops(c, target, target) - 2.0 * len(made) * prompt * c.width * c.vocab_size
    shared = _forward_flops(c, source, 0 * target)
    return shared + beams * (_forward_flops(c, source, target) - shared)


def _forward_flops(c: ModelConfig, source: np.ndarray, target: np.ndarray) -> float:
    """For rows with these segment ids."""
    queries, keys = (c.width * heads * c.head_size for heads in (c.heads, c.kv_heads or c.heads))
    per_layer, per_pair = 2 * (queries + keys) + (2 + c.gated) * c.width * c.ff_width, 2 * c.heads * c.head_size

    def stack(ids: np.ndarray, depth: int, causal: bool) -> float:
        earlier = np.asarray(segment_positions(ids))[ids != 0].astype(np.int64)  # type: ignore[arg-type]
        pairs = sum((np.minimum(earlier, (w or np.inf) - 1) * (2 - causal) + 1).sum() for w in c.layer_windows(depth))
        return depth * per_layer * len(earlier) + per_pair * pairs

    products = np.count_nonzero(target) * c.width * c.vocab_size * 1.0
    if c.kind != "decoder":
        products += stack(source, c.encoder_layers, causal=False)
    if c.kind != "encoder":
        products += stack(target, c.decoder_layers, causal=True)
    if c.kind == "encoder-decoder":
        pairs = sum(
            int(np.bincount(s, minlength=t.max() + 1)[t[t != 0]].sum()) for s, t in zip(source, target, strict=True)
        )
        projections = 2 * (queries * int(np.count_nonzero(target)) + keys * int(np.count_nonzero(source)))
        products += c.decoder_layers * (projections + per_pair * pairs)
    return float(2 * products)
