"""The golden Llamas with plain RoPE."""

import torch
import transformers as tf
from makers.common import SIZES, byte_level, make


def main():
    llama = tf.LlamaConfig(num_key_value_heads=2, tie_word_embeddings=True, rms_norm_eps=0.01, **SIZES)
    make("llama-tied", tf.LlamaForCausalLM(llama), byte_level, dtype=torch.bfloat16, max_shard_size="5KB")
    llama = tf.LlamaConfig(head_dim=8, attention_bias=True, mlp_bias=True, rope_theta=500_000.0, **SIZES)
    make("llama-long", tf.LlamaForCausalLM(llama), lambda f: byte_level(f, bos=True), 2001, torch.float16)
