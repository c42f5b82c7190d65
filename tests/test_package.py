import os
import subprocess
import sys

import transformer_jax as tj


def test_import_and_help_load_nothing_heavy_and_change_nothing():
    program = """
import contextlib, os, sys
before = dict(os.environ)
import transformer_jax.cli
with contextlib.suppress(SystemExit):
    transformer_jax.cli.main(["train", "--help"])
assert not {"jax", "numpy"} & sys.modules.keys()
from transformer_jax import *
assert not {"orbax", "matplotlib", "tensorflow_datasets", "flax.nnx"} & sys.modules.keys()
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert dict(os.environ.items() - before.items()).keys() <= {"TF_CPP_MIN_LOG_LEVEL"}  # that one is JAX's
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=os.environ)
    assert done.returncode == 0, done.stderr
    assert "--workdir" in done.stdout


def test_every_public_name_is_documented():
    assert all(len(getattr(tj, name).__doc__) > 60 for name in tj.__all__)
