"""The golden GPT-2."""

import transformers as tf
from makers.common import ENDS, byte_level, make


def main():
    gpt2 = tf.GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=32, layer_norm_epsilon=0.01, **ENDS)
    make("gpt2", tf.GPT2LMHeadModel(gpt2), byte_level)
