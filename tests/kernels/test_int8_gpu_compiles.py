"""Compiles a decoding step in int8 for an H100. It needs `jax[cuda13-local]` and nvcc, but no GPU."""

from unittest import mock

import jax
import numpy as np
import pytest

from tests.kernels import h100
from tests.support import MODERN, small_config
from transformer_jax.inference import int8
from transformer_jax.models import build, param_shapes
from transformer_jax.parallel.mesh import make_mesh

pytestmark = h100.COMPILES

WIDTH = 2048


@pytest.mark.parametrize(("rows", "experts"), [(1, None), (16, None), (16, 4)])
def test_no_matrix_is_widened_in_memory(rows, experts, monkeypatch):
    shape = {"width": WIDTH, "heads": 16, "ff_width": 2 * WIDTH, "vocab_size": 50_257, "decoder_layers": 1}
    config = small_config(**MODERN, **shape, kind="decoder", dtype="bfloat16", attention="xla", experts=experts)
    module, mesh = build(config), make_mesh(devices=h100.devices(1))
    zeros = jax.tree.map(lambda x: np.broadcast_to(np.float32(0), x.shape), param_shapes(config))
    monkeypatch.setattr(int8, "place", lambda _, layout: layout)
    variables = int8.int8_on_mesh(module, zeros, config, mesh)

    def decode(variables, tokens):
        def step(_, state):
            logits, cache = module.apply(variables, *state, method="step")
            return logits.argmax(-1), cache

        _, cache = module.apply(variables, tokens, tokens[:, 0], 7, method="prefill")
        return jax.lax.fori_loop(0, tokens[0, 0], step, (tokens, cache))[0]

    with mock.patch.object(jax, "default_backend", lambda: "gpu"), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = jax.jit(decode).lower(variables, jax.ShapeDtypeStruct((rows, 1), np.int32)).compile()
    jax.clear_caches()  # a layer that was traced for a GPU must not be reused
    smallest_in_bfloat16 = 2 * WIDTH**2
    one_expert = 3 * WIDTH * config.ff_width if experts else 0  # whose integers XLA copies out of their stack
    assert compiled.memory_analysis().temp_size_in_bytes < one_expert + smallest_in_bfloat16
