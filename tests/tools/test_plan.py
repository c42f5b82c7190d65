"""`plan`'s advice is checked by following it."""

import json

import jax
import pytest

from tests.support import finish, start
from transformer_jax.config import load_config
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.training.fit import with_scan_where_needed

GIB = 2**30
# Its state, of 15 GiB, is more than a v5e holds, and so are the activations of its batch.
TOO_LARGE = {
    "model.width": 4096,
    "model.heads": 32,
    "model.ff_width": 32_768,
    "model.decoder_layers": 3,
    "model.vocab_size": 1024,
    "train.batch_tokens": 256 * 1024,
}


def plan(recipe, devices, chip, settings=None, *options):
    overrides = [f"--config.{key}={value}" for key, value in (settings or {}).items()]
    arguments = "--config", recipe, "--devices", devices, "--chip", chip, "--json", *options, *overrides
    return json.loads(finish(start("plan", *arguments))[0])


@pytest.mark.parametrize(
    ("recipe", "settings", "fsdp", "scans"),
    [
        ("llama_7b", {}, 8, True),
        ("llama_7b", {"model.scan_layers": False}, 8, False),
        ("llama_7b", {}, 1, False),
        ("llama", {}, 8, False),
    ],
)
def test_layers_are_scanned_only_where_their_gathered_weights_would_not_fit(recipe, settings, fsdp, scans):
    mesh = make_mesh(fsdp=fsdp, devices=jax.devices()[:8])
    config = with_scan_where_needed(load_config(recipe, settings), mesh, available=60 * GIB)
    assert bool(config.model.scan_layers) == scans


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "chip"), [(64, "h100"), (256, "tpu-v5e")])
def test_llama_7b_fits_as_it_stands(devices, chip):
    found = plan("llama_7b", devices, chip)
    assert found["parameters"] == 6_738_415_616  # Llama 2's
    assert found["fits"] and found["scan_layers"]
    assert found["advice"]["settings"] == {}


@pytest.mark.slow
def test_the_advice_makes_a_job_fit_and_none_of_it_can_be_left_out():
    found = plan("llama", 8, "tpu-v5e", TOO_LARGE)
    advised = found["advice"]["settings"]
    assert not found["fits"] and advised
    assert plan("llama", 8, "tpu-v5e", TOO_LARGE | advised)["fits"]
    for left_out in advised:
        others = {key: value for key, value in advised.items() if key != left_out}
        assert not plan("llama", 8, "tpu-v5e", TOO_LARGE | others)["fits"], left_out


@pytest.mark.slow
def test_a_job_that_cannot_fit_is_told_so():
    found = plan("llama", 1, "tpu-v5e", TOO_LARGE | {"train.batch_tokens": 8192})
    assert not found["advice"]["fits"]
    assert not any(key.startswith("mesh.") for key in found["advice"]["settings"])


@pytest.mark.slow
def test_a_proposed_mesh_shares_rows_where_there_are_more_devices_than_rows():
    found = plan("lm_tiny", 32, "h100", {"model.max_length": 128, "train.batch_tokens": 1024}, "--propose")
    assert found["fits"] and found["batch"] == [8, 128]
    assert found["mesh"]["data"] == 8
    assert found["mesh"]["tensor"] * found["mesh"]["context"] == 4
