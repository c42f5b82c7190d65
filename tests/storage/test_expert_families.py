"""Mixtral's and Qwen3-MoE's fused tensors. test_decoder_families.py has their logits, text and exports."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from tests.golden.own_models import own_model
from tests.storage.test_decoder_families import GOLDEN, golden
from transformer_jax.errors import InputError
from transformer_jax.storage import huggingface
from transformer_jax.storage.huggingface.family_choice import choose_family

GATE_UP = "model.layers.1.mlp.experts.gate_up_proj"


def fused_folder(name, tmp_path):
    folder = shutil.copytree(GOLDEN / name, tmp_path / name)
    (folder / "fused.safetensors").replace(folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", ["mixtral", pytest.param("qwen3-moe", marks=pytest.mark.slow)])
def test_fused_tensors_give_the_same_weights(name, tmp_path):
    found = huggingface.load(fused_folder(name, tmp_path)).params
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), found, golden(name).params)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        (GATE_UP, (6, 8, 12), r"gate_up_proj has the shape \[6, 8, 12\], but config.json implies \[5, 8, 12\]"),
        ("model.layers.1.mlp.experts.2.up_proj.weight", (4, 12), r"experts\.2\.up_proj\.weight twice"),
    ],
)
def test_fused_tensors_that_do_not_fit_are_refused(name, shape, message, tmp_path):
    path = fused_folder("qwen3-moe", tmp_path) / "model.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | {name: np.zeros(shape, np.float16)}, path)
    with pytest.raises(InputError, match=message):
        huggingface.load(path.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"normalize_gates": False}, "Mixtral cannot have normalize_gates=False"),
        ({"window": 5, "window_pattern": "fw"}, "Mixtral cannot have window_pattern=fw"),
    ],
)
def test_a_mixture_that_no_family_can_express_names_the_setting(change, message):
    with pytest.raises(InputError, match=message):
        choose_family(dataclasses.replace(own_model("llama").config, experts=4, **change))
