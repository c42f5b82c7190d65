"""Compiling to machine code for an H100. It needs `jax[cuda13-local]` and nvcc, but no GPU."""

import importlib.util
from pathlib import Path
from unittest import mock

import jax
import pytest
from jax.experimental import topologies

from transformer_jax.config import load_config
from transformer_jax.kernels import mosaic
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.tools import synthetic
from transformer_jax.tools.benchmark.train import trainer_for

HAS_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
WHY_NOT = mosaic.unbuildable() if HAS_PLUGIN else "JAX's CUDA plugin is not installed"
COMPILES = [pytest.mark.slow, pytest.mark.skipif(WHY_NOT is not None, reason=str(WHY_NOT))]
NO_SPILLS = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"


def devices(count):
    description = Path(__file__).with_name("h100.txtpb").read_text()
    return topologies.get_topology_desc("h100", "cuda", target_config=description, topology=f"1x1x{count}").devices


def dump_reports(folder, monkeypatch):
    """Has the compiler leave its report on each kernel in `folder`."""
    folder.mkdir(exist_ok=True)
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(folder))
    jax.clear_caches()
    return folder


def one_layer_step(recipe, count=1, mesh=None, **model):
    """A recipe's trainer, and the optimised HLO of its step on 32,768 tokens."""
    fields = {f"model.{name}": value for name, value in ({"encoder_layers": 1, "decoder_layers": 1} | model).items()}
    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        jax.clear_caches()  # a layer that was traced for the CPU must not be reused, nor these afterwards
        config = load_config(recipe, fields | {"train.batch_tokens": 32_768})
        batch = synthetic.training_batch(config)
        trainer = trainer_for(config, batch, make_mesh(**mesh or {}, devices=devices(count)))
        try:
            return trainer, trainer.compile(batch).as_text()
        finally:
            jax.clear_caches()
