import itertools

import jax
import jax.numpy as jnp
import numpy as np

from transformer_jax.kernels.dropout import dropout, dropout_seeds, fold

ONES = jnp.ones((4, 32, 32))


def test_masks_are_independent_across_rows_and_folds_and_repeat_with_the_seed():
    seeds = fold(jnp.uint32(0), jnp.arange(4))
    variants = [seeds, fold(seeds, 0), fold(seeds, 1), fold(fold(seeds, 0), 1), fold(fold(seeds, 1), 0)]
    masks = np.concatenate([dropout(ONES, s, 0.5) for s in variants]).reshape(20, -1)
    for a, b in itertools.combinations(masks, 2):
        assert 0.43 < (a == b).mean() < 0.57
    np.testing.assert_array_equal(dropout(ONES, seeds, 0.5).reshape(4, -1), masks[:4])


def test_the_rate_and_the_mean_are_kept_and_neighbours_are_unrelated():
    out = np.asarray(dropout(jnp.ones((2, 512, 512)), dropout_seeds(jax.random.key(0), 2), 0.1))
    assert abs((out == 0).mean() - 0.1) < 2e-3 and abs(out.mean() - 1) < 2e-3
    for axis in 1, 2:
        assert abs(np.corrcoef(out.ravel(), np.roll(out, 1, axis).ravel())[0, 1]) < 6e-3
