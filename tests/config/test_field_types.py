"""A ModelConfig is checked, and is still an ordinary frozen dataclass."""

import dataclasses
import pickle

import jax
import numpy as np
import pytest

from transformer_jax.config.schema import DataConfig, MeshConfig, TrainConfig
from transformer_jax.models import ModelConfig


def test_numpy_scalars_give_the_same_config_as_python_numbers():
    config = ModelConfig(width=np.int32(64), dropout=np.float32(0.5), rope_base=np.int64(100), gated=np.True_)
    values = config.width, config.dropout, config.rope_base, config.gated
    assert list(map(type, values)) == [int, float, float, bool]
    assert {config} == {ModelConfig(width=64, dropout=0.5, rope_base=100.0, gated=True)}


@pytest.mark.parametrize(
    ("section", "name", "value", "wanted"),
    [
        (ModelConfig, "heads", True, "a whole number from 1"),
        (ModelConfig, "heads", np.True_, "a whole number from 1"),
        (ModelConfig, "heads", 8.0, "a whole number from 1"),
        (ModelConfig, "heads", "8", "a whole number from 1"),
        (ModelConfig, "kv_heads", 0, "a whole number from 1 or none"),
        (ModelConfig, "dropout", False, "a number from 0 to below 1"),
        (ModelConfig, "dropout", float("nan"), "a number from 0 to below 1"),
        (ModelConfig, "rope_base", float("inf"), "a number above 0"),
        (ModelConfig, "rope_base", True, "a number above 0"),
        (ModelConfig, "gated", 1, "true or false"),
        (ModelConfig, "norm", ["rms"], "one of layer, rms"),
        (ModelConfig, "window_pattern", b"w", "text"),
        (DataConfig, "val", 1, "text or a share above 0 and below 1 or a list of corpora"),
        (MeshConfig, "data", 0, "a whole number from 1, or -1 for the remaining devices"),
        (MeshConfig, "data", -2, "a whole number from 1, or -1 for the remaining devices"),
        (TrainConfig, "seed", 2**32, "a whole number from 0 to 2**32 - 1"),
    ],
)
def test_a_wrong_value_is_refused_in_one_sentence(section, name, value, wanted):
    with pytest.raises(ValueError) as raised:
        section(**{name: value})
    assert str(raised.value) == f"{name} must be {wanted}, not {value!r}"


def test_a_seed_takes_all_32_bits():
    assert TrainConfig(seed=2**32 - 1).seed == 2**32 - 1


def test_it_works_where_a_frozen_dataclass_does():
    config = dataclasses.replace(ModelConfig(), width=64)
    assert config == ModelConfig(**dataclasses.asdict(config)) == pickle.loads(pickle.dumps(config))
    assert jax.jit(lambda config: config.width, static_argnums=0).eval_shape(config).shape == ()
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.width = 32
    with pytest.raises(ValueError, match="width must be"):
        dataclasses.replace(config, width=0)


def test_a_subclass_may_add_fields_of_any_type():
    @dataclasses.dataclass(frozen=True)
    class Router:
        experts: int = 2

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Extended(ModelConfig):
        qk_norm: "bool" = False
        strides: tuple[int, ...] = ()
        router: Router = Router()

    config = Extended(qk_norm=True, strides=(1, 2), router=Router(4))
    assert (config.qk_norm, config.strides, config.router) == (True, (1, 2), Router(4))
    with pytest.raises(ValueError, match="qk_norm must be true or false, not 'yes'"):
        Extended(qk_norm="yes")
