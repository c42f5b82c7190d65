"""A new family is a subclass and an entry in the list: these relatives go out and come back with nothing more."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import safetensors.numpy

from tests.golden.own_models import own_model
from transformer_jax.errors import InputError
from transformer_jax.storage import huggingface
from transformer_jax.storage.huggingface import families
from transformer_jax.storage.huggingface.families.bert import Bert
from transformer_jax.storage.huggingface.families.family import Key
from transformer_jax.storage.huggingface.families.llama import Llama


class WindowedLlama(Llama):
    """It has a key that Llama refuses, and it stores each norm's scale less one."""

    name = "Windowed"
    model_type = "windowed"
    architectures = ("WindowedForCausalLM",)
    config_keys = Llama.config_keys | {"sliding_window": Key("window", None)}

    def import_weight(self, config, path, weight):
        return weight + 1 if path.endswith("/scale") else weight

    def export_weight(self, config, path, weight):
        return weight - 1 if path.endswith("/scale") else weight


class UnbiasedBert(Bert):
    """It has BERT's `model_type`, with another head and another prefix."""

    name = "Unbiased"
    architectures = ("BertWithoutOutputBias",)
    fixed_fields = Bert.fixed_fields | {"output_bias": False}
    prefix = "body."


@pytest.fixture(autouse=True)
def relatives(monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", (Llama(), WindowedLlama(), Bert(), UnbiasedBert()))


def changed(name, **fields):
    saved = own_model(name)
    return dataclasses.replace(saved, config=dataclasses.replace(saved.config, **fields))


def round_trip(saved, folder):
    """The config.json and the tensors of an export that loads as the same model."""
    huggingface.save(saved, folder)
    again = huggingface.load(folder)
    assert again.config == saved.config
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), again.params, saved.params)
    return json.loads((folder / "config.json").read_text()), safetensors.numpy.load_file(folder / "model.safetensors")


def test_a_relative_adds_a_key_and_converts_weights(tmp_path):
    saved = changed("llama", window=8)
    config, tensors = round_trip(saved, tmp_path)
    assert (config["model_type"], config["sliding_window"]) == ("windowed", 8)
    scales = saved.params["decoder"]["layers"]["attention_norm"]["scale"]
    np.testing.assert_array_equal(tensors["model.layers.1.input_layernorm.weight"], scales[1] - 1)


def test_a_model_that_needs_no_relative_stays_in_its_family(tmp_path):
    config, _ = round_trip(own_model("llama"), tmp_path)
    assert config["model_type"] == "llama"


def test_a_family_with_one_window_for_all_layers_refuses_a_pattern(tmp_path):
    with pytest.raises(InputError, match="Windowed cannot have window_pattern=wf"):
        huggingface.save(changed("llama", window=8, window_pattern="wf"), tmp_path)


def test_the_architecture_tells_families_of_one_model_type_apart(tmp_path):
    saved = changed("bert", output_bias=False)
    head = {name: weights for name, weights in saved.params["head"].items() if name != "bias"}
    config, tensors = round_trip(dataclasses.replace(saved, params=saved.params | {"head": head}), tmp_path)
    assert (config["model_type"], config["architectures"]) == ("bert", ["BertWithoutOutputBias"])
    assert {name.partition(".")[0] for name in tensors} == {"body", "cls"}
