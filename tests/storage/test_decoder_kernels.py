"""The imported decoders' windows and soft caps reach the fused attention, which runs here in the TPU interpreter."""

import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest

from tests.storage.test_decoder_families import GOLDEN, golden
from transformer_jax.kernels.attention import tpu
from transformer_jax.kernels.attention.registry import interpret
from transformer_jax.models import build

pytestmark = [pytest.mark.slow, pytest.mark.skipif(jax.default_backend() != "cpu", reason="interprets on a CPU")]


@pytest.mark.parametrize(
    ("name", "windows", "soft_cap"),
    [("mistral", {5}, None), ("qwen3", {7, None}, None), ("gemma2", {5, None}, 2.0), ("gemma3", {5, None}, None)],
)
def test_every_layer_runs_the_pallas_kernel_and_gives_the_logits_of_transformers(name, windows, soft_cap):
    saved = golden(name)
    expected = np.load(GOLDEN / name / "logits.npz")
    module = build(dataclasses.replace(saved.config, dtype="float32", attention="pallas"))  # it runs or is refused
    with interpret("tpu"), mock.patch.object(tpu, "attend", wraps=tpu.attend) as kernel:
        actual = jax.jit(module.apply)({"params": saved.params}, expected["input_ids"])

    calls = kernel.call_args_list
    assert {call.args[3].pattern.window for call in calls} == windows
    assert {call.kwargs["soft_cap"] for call in calls} == {soft_cap}
    np.testing.assert_allclose(actual[:, -expected["logits"].shape[1] :], expected["logits"], rtol=0, atol=1e-4)
