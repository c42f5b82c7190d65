"""What a user's own encoder gets, and what it is told where it lacks a method."""

import jax
import numpy as np
import pytest
from flax import linen as nn

from tests.support import random_model, small_config, tokenizer
from transformer_jax.errors import InputError
from transformer_jax.inference.model import Model
from transformer_jax.models import EncoderOnly, ModelConfig
from transformer_jax.storage.saved import SavedModel


class Lookup(nn.Module):
    """Has only a call: each token's logits are a row of a table."""

    config: ModelConfig

    @nn.compact
    def __call__(self, tokens, segment_ids, dropout_seeds=None):
        return nn.Embed(self.config.vocab_size, self.config.vocab_size, name="table")(tokens)


class Wrapper(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, tokens, segment_ids, dropout_seeds=None):
        return EncoderOnly(self.config, name="inner")(tokens, segment_ids)


@pytest.fixture(scope="module")
def lookup():
    words = tokenizer(mask=True)
    table = np.zeros((words.vocab_size, words.vocab_size), np.float32)
    [[lamp]] = words.encode([" lamp"])
    table[words.mask_id, lamp] = 1
    config = small_config(kind="encoder", vocab_size=words.vocab_size)
    return Model(SavedModel(config, {"table": {"embedding": table}}, words), module=Lookup)


def test_a_call_is_enough_to_fill_masks(lookup):
    assert lookup.fill_masks(["The [MASK] is red.", "No mask."]) == ["The lamp is red.", "No mask."]


def test_a_module_is_told_what_it_lacks(lookup):
    with pytest.raises(InputError, match="Lookup gives no hidden states: it needs a method hidden"):
        lookup.hidden_states(["A lamp."])
    with pytest.raises(InputError, match="Lookup records no attention weights"):
        lookup.attention("A lamp.")


def test_a_second_evaluation_compiles_nothing(lookup, tmp_path):
    (tmp_path / "a.txt").write_text("The girl buys the lamp because it is cheap.\n" * 4)
    first = lookup.evaluate(tmp_path / "a.txt")
    assert first == {"perplexity": pytest.approx(lookup.tokenizer.vocab_size, rel=0.1)}  # its guesses are nearly even
    with jax.no_tracing():
        assert lookup.evaluate(tmp_path / "a.txt") == first


@pytest.mark.slow
def test_attention_is_found_inside_a_users_module():
    ours = random_model(kind="encoder")
    theirs = Model(SavedModel(ours.config, {"inner": ours.params}, ours.tokenizer), module=Wrapper)
    expected = ours.attention("A lamp.")["encoder"].weights
    np.testing.assert_allclose(theirs.attention("A lamp.")["encoder"].weights, expected, atol=1e-5)
