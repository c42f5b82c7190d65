"""Tries benchmarks/gpu_peers.py on a CPU. PEER_PYTHON has torch and transformers; FLAX_CHECKOUT is optional."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

FLAX = os.environ.get("FLAX_CHECKOUT")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("PEER_PYTHON" not in os.environ, reason="set PEER_PYTHON to a Python with torch, transformers"),
]


def run(*arguments, **environment):
    command = [sys.executable, ROOT / "benchmarks" / "gpu_peers.py", "--tiny", "--json", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | environment, check=False)
    return done.returncode, *json.loads(done.stdout).values()


@pytest.mark.parametrize("row", ["base-step", "gpt2-step", "base-beam-128", "gpt2-greedy-1"])
def test_a_row_gives_our_ratio_to_the_fastest_peer(row):
    status, result = run("--rows", row, *(["--flax", FLAX] if FLAX else []))
    peers = [ms for name, ms in result["ms"].items() if not name.startswith("ours")]
    assert status == 0 and len(peers) == (2 if FLAX and row.startswith("base") else 1)
    assert result["ratios"]["ours"] == min(peers) / result["ms"]["ours"]


def test_a_peer_that_fails_leaves_our_time_and_no_ratio(tmp_path):
    status, result = run("--rows", "gpt2-greedy-1", PEER_PYTHON=str(tmp_path / "missing"))
    assert (status, result["ms"]["transformers"], result["ratios"]) == (1, None, {}) and result["ms"]["ours"] > 0
