"""The Transformer in JAX and Flax. Names load on first use, so importing the package is quick and changes nothing."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformer_jax.api import load as load
    from transformer_jax.api import train as train
    from transformer_jax.decoding.beam import beam_search as beam_search
    from transformer_jax.decoding.sampling import sample as sample
    from transformer_jax.errors import InputError as InputError
    from transformer_jax.evaluation.comparison import compare as compare
    from transformer_jax.inference.ctranslate2_model import CTranslate2Model as CTranslate2Model
    from transformer_jax.inference.ensemble import Ensemble as Ensemble
    from transformer_jax.inference.model import Model as Model
    from transformer_jax.inference.outputs import NBest as NBest
    from transformer_jax.inference.outputs import Output as Output
    from transformer_jax.inference.score import Score as Score
    from transformer_jax.kernels.attention import dot_product_attention as dot_product_attention
    from transformer_jax.kernels.attention import flax_attention_fn as flax_attention_fn
    from transformer_jax.kernels.attention import key_ranges as key_ranges
    from transformer_jax.kernels.dropout import dropout_seeds as dropout_seeds
    from transformer_jax.layers.attention import MultiHeadAttention as MultiHeadAttention
    from transformer_jax.layers.block import Block as Block
    from transformer_jax.layers.experts import MixtureOfExperts as MixtureOfExperts
    from transformer_jax.layers.feed_forward import FeedForward as FeedForward
    from transformer_jax.layers.layer_inputs import LayerInputs as LayerInputs
    from transformer_jax.layers.nnx import to_nnx as to_nnx
    from transformer_jax.layers.positions import segment_positions as segment_positions
    from transformer_jax.layers.positions import sinusoidal_positions as sinusoidal_positions
    from transformer_jax.layers.rotary import rotary_positions as rotary_positions
    from transformer_jax.layers.visibility import attention_mask as attention_mask
    from transformer_jax.layers.visibility import attention_weights as attention_weights
    from transformer_jax.models import DecoderOnly as DecoderOnly
    from transformer_jax.models import EncoderDecoder as EncoderDecoder
    from transformer_jax.models import EncoderOnly as EncoderOnly
    from transformer_jax.models import ModelConfig as ModelConfig
    from transformer_jax.tools.pictures.draw import draw_attention as draw_attention
    from transformer_jax.training.callbacks import Callback as Callback
    from transformer_jax.training.own_loss import forward as forward
    from transformer_jax.training.stopping import TrainingInterrupted as TrainingInterrupted
    from transformer_jax.weights.partitioning import partition_specs as partition_specs

_MODULES = {
    "api": ["load", "train"],
    "decoding.beam": ["beam_search"],
    "decoding.sampling": ["sample"],
    "errors": ["InputError"],
    "inference.ctranslate2_model": ["CTranslate2Model"],
    "inference.ensemble": ["Ensemble"],
    "inference.outputs": ["NBest", "Output"],
    "evaluation.comparison": ["compare"],
    "inference.model": ["Model"],
    "inference.score": ["Score"],
    "tools.pictures.draw": ["draw_attention"],
    "kernels.attention": ["dot_product_attention", "flax_attention_fn", "key_ranges"],
    "kernels.dropout": ["dropout_seeds"],
    "layers.attention": ["MultiHeadAttention"],
    "layers.block": ["Block"],
    "layers.experts": ["MixtureOfExperts"],
    "layers.feed_forward": ["FeedForward"],
    "layers.positions": ["segment_positions", "sinusoidal_positions"],
    "layers.layer_inputs": ["LayerInputs"],
    "layers.nnx": ["to_nnx"],
    "layers.rotary": ["rotary_positions"],
    "layers.visibility": ["attention_mask", "attention_weights"],
    "weights.partitioning": ["partition_specs"],
    "models": ["DecoderOnly", "EncoderDecoder", "EncoderOnly", "ModelConfig"],
    "training.callbacks": ["Callback"],
    "training.own_loss": ["forward"],
    "training.stopping": ["TrainingInterrupted"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
