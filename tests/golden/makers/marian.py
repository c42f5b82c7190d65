"""The golden Marian."""

import transformers as tf
from makers.common import ENDS, VOCAB, make, two_languages


def main():
    sides = {f"{s}_{k}": v for s in ("encoder", "decoder") for k, v in (("attention_heads", 2), ("ffn_dim", 24))}
    pad = {"pad_token_id": VOCAB - 1, "decoder_start_token_id": VOCAB - 1}
    layers = {"encoder_layers": 1, "decoder_layers": 2, "max_position_embeddings": 32}
    marian = tf.MarianConfig(
        d_model=16, activation_function="swish", scale_embedding=True, **layers, **sides, **pad, **ENDS
    )
    make("marian", tf.MarianMTModel(marian), two_languages)
