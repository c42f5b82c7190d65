"""Times our training step and decoding beside torch.compile and transformers, on one NVIDIA GPU, in bfloat16.

    PEER_PYTHON=/path/to/python python benchmarks/gpu_peers.py [--rows NAME ...] [--json]

That Python needs a CUDA build of torch, and transformers. Each contender runs in a process of its own, one after
another, so that none holds memory while another is timed. One that fails is reported, and the rest go on.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from transformer_jax.benchmark import decode, synthetic, workloads
from transformer_jax.config import load_config

PEER = [os.environ.get("PEER_PYTHON", sys.executable), Path(__file__).with_name("gpu_peer_side.py")]
OURS = [sys.executable, "-m", "transformer_jax", "benchmark"]

TRANSLATION = {"model.vocab_size": 32_768, "train.batch_tokens": 32_768, "optimizer.name": "adamw"}
SETTINGS = {"base": TRANSLATION, "big": TRANSLATION, "gpt2": {}}
# A row is a recipe, and a batch size if it decodes.
ROWS = {f"{recipe}-step": (recipe, None) for recipe in SETTINGS}
ROWS |= {f"base-beam-{batch}": ("base", batch) for batch in (1, 128)}
ROWS |= {f"gpt2-greedy-{batch}": ("gpt2", batch) for batch in (1, 64)}


def result_of(*command):
    """The JSON that a command prints last, or None if it fails. It sees one GPU, and its messages go to stderr."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    command = list(map(str, command))
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"{' '.join(command[:3])} failed: {getattr(error, 'returncode', error)}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def ours(kind, recipe, *options):
    settings = (f"--config.{key}={value}" for key, value in SETTINGS[recipe].items())
    rows = result_of(*OURS, kind, "--config", recipe, *settings, *options, "--json")
    return rows and rows[0].get("step_ms", rows[0].get("ms"))


def time_step(recipe, config):
    batch = synthetic.training_batch(config)
    segments = batch.inputs.get("target_segment_ids", batch.inputs.get("segment_ids"))
    starts = np.r_[0, np.concatenate(workloads.segment_lengths(segments)).cumsum()]
    shape = json.dumps(dataclasses.asdict(config.model) | {"smoothing": config.train.label_smoothing})
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "rows.npz"), starts=starts, positions=workloads.positions(segments))
        peer = result_of(*PEER, "train", shape, path)
    return {
        "torch.compile": peer,
        "ours": ours("train", recipe),
        "ours, no row kernels": ours("train", recipe, "--config.model.row_kernels=false"),
    }


def time_decoding(recipe, config, batch):
    length, beams = (decode.PROMPT, 1) if config.model.kind == "decoder" else (decode.SENTENCE, config.decode.beams)
    return {
        "transformers": result_of(*PEER, "decode", json.dumps(dataclasses.asdict(config.model)), batch, length, beams),
        "ours": ours("decode", recipe, "--batch", batch),
    }


def time_row(name):
    """Milliseconds for each contender, the peer first."""
    print(f"timing {name}", file=sys.stderr)
    recipe, batch = ROWS[name]
    config = load_config(recipe, SETTINGS[recipe])
    return time_decoding(recipe, config, batch) if batch else time_step(recipe, config)


def print_table(results):
    for row, times in results.items():
        peer = next(iter(times))
        print(row)
        for name, ms in times.items():
            ratio = f"   {times[peer] / ms:.2f}x {peer}" if ms and times[peer] and name != peer else ""
            print(f"  {name:22}{f'{ms:9.1f} ms' if ms else '   failed'}{ratio}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    # Asked in another process, as this one must not take the GPU's memory.
    if result_of(sys.executable, "-c", "import jax, json; print(json.dumps(jax.default_backend()))") != "gpu":
        sys.exit('JAX finds no GPU here. It needs an NVIDIA GPU and `pip install "jax[cuda13]"`.')
    results = {name: time_row(name) for name in args.rows}
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        print_table(results)
    sys.exit(any(ms is None for times in results.values() for ms in times.values()))


if __name__ == "__main__":
    main()
