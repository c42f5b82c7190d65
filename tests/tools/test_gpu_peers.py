"""Tries benchmarks/gpu_peers.py on a CPU. PEER_PYTHON has torch and transformers; FLAX_CHECKOUT is optional."""

import json
import os
import runpy
import subprocess
import sys

import pytest

from tests.support import ROOT

FLAX = os.environ.get("FLAX_CHECKOUT")
needs_peer = pytest.mark.skipif("PEER_PYTHON" not in os.environ, reason="set PEER_PYTHON to a Python with torch")


def run(*arguments, **environment):
    command = [sys.executable, ROOT / "benchmarks" / "gpu_peers.py", "--tiny", "--json", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | environment, check=False)
    return done.returncode, *json.loads(done.stdout).values()


def test_a_ratio_is_our_speed_over_the_fastest_peers():
    compare = runpy.run_path(str(ROOT / "benchmarks" / "gpu_peers.py"))["compare"]
    result = compare({"slow": 90.0, "failed": None, "fast": 30.0}, {"ours": 20.0, "ours, failed": None})
    assert (result["best_peer"], result["ratios"]) == ("fast", {"ours": 1.5})


@pytest.mark.slow
@needs_peer
@pytest.mark.parametrize("row", ["base-step", "gpt2-step", "base-beam-128", "gpt2-greedy-1"])
def test_every_contender_of_a_row_runs(row):
    status, result = run("--rows", row, *(["--flax", FLAX] if FLAX else []))
    peers = [ms for name, ms in result["ms"].items() if not name.startswith("ours")]
    assert status == 0 and len(peers) == (2 if FLAX and row.startswith("base") else 1)
    assert all(ms > 0 for ms in result["ms"].values()) and "ours" in result["ratios"]


@pytest.mark.slow
def test_a_peer_that_fails_leaves_our_time_and_no_ratio(tmp_path):
    status, result = run("--rows", "gpt2-greedy-1", PEER_PYTHON=str(tmp_path / "missing"))
    assert (status, result["ms"]["transformers"], result["ratios"]) == (1, None, {}) and result["ms"]["ours"] > 0
