"""Tiny random models with our own tokenizer, one in the shape of each family."""

import dataclasses
import functools

import jax
import numpy as np

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.models import ModelConfig, build, param_shapes
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tokenizers.trained import SentencePieceTokenizer

CORPUS = ["The cat sat on the mat...", "A dog runs in the park, and the other cat watches the dog.", "aaaa  baaa\n\n"]
TEXTS = ["The dog sat on the other mat.", " a  b\t…²🙂\n", "aaaaaaa baaaa.....\n\n\n", ""]

_MODERN = {"norm": "rms", "pre_norm": True, "use_bias": False, "scale_embeddings": False, "head_dim": 6}
_LEARNED = {"positions": "learned", "scale_embeddings": False}
_BERT_ENDS = {"embedding_norm": True, "token_types": 2, "head": "transform", "output_bias": True}
OURS = {
    "marian": {"encoder_layers": 1, "decoder_layers": 2},
    "marian-biased": {"encoder_layers": 1, "decoder_layers": 1, "output_bias": True, "activation": "gelu_tanh"},
    "gpt2": {"kind": "decoder", "decoder_layers": 2, "pre_norm": True, "tie_embeddings": False, **_LEARNED},
    "llama": {"kind": "decoder", "decoder_layers": 2, "positions": "rope", "gated": True, "kv_heads": 1, **_MODERN},
    "bert": {"kind": "encoder", "encoder_layers": 2, **_BERT_ENDS, **_LEARNED},
    "t5": {"encoder_layers": 1, "decoder_layers": 1, "positions": "relative", "head": "scaled", **_MODERN}
    | {"attention_scale": 1.0, "start_token": 0, "gated": True, "activation": "gelu"},
}


@functools.cache
def own_model(name):
    config = ModelConfig(width=16, heads=2, ff_width=24, max_length=64, dropout=0.0, **OURS[name])
    sentences, mask = config.kind == "encoder-decoder", config.kind == "encoder"
    tokenizer = SentencePieceTokenizer.train(CORPUS, 330, sentences, mask)
    config = dataclasses.replace(config, vocab_size=tokenizer.vocab_size)
    random = np.random.default_rng(0)
    params = jax.tree.map(lambda x: 0.4 * random.standard_normal(x.shape, np.float32), param_shapes(config))
    return SavedModel(config, params, tokenizer, DecodeConfig(beams=3, alpha=1.0))


def logits(saved, inputs):
    """Ours, for inputs named as in transformers."""
    tokens = [np.asarray(inputs[key]) for key in ("input_ids", "decoder_input_ids") if key in inputs]
    types = {"token_types": np.asarray(inputs["token_type_ids"])} if "token_type_ids" in inputs else {}
    module = build(dataclasses.replace(saved.config, dtype="float32"))
    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(module.apply)({"params": saved.params}, *tokens, **types))
