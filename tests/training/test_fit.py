"""A mesh that does not suit a run is refused early, with settings that do suit it."""

import math
import re

import pytest
from jax.sharding import AbstractMesh

from tests.support import assert_refused, train_arguments
from transformer_jax.config import load_config
from transformer_jax.config.draft import with_values
from transformer_jax.errors import InputError
from transformer_jax.parallel.mesh import AXES
from transformer_jax.training.fit import check_fit


def mesh_of(sizes):
    return AbstractMesh(tuple(sizes.get(axis, 1) for axis in AXES), AXES)


@pytest.mark.parametrize(
    ("sizes", "accumulate", "devices"),
    [
        ({"fsdp": 3}, 1, 2),
        ({"data": 3, "expert": 2}, 1, 4),
        ({"data": 16}, 2, 16),
        ({"data": 4, "fsdp": 8, "expert": 2}, 1, 64),
        ({"data": 2, "tensor": 2}, 3, 4),
    ],
)
def test_the_advice_to_a_resumed_run_works(sizes, accumulate, devices):
    config = load_config("lm_tiny", {"model.heads": 2, "model.experts": 4, "train.accumulate": accumulate})
    with pytest.raises(InputError, match="do not divide") as refusal:
        check_fit(config, mesh_of(sizes), 8, (32, 0), resuming=True)
    advice = str(refusal.value).partition("Try ")[2]
    values = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", advice)}
    config = with_values(config, {"train.accumulate": values.pop("accumulate", accumulate)})
    check_fit(config, mesh_of(sizes | values), 8, (32, 0), resuming=True)
    assert math.prod((sizes | values).values()) == devices
    assert (f"on {devices} of" in advice) == (devices < math.prod(sizes.values()))


def test_a_mesh_that_does_not_divide_the_model_is_refused_before_the_corpus_is_read(command, tmp_path):
    arguments = train_arguments(tmp_path / "missing", tmp_path / "run", mesh_tensor=8)
    assert_refused(command(*arguments), "mesh.tensor=8 must divide")


@pytest.mark.slow
def test_stored_axes_give_way_to_those_that_are_set(command, corpus, tmp_path):
    assert command(*train_arguments(corpus, tmp_path, mesh_tensor=2, train_steps=1))[0] == 0
    for more in ["--config.mesh.fsdp=8", "--config.train.steps=2"], ["--config.train.steps=3"]:
        status, _, err = command("train", "--workdir", tmp_path, *more)
        assert status == 0 and "(fsdp 8)" in err
