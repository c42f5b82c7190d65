"""Whole runs in the emulator's buckets, each command in a process of its own."""

import itertools
import json
import os
import subprocess
import sys
import time

import pytest

from tests import support

pytestmark = pytest.mark.slow

# The command, with a lease that expires in seconds. It fails if anything has imported TensorFlow.
COMMAND = """
import sys
from transformer_jax.cli import main
from transformer_jax.storage import run_lock
run_lock.RENEWAL_SECONDS = 1.5
run_lock.EXPIRY_SECONDS = 8
status = main(sys.argv[1:])
assert "tensorflow" not in sys.modules
sys.exit(status)
"""


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", COMMAND, *map(str, arguments)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | environment,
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


def test_a_run_in_a_bucket_is_killed_resumes_and_exports(corpus, bucket, tmp_path):
    """It runs the same with TensorFlow installed, which etils would otherwise use for gs://."""
    run = f"{bucket.url}/run"
    settings = {"validate": True, "train_steps": 8, "train_average": 2}
    arguments = support.train_arguments(corpus, run, **settings)
    first = start(*arguments)
    try:
        wait_for(bucket, "run/checkpoints/4/commit_success.txt", first)
    finally:
        first.kill()
        first.communicate()
    assert "run/params.safetensors" not in bucket.objects

    _, log = support.finish(start(*arguments))
    assert "Waiting up to 8 s" in log and "resuming after step" in log
    assert not [name for name in bucket.objects if ".lease" in name]
    for name in "run/metrics.jsonl", "run/validations.json", "run/model.json":
        times = [at for written, at in bucket.writes if written == name]
        assert min(later - earlier for earlier, later in itertools.pairwise(times)) >= 1

    local = tmp_path / "local"
    support.finish(start(*support.train_arguments(corpus, local, **settings)))
    assert losses(bucket) == support.metrics(local)

    support.finish(start("export", run, f"{bucket.url}/exported"))
    support.finish(start("export", f"{run}@8", tmp_path / "last"))
    support.assert_same_weights(f"{bucket.url}/exported", local)
    support.assert_same_weights(tmp_path / "last", f"{local}@8")
