"""Parameters in the form that decodes fastest."""

import jax
import numpy as np
from jaxtyping import PyTree

from transformer_jax.layers.stack import unstack
from transformer_jax.models import ModelConfig


def decoding_variables(params: PyTree, config: ModelConfig) -> PyTree:
    """On one local device, a tree per layer, with the matrices already in the type that they are multiplied in."""

    def cast(path: tuple, x: np.ndarray) -> np.ndarray:
        is_matrix = path[-1].key in ("kernel", "tokens", "unembedding")
        return np.asarray(x, config.compute_dtype if is_matrix else np.float32)

    params = jax.tree.map_with_path(cast, params)
    params = {k: part | {"layers": unstack(part["layers"])} if "layers" in part else part for k, part in params.items()}
    return jax.device_put({"params": params}, jax.local_devices()[0])
