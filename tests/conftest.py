import os
import tempfile
import threading

# Set before JAX loads: no accelerator, and no search for a cloud metadata server.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.update(TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")
# One compilation cache for a test run's workers and subprocesses, away from the user's own.
if "PYTEST_XDIST_WORKER" not in os.environ:
    CACHE = tempfile.TemporaryDirectory(prefix="transformer-jax-tests-")
    os.environ.update(JAX_COMPILATION_CACHE_DIR=CACHE.name, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.3")

import hypothesis
import jax
import pytest

from tests import support

jax.config.update("jax_num_cpu_devices", 8)
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A folder with the demo's grammar as aligned files: train.en, train.de, val.en and val.de."""
    return support.write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture
def command(capsys):
    """Runs a command in this process. Returns its exit status, stdout and stderr."""
    from transformer_jax.cli import main

    def run(*arguments):
        capsys.readouterr()
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    """A stand-in for Google Cloud Storage. This process and its children reach no other from here on."""
    from tests.storage_emulator import Emulator

    with Emulator() as server:
        os.environ.update(server.environment(tmp_path_factory.mktemp("no-credentials")))
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bucket(emulator):
    """An empty bucket, with `url`, `put(name, content)` and `get(name)`."""
    return emulator.new_bucket()
