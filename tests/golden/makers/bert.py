"""The golden BERT."""

import transformers as tf
from makers.common import SIZES, make, word_piece


def main():
    bert = tf.BertConfig(max_position_embeddings=32, layer_norm_eps=0.01, **SIZES)
    make("bert", tf.BertForMaskedLM(bert), word_piece)
