"""The golden T5, T5 v1.1 and Flan-T5."""

import torch
import transformers as tf
from makers.common import VOCAB, make, unigram


def untied(model):
    """Version 5 ties every new T5, and unties one only when its file holds a different head."""
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return model


def like_flan(config):
    """Flan's config.json comes from version 4, which had other keys for the head and the activation."""
    dropped = ("scale_decoder_outputs", "dense_act_fn", "is_gated_act")
    return {key: value for key, value in config.items() if key not in dropped} | {"tie_word_embeddings": False}


def main():
    sizes = {"vocab_size": VOCAB, "d_model": 16, "d_kv": 6, "num_heads": 2, "d_ff": 24, "decoder_start_token_id": 0}
    sizes |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 14}
    make("t5", tf.T5ForConditionalGeneration(tf.T5Config(num_layers=2, **sizes)), unigram)
    sizes |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_layers": 1, "num_decoder_layers": 2}
    make("t5-v1.1", untied(tf.T5ForConditionalGeneration(tf.T5Config(**sizes))), unigram)
    make("flan-t5", untied(tf.T5ForConditionalGeneration(tf.T5Config(**sizes))), unigram, edit=like_flan)
