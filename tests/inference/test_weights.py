import re

import jax
import numpy as np
import pytest
from flax import traverse_util

from tests.support import random_model
from transformer_jax.engine import batch
from transformer_jax.inference.device_model import DeviceModel


def test_a_step_has_no_weight_left_to_convert():
    """On a GPU, each conversion would be a kernel of its own in every step."""
    model = random_model(dtype="bfloat16", encoder_layers=1, decoder_layers=1)
    variables = DeviceModel(model.module, model.params, model.config, model.mesh).decoding_variables
    layer = traverse_util.flatten_dict(variables["params"]["decoder"]["layers"][0], sep="/")
    assert {name for name, x in layer.items() if x.dtype == np.float32} == {name for name in layer if "norm" in name}
    assert variables["decoding"]["output_matrix"].shape[1] % 128 == 0


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="older XLA keeps a CPU's cache in float32")
def test_a_bfloat16_step_neither_widens_nor_copies_the_cache(monkeypatch):
    model, programs = random_model(dtype="bfloat16", width=128, heads=2, encoder_layers=1, decoder_layers=1), []
    advance = batch._advance
    monkeypatch.setattr(batch, "_advance", lambda *args: programs.append(advance.lower(*args)) or advance(*args))
    model.translate(["The man"] * 4, warn=False)
    made = set(re.findall(r"= (\w+)\[4,2,256,64\]\S* ([\w-]+)\(", programs[0].compile().as_text()))
    assert ("bf16", "dynamic-update-slice") in made and not {op for _, op in made} & {"convert", "copy"}
