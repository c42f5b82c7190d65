import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import assert_trees_close
from transformer_jax.kernels.loss import cross_entropy
from transformer_jax.kernels.token_chunks import TokenChunks
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.tasks.loss import plain_loss


def of_logits(logits, label=0, smoothing=0.0):
    table = logits[:, None]
    return cross_entropy(
        jnp.ones((1, 1, 1, 1), logits.dtype), table, None, jnp.array([[label]]), jnp.ones((1, 1)), smoothing
    )


def test_the_loss_is_float32():
    assert float(of_logits(jnp.zeros(32_000, jnp.bfloat16)).objective) == pytest.approx(10.37349, abs=1e-5)


def test_smoothing_spreads_over_every_token_and_perplexity_has_none():
    losses = of_logits(jnp.log(jnp.array([0.7, 0.1, 0.1, 0.1])), smoothing=0.1)
    assert (losses.objective, losses.log_loss) == pytest.approx((0.50262, 0.35667), abs=1e-5)


@pytest.mark.parametrize(
    ("passes", "vocab", "rdrop", "shares"),  # the shares of the objective, the log loss and the log-probabilities
    [(1, 24, 0, (0, 3, 0)), (1, 131, 0, (2, 0, 0)), (1, 24, 0, (0, 0, 1)), (2, 37, 3.0, (2, -0.5, 0.7))],
)
def test_losses_and_gradients_equal_plain_autodiff(passes, vocab, rdrop, shares):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in [(3, passes, 7, 5), (vocab, 5), (vocab,)]]
    labels = rng.integers(0, vocab, (3, 7))
    weights = rng.random((3, 7), np.float32).round()

    def plain(features, table, bias, weights):
        return plain_loss(features @ table.T + bias, labels, weights, 0.1, rdrop)

    def fused(features, table, bias, weights):
        return cross_entropy(features, table, bias, labels, weights, 0.1, rdrop)

    def value_and_gradients(loss):
        def mixed(arrays):
            objective, log_loss, log_probs = losses = loss(*arrays)
            preference = jax.nn.log_sigmoid(log_probs[0] - log_probs[1]).sum()  # as in DPO, and on unweighted tokens
            terms = zip(shares, (objective, log_loss, preference), strict=True)
            return sum(share * term for share, term in terms if share), losses

        return jax.jit(jax.value_and_grad(mixed, has_aux=True))([*arrays, weights])

    assert_trees_close(value_and_gradients(fused), value_and_gradients(plain), rtol=1e-4, atol=1e-4)


def test_reporting_the_log_probabilities_costs_no_second_sweep():
    def losses(features):
        found = cross_entropy(features, jnp.ones((8, 4)), None, jnp.zeros((2, 3), int), jnp.ones((2, 3)), 0.1)
        return found.objective, found

    program = jax.make_jaxpr(jax.grad(jax.jit(losses), has_aux=True))(jnp.ones((2, 1, 3, 4)))
    assert str(program).count("scan[") == 1


def test_all_the_logits_never_exist():
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(32, 1, 256, 16), (8192, 16)]]
    labels, weights = np.zeros((32, 256), int), np.ones((32, 256), np.float32)
    gradient = jax.jit(jax.grad(lambda x, table: cross_entropy(x, table, None, labels, weights).objective, (0, 1)))
    assert gradient.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 32 * 256 * 8192 * 4 / 4


def sparse_case(passes, scored_share):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in [(4, passes, 10, 5), (38, 5), (38,)]]
    weights = rng.random((4, 10), np.float32) * (rng.random((4, 10)) < scored_share)
    weights[0] = 0
    return arrays, rng.integers(0, 38, (4, 10)), weights


@pytest.mark.parametrize(
    ("passes", "axes"),
    [
        (1, None),
        pytest.param(2, {"data": 2, "tensor": 2}, marks=pytest.mark.slow),
        pytest.param(1, {"fsdp": 2, "context": 2}, marks=pytest.mark.slow),
    ],
)
def test_skipping_unscored_tokens_changes_no_loss_or_gradient(passes, axes):
    def plain(features, table, bias, labels, weights):
        loss = plain_loss(features @ table.T + bias, labels, weights, 0.1, 2.0)
        return loss._replace(log_probs=loss.log_probs * (weights != 0))

    def skipping(features, table, bias, labels, weights):
        return cross_entropy(features, table, bias, labels, weights, 0.1, 2.0, skip_unscored=True)

    def value_and_gradients(loss):
        def mixed(arrays, labels, weights):
            losses = loss(*arrays, labels, weights)
            return losses.objective + jnp.sin(losses.log_probs).sum(), losses

        return jax.jit(jax.value_and_grad(mixed, has_aux=True))

    found, expected = value_and_gradients(skipping), value_and_gradients(plain)
    for scored_share in 0, 0.2, 0.7, 1:
        case = sparse_case(passes, scored_share)
        with jax.set_mesh(make_mesh(**axes, devices=jax.devices()[:4])) if axes else contextlib.nullcontext():
            assert_trees_close(found(*case), expected(*case), rtol=1e-4, atol=1e-4)


def test_chunks_without_scored_tokens_are_not_computed():
    is_scored = np.zeros((8, 256), bool)
    is_scored[:, 100:133] = True  # 264 tokens, which are 8 more than a chunk

    def count_chunks(is_scored):
        chunks = TokenChunks.of(8, 1, 256, 50_000, is_scored)
        return chunks.scan(lambda count, chunk: (count + 1, chunk.sum()), 0, chunks.split_tokens(is_scored))

    computed, scored = jax.jit(count_chunks)(is_scored)
    assert (computed, scored.tolist()) == (2, [256, 8, 0, 0, 0, 0, 0, 0])


@pytest.mark.parametrize("skip", [False, True])
def test_a_frozen_table_costs_no_matmul_for_its_gradient(skip):
    (features, table, _), labels, weights = sparse_case(1, 0.5)

    def loss(features, table):
        return cross_entropy(features, table, None, labels, weights, skip_unscored=skip).objective

    def matmuls(trained):
        return jax.jit(jax.grad(loss, trained)).lower(features, table).as_text().count("stablehlo.dot_general")

    assert (matmuls((0, 1)), matmuls(0)) == (3, 2)
