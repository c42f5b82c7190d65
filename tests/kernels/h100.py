"""Compiling to machine code for an H100. It needs `jax[cuda13-local]` and nvcc, but no GPU."""

import importlib.util
from pathlib import Path

import jax
import pytest
from jax.experimental import topologies

from transformer_jax.kernels import mosaic

HAS_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
WHY_NOT = mosaic.unbuildable() if HAS_PLUGIN else "JAX's CUDA plugin is not installed"
COMPILES = [pytest.mark.slow, pytest.mark.skipif(WHY_NOT is not None, reason=str(WHY_NOT))]
NO_SPILLS = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"


def devices(count):
    description = Path(__file__).with_name("h100.txtpb").read_text()
    return topologies.get_topology_desc("h100", "cuda", target_config=description, topology=f"1x1x{count}").devices


def dump_reports(folder, monkeypatch):
    """Has the compiler leave its report on each kernel in `folder`."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(folder))
    jax.clear_caches()
    return folder
