"""What makes a validation set the same one, and runs with several."""

import dataclasses

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.training.validation import search_identity


def test_a_new_decode_setting_leaves_stored_identities_alone_until_it_is_used():
    @dataclasses.dataclass(frozen=True)
    class Later(DecodeConfig):
        novelty: int = 0

    stored = ["4", "0.6", "50", "None", "True"]
    assert search_identity(Later(split_sentences=True)) == stored
    assert search_identity(Later(split_sentences=True, novelty=2)) == [*stored, "novelty=2"]
