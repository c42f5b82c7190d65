"""Whole runs in the emulator's buckets, each command in a process of its own."""

import itertools
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from tests import support

pytestmark = pytest.mark.slow

# The command, with a lease that expires in seconds. It fails if it has imported a module that UNWANTED names.
COMMAND = """
import os, sys
from transformer_jax.cli import main
from transformer_jax.storage import run_lock
run_lock.RENEWAL_SECONDS = 1.5
run_lock.EXPIRY_SECONDS = 8
status = main(sys.argv[1:])
assert os.environ.get("UNWANTED", "tensorflow") not in sys.modules
sys.exit(status)
"""
SETTINGS = {"validate": True, "train_steps": 8, "train_average": 2}


def start(*arguments, **environment):
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | environment
    return subprocess.Popen(
        [sys.executable, "-c", COMMAND, *map(str, arguments)],
        env={name: value for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def wait_for(bucket, name, process):
    while name not in bucket.objects:
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.02)


def losses(bucket):
    records = map(json.loads, bucket.get("run/metrics.jsonl").splitlines())
    return [(record["step"], record["loss"]) for record in records if "loss" in record]


@pytest.fixture(scope="module")
def local(corpus, tmp_path_factory):
    """The same run on a disk, never stopped."""
    run = tmp_path_factory.mktemp("local")
    support.finish(start(*support.train_arguments(corpus, run, **SETTINGS)))
    return run


def test_a_run_is_killed_resumes_and_exports(corpus, local, bucket, tmp_path):
    """It runs the same with TensorFlow installed, which etils would otherwise use for gs://."""
    for path in corpus.iterdir():
        bucket.put(f"text/{path.name}", path.read_bytes())
    run = f"{bucket.url}/run"
    arguments = support.train_arguments(f"{bucket.url}/text", run, **SETTINGS)
    first = start(*arguments)
    try:
        wait_for(bucket, "run/checkpoints/6/_CHECKPOINT_METADATA", first)
    finally:
        first.kill()
        first.communicate()
    assert "run/params.safetensors" not in bucket.objects
    bucket.objects.pop("run/checkpoints/6/commit_success.txt", None)  # however late the kill came

    _, log = support.finish(start(*arguments))
    assert "Waiting up to 8 s" in log and "resuming after step 4" in log
    assert losses(bucket) == support.metrics(local)
    assert not [name for name in bucket.objects if ".lease" in name]
    for name in {name for name, _ in bucket.writes if "/checkpoints/" not in name}:
        times = [at for written, at in bucket.writes if written == name]
        assert all(later - earlier >= 1 for earlier, later in itertools.pairwise(times)), name

    support.finish(start("export", run, f"{bucket.url}/exported"))
    support.finish(start("export", f"{run}@6", tmp_path / "step"))
    support.assert_same_weights(f"{bucket.url}/exported", local)
    support.assert_same_weights(tmp_path / "step", f"{local}@6")


def test_two_hosts_share_a_run_and_one_goes_on_past_a_damaged_checkpoint(corpus, local, bucket):
    def arguments(**settings):
        settings = SETTINGS | {"data_cache": f"{bucket.url}/cache"} | settings
        return support.train_arguments(corpus, f"{bucket.url}/run", **settings)

    cluster = "--coordinator", f"127.0.0.1:{support.free_port()}", "--num-processes", 2, "--process-id"
    both = [start(*arguments(train_steps=4, mesh_fsdp=2), *cluster, host) for host in range(2)]
    try:
        for process in both:
            support.finish(process)
    finally:
        both[1].kill()
    for name in [name for name in bucket.objects if name.startswith("run/checkpoints/4/params/") and "/d/" in name]:
        del bucket.objects[name]

    _, log = support.finish(start(*arguments()))
    assert "The checkpoint of step 4 is damaged" in log and "resuming after step 2" in log
    assert any(name.startswith("run/checkpoints/4.damaged/") for name in bucket.objects)
    np.testing.assert_allclose(losses(bucket), support.metrics(local), rtol=1e-4)


def test_a_cloud_vms_credentials_are_used(local, bucket, tmp_path):
    """The emulator plays the metadata server. This export needs no Orbax, which would take them to Google itself."""
    support.finish(start("export", local, f"{bucket.url}/model"))
    bucket.is_private = True
    _, log = support.finish(start("export", f"{bucket.url}/model", tmp_path / "refused"), status=1)
    assert log.count("\n") == 1 and "no Google Cloud credentials were found" in log

    support.finish(start("export", f"{bucket.url}/model", tmp_path / "copy", NO_GCE_CHECK=None, UNWANTED="orbax"))
    support.assert_same_weights(tmp_path / "copy", local)

    bucket.is_read_only = True
    _, log = support.finish(start("export", local, f"{bucket.url}/copy", NO_GCE_CHECK=None), status=1)
    assert log.count("\n") == 1 and "does not have storage.objects.create access" in log


def test_local_work_asks_for_no_credentials(corpus, emulator, tmp_path):
    emulator.metadata_requests.clear()
    environment = {"NO_GCE_CHECK": None, "UNWANTED": "gcsfs", "TFDS_DATA_DIR": str(tmp_path / "datasets")}
    support.finish(start(*support.train_arguments(corpus, tmp_path / "run", **SETTINGS), **environment))
    unknown = support.train_arguments(corpus, tmp_path / "other", data_train="tfds:no_such_dataset:train")
    _, log = support.finish(start(*unknown, **environment), status=1)
    assert "no_such_dataset" in log and "Traceback" not in log
    assert not emulator.metadata_requests
