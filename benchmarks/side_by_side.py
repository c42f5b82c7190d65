"""Times one of our calls on many sentences beside transformers with length-sorted batches, on this machine's CPU.

PEER_PYTHON names a Python with torch and transformers. Each contender runs in a process of its own, and is timed from a
loaded model to the last result. So tokenising counts, and so does our compilation, whose cache starts empty.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def longest_first(ids, batch_size):
    """The indices of each batch of these token lists."""
    order = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]


def contend(ours, peer, folder, dtype, batch_size=None):
    """One contender's side, in its own process."""
    texts = json.loads((folder / "texts.json").read_text())
    compute = peer(dtype, int(batch_size)) if batch_size else ours(dtype)
    began = time.perf_counter()
    cpu_began = time.process_time()
    outputs = compute(texts)
    seconds = time.perf_counter() - began
    np.savez(folder / "result.npz", outputs=outputs, seconds=seconds, cpu_seconds=time.process_time() - cpu_began)


def compare(model, folder, files, lines, dtype, batch_sizes):
    from transformer_jax.cli.process import GLIBC_TUNABLES

    texts = [line for path in files for line in path.read_text(encoding="utf-8").split("\n") if line][:lines]
    (folder / "texts.json").write_text(json.dumps(texts))
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": str(folder / "cold")}
    # The peer gets the allocator settings of our commands. We run without them, as a library does.
    peer_environment = environment | {"GLIBC_TUNABLES": GLIBC_TUNABLES}

    def result_of(python, environment, *arguments):
        subprocess.run([python, sys.argv[0], "--contend", folder, dtype, *arguments], check=True, env=environment)
        return dict(np.load(folder / "result.npz"))

    peer_python = os.environ.get("PEER_PYTHON", sys.executable)
    results = {
        f"transformers, batches of {size}": result_of(peer_python, peer_environment, str(size)) for size in batch_sizes
    }
    best = min(results.values(), key=lambda result: result["seconds"])
    results["ours"] = result_of(sys.executable, environment)

    print(f"{len(texts):,} sentences, {model}, {dtype}")
    for name, result in results.items():
        speed = f"{len(texts) / result['seconds']:6,.0f} sentences/s  {best['seconds'] / result['seconds']:.2f}x"
        print(f"{name:30}{result['seconds']:6.1f} s ({result['cpu_seconds']:5.1f} s of CPU)  {speed}")
    print(f"largest difference of the results: {np.abs(results['ours']['outputs'] - best['outputs']).max():.1e}")


def main(description, model, ours, peer, batch_sizes):
    """`ours(dtype)` and `peer(dtype, batch_size)` each load the model, and return a function from texts to an array."""
    if sys.argv[1:2] == ["--contend"]:
        contend(ours, peer, Path(sys.argv[2]), *sys.argv[3:])
        return
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", help="a sentence a line")
    parser.add_argument("--lines", "--sentences", type=int, default=5000, metavar="N", help="only the first N")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=batch_sizes, help="the peer's; the best counts")
    with tempfile.TemporaryDirectory() as scratch:
        compare(model, Path(scratch), **vars(parser.parse_args()))
