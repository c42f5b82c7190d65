"""Tiny random decoders as training from scratch would make them, each named for the `model_type` that fits it."""

import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np
from etils import epath

from tests.golden.own_models import own_model
from transformer_jax.models import param_shapes
from transformer_jax.tokenizers.loading import load_pretrained_tokenizer

_WINDOWS = {"window": 5, "window_pattern": "fw"}
_GEMMA = {"output_norm": True, "scale_embeddings": True, "activation": "gelu_tanh", "logit_soft_cap": 4}
OWN_DECODERS = {  # changes to our Llama
    "llama-scaled-rope": {"rope_scaling": "llama3", "rope_factor": 4, "rope_original_length": 32},
    "llama-qkv-bias": {"qkv_bias": True},
    "mistral": {"window": 5, "rope_scaling": "linear", "rope_factor": 2, "scale_embeddings": True},
    "ministral": _WINDOWS,
    "qwen2": {"qkv_bias": True, **_WINDOWS},
    "qwen3": {"qk_norm": True, "rope_scaling": "yarn", "rope_factor": 4, "rope_original_length": 16},
    "mixtral": {"experts": 4, "ff_width": 8, "window": 5, "scale_embeddings": True},
    "qwen3_moe": {"experts": 4, "ff_width": 8, "qk_norm": True},
    "gemma2": {"attention_soft_cap": 2, "attention_scale": 0.5, **_GEMMA},
    "gemma3_text": {"qk_norm": True, "window_rope_base": 20, "rope_scaling": "linear", "rope_factor": 8}
    | _WINDOWS
    | _GEMMA,
}


@functools.cache
def own_decoder(name):
    """Its tokenizer is ours, except for Qwen2, which takes only Qwen's."""
    llama = own_model("llama")
    config = dataclasses.replace(llama.config, **OWN_DECODERS[name])
    tokenizer = llama.tokenizer
    if name == "qwen2":
        tokenizer = load_pretrained_tokenizer(epath.Path(Path(__file__).with_name("qwen2")))
        config = dataclasses.replace(config, vocab_size=tokenizer.vocab_size)
    random = np.random.default_rng(0)
    params = jax.tree.map(lambda x: 0.4 * random.standard_normal(x.shape, np.float32), param_shapes(config))
    return dataclasses.replace(llama, config=config, params=params, tokenizer=tokenizer)
