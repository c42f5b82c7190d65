import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

from tests.support import assert_trees_close
from transformer_jax.errors import InputError
from transformer_jax.kernels.dropout import dropout, fold
from transformer_jax.models.interface import OutputLayer, example_inputs, initial_params
from transformer_jax.tasks import LanguageModel
from transformer_jax.tasks.label_smoothing import smoothed_cross_entropy
from transformer_jax.tasks.loss import plain_loss
from transformer_jax.tools.synthetic import NumberTokenizer

VOCAB = 12
BATCH = LanguageModel.synthetic_batch(VOCAB, np.ones((3, 5), np.int32))
SEEDS = fold(jnp.uint32(0), jnp.arange(3))


class Bigrams(nn.Module):
    """A user's module that has only a call."""

    penalty: float = 0.0

    def setup(self):
        self.embedding = nn.Embed(VOCAB, 8)

    def hidden(self, tokens, segment_ids, dropout_seeds=None):
        if self.penalty:
            self.sow("losses", "penalty", self.penalty)
        return dropout(self.embedding(tokens), dropout_seeds, 0.3)

    def __call__(self, tokens, segment_ids, dropout_seeds=None):
        return self.embedding.attend(self.hidden(tokens, segment_ids, dropout_seeds))


class FusedBigrams(Bigrams):
    def output_layer(self, hidden):
        return OutputLayer(hidden, self.embedding.embedding)


def loss_and_gradients(module, batch=BATCH, **settings):
    task = LanguageModel(tokenizer=NumberTokenizer(VOCAB), max_length=8, vocab_size=VOCAB, **settings)

    def objective(params):
        loss = task.loss(module, params, batch, SEEDS)
        return loss.objective, loss

    @jax.jit
    def run():
        return jax.grad(objective, has_aux=True)(
            initial_params(module, jax.random.key(0), example_inputs(1 + task.translates))
        )

    gradients, loss = run()
    return loss, gradients


def test_the_plain_loss_is_optaxs_with_r_drop_as_in_its_paper():
    logits = np.random.default_rng(0).normal(size=(3, 2, 5, VOCAB)).astype(np.float32)
    weights = np.arange(15.0).reshape(3, 5)

    @jax.jit
    def expected():
        targets = jax.nn.one_hot(BATCH.labels, VOCAB)[:, None]
        smoothed = optax.softmax_cross_entropy(logits, optax.smooth_labels(targets, 0.1)).mean(1)
        log_losses = optax.softmax_cross_entropy(logits, targets).mean(1)
        log_p, log_q = jnp.unstack(jax.nn.log_softmax(logits), axis=1)
        divergence = optax.kl_divergence(log_p, jnp.exp(log_q)) + optax.kl_divergence(log_q, jnp.exp(log_p))
        return ((smoothed + 3 / 4 * divergence) * weights).sum(), (log_losses * weights).sum(), -log_losses

    found = jax.jit(lambda: plain_loss(logits, BATCH.labels, weights, 0.1, 3.0))()
    assert_trees_close(tuple(found), expected(), rtol=1e-5, atol=1e-5)


def test_a_token_that_a_module_rules_out_leaves_the_loss_finite():
    def loss(logits):
        return smoothed_cross_entropy(logits, jnp.array(0), 0.0)

    value, gradient = jax.jit(jax.value_and_grad(loss))(jnp.array([0.0, 0.0, -jnp.inf]))
    assert [value, *gradient] == pytest.approx([np.log(2), -0.5, 0.5, 0])


def test_a_module_gets_the_same_loss_with_and_without_an_output_layer():
    settings = {"label_smoothing": 0.1, "rdrop": 2.0}
    plain = loss_and_gradients(Bigrams(), **settings)
    assert_trees_close(loss_and_gradients(FusedBigrams(), **settings), plain, rtol=1e-5, atol=1e-5)
    # The two passes have different dropout, or R-Drop would add nothing.
    loss, _ = loss_and_gradients(Bigrams(), rdrop=2.0)
    assert loss.objective > loss.log_loss + 0.1


def test_an_auxiliary_loss_is_trained_on_but_is_no_part_of_the_perplexity():
    loss, _ = loss_and_gradients(Bigrams(penalty=0.25), BATCH._replace(weights=BATCH.weights / 15))
    assert loss.log_loss == pytest.approx(-loss.log_probs.mean())
    assert loss.objective == pytest.approx(loss.log_loss + 0.25)


@pytest.mark.parametrize(
    ("spoil", "found"),
    [
        (lambda logits: logits[:, -1], r"has the shape \(3, 12\)"),
        (lambda logits: logits[..., :10], r"has the shape \(3, 5, 10\)"),
        (lambda logits: (logits, None), "is a tuple"),
    ],
)
def test_a_module_without_a_logit_for_each_position_and_token_is_refused(spoil, found):
    class Spoilt(Bigrams):
        def __call__(self, tokens, segment_ids, dropout_seeds=None):
            return spoil(super().__call__(tokens, segment_ids))

    with pytest.raises(InputError, match=rf"Spoilt must give logits .* here \(3, 5, 12\), but its result {found}"):
        loss_and_gradients(Spoilt())
