"""What our models cost in memory and arithmetic.

FLOPs here are model FLOPs: they count real tokens and visible attention pairs only, and nothing that is recomputed.
"""

import sys
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Int

from transformer_jax.config.schema import Config
from transformer_jax.data.batches import Batch
from transformer_jax.layers.positions import segment_positions
from transformer_jax.models import ModelConfig, param_shapes
from transformer_jax.tasks import task_class
from transformer_jax.training.chips import find_chip

SegmentIds = Int[np.ndarray, "rows length"]

FLOPS_PER_MULTIPLY_ADD = 2
PASSES_PER_STEP = 3  # the backward pass costs twice as much as the forward one
LORA_PASSES_PER_STEP = 2  # frozen matrices get no gradient, and the factors' own work is small


def utilisation(flops_per_second: float) -> float | None:
    """The share of all devices' peak, for chips in the table."""
    chip = find_chip(jax.devices()[0].device_kind)
    if chip is None:
        return None
    return flops_per_second / (chip.teraflops * 1e12 * jax.device_count())


def peak_memory() -> int:
    """The most bytes in use so far: on the first device, or on a CPU in this process."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def parameter_count(model: ModelConfig) -> int:
    return sum(x.size for x in jax.tree.leaves(param_shapes(model)))


def step_flops(config: Config, batch: Batch) -> float:
    """The FLOPs of one training step on this batch."""
    source, target = map(np.asarray, task_class(config.model).segment_ids(batch))
    copies = 2 if config.train.rdrop else 1
    passes = LORA_PASSES_PER_STEP if config.train.lora_rank else PASSES_PER_STEP
    return passes * copies * _forward_flops(config.model, source, target)


def decoding_flops(model: ModelConfig, given: int, made: Sequence[int], beams: int) -> float:
    """The FLOPs of decoding rows of `given` tokens. `made` has the number of new tokens in each row's beams."""

    def rows_of(lengths: np.ndarray) -> SegmentIds:
        return (np.arange(lengths.max() + 1) < lengths[:, None]).astype(np.int32)

    if "encoder" not in model.stacks:
        prompt = given - 1  # the last token of a prompt gives the first new one
        tokens = rows_of(prompt + np.array(made))
        unused_logits = len(made) * prompt * model.width * model.vocab_size
        return _forward_flops(model, tokens, tokens) - FLOPS_PER_MULTIPLY_ADD * unused_logits

    source = np.ones((len(made), given), np.int32)
    target = rows_of(np.array(made))
    shared_by_beams = _forward_flops(model, source, np.zeros_like(target))
    each_beam = _forward_flops(model, source, target) - shared_by_beams
    return shared_by_beams + beams * each_beam


def _forward_flops(model: ModelConfig, source: SegmentIds, target: SegmentIds) -> float:
    """The FLOPs of one forward pass. An encoder reads `source`, and there are logits for `target`."""
    source_tokens = int(np.count_nonzero(source))
    target_tokens = int(np.count_nonzero(target))
    # Each of these counts multiply-adds.
    query_and_out = 2 * model.width * model.heads * model.head_size  # per token
    key_and_value = 2 * model.width * (model.kv_heads or model.heads) * model.head_size
    feed_forward = (3 if model.gated else 2) * model.width * model.ff_width
    if model.experts:  # the chosen ones, and the router
        feed_forward = model.experts_per_token * feed_forward + model.width * model.experts
    attention = 2 * model.heads * model.head_size  # per pair of a query and a key

    total = target_tokens * model.width * model.vocab_size
    for name, depth in model.stacks.items():
        is_decoder = name == "decoder"
        segment_ids = target if is_decoder else source
        positions = np.asarray(segment_positions(segment_ids))[segment_ids != 0]  # type: ignore[arg-type]
        total += depth * len(positions) * (query_and_out + key_and_value + feed_forward)
        for window, _ in model.layer_specs(depth):
            total += attention * _self_attention_pairs(positions, window, causal=is_decoder)
    if len(model.stacks) == 2:
        projections = query_and_out * target_tokens + key_and_value * source_tokens
        total += model.decoder_layers * (projections + attention * _cross_attention_pairs(source, target))
    return float(FLOPS_PER_MULTIPLY_ADD * total)


def _self_attention_pairs(positions: np.ndarray, window: int | None, causal: bool) -> int:
    earlier_keys = np.minimum(positions, window - 1) if window else positions
    pairs_one_way = int(earlier_keys.sum(dtype=np.int64))
    return len(positions) + (pairs_one_way if causal else 2 * pairs_one_way)


def _cross_attention_pairs(source: SegmentIds, target: SegmentIds) -> int:
    pairs = 0
    for source_row, target_row in zip(source, target, strict=True):
        source_lengths = np.bincount(source_row, minlength=target_row.max() + 1)  # by segment id
        pairs += int(source_lengths[target_row[target_row != 0]].sum())
    return pairs
